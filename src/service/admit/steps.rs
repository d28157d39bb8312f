//! Admits a request for a step program.

use std::sync::Arc;
use std::time::Instant;

use crate::api::{Error, Request, Result, SequenceId, quoted};
use crate::memory::HostReservation;
use crate::program::{self, Submission};
use crate::registry::{Model, Registry, Route, Router, ServerState, Version};
use crate::service::{ClientConnection, wait};
use crate::wire::decode::InferRequest;
use crate::worker::reply::ReplyReceiver;
use crate::worker::{Permit, QueueBudget};

/// Where a request for a step program is going.
pub struct Destination {
    pub model: Arc<Model>,
    pub version: Arc<program::Version>,
    router: Arc<Router>,
    /// The version that the request names, if any.
    pinned: Option<u64>,
    pub sequence: Option<SequenceId>,
    /// Taken before the request can be admitted, so that a drain never sends its connection away from a new sequence.
    route: Option<Arc<Route>>,
}

impl Destination {
    pub fn find(
        registry: &Registry,
        model: &str,
        decoded: InferRequest,
        client: Option<&ClientConnection>,
    ) -> Result<(Self, Result<Request>)> {
        let InferRequest { version, sequence, request } = decoded;
        let model = registry.model(model).map_err(|error| error.about_any(sequence.as_ref()))?;
        let pinned = version.parse().ok();
        let continues = request.as_ref().is_ok_and(|Request { options, .. }| {
            sequence.is_some() && !options.sequence_start || options.from_sequence.is_some()
        });
        let found = match model.version(&version) {
            // A reload may have dropped the version that a live sequence began on, and still holds.
            Err(Error::NotFound(_)) if continues && pinned.is_some() => model.version(""),
            found => found,
        };
        let Version::Program(version, router) = found?.clone() else {
            // The caller found no language model here a moment ago.
            return Err(Error::Unavailable(format!("model {} was loading", quoted(&model.name))));
        };
        let count = client.map(|client| &client.sequences);
        let route = sequence.as_ref().map(|id| router.route(id, &version, count));
        Ok((Self { model, version, router, pinned, sequence, route }, request))
    }

    /// The one that it runs on. For a live sequence, that may be older than the one that it was checked against.
    pub fn version_number(&self) -> u64 {
        self.route.as_ref().map_or(self.version.number, |route| route.version())
    }

    /// Checks the request against the manifest and queues it, growing `memory` for each stage before it is used.
    pub async fn admit(
        &self,
        registry: &Registry,
        mut request: Result<Request>,
        (memory, copies): (HostReservation, Option<Permit>),
        start_by: Option<Instant>,
    ) -> Result<ReplyReceiver> {
        let (sent_bytes, padded_bytes) = request.as_ref().map_or((0, 0), |request| self.input_bytes(request));
        let mut input_bytes = sent_bytes + padded_bytes;
        if padded_bytes > 0
            && let Err(refusal) = wait::for_memory_by(&memory, input_bytes, start_by).await
        {
            (request, input_bytes) = (Err(refusal), 0);
        }
        let work_bytes = if memory.bytes() > 0 { input_bytes } else { 0 };
        let (version, pinned, sequence) = (self.version.clone(), self.pinned, self.sequence.clone());
        let check = move || (Submission::new(version, pinned, sequence, request), memory);
        let (submission, memory) = wait::offload(work_bytes, check).await?;
        let submission = submission?;

        let held_bytes = submission.held_bytes();
        let reserved = wait::for_memory_by(&memory, QueueBudget::charge_for(held_bytes), start_by).await;
        if registry.state() == ServerState::Draining && submission.begins_sequence() {
            return Err(Error::draining());
        }
        drop(copies);
        match reserved.and_then(|()| registry.queue_budget.admit_in(memory, held_bytes, input_bytes)) {
            Ok(permit) => self.send(submission, permit),
            Err(refusal) => self.refuse(refusal, &registry.queue_budget),
        }
    }

    /// The bytes of its inputs, and of the padded copies that checking it would make.
    fn input_bytes(&self, request: &Request) -> (usize, usize) {
        request.inputs.iter().fold((0, 0), |(sent, padded), (name, tensor)| {
            let input = self.version.manifest.inputs().find(|input| input.signature.name == *name);
            let copy = input.and_then(|input| input.padded_bytes(tensor));
            // A larger copy is refused before it is made.
            let copy = copy.filter(|&bytes| bytes <= self.version.run_settings.max_message_bytes);
            (sent + tensor.data().len(), padded + copy.unwrap_or(0))
        })
    }

    fn send(&self, submission: Submission, permit: Permit) -> Result<ReplyReceiver> {
        self.router.submit(submission, self.route.clone(), &self.version, permit, self.model.metrics.wait())
    }

    /// Sends the refusal through the worker if the request has a sequence, so that this does not expire as idle.
    fn refuse(&self, refusal: Error, queue_budget: &QueueBudget) -> Result<ReplyReceiver> {
        let Some(permit) = self.sequence.as_ref().and_then(|_| queue_budget.admit_refusal().ok()) else {
            return Err(refusal);
        };
        let submission =
            Submission::new(self.version.clone(), self.pinned, self.sequence.clone(), Err(refusal));
        self.send(submission?, permit)
    }
}
