//! The registry itself: the state of the server and of each model, and lookups by name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use super::discover::ModelPaths;
use super::model::{LanguageVersion, Model};
use crate::api::{Error, Result, invalid, quoted, unknown_name};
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
    pub workers: Workers,
    pub queue_budget: Arc<QueueBudget>,
    pub metrics: Metrics,
    pub started: Instant,
    /// Its device is only the preferred one: each version is placed separately.
    pub(super) run_settings: RunSettings,
    pub(super) text: TextSettings,
    pub(super) paths: ModelPaths,
    pub(super) entries: RwLock<BTreeMap<String, ModelState>>,
    state: RwLock<ServerState>,
    /// The models whose last load failed for lack of memory that may come free. Every load and unload holds
    /// this lock, so that only one at a time competes with the worker for the device.
    pub(super) retryable: Mutex<BTreeSet<String>>,
}

impl Registry {
    /// Finds the models, but loads none.
    pub fn new(
        paths: ModelPaths,
        run_settings: RunSettings,
        text: TextSettings,
        workers: Workers,
        queue_budget: Arc<QueueBudget>,
    ) -> Result<Self> {
        let entries = paths.models()?.into_keys().map(|name| (name, ModelState::Loading)).collect();
        let other_devices = workers.devices().into_iter().skip(1);
        Ok(Self {
            metrics: other_devices.fold(Metrics::new(run_settings.device), Metrics::with_device),
            started: Instant::now(),
            entries: RwLock::new(entries),
            state: RwLock::new(ServerState::Loading),
            retryable: Mutex::default(),
            workers,
            queue_budget,
            run_settings,
            text,
            paths,
        })
    }

    pub fn state(&self) -> ServerState {
        *self.state.read()
    }

    pub fn set_state(&self, state: ServerState) {
        *self.state.write() = state;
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

    /// `None` for a step program, and for a model or version that is not being served.
    pub fn find_language(&self, name: &str, version: &str) -> Option<LanguageVersion> {
        self.model(name).ok()?.version(version).ok()?.language().cloned()
    }

    /// An empty name means the only language model.
    pub fn language(&self, name: &str, version: &str) -> Result<LanguageVersion> {
        let model = if name.is_empty() { self.model(&self.only_language()?) } else { self.model(name) }?;
        let step_program =
            || invalid!("model {} is a step program, not a language model", quoted(&model.name));
        model.version(version)?.language().cloned().ok_or_else(step_program)
    }

    fn only_language(&self) -> Result<String> {
        if self.state() == ServerState::Loading {
            return Err(Error::Unavailable("the server is still loading its models".into()));
        }
        let languages = self.models().filter(|model| model.is_language());
        match &languages.map(|model| model.name.clone()).collect::<Vec<_>>()[..] {
            [] => Err(Error::NotFound("the server has no language model".into())),
            [only] => Ok(only.clone()),
            names => {
                let names: Vec<_> = names.iter().map(|name| quoted(name)).collect();
                Err(invalid!("no model is named, and the server has several: {}", names.join(", ")))
            }
        }
    }
}
