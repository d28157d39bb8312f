//! A served model and its versions.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::router::Router;
use crate::api::{Error, Result, SequenceId, invalid, quoted};
use crate::llm::{GeneratedToken, LanguageModel, TextExecutor, TextJob, TextSubmission};
use crate::program;
use crate::telemetry::{ModelMetrics, Statistics, WaitingGuard};
use crate::torch::Device;
use crate::worker::reply::ReplyReceiver;
use crate::worker::{ExecutorHandle, Permit};

/// Never changed: a reload makes a new one.
pub struct Model {
    pub name: String,
    /// Never empty.
    pub versions: BTreeMap<u64, Version>,
    /// Where its newest version runs.
    pub device: Device,
    pub metrics: Arc<ModelMetrics>,
}

#[derive(Clone)]
pub enum Version {
    Program(Arc<program::Version>, Arc<Router>),
    Language(LanguageVersion),
}

impl Version {
    pub fn number(&self) -> u64 {
        match self {
            Self::Program(version, _) => version.number,
            Self::Language(language) => language.model.number,
        }
    }

    /// Of the files that it was loaded from.
    pub fn fingerprint(&self) -> &str {
        match self {
            Self::Program(version, _) => &version.fingerprint,
            Self::Language(language) => &language.model.fingerprint,
        }
    }

    pub fn statistics(&self) -> &Statistics {
        match self {
            Self::Program(version, _) => &version.statistics,
            Self::Language(language) => &language.model.statistics,
        }
    }

    pub(super) fn language(&self) -> Option<&LanguageVersion> {
        if let Self::Language(language) = self { Some(language) } else { None }
    }

    fn router(&self) -> Option<Arc<Router>> {
        if let Self::Program(_, router) = self { Some(router.clone()) } else { None }
    }
}

/// One version of a language model, with its own executor. After a reload, that finishes its requests and ends.
#[derive(Clone)]
pub struct LanguageVersion {
    pub model: Arc<LanguageModel>,
    pub(super) executor: Arc<ExecutorHandle<TextExecutor>>,
}

impl LanguageVersion {
    pub fn submit(
        &self,
        submission: TextSubmission,
        permit: Permit,
        waiting: WaitingGuard,
    ) -> Result<ReplyReceiver<GeneratedToken>> {
        self.executor.submit(permit, waiting, |replier| TextJob { submission, replier })
    }
}

impl Model {
    /// The version that a client names, or the newest for an empty name.
    pub fn version(&self, name: &str) -> Result<&Version> {
        if name.is_empty() {
            return Ok(self.versions.values().next_back().expect("a model has a version"));
        }
        let number: i128 =
            name.parse().map_err(|_| invalid!("version: expected an integer, got {}", quoted(name)))?;
        u64::try_from(number).ok().and_then(|number| self.versions.get(&number)).ok_or_else(|| {
            let known: Vec<_> = self.versions.keys().collect();
            Error::NotFound(format!("model {} has no version {number}: it has {known:?}", quoted(&self.name)))
        })
    }

    /// Its client-driven sequences, on any version.
    pub fn live_sequences(&self) -> Vec<SequenceId> {
        self.router().map_or_else(Vec::new, |router| router.live_sequences())
    }

    pub(super) fn router(&self) -> Option<Arc<Router>> {
        self.versions.values().find_map(Version::router)
    }

    /// The bytes on `device` that replacing it would free at once: its versions that no request or sequence holds.
    pub(super) fn unused_bytes(&self, device: Device) -> usize {
        let unused = self.versions.values().filter_map(|version| match version {
            Version::Program(version, _) => (Arc::strong_count(version) == 1)
                .then(|| (version.run_settings.device, version.loaded_bytes())),
            // Its executor has the other handle.
            Version::Language(LanguageVersion { model, .. }) => {
                (Arc::strong_count(model) == 2).then(|| (model.device, model.loaded_bytes()))
            }
        });
        unused.filter(|(own, _)| own.kind() == device.kind()).map(|(_, bytes)| bytes).sum()
    }

    /// The newest version decides.
    pub(super) fn is_language(&self) -> bool {
        self.version("").is_ok_and(|version| version.language().is_some())
    }
}
