//! The registry itself: the state of the server and of each model, and lookups by name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use super::discover::ModelPaths;
use super::model::Model;
use crate::api::{Error, Result, quoted, unknown_name};
use crate::llm::TextSettings;
use crate::program::RunSettings;
use crate::telemetry::Metrics;
use crate::worker::{QueueBudget, Workers};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServerState {
    Loading,
    Ready,
    Draining,
}

#[derive(Clone)]
pub enum ModelState {
    Loading,
    Ready(Arc<Model>),
    /// With the reason.
    Unavailable(String),
}

pub struct Registry {
    pub worker: Workers,
    pub queue_budget: Arc<QueueBudget>,
    pub metrics: Metrics,
    pub started: Instant,
    /// Its device is only the preferred one: each version is placed separately.
    pub(super) run_settings: RunSettings,
    pub(super) text: TextSettings,
    pub(super) roots: ModelPaths,
    pub(super) entries: RwLock<BTreeMap<String, ModelState>>,
    phase: RwLock<ServerState>,
    /// The models whose last load failed for lack of memory that may come free. Every load and unload holds
    /// this lock, so that only one at a time competes with the worker for the device.
    pub(super) retryable: Mutex<BTreeSet<String>>,
}

impl Registry {
    /// Finds the models, but loads none.
    pub fn new(
        roots: ModelPaths,
        run_settings: RunSettings,
        text: TextSettings,
        worker: Workers,
        queue_budget: Arc<QueueBudget>,
    ) -> Result<Self> {
        let entries = roots.models()?.into_keys().map(|name| (name, ModelState::Loading)).collect();
        let metrics = worker
            .devices()
            .into_iter()
            .skip(1)
            .fold(Metrics::new(run_settings.device), Metrics::with_device);
        Ok(Self {
            metrics,
            started: Instant::now(),
            entries: RwLock::new(entries),
            phase: RwLock::new(ServerState::Loading),
            retryable: Mutex::default(),
            worker,
            queue_budget,
            run_settings,
            text,
            roots,
        })
    }

    pub fn phase(&self) -> ServerState {
        *self.phase.read()
    }

    pub fn set_phase(&self, phase: ServerState) {
        *self.phase.write() = phase;
    }

    pub fn entries(&self) -> BTreeMap<String, ModelState> {
        self.entries.read().clone()
    }

    pub fn models(&self) -> impl Iterator<Item = Arc<Model>> {
        self.entries()
            .into_values()
            .filter_map(|entry| if let ModelState::Ready(model) = entry { Some(model) } else { None })
    }

    pub fn model(&self, name: &str) -> Result<Arc<Model>> {
        let entries = self.entries.read();
        match entries.get(name) {
            Some(ModelState::Ready(model)) => Ok(model.clone()),
            Some(ModelState::Loading) => {
                Err(Error::Unavailable(format!("model {} is still loading", quoted(name))))
            }
            Some(ModelState::Unavailable(reason)) => {
                Err(Error::NotFound(format!("model {} is not loaded: {reason}", quoted(name))))
            }
            None => Err(Error::NotFound(unknown_name("model", name, entries.keys().map(String::as_str)))),
        }
    }
}
