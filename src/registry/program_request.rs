//! Takes a request to a step program in three stages: find the model, check the request, and queue it.

use std::sync::Arc;
use std::time::Duration;

use super::model::{Model, Version};
use super::router::Router;
use super::state::{Phase, Registry};
use crate::api::{Error, Request, Result, SequenceId, quoted};
use crate::memory::HostReservation;
use crate::program::{self, Submission};
use crate::worker::reply::Answers;
use crate::worker::{Intake, Permit};

/// A decoded request. Its version and sequence are known even when the rest of it is malformed.
pub struct Incoming {
    /// Empty for the newest.
    pub version: String,
    pub sequence: Option<SequenceId>,
    pub request: Result<Request>,
}

impl Registry {
    /// Finds the step program that a request is for.
    pub fn find_program(&self, model: &str, incoming: Incoming) -> Result<UncheckedRequest> {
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
        Ok(UncheckedRequest {
            destination: Destination { model, version, router, pinned, sequence },
            request,
        })
    }
}

/// Where a request for a step program is going.
struct Destination {
    model: Arc<Model>,
    version: Arc<program::Version>,
    router: Arc<Router>,
    pinned: Option<u64>,
    sequence: Option<SequenceId>,
}

impl Destination {
    fn submission(&self, request: Result<Request>) -> Result<Submission> {
        Submission::new(self.version.clone(), self.pinned, self.sequence.clone(), request)
    }

    fn send(&self, submission: Submission, permit: Permit) -> Result<Answers> {
        let (sequence, device) = (self.sequence.as_ref(), self.version.site.device);
        self.router.submit(submission, sequence, device, permit, self.model.metrics.wait())
    }

    /// Sends the refusal through the worker if the request has a sequence, so that this does not expire as idle.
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

pub struct UncheckedRequest {
    destination: Destination,
    request: Result<Request>,
}

impl UncheckedRequest {
    /// The bytes of its inputs, and of the padded copies that [`Self::check`] would make.
    pub fn input_bytes(&self) -> (usize, usize) {
        let (version, inputs) =
            (&self.destination.version, self.request.iter().flat_map(|request| &request.inputs));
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

    /// Validates it against the manifest, which takes time in proportion to [`Self::input_bytes`].
    pub fn check(self) -> Result<CheckedRequest> {
        let (sent_bytes, padded_bytes) = self.input_bytes();
        let Self { destination, request } = self;
        let submission = destination.submission(request).map_err(|error| destination.fail(error))?;
        Ok(CheckedRequest { destination, submission, input_bytes: sent_bytes + padded_bytes })
    }
}

pub struct CheckedRequest {
    destination: Destination,
    submission: Submission,
    input_bytes: usize,
}

impl CheckedRequest {
    /// What it needs of the host budget until it has been answered.
    pub fn host_bytes(&self) -> usize {
        Intake::charge_for(self.submission.held_bytes())
    }

    /// Queues it, or refuses it. `memory` is the result of reserving [`Self::host_bytes`].
    pub fn submit(self, registry: &Registry, memory: Result<HostReservation>) -> Result<Answers> {
        let (Self { destination, submission, input_bytes }, intake) = (self, &registry.intake);
        if registry.phase() == Phase::Draining && submission.begins_sequence() {
            return Err(destination.fail(Error::draining()));
        }
        let queued =
            match memory.and_then(|memory| intake.admit_in(memory, submission.held_bytes(), input_bytes)) {
                Ok(permit) => destination.send(submission, permit),
                Err(refusal) => destination.refuse(refusal, intake),
            };
        queued.map_err(|error| destination.fail(error))
    }
}
