//! The models being served: finds, loads, warms and swaps them, all off the worker's thread.

mod discover;
mod hub;
mod language;
mod model;
mod placement;
mod room;
mod router;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use discover::Source;
pub use discover::{Roots, VersionFolder, versions};
pub use language::Language;
pub use model::{Incoming, Model, Version};
use parking_lot::{Mutex, RwLock};
pub use placement::place;
use room::beside_rollouts;
pub use router::Router;
pub use watch::Watcher;

use crate::api::{Error, Result, quoted, unknown_name};
use crate::llm::{Reload, TextSettings};
use crate::program::{self, ProgramExecutor, Site};
use crate::telemetry::Metrics;
use crate::torch::Device;
use crate::worker::{Fatal, Intake, Worker, Workers};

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
    /// Its device is the preferred one. Each version is placed for itself.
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
        if self.worker.has_failed() {
            // Freeing a tensor on a poisoned GPU can abort the process.
            std::mem::forget(entries);
        }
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
        let loaders = self.worker.loaders();
        let serving = self.model(name).ok();
        if serving.is_none() {
            self.replace(name, Entry::Loading);
        }
        let load = || self.load_versions(name, source, serving.as_deref());
        // The attempt lasts until the old versions have been freed.
        let (versions, _loading) = beside_rollouts(name, &loaders, serving.as_deref(), load);
        self.metrics.loaded(name, versions.as_ref().err());
        match versions {
            Err(Error::Unavailable(_)) => awaiting_room.insert(name.to_owned()),
            _ => awaiting_room.remove(name),
        };
        let (versions, device) = versions.inspect_err(|error| {
            if serving.is_none() {
                self.replace(name, Entry::Unavailable(error.to_string()));
            }
        })?;
        let model = Model { name: name.to_owned(), versions, device, metrics: self.metrics.of_model(name) };
        drop(serving);
        self.replace(name, Entry::Ready(Arc::new(model)));
        Ok(())
    }

    /// On a thread of its own, whose end takes the compute threads and buffers of the warm-up with it.
    /// Also gives the newest version's device.
    fn load_versions(
        &self,
        name: &str,
        source: &Source,
        serving: Option<&Model>,
    ) -> Result<(BTreeMap<u64, Version>, Device)> {
        let load = || {
            let mut found = discover::versions(&source.folder()?)?;
            found.sort_by_key(|found| found.number);
            let router = serving.and_then(|model| model.versions.values().find_map(Version::router));
            let router = router.unwrap_or_else(|| Arc::new(Router::new(self.worker.clone())));
            let old = serving.iter().flat_map(|model| model.versions.values()).filter_map(Version::language);
            let mut reload = Reload::replacing(old.map(|language| &*language.model));
            let (mut versions, mut newest_device) = (BTreeMap::new(), self.site.device);
            let (devices, mut unsettled) = (self.worker.devices(), found.len());
            for found in &found {
                let version = place(name, found, &devices, self.text.backend, |device| {
                    newest_device = device;
                    let sharers = unsettled + self.others_needing_room(name, device);
                    let load = || self.load_version(name, found, device, &router, &mut reload, sharers);
                    self.unless_poisoned(name, device, self.beside_traffic(device, load))
                })?;
                unsettled -= usize::from(version.language().is_some());
                versions.insert(found.number, version);
            }
            Ok((versions, newest_device))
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
        device: Device,
        router: &Arc<Router>,
        reload: &mut Reload,
        sharers: usize,
    ) -> Result<Version> {
        let VersionFolder { number, manifest, folder } = found;
        if found.is_language_model() {
            let worker = self.worker.of(device);
            let trim = || {
                let (done, trimmed) = std::sync::mpsc::channel();
                worker.trim(move |_| _ = done.send(()));
                _ = trimmed.recv();
            };
            let (model, executor) =
                reload.load((name, *number), folder, (device, self.text), sharers, &self.metrics, trim)?;
            return Ok(Version::Language(Language { model, port: Arc::new(worker.install(executor)) }));
        }
        let site = Site { device, ..self.site };
        let version = Arc::new(program::Version::load(name, *number, manifest, folder, site)?);
        router.open(device, || ProgramExecutor::new(name.to_owned(), self.metrics.of_model(name)));
        Ok(Version::Program(version, router.clone()))
    }

    /// A load that has poisoned the device, or found it so, ends the server as a step would.
    fn unless_poisoned(&self, name: &str, device: Device, loaded: Result<Version>) -> Result<Version> {
        let Err(fault) = device.synchronize() else { return loaded };
        let message = format!("the device failed in the load of {}: {fault}", quoted(name));
        std::mem::forget(loaded);
        self.worker.of(device).fail(Fatal(message.clone()));
        Err(Error::Internal(message))
    }

    /// A lack of room can pass only if requests or sequences took some of it. Otherwise models hold it all.
    fn beside_traffic(&self, device: Device, load: impl FnOnce() -> Result<Version>) -> Result<Version> {
        let worker = self.worker.of(device);
        let (held_work, steps_before) = (worker.holds_work(), worker.steps());
        load().map_err(|error| match error {
            Error::Unavailable(_) if held_work || worker.holds_work() || worker.steps() != steps_before => {
                error.about("there may be room once live sequences have ended")
            }
            Error::Unavailable(message) => Error::TooLarge(message),
            other => other,
        })
    }

    /// A language model takes all its memory as it loads. Every other model on the device still has some to take.
    fn others_needing_room(&self, name: &str, device: Device) -> usize {
        let settled = |entry: &Entry| matches!(entry, Entry::Ready(model) if model.is_language() || model.device.kind() != device.kind());
        self.entries.read().iter().filter(|&(other, entry)| other != name && !settled(entry)).count()
    }

    fn replace(&self, name: &str, entry: Entry) {
        let old = self.entries.write().insert(name.to_owned(), entry);
        // Outside the lock, since freeing a model takes a while.
        drop(old);
    }
}
