//! The models being served: finds, loads, warms and swaps them, all off the worker's thread.

mod discover;
mod hub;
mod language;
mod model;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

pub use discover::{Roots, versions};
use discover::{Source, VersionFolder};
pub use language::Language;
pub use model::{Incoming, Model, Version};
use parking_lot::{Mutex, RwLock};
pub use watch::Watcher;

use crate::api::{Error, Result, quoted, unknown_name};
use crate::llm::{Reload, TextSettings};
use crate::program::{self, ProgramExecutor, Site};
use crate::telemetry::Metrics;
use crate::worker::{Intake, Port, Worker};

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
    text: TextSettings,
    roots: Roots,
    entries: RwLock<BTreeMap<String, Entry>>,
    phase: RwLock<Phase>,
    /// One load or unload at a time: each competes with the worker for the device.
    changing: Mutex<AwaitingRoom>,
}

/// The models whose last change was a load that may find room later.
type AwaitingRoom = BTreeSet<String>;

impl Registry {
    /// Finds the models, but loads none.
    pub fn new(
        roots: Roots,
        site: Site,
        text: TextSettings,
        worker: Arc<Worker>,
        intake: Arc<Intake>,
    ) -> Result<Self> {
        let entries = roots.models()?.into_keys().map(|name| (name, Entry::Loading)).collect();
        Ok(Self {
            metrics: Metrics::new(site.device),
            started: Instant::now(),
            entries: RwLock::new(entries),
            phase: RwLock::new(Phase::Loading),
            changing: Mutex::default(),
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

    /// Blocks until every model is warm, or one fails.
    pub fn load_all(&self) -> Result<()> {
        self.roots.models()?.iter().try_for_each(|(name, source)| self.load_from(name, source))
    }

    /// Blocks while it loads the model's folder afresh. If that fails, what was serving goes on serving.
    pub fn load(&self, name: &str) -> Result<()> {
        let models = self.roots.models()?;
        let unknown = || Error::NotFound(unknown_name("model", name, models.keys().map(String::as_str)));
        self.load_from(name, models.get(name).ok_or_else(unknown)?)
    }

    /// Accepted requests still finish. Idle sequences are lost.
    pub fn unload(&self, name: &str) -> Result<()> {
        let mut awaiting_room = self.changing.lock();
        if !self.entries.read().contains_key(name) {
            return self.model(name).map(drop);
        }
        awaiting_room.remove(name);
        self.replace(name, Entry::Unavailable("it was unloaded".into()));
        tracing::info!(model = name, "unloaded");
        Ok(())
    }

    /// Lets go of every model, so that packages remove the files that they unpacked.
    pub fn clear(&self) {
        let entries = std::mem::take(&mut *self.entries.write());
        drop(entries);
    }

    fn load_from(&self, name: &str, source: &Source) -> Result<()> {
        self.swap_in(name, source, &mut self.changing.lock())
    }

    /// `None` if the model has been loaded or unloaded since it found no room.
    fn load_again(&self, name: &str, source: &Source) -> Option<Result<()>> {
        let mut awaiting_room = self.changing.lock();
        awaiting_room.contains(name).then(|| self.swap_in(name, source, &mut awaiting_room))
    }

    fn swap_in(&self, name: &str, source: &Source, awaiting_room: &mut AwaitingRoom) -> Result<()> {
        let _loading = self.worker.loading();
        let serving = self.model(name).ok();
        if serving.is_none() {
            self.replace(name, Entry::Loading);
        }
        let versions = self.load_versions(name, source, serving.as_deref());
        self.metrics.loaded(name, versions.as_ref().err());
        match versions {
            Err(Error::Unavailable(_)) => awaiting_room.insert(name.to_owned()),
            _ => awaiting_room.remove(name),
        };
        let versions = versions.inspect_err(|error| {
            if serving.is_none() {
                self.replace(name, Entry::Unavailable(error.to_string()));
            }
        })?;
        let model = Model { name: name.to_owned(), versions, metrics: self.metrics.of_model(name) };
        self.replace(name, Entry::Ready(Arc::new(model)));
        Ok(())
    }

    /// On a thread of its own, whose end takes the compute threads and buffers of the warm-up with it.
    fn load_versions(
        &self,
        name: &str,
        source: &Source,
        serving: Option<&Model>,
    ) -> Result<BTreeMap<u64, Version>> {
        let load = || {
            let found = discover::versions(&source.folder()?)?;
            let mut port = serving.and_then(|model| model.versions.values().find_map(Version::program_port));
            let old = serving.iter().flat_map(|model| model.versions.values()).filter_map(Version::language);
            let mut reload = Reload::replacing(old.map(|language| &*language.model));
            let mut sharers = found.len() + self.others_needing_room(name);
            let versions = found.into_iter().map(|found| {
                let version =
                    self.beside_traffic(|| self.load_version(name, &found, &mut port, &mut reload, sharers))?;
                sharers -= usize::from(version.language().is_some());
                Ok((found.number, version))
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

    fn load_version(
        &self,
        name: &str,
        found: &VersionFolder,
        port: &mut Option<Arc<Port<ProgramExecutor>>>,
        reload: &mut Reload,
        sharers: usize,
    ) -> Result<Version> {
        let VersionFolder { number, manifest, folder } = found;
        if found.is_language_model() {
            let trim = || {
                let (done, trimmed) = std::sync::mpsc::channel();
                self.worker.trim(move |_| _ = done.send(()));
                _ = trimmed.recv();
            };
            let (model, executor) = reload.load(
                (name, *number),
                folder,
                (self.site.device, self.text),
                sharers,
                &self.metrics,
                trim,
            )?;
            return Ok(Version::Language(Language { model, port: Arc::new(self.worker.install(executor)) }));
        }
        let version = Arc::new(program::Version::load(name, *number, manifest, folder, self.site)?);
        let install = || {
            Arc::new(self.worker.install(ProgramExecutor::new(name.to_owned(), self.metrics.of_model(name))))
        };
        Ok(Version::Program(version, port.get_or_insert_with(install).clone()))
    }

    /// A lack of room can pass only if requests or sequences took some of it. Otherwise models hold it all.
    fn beside_traffic(&self, load: impl FnOnce() -> Result<Version>) -> Result<Version> {
        let steps = || self.models().map(|model| model.metrics.steps.get()).sum::<u64>();
        let (held_work, steps_before) = (self.worker.holds_work(), steps());
        load().map_err(|error| match error {
            Error::Unavailable(_) if held_work || self.worker.holds_work() || steps() != steps_before => {
                error.about("there may be room once live sequences have ended")
            }
            Error::Unavailable(message) => Error::TooLarge(message),
            other => other,
        })
    }

    /// A language model takes all its memory as it loads. Every other model still has some to take.
    fn others_needing_room(&self, name: &str) -> usize {
        let settled = |entry: &Entry| matches!(entry, Entry::Ready(model) if model.is_language());
        self.entries.read().iter().filter(|&(other, entry)| other != name && !settled(entry)).count()
    }

    fn replace(&self, name: &str, entry: Entry) {
        let old = self.entries.write().insert(name.to_owned(), entry);
        // Outside the lock, since freeing a model takes a while.
        drop(old);
    }
}
