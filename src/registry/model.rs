//! A served model: its versions, and the way in to its executor.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Language;
use crate::api::{Error, Request, Result, SequenceId, invalid, quoted};
use crate::program::{self, Job, ProgramExecutor, Submission};
use crate::telemetry::{ModelMetrics, Statistics};
use crate::worker::reply::Answers;
use crate::worker::{Intake, Port};

/// Never changed: a reload makes a new one.
pub struct Model {
    pub name: String,
    /// Never empty.
    pub versions: BTreeMap<u64, Version>,
    pub metrics: Arc<ModelMetrics>,
}

pub enum Version {
    /// A step model's versions and reloads share one port, so that live sequences carry on.
    Program(Arc<program::Version>, Arc<Port<ProgramExecutor>>),
    Language(Language),
}

impl Version {
    pub fn number(&self) -> u64 {
        match self {
            Self::Program(version, _) => version.number,
            Self::Language(language) => language.model.number,
        }
    }

    pub fn statistics(&self) -> &Statistics {
        match self {
            Self::Program(version, _) => &version.statistics,
            Self::Language(language) => &language.model.statistics,
        }
    }

    pub(super) fn language(&self) -> Option<&Language> {
        if let Self::Language(language) = self { Some(language) } else { None }
    }

    pub(super) fn program_port(&self) -> Option<Arc<Port<ProgramExecutor>>> {
        if let Self::Program(_, port) = self { Some(port.clone()) } else { None }
    }
}

/// A request as it came off the wire. Even one that is malformed has a model, and may have a sequence.
pub struct Incoming {
    /// Empty for the newest.
    pub version: String,
    pub sequence: Option<SequenceId>,
    pub request: Result<Request>,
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

    /// Going by its newest version.
    pub(super) fn is_language(&self) -> bool {
        self.version("").is_ok_and(|version| version.language().is_some())
    }

    pub(super) fn submit(&self, incoming: Incoming, intake: &Arc<Intake>, draining: bool) -> Result<Answers> {
        let Incoming { version, sequence, request } = incoming;
        let pinned = version.parse().ok();
        let continues =
            sequence.is_some() && request.as_ref().is_ok_and(|request| !request.options.sequence_start);
        let found = match self.version(&version) {
            // A reload may have dropped the version that a live sequence began on, and still holds.
            Err(Error::NotFound(_)) if continues && pinned.is_some() => self.version(""),
            found => found,
        };
        let Version::Program(version, port) = found? else {
            // The caller found no language model here a moment ago.
            return Err(Error::Unavailable(format!("model {} was loading", quoted(&self.name))));
        };
        let queued =
            Submission::new(version.clone(), pinned, sequence.clone(), request).and_then(|submission| {
                if draining && submission.begins_sequence() {
                    return Err(Error::draining());
                }
                let permit = intake.admit(submission.held_bytes())?;
                port.submit(permit, self.metrics.wait(), |replier| Job { submission, replier })
            });
        queued.map_err(|error| {
            version.statistics.failed(Duration::ZERO);
            self.metrics.failed(&error);
            error.about_any(sequence.as_ref())
        })
    }
}
