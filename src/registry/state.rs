//! The registry itself: the state of the server and of each model, and lookups by name.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::discover::ModelPaths;
use super::model::{LanguageVersion, Model};
use super::turn::Changes;
use crate::api::{Error, Result, invalid, quoted, unknown_name};
use crate::llm::TextSettings;
use crate::program::RunSettings;
use crate::store::Store;
use crate::telemetry::{Activity, Metrics};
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

#[derive(Clone)]
pub struct LoadFailure {
    /// `None` if no one version is to blame.
    pub version: Option<u64>,
    pub error: Error,
}

/// Where durable sequences go.
pub enum Storage {
    Store(Arc<Store>),
    /// A server without one refuses a manifest that needs one.
    Missing,
    /// A replay runs such a model with plain sequences.
    Ignored,
}

pub struct Registry {
    pub workers: Workers,
    pub queue_budget: Arc<QueueBudget>,
    pub storage: Storage,
    pub metrics: Metrics,
    pub started: Instant,
    /// A step or a load that makes no progress for this long is stuck.
    pub stuck_after: Duration,
    /// Its device is only the preferred one: each version is placed separately.
    pub(super) run_settings: RunSettings,
    pub(super) text: TextSettings,
    pub(super) paths: ModelPaths,
    pub(super) entries: RwLock<BTreeMap<String, ModelState>>,
    state: RwLock<ServerState>,
    pub(super) changes: Mutex<Changes>,
    pub(super) loads: Mutex<Vec<Weak<Activity>>>,
    /// Of each model's latest load.
    pub(super) failures: Mutex<BTreeMap<String, Vec<LoadFailure>>>,
}

impl Registry {
    /// Finds the models, but loads none.
    pub fn new(
        paths: ModelPaths,
        run_settings: RunSettings,
        text: TextSettings,
        workers: Workers,
        queue_budget: Arc<QueueBudget>,
        stuck_after: Duration,
    ) -> Result<Self> {
        let entries = paths.models()?.into_keys().map(|name| (name, ModelState::Loading)).collect();
        Ok(Self {
            storage: Storage::Ignored,
            metrics: Metrics::default(),
            started: Instant::now(),
            entries: RwLock::new(entries),
            state: RwLock::new(ServerState::Loading),
            changes: Mutex::default(),
            loads: Mutex::default(),
            failures: Mutex::default(),
            stuck_after,
            workers,
            queue_budget,
            run_settings,
            text,
            paths,
        })
    }

    pub fn store(&self) -> Option<&Arc<Store>> {
        if let Storage::Store(store) = &self.storage { Some(store) } else { None }
    }

    pub fn state(&self) -> ServerState {
        *self.state.read()
    }

    pub fn set_state(&self, state: ServerState) {
        *self.state.write() = state;
    }

    pub fn render_metrics(&self) -> String {
        self.metrics
            .render(self.workers.iter().map(|worker| (worker.device(), worker.activity().busy_time())))
    }

    /// Each worker's, and that of each load in progress.
    pub fn activities(&self) -> Vec<Arc<Activity>> {
        let workers = self.workers.iter().map(|worker| worker.activity().clone());
        workers.chain(self.loads.lock().iter().filter_map(Weak::upgrade)).collect()
    }

    pub fn failures(&self) -> BTreeMap<String, Vec<LoadFailure>> {
        self.failures.lock().clone()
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
