//! A served model: its versions, and the way in to its executor.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Language, Phase, Registry, Router};
use crate::api::{Error, Request, Result, SequenceId, invalid, quoted};
use crate::memory::HostReservation;
use crate::program::{self, Submission};
use crate::telemetry::{ModelMetrics, Statistics};
use crate::torch::Device;
use crate::worker::reply::Answers;
use crate::worker::{Intake, Permit};

/// Never changed: a reload makes a new one.
pub struct Model {
    pub name: String,
    /// Never empty.
    pub versions: BTreeMap<u64, Version>,
    /// Where its newest version runs.
    pub device: Device,
    pub metrics: Arc<ModelMetrics>,
}

pub enum Version {
    Program(Arc<program::Version>, Arc<Router>),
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

    pub(super) fn router(&self) -> Option<Arc<Router>> {
        if let Self::Program(_, router) = self { Some(router.clone()) } else { None }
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

    /// What its versions on `device` would free at once if it were replaced: those that no request or sequence holds.
    pub(super) fn unused_bytes(&self, device: Device) -> usize {
        let unused = self.versions.values().filter_map(|version| match version {
            Version::Program(version, _) => {
                (Arc::strong_count(version) == 1).then(|| (version.site.device, version.loaded_bytes()))
            }
            // Its executor has the other handle.
            Version::Language(Language { model, .. }) => {
                (Arc::strong_count(model) == 2).then(|| (model.device, model.loaded_bytes()))
            }
        });
        unused.filter(|(own, _)| own.kind() == device.kind()).map(|(_, bytes)| bytes).sum()
    }

    /// Going by its newest version.
    pub(super) fn is_language(&self) -> bool {
        self.version("").is_ok_and(|version| version.language().is_some())
    }
}

impl Registry {
    /// Finds the step program that a request is for.
    pub fn find_program(&self, model: &str, incoming: Incoming) -> Result<Unchecked> {
        let Incoming { version, sequence, request } = incoming;
        let model = self.model(model).map_err(|error| error.about_any(sequence.as_ref()))?;
        let pinned = version.parse().ok();
        let continues =
            sequence.is_some() && request.as_ref().is_ok_and(|request| !request.options.sequence_start);
        let found = match model.version(&version) {
            // A reload may have dropped the version that a live sequence began on, and still holds.
            Err(Error::NotFound(_)) if continues && pinned.is_some() => model.version(""),
            found => found,
        };
        let Version::Program(version, router) = found? else {
            // The caller found no language model here a moment ago.
            return Err(Error::Unavailable(format!("model {} was loading", quoted(&model.name))));
        };
        let (version, router) = (version.clone(), router.clone());
        Ok(Unchecked { target: Target { model, version, router, pinned, sequence }, request })
    }
}

/// Where a request for a step program is going.
struct Target {
    model: Arc<Model>,
    version: Arc<program::Version>,
    router: Arc<Router>,
    pinned: Option<u64>,
    sequence: Option<SequenceId>,
}

impl Target {
    fn submission(&self, request: Result<Request>) -> Result<Submission> {
        Submission::new(self.version.clone(), self.pinned, self.sequence.clone(), request)
    }

    fn send(&self, submission: Submission, permit: Permit) -> Result<Answers> {
        let (sequence, device) = (self.sequence.as_ref(), self.version.site.device);
        self.router.submit(submission, sequence, device, permit, self.model.metrics.wait())
    }

    /// A sequence whose client is being refused is not idle, so the worker is the one to give it the refusal.
    fn refuse(&self, refusal: Error, intake: &Intake) -> Result<Answers> {
        match self.sequence.as_ref().and_then(|_| intake.admit_refusal().ok()) {
            Some(permit) => self.send(self.submission(Err(refusal))?, permit),
            None => Err(refusal),
        }
    }

    /// Counts a request that never reached the worker.
    fn fail(&self, error: Error) -> Error {
        self.version.statistics.failed(Duration::ZERO);
        self.model.metrics.failed(&error);
        error.about_any(self.sequence.as_ref())
    }
}

pub struct Unchecked {
    target: Target,
    request: Result<Request>,
}

impl Unchecked {
    /// The bytes of its inputs, and of the padded copies that [`Self::check`] would make.
    pub fn input_bytes(&self) -> (usize, usize) {
        let (version, inputs) =
            (&self.target.version, self.request.iter().flat_map(|request| &request.inputs));
        inputs.fold((0, 0), |(sent, padded), (name, tensor)| {
            let input = version.manifest.inputs().find(|input| input.signature.name == *name);
            let copy = input.and_then(|input| input.padded_bytes(tensor));
            // A larger copy is refused before it is made.
            let copy = copy.filter(|&bytes| bytes <= version.site.max_message_bytes);
            (sent + tensor.data().len(), padded + copy.unwrap_or(0))
        })
    }

    pub fn refuse(&mut self, refusal: Error) {
        self.request = Err(refusal);
    }

    /// It takes time in proportion to [`Self::input_bytes`].
    pub fn check(self) -> Result<Checked> {
        let (sent_bytes, padded_bytes) = self.input_bytes();
        let Self { target, request } = self;
        let submission = target.submission(request).map_err(|error| target.fail(error))?;
        Ok(Checked { target, submission, input_bytes: sent_bytes + padded_bytes })
    }
}

pub struct Checked {
    target: Target,
    submission: Submission,
    input_bytes: usize,
}

impl Checked {
    /// What it needs of the host budget until it has been answered.
    pub fn host_bytes(&self) -> usize {
        Intake::charge_for(self.submission.held_bytes())
    }

    /// Queues it in the `memory` that was found for it, or refuses it.
    pub fn submit(self, registry: &Registry, memory: Result<HostReservation>) -> Result<Answers> {
        let (Self { target, submission, input_bytes }, intake) = (self, &registry.intake);
        if registry.phase() == Phase::Draining && submission.begins_sequence() {
            return Err(target.fail(Error::draining()));
        }
        let queued =
            match memory.and_then(|memory| intake.admit_in(memory, submission.held_bytes(), input_bytes)) {
                Ok(permit) => target.send(submission, permit),
                Err(refusal) => target.refuse(refusal, intake),
            };
        queued.map_err(|error| target.fail(error))
    }
}
