//! The registry itself: the state of the server and of each model, and lookups by name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use super::discover::Roots;
use super::model::Model;
use crate::api::{Error, Result, quoted, unknown_name};
use crate::llm::TextSettings;
use crate::program::Site;
use crate::telemetry::Metrics;
use crate::worker::{Intake, Workers};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Loading,
    Ready,
    Draining,
}

#[derive(Clone)]
pub enum Entry {
    Loading,
    Ready(Arc<Model>),
    /// With the reason.
    Unavailable(String),
}

pub struct Registry {
    pub worker: Workers,
    pub intake: Arc<Intake>,
    pub metrics: Metrics,
    pub started: Instant,
    /// Its device is only the preferred one: each version is placed separately.
    pub(super) site: Site,
    pub(super) text: TextSettings,
    pub(super) roots: Roots,
    pub(super) entries: RwLock<BTreeMap<String, Entry>>,
    phase: RwLock<Phase>,
    /// The models whose last load failed for lack of memory that may come free. Every load and unload holds
    /// this lock, so that only one at a time competes with the worker for the device.
    pub(super) retryable: Mutex<BTreeSet<String>>,
}

impl Registry {
    /// Finds the models, but loads none.
    pub fn new(
        roots: Roots,
        site: Site,
        text: TextSettings,
        worker: Workers,
        intake: Arc<Intake>,
    ) -> Result<Self> {
        let entries = roots.models()?.into_keys().map(|name| (name, Entry::Loading)).collect();
        let metrics =
            worker.devices().into_iter().skip(1).fold(Metrics::new(site.device), Metrics::with_device);
        Ok(Self {
            metrics,
            started: Instant::now(),
            entries: RwLock::new(entries),
            phase: RwLock::new(Phase::Loading),
            retryable: Mutex::default(),
            worker,
            intake,
            site,
            text,
            roots,
        })
    }

    pub fn phase(&self) -> Phase {
        *self.phase.read()
    }

    pub fn set_phase(&self, phase: Phase) {
        *self.phase.write() = phase;
    }

    pub fn entries(&self) -> BTreeMap<String, Entry> {
        self.entries.read().clone()
    }

    pub fn models(&self) -> impl Iterator<Item = Arc<Model>> {
        self.entries()
            .into_values()
            .filter_map(|entry| if let Entry::Ready(model) = entry { Some(model) } else { None })
    }

    pub fn model(&self, name: &str) -> Result<Arc<Model>> {
        let entries = self.entries.read();
        match entries.get(name) {
            Some(Entry::Ready(model)) => Ok(model.clone()),
            Some(Entry::Loading) => {
                Err(Error::Unavailable(format!("model {} is still loading", quoted(name))))
            }
            Some(Entry::Unavailable(reason)) => {
                Err(Error::NotFound(format!("model {} is not loaded: {reason}", quoted(name))))
            }
            None => Err(Error::NotFound(unknown_name("model", name, entries.keys().map(String::as_str)))),
        }
    }
}
