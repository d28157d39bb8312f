//! Loads, reloads and unloads models.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::discover::{self, ModelSource, VersionFolder};
use super::model::{LanguageVersion, Model, Version};
use super::placement::place;
use super::rollout_memory::load_beside_rollouts;
use super::router::Router;
use super::state::{ModelState, Registry};
use crate::api::{Error, Result, quoted, unknown_name};
use crate::llm::VersionLoader;
use crate::program::{self, ProgramExecutor, RunSettings};
use crate::torch::Device;
use crate::worker::{Fatal, Worker};

impl Registry {
    /// Blocks until every model is warm, or one fails.
    pub fn load_all(&self) -> Result<()> {
        self.paths.models()?.iter().try_for_each(|(name, source)| self.load_from(name, source))
    }

    /// Loads the model's folder afresh, and blocks meanwhile. If that fails, the old versions go on serving.
    pub fn load(&self, name: &str) -> Result<()> {
        let models = self.paths.models()?;
        let unknown = || Error::NotFound(unknown_name("model", name, models.keys().map(String::as_str)));
        self.load_from(name, models.get(name).ok_or_else(unknown)?)
    }

    /// Accepted requests still finish. Idle sequences are lost.
    pub fn unload(&self, name: &str) -> Result<()> {
        let mut retryable = self.retryable.lock();
        if !self.entries.read().contains_key(name) {
            return self.model(name).map(drop);
        }
        retryable.remove(name);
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

    pub(super) fn load_from(&self, name: &str, source: &ModelSource) -> Result<()> {
        self.swap_in(name, source, &mut self.retryable.lock())
    }

    /// Repeats a load that lacked memory. Returns `None` if the model has been loaded or unloaded since.
    pub(super) fn retry_load(&self, name: &str, source: &ModelSource) -> Option<Result<()>> {
        let mut retryable = self.retryable.lock();
        retryable.contains(name).then(|| self.swap_in(name, source, &mut retryable))
    }

    fn swap_in(&self, name: &str, source: &ModelSource, retryable: &mut BTreeSet<String>) -> Result<()> {
        let loaders = self.workers.loaders();
        let serving = self.model(name).ok();
        if serving.is_none() {
            self.replace(name, ModelState::Loading);
        }
        let load = || self.load_versions(name, source, serving.as_deref());
        // `_loading` tells the workers of the load until the old versions have been freed.
        let (versions, _loading) = load_beside_rollouts(name, &loaders, serving.as_deref(), load);
        self.metrics.loaded(name, versions.as_ref().err());
        match versions {
            Err(Error::Unavailable(_)) => retryable.insert(name.to_owned()),
            _ => retryable.remove(name),
        };
        let (versions, device) = versions.inspect_err(|error| {
            if serving.is_none() {
                self.replace(name, ModelState::Unavailable(error.to_string()));
            }
        })?;
        let model = Model { name: name.to_owned(), versions, device, metrics: self.metrics.of_model(name) };
        drop(serving);
        self.replace(name, ModelState::Ready(Arc::new(model)));
        Ok(())
    }

    /// Returns the versions, and the device of the newest. They load on a temporary thread, so that the compute
    /// threads and buffers of the warm-up are freed when it ends.
    fn load_versions(
        &self,
        name: &str,
        source: &ModelSource,
        serving: Option<&Model>,
    ) -> Result<(BTreeMap<u64, Version>, Device)> {
        let load = || {
            let mut found = discover::versions(&source.folder()?)?;
            found.sort_by_key(|found| found.number);
            let router = serving.and_then(|model| model.versions.values().find_map(Version::router));
            let router = router.unwrap_or_else(|| Arc::new(Router::new(self.workers.clone())));
            let old = serving.iter().flat_map(|model| model.versions.values()).filter_map(Version::language);
            let mut loader = VersionLoader::replacing(old.map(|language| &*language.model));
            let (mut versions, mut newest_device) = (BTreeMap::new(), self.run_settings.device);
            let (devices, mut versions_to_size) = (self.workers.devices(), found.len());
            for found in &found {
                let version = place(name, found, &devices, self.text.backend, |device| {
                    newest_device = device;
                    let sharers = versions_to_size + self.others_needing_memory(name, device);
                    let load = || self.load_version(name, found, device, &router, &mut loader, sharers);
                    self.check_device(name, device, self.classify_memory_error(device, load))
                })?;
                versions_to_size -= usize::from(version.language().is_some());
                versions.insert(found.number, version);
            }
            Ok((versions, newest_device))
        };
        let loaded = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .name("loader".into())
                .stack_size(Worker::STACK_BYTES)
                .spawn_scoped(scope, load);
            thread.ok()?.join().ok()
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
        loader: &mut VersionLoader,
        sharers: usize,
    ) -> Result<Version> {
        let VersionFolder { number, manifest, folder } = found;
        if found.is_language_model() {
            let worker = self.workers.of(device);
            let trim = || {
                let (done, trimmed) = std::sync::mpsc::channel();
                worker.trim(move |_| _ = done.send(()));
                _ = trimmed.recv();
            };
            let (model, executor) =
                loader.load((name, *number), folder, (device, self.text), sharers, &self.metrics, trim)?;
            let executor = Arc::new(worker.install(executor));
            return Ok(Version::Language(LanguageVersion { model, executor }));
        }
        let run_settings = RunSettings { device, ..self.run_settings };
        let version = Arc::new(program::Version::load(name, *number, manifest, folder, run_settings)?);
        router.open(device, || ProgramExecutor::new(name.to_owned(), self.metrics.of_model(name)));
        Ok(Version::Program(version, router.clone()))
    }

    /// Ends the server if the device is poisoned after a load, as it would after a step.
    fn check_device(&self, name: &str, device: Device, loaded: Result<Version>) -> Result<Version> {
        let Err(fault) = device.synchronize() else { return loaded };
        let message = format!("the device failed in the load of {}: {fault}", quoted(name));
        std::mem::forget(loaded);
        self.workers.of(device).fail(Fatal(message.clone()));
        Err(Error::Internal(message))
    }

    /// A lack of memory is temporary only if requests or sequences held some during the load. Otherwise the
    /// model is too large.
    fn classify_memory_error(
        &self,
        device: Device,
        load: impl FnOnce() -> Result<Version>,
    ) -> Result<Version> {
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

    fn replace(&self, name: &str, entry: ModelState) {
        let old = self.entries.write().insert(name.to_owned(), entry);
        // Outside the lock, since freeing a model takes a while.
        drop(old);
    }
}
