//! Loads, reloads and unloads models.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::discover::{self, ModelSource, VersionFolder};
use super::model::{LanguageVersion, Model, Version};
use super::placement::place;
use super::rollout_memory::load_beside_rollouts;
use super::router::Router;
use super::state::{LoadFailure, ModelState, Registry, Storage};
use super::turn::{Changes, Turn};
use crate::api::{Error, Result, quoted, unknown_name};
use crate::llm::VersionLoader;
use crate::memory::Purpose;
use crate::program::{self, ProgramExecutor, RunSettings};
use crate::telemetry::Activity;
use crate::torch::Device;
use crate::worker::Fatal;

/// Which of a model's versions must load for any to be served.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Versions {
    All,
    ThoseThatLoad,
}

/// A warm version. It has no router yet, so a load that is stuck keeps nothing of the old model alive.
#[derive(Clone)]
enum Loaded {
    Program(Arc<program::Version>),
    Language(LanguageVersion),
}

impl Registry {
    /// Loads the model afresh, and blocks meanwhile. If that fails, the old versions go on serving.
    pub fn load(&self, name: &str) -> Result<()> {
        let models = self.paths.models()?;
        let unknown = || Error::NotFound(unknown_name("model", name, models.keys().map(String::as_str)));
        self.load_from(name, models.get(name).ok_or_else(unknown)?, Versions::All, &|| ())
    }

    /// Accepted requests still finish. Idle sequences are lost.
    pub fn unload(&self, name: &str) -> Result<()> {
        let mut changes = self.changes.lock();
        if !self.entries.read().contains_key(name) {
            return self.model(name).map(drop);
        }
        let number = changes.begin(name);
        changes.unloads.insert(name.to_owned(), number);
        changes.retryable.remove(name);
        self.failures.lock().remove(name);
        self.replace(name, ModelState::Unavailable("it was unloaded".into()));
        tracing::info!(model = name, "unloaded");
        Ok(())
    }

    /// Drops every model, so that packages remove the files that they unpacked.
    pub fn clear(&self) {
        let entries = std::mem::take(&mut *self.entries.write());
        if self.workers.has_failed() {
            // Freeing a tensor on a poisoned GPU can abort the process.
            std::mem::forget(entries);
        }
    }

    /// `on_stuck` is called if it gives up its turn, after which it may never return.
    pub(super) fn load_from(
        &self,
        name: &str,
        source: &ModelSource,
        wanted: Versions,
        on_stuck: &dyn Fn(),
    ) -> Result<()> {
        self.set_unless_ready(name, ModelState::Loading);
        let last_unload = self.changes.lock().unloads.get(name).copied();
        // Before its turn, since a download may take hours.
        let path = source.path();
        let mut changes = self.changes.lock();
        if changes.unloads.get(name).copied() != last_unload {
            return Err(Error::Aborted(format!(
                "model {} was unloaded while this load waited",
                quoted(name)
            )));
        }
        self.swap_in(name, (source, path), wanted, &mut changes, on_stuck)
    }

    /// Repeats a load that lacked memory. Returns `None` if the model has been loaded or unloaded since.
    pub(super) fn retry_load(
        &self,
        name: &str,
        source: &ModelSource,
        on_stuck: &dyn Fn(),
    ) -> Option<Result<()>> {
        let mut changes = self.changes.lock();
        let is_wanted = changes.retryable.contains(name);
        is_wanted.then(|| self.swap_in(name, (source, source.path()), Versions::All, &mut changes, on_stuck))
    }

    fn swap_in(
        &self,
        name: &str,
        (source, path): (&ModelSource, Result<PathBuf>),
        wanted: Versions,
        changes: &mut MutexGuard<Changes>,
        on_stuck: &dyn Fn(),
    ) -> Result<()> {
        let loaders = self.workers.loaders();
        // It tells the workers of the load until the old versions have been freed.
        let mut turn = Turn::new(name, changes, &loaders);
        self.set_unless_ready(name, ModelState::Loading);
        let mut failures = Vec::new();
        let freed_bytes = |device| self.model(name).map_or(0, |old| old.unused_bytes(device));
        let loaded = path.and_then(|path| {
            load_beside_rollouts(&mut turn, freed_bytes, |turn| {
                self.load_versions(turn, (source, &path), wanted, &mut failures, on_stuck)
            })
        });
        let error = loaded.as_ref().err();
        if turn.is_overtaken() {
            return loaded.map(drop);
        }
        if failures.is_empty() {
            failures.extend(error.map(|error| LoadFailure { version: None, error: error.clone() }));
        }
        for LoadFailure { version, error } in failures.iter().filter(|_| wanted == Versions::ThoseThatLoad) {
            tracing::error!(model = name, version, %error, "a model did not load");
        }
        self.metrics.loaded(name, failures.first().map(|failure| &failure.error));
        self.failures.lock().insert(name.to_owned(), failures);
        match error {
            Some(Error::Unavailable(_)) => turn.changes.retryable.insert(name.to_owned()),
            _ => turn.changes.retryable.remove(name),
        };
        let loaded = loaded
            .inspect_err(|error| self.set_unless_ready(name, ModelState::Unavailable(error.to_string())))?;
        self.publish(name, loaded);
        Ok(())
    }

    /// Returns at least one version, and adds those that do not load to `failures`.
    fn load_versions(
        &self,
        turn: &mut Turn,
        (source, path): (&ModelSource, &Path),
        wanted: Versions,
        failures: &mut Vec<LoadFailure>,
        on_stuck: &dyn Fn(),
    ) -> Result<BTreeMap<u64, Loaded>> {
        let (name, mut found) = (turn.model, discover::versions(path)?);
        found.sort_by_key(|found| found.number);
        let serving = self.model(name).ok();
        let old = serving.iter().flat_map(|model| model.versions.values()).filter_map(Version::language);
        let mut loader = VersionLoader::replacing(old.map(|language| &*language.model));
        drop(serving);
        let (mut versions, mut versions_to_size) = (BTreeMap::new(), found.len());
        failures.clear();
        for found in &found {
            let load = || {
                source.verify(found)?;
                place(name, found, &self.workers.devices(), self.text.backend, |device| {
                    let sharers = versions_to_size + self.others_needing_memory(name, device);
                    let load = || self.load_version(name, found, device, &mut loader, sharers);
                    self.check_device(name, device, self.classify_memory_error(device, load))
                })
            };
            let on_stuck = || {
                if wanted == Versions::ThoseThatLoad && !versions.is_empty() {
                    self.publish(name, versions.clone());
                }
                on_stuck();
            };
            let loaded = turn.run(&self.begin_activity(name, found.number), self.stuck_after, load, on_stuck);
            if turn.is_overtaken() {
                let problem = "was loaded or unloaded again while this load was stuck";
                return Err(Error::Aborted(format!("model {} {problem}", quoted(name))));
            }
            versions_to_size -= usize::from(found.is_language_model());
            let crashed =
                || Err(Error::Internal(format!("the loader of {} failed; see the log", quoted(name))));
            match loaded.unwrap_or_else(crashed) {
                Ok(version) => _ = versions.insert(found.number, version),
                Err(error) => {
                    failures.push(LoadFailure { version: Some(found.number), error: error.clone() });
                    if wanted == Versions::All || self.workers.has_failed() {
                        return Err(error);
                    }
                }
            }
        }
        if versions.is_empty() { Err(failures[0].error.clone()) } else { Ok(versions) }
    }

    fn begin_activity(&self, name: &str, version: u64) -> Arc<Activity> {
        let (activity, mut loads) = (Activity::of_load(name, version), self.loads.lock());
        loads.retain(|load| load.strong_count() > 0);
        loads.push(Arc::downgrade(&activity));
        activity
    }

    fn load_version(
        &self,
        name: &str,
        found: &VersionFolder,
        device: Device,
        loader: &mut VersionLoader,
        sharers: usize,
    ) -> Result<Loaded> {
        let VersionFolder { number, manifest, folder, gguf } = found;
        let worker = self.workers.of(device);
        let trim = || {
            let (done, trimmed) = std::sync::mpsc::channel();
            worker.trim(move |_| _ = done.send(()));
            _ = trimmed.recv();
        };
        if found.is_language_model() {
            let path = gguf.as_ref().unwrap_or(folder);
            let (model, executor) =
                loader.load((name, *number), path, (device, self.text), sharers, &self.metrics, trim)?;
            let executor = Arc::new(worker.install(executor));
            return Ok(Loaded::Language(LanguageVersion { model, executor }));
        }
        let run_settings = RunSettings { device, ..self.run_settings };
        let load = || program::Version::load(name, *number, manifest, folder, run_settings);
        let version = match load() {
            Err(Error::Unavailable(_)) if device.ledger().total_bytes(Purpose::GraphScratch) > 0 => {
                trim();
                load()?
            }
            outcome => outcome?,
        };
        if let (Some(line), Storage::Missing) = (version.manifest.durable, &self.storage) {
            return Err(version
                .manifest
                .error_at(line, "`durable` needs a store; serve with --state-dir, or remove it"));
        }
        Ok(Loaded::Program(Arc::new(version)))
    }

    /// Serves these versions in place of the model's old ones.
    fn publish(&self, name: &str, loaded: BTreeMap<u64, Loaded>) {
        let router = self.model(name).ok().and_then(|model| model.router());
        let router = router.unwrap_or_else(|| Arc::new(Router::new(self.workers.clone())));
        let (metrics, mut versions, mut device) =
            (self.metrics.of_model(name), BTreeMap::new(), self.run_settings.device);
        let mut served = BTreeMap::new();
        for (number, loaded) in loaded {
            let version = match loaded {
                Loaded::Language(language) => {
                    device = language.model.device;
                    Version::Language(language)
                }
                Loaded::Program(version) => {
                    device = version.run_settings.device;
                    let store = self.store().map(|store| (store.clone(), router.versions.clone()));
                    router.open(device, || ProgramExecutor::new(name.to_owned(), metrics.clone(), store));
                    served.insert(number, Arc::downgrade(&version));
                    Version::Program(version, router.clone())
                }
            };
            version.statistics().export_to(self.metrics.versions.of(name, number));
            versions.insert(number, version);
        }
        *router.versions.lock() = served;
        self.replace(
            name,
            ModelState::Ready(Arc::new(Model { name: name.to_owned(), versions, device, metrics })),
        );
    }

    /// Ends the server if the device is poisoned after a load, as it would after a step.
    fn check_device(&self, name: &str, device: Device, loaded: Result<Loaded>) -> Result<Loaded> {
        let Err(fault) = device.synchronize() else { return loaded };
        let message = format!("the device failed in the load of {}: {fault}", quoted(name));
        std::mem::forget(loaded);
        self.workers.of(device).fail(Fatal(message.clone()));
        Err(Error::Internal(message))
    }

    /// A lack of memory is temporary only if requests or sequences held some during the load. Otherwise the
    /// model is too large.
    fn classify_memory_error(&self, device: Device, load: impl FnOnce() -> Result<Loaded>) -> Result<Loaded> {
        let worker = self.workers.of(device);
        let (was_busy, steps_before) = (worker.holds_work(), worker.steps());
        load().map_err(|error| match error {
            Error::Unavailable(_) if was_busy || worker.holds_work() || worker.steps() != steps_before => {
                error.about("there may be room once live sequences have ended")
            }
            Error::Unavailable(message) => Error::TooLarge(message),
            other => other,
        })
    }

    /// Counts the other models that may still take memory on `device`. A loaded language model has all it needs.
    fn others_needing_memory(&self, name: &str, device: Device) -> usize {
        let needs_none = |entry: &ModelState| match entry {
            ModelState::Ready(model) => model.is_language() || model.device.kind() != device.kind(),
            _ => false,
        };
        self.entries.read().iter().filter(|&(other, entry)| other != name && !needs_none(entry)).count()
    }

    fn set_unless_ready(&self, name: &str, state: ModelState) {
        let mut entries = self.entries.write();
        if !matches!(entries.get(name), Some(ModelState::Ready(_))) {
            entries.insert(name.to_owned(), state);
        }
    }

    fn replace(&self, name: &str, entry: ModelState) {
        let old = self.entries.write().insert(name.to_owned(), entry);
        // Outside the lock, since freeing a model takes a while.
        drop(old);
    }
}
