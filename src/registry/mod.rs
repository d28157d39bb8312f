//! The models being served: finds, loads, warms and swaps them, all off the worker's thread.

mod discover;
mod model;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

pub use discover::Roots;
pub use model::{Incoming, Model};
use parking_lot::{Mutex, RwLock};

use crate::api::{Error, Result, quoted, unknown_name};
use crate::program::{ProgramExecutor, Site, Version};
use crate::telemetry::Metrics;
use crate::worker::reply::Answers;
use crate::worker::{Intake, Worker};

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
    pub worker: Arc<Worker>,
    pub intake: Arc<Intake>,
    pub metrics: Metrics,
    pub started: Instant,
    site: Site,
    roots: Roots,
    entries: RwLock<BTreeMap<String, Entry>>,
    phase: RwLock<Phase>,
    /// One load or unload at a time: each competes with the worker for the device.
    changing: Mutex<()>,
}

impl Registry {
    /// Finds the models, but loads none.
    pub fn new(roots: Roots, site: Site, worker: Arc<Worker>, intake: Arc<Intake>) -> Result<Self> {
        let entries = roots.models()?.into_keys().map(|name| (name, Entry::Loading)).collect();
        Ok(Self {
            metrics: Metrics::new(site.device),
            started: Instant::now(),
            entries: RwLock::new(entries),
            phase: RwLock::new(Phase::Loading),
            changing: Mutex::new(()),
            worker,
            intake,
            site,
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

    pub fn submit(&self, model: &str, incoming: Incoming) -> Result<Answers> {
        let model = self.model(model).map_err(|error| error.about_any(incoming.sequence.as_ref()))?;
        model.submit(incoming, &self.intake, self.phase() == Phase::Draining)
    }

    /// Blocks until every model is warm, or one fails.
    pub fn load_all(&self) -> Result<()> {
        self.roots.models()?.iter().try_for_each(|(name, folder)| self.load_from(name, folder))
    }

    /// Blocks while it loads the model's folder afresh. If that fails, what was serving goes on serving.
    pub fn load(&self, name: &str) -> Result<()> {
        let models = self.roots.models()?;
        let unknown = || Error::NotFound(unknown_name("model", name, models.keys().map(String::as_str)));
        self.load_from(name, models.get(name).ok_or_else(unknown)?)
    }

    /// Accepted requests still finish. Idle sequences are lost.
    pub fn unload(&self, name: &str) -> Result<()> {
        let _changing = self.changing.lock();
        if !self.entries.read().contains_key(name) {
            return self.model(name).map(drop);
        }
        self.replace(name, Entry::Unavailable("it was unloaded".into()));
        tracing::info!(model = name, "unloaded");
        Ok(())
    }

    /// Lets go of every model, so that packages remove the files that they unpacked.
    pub fn clear(&self) {
        let entries = std::mem::take(&mut *self.entries.write());
        drop(entries);
    }

    fn load_from(&self, name: &str, folder: &Path) -> Result<()> {
        let _changing = self.changing.lock();
        let serving = self.model(name).ok();
        if serving.is_none() {
            self.replace(name, Entry::Loading);
        }
        let versions = self.load_versions(name, folder).inspect_err(|error| {
            if serving.is_none() {
                self.replace(name, Entry::Unavailable(error.to_string()));
            }
        })?;
        let metrics = self.metrics.of_model(name);
        let port = match serving {
            Some(model) => model.port.clone(),
            None => Arc::new(self.worker.install(ProgramExecutor::new(name.to_owned(), metrics.clone()))),
        };
        self.replace(name, Entry::Ready(Arc::new(Model { name: name.to_owned(), versions, metrics, port })));
        Ok(())
    }

    /// On a thread of its own, whose end takes the compute threads and buffers of the warm-up with it.
    fn load_versions(&self, name: &str, folder: &Path) -> Result<BTreeMap<u64, Arc<Version>>> {
        let load = || {
            let versions = discover::versions(folder)?.into_iter().map(|found| {
                Ok((
                    found.number,
                    Arc::new(Version::load(name, found.number, &found.manifest, &found.folder, self.site)?),
                ))
            });
            versions.collect()
        };
        let loaded = std::thread::scope(|scope| {
            let loader = std::thread::Builder::new()
                .name("loader".into())
                .stack_size(Worker::STACK_BYTES)
                .spawn_scoped(scope, load);
            loader.ok().and_then(|loader| loader.join().ok())
        });
        loaded.unwrap_or_else(|| {
            Err(Error::Internal(format!("the loader of {} failed; see the log", quoted(name))))
        })
    }

    fn replace(&self, name: &str, entry: Entry) {
        let old = self.entries.write().insert(name.to_owned(), entry);
        // Outside the lock, since freeing a model takes a while.
        drop(old);
    }
}
