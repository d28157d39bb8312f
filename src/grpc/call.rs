//! One request, from its arrival on the wire to its last event.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::time::{Sleep, sleep};

use tracing::Span;

use super::decode::{self, Envelope};
use super::proto::inference::{ModelInferRequest, ModelInferResponse};
use super::receive::Received;
use super::tap::{Tap, Track};
use super::text::TextCall;
use super::trace::{self, Trace};
use super::{classify, encode, wait};
use crate::api::{Delivery, Error, Event, Result, SequenceId, draw_seed, quoted};
use crate::memory::HostReservation;
use crate::registry::{Incoming, Registry};
use crate::worker::reply::Answers;

/// Dropping it cancels the request.
pub struct Call {
    pub envelope: Envelope,
    pub sequence: Option<SequenceId>,
    /// It is for a step program and has no `steps`, so a stream answers it in its turn among others like it.
    pub in_stream_order: bool,
    source: Source,
    /// The worker keeps this deadline too, but cannot while it is inside a step.
    queue_timeout: Option<Pin<Box<Sleep>>>,
    span: Span,
    track: Track,
}

enum Source {
    Program(Result<Answers>),
    Text(TextCall),
}

impl Call {
    /// Returns once the request has been queued, or has the refusal that will be its one event.
    pub async fn start(
        registry: &Arc<Registry>,
        Received { mut message, size, memory, lease: _lease }: Received<ModelInferRequest>,
        delivery: Delivery,
        trace: &Trace,
        tap: &Tap,
    ) -> Result<Box<Self>> {
        let (span, tap) = (trace.span(&message.model_name, &message.id), tap.clone());
        if let Some(language) = registry.find_language(&message.model_name, &message.model_version) {
            let registry = registry.clone();
            return wait::offload(size, move || {
                let draft = tap.copy(&mut message);
                let (envelope, call) = TextCall::start(&registry, language, message, delivery);
                drop(memory);
                Box::new(Self {
                    track: draft.record(call.seed),
                    envelope,
                    sequence: None,
                    in_stream_order: false,
                    source: Source::Text(call),
                    queue_timeout: None,
                    span,
                })
            })
            .await;
        }
        let in_stream_order = !message.parameters.contains_key("steps");
        let convert = move || (tap.copy(&mut message), decode::request(message, delivery), memory);
        let (draft, (envelope, mut incoming), memory) = wait::offload(size, convert).await?;
        let timeout = incoming.request.as_ref().ok().and_then(|request| request.timeout);
        // Drawn now, so that the recording has it even if no response ever carries it.
        let options = incoming.request.as_mut().ok().map(|request| &mut request.options);
        let beginning = options.filter(|options| incoming.sequence.is_none() || options.sequence_start);
        Ok(Box::new(Self {
            track: draft.record(beginning.map(|options| *options.seed.get_or_insert_with(draw_seed))),
            sequence: incoming.sequence.clone(),
            queue_timeout: timeout.map(|timeout| Box::pin(sleep(timeout))),
            source: Source::Program(submit(registry, &envelope.model, incoming, memory).await),
            in_stream_order,
            envelope,
            span,
        }))
    }

    pub fn held_bytes(&self) -> usize {
        let request_bytes = match &self.source {
            Source::Program(answers) => answers.as_ref().map_or(0, Answers::held_bytes),
            Source::Text(call) => call.held_bytes,
        };
        self.envelope.id.len() + self.envelope.model.len() + request_bytes
    }

    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let event = ready!(self.poll_worker(context))
            .and_then(|message| classify::check(message, &self.envelope.classes));
        match &event {
            Ok(message) if message.last => trace::succeeded(&self.span),
            Ok(_) => {}
            Err(error) => trace::failed(&self.span, error),
        }
        // tritonclient hands its caller the text of a stream's error, and nothing else.
        let id = &self.envelope.id;
        Poll::Ready(
            event.map_err(|error| {
                error.about_any((!id.is_empty()).then(|| format!("request {}", quoted(id))))
            }),
        )
    }

    /// An event of this call as it goes on the wire, and into the recording.
    pub fn respond(&mut self, event: Event) -> Result<ModelInferResponse> {
        let message = event.inspect_err(|error| self.track.end(|| error.clone().into()))?;
        let (position, last) = (message.position, message.last);
        self.track.stand(message.standing);
        let mut response = encode::response(&self.envelope, message);
        self.track.respond(&mut response, position, last);
        Ok(response)
    }

    fn poll_worker(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let answers = match &mut self.source {
            Source::Program(answers) => answers.as_mut().map_err(|error| error.clone())?,
            Source::Text(call) => return call.poll_event(context),
        };
        let event = answers.poll_next(context);
        if event.is_pending()
            && self.queue_timeout.take_if(|timer| timer.as_mut().poll(context).is_ready()).is_some()
            && answers.withdraw()
        {
            return Poll::Ready(Err(Error::timed_out().about_any(self.sequence.as_ref())));
        }
        event
    }
}

/// Checks a request for a step program and queues it, finding host memory for each stage before it is used.
async fn submit(
    registry: &Registry,
    model: &str,
    incoming: Incoming,
    memory: HostReservation,
) -> Result<Answers> {
    let timeout = incoming.request.as_ref().ok().and_then(|request| request.timeout);
    let start_by = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut unchecked = registry.find_program(model, incoming)?;
    let (sent_bytes, padded_bytes) = unchecked.input_bytes();
    if padded_bytes > 0
        && let Err(refusal) = wait::for_memory_by(&memory, sent_bytes + padded_bytes, start_by).await
    {
        unchecked.refuse(refusal);
    }
    let work_bytes = if memory.bytes() > 0 { sent_bytes + padded_bytes } else { 0 };
    let (checked, memory) = wait::offload(work_bytes, move || (unchecked.check(), memory)).await?;
    let checked = checked?;
    let reserved = wait::for_memory_by(&memory, checked.host_bytes(), start_by).await;
    checked.submit(registry, reserved.map(|()| memory))
}
