//! The life of a request, for every transport and kind of model, streamed or not.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, TryFutureExt, TryStreamExt, stream};
use tokio::task::coop::poll_proceed;
use tokio::time::{Sleep, sleep};
use tracing::Span;

use super::admit::{Decoded, ResponseSource};
use super::client::ClientConnection;
use super::log::LogEntry;
use super::read::Read;
use super::record::CallRecord;
use super::shared_memory::{SharedInputs, SharedOutputs, Written};
use super::{Service, wait};
use crate::api::{Delivery, Error, Reason, Result, SequenceId};
use crate::memory::HostReservation;
use crate::telemetry::traces::{self, ParentSpan};
use crate::wire::decode::Envelope;
use crate::wire::status::Status;
use crate::wire::{AnyRequest, AnyResponse, encode, shared_memory};
use crate::worker::Lease;
use crate::worker::reply::ReplyReceiver;

/// A message, and the memory that it takes.
pub struct Received<M = AnyRequest> {
    pub message: M,
    /// Before it was decoded.
    pub size: usize,
    /// A small message has none yet: it is queued or refused before the next is read.
    pub memory: HostReservation,
    /// The transport's room for a large message, which is kept until the request is queued or refused.
    pub lease: Option<Lease>,
}

/// What a transport knows of a request, beside its message.
pub struct Origin {
    pub delivery: Delivery,
    /// The caller's trace.
    pub parent: Option<ParentSpan>,
    /// In a recording, the number of the stream that it shares with other requests. Otherwise 0.
    pub stream: u64,
    pub client: Option<Arc<ClientConnection>>,
    /// When the transport will drop the call.
    pub deadline: Option<Instant>,
}

impl Origin {
    pub fn new(delivery: Delivery, parent: Option<ParentSpan>) -> Self {
        Self { delivery, parent, stream: 0, client: None, deadline: None }
    }
}

pub struct Response {
    pub message: AnyResponse,
    pub last: bool,
}

/// A request that has been admitted or refused. It ends once, with a last response or an error.
/// Dropping it earlier cancels it.
pub struct Call {
    pub(super) envelope: Envelope,
    /// It is for a step program and has no `steps`, so a stream answers it in its turn among others like it.
    pub(super) in_stream_order: bool,
    source: ResponseSource,
    /// The worker keeps this deadline too, but cannot while it is inside a step.
    queue_timeout: Option<Pin<Box<Sleep>>>,
    /// Boxed, since few requests have any.
    shared_outputs: Option<Box<SharedOutputs>>,
    writing: Option<BoxFuture<'static, Result<(Response, Written)>>>,
    span: Span,
    record: Option<CallRecord>,
    log: LogEntry,
}

impl Call {
    /// Traces, records and admits a request. A refusal is not returned: it is how the call ends.
    pub async fn start(service: &Arc<Service>, received: Received, origin: &Origin) -> Result<Box<Self>> {
        let Received { message, size, memory, lease: _lease } = received;
        let span = traces::request_span(message.model(), message.id(), origin.parent.as_ref());
        let mut log =
            LogEntry::new(&service.log, message.model(), message.id(), &span, origin.parent.as_ref());
        (log.client, log.deadline) = (origin.client.clone(), origin.deadline);
        let has_steps =
            matches!(&message, AnyRequest::Infer(infer) if infer.parameters.contains_key("steps"));
        let shared = match (&service.settings.regions, &message) {
            (Some(regions), AnyRequest::Infer(infer)) if shared_memory::is_used(infer) => Some(
                Box::pin(SharedInputs::reserve(regions, &service.registry, (infer, size), &memory)).await,
            ),
            _ => None,
        };
        let work_bytes = shared.iter().flatten().map(SharedInputs::work_bytes).fold(size, usize::max);
        let (owned, stream, delivery) = (service.clone(), origin.stream, origin.delivery);
        let read = move || (Read::new(&owned, message, shared, stream, delivery), memory);
        let (Read { copy, envelope, mut request, shared }, memory) = wait::offload(work_bytes, read).await?;
        let (shared_outputs, copies) = shared.unzip();
        if let Some(warning) = envelope.warnings.text() {
            service.warning_log.write(&envelope.model, warning);
        }
        let seed = request.fix_seed();
        log.sequence = request.sequence();
        Ok(Box::new(Self {
            record: copy.map(|copy| copy.record(seed)),
            in_stream_order: matches!(request, Decoded::Steps(_)) && !has_steps,
            queue_timeout: request.timeout().map(|timeout| Box::pin(sleep(timeout))),
            source: request
                .admit(&service.registry, &envelope.model, (memory, copies), &mut log)
                .await
                .unwrap_or_else(ResponseSource::Refused),
            shared_outputs: shared_outputs.filter(|outputs| !outputs.is_empty()).map(Box::new),
            writing: None,
            envelope,
            span,
            log,
        }))
    }

    pub(super) fn sequence(&self) -> Option<&SequenceId> {
        self.log.sequence.as_ref()
    }

    /// Those of a step program, once it has been queued.
    pub(super) fn answers(&self) -> Option<&ReplyReceiver> {
        if let ResponseSource::Steps(answers) = &self.source { Some(answers) } else { None }
    }

    /// Waits until a worker has the request, so that a transport can report a refusal before it begins an answer.
    pub async fn queued(&mut self) -> Result<()> {
        poll_fn(|context| self.poll_queued(context)).await.map_err(|error| self.fail(error))
    }

    /// Not to be called once the call has ended.
    pub fn poll_response(&mut self, context: &mut Context<'_>) -> Poll<Result<Response>> {
        let (mut response, written) = ready!(self.poll_written(context)).map_err(|error| self.fail(error))?;
        if let Some(record) = &mut self.record {
            response.message = record.add(response.message);
        }
        if let AnyResponse::Infer(response) = &mut response.message {
            written.refer(response);
        }
        self.log.responses += 1;
        if response.last {
            self.log.end(None);
            tracing::debug!(parent: &self.span, "request succeeded");
            self.end(|| Status::ok(""));
        }
        Poll::Ready(Ok(response))
    }

    pub fn responses(self: Box<Self>) -> impl Stream<Item = Result<AnyResponse>> + Unpin {
        self.flagged_responses().map_ok(|response| response.message)
    }

    /// Each says whether it is the last.
    pub fn flagged_responses(self: Box<Self>) -> impl Stream<Item = Result<Response>> + Unpin {
        let mut open = Some(self);
        stream::poll_fn(move |context| {
            let Some(call) = &mut open else { return Poll::Ready(None) };
            let response = ready!(call.poll_response(context));
            open.take_if(|_| is_end(&response));
            Poll::Ready(Some(response))
        })
    }

    pub(super) fn held_bytes(&self) -> usize {
        let request_bytes = match &self.source {
            ResponseSource::Refused(_) => 0,
            ResponseSource::Steps(answers) => answers.held_bytes(),
            ResponseSource::Tokenizing(_, held_bytes) => *held_bytes,
            ResponseSource::Text(pieces, _) => pieces.held_bytes(),
        };
        let Envelope { id, model, warnings, .. } = &self.envelope;
        id.len() + model.len() + warnings.text().map_or(0, str::len) + request_bytes
    }

    fn poll_queued(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let ResponseSource::Tokenizing(queue, _) = &mut self.source {
            self.source = ready!(queue.poll_unpin(context)).unwrap_or_else(ResponseSource::Refused);
        }
        match &self.source {
            ResponseSource::Refused(error) => Poll::Ready(Err(error.clone())),
            _ => Poll::Ready(Ok(())),
        }
    }

    /// The next response, once those of its outputs that go to shared memory are there.
    fn poll_written(&mut self, context: &mut Context<'_>) -> Poll<Result<(Response, Written)>> {
        if self.writing.is_none() {
            let response = ready!(self.poll_worker(context))?;
            let (Some(outputs), AnyResponse::Infer(infer)) = (&mut self.shared_outputs, &response.message)
            else {
                return Poll::Ready(Ok((response, Written::default())));
            };
            // Before the last response, the worker may have run further.
            let position = infer.integer("position").filter(|_| response.last);
            let subject = self.log.sequence.as_ref().map(|id| match position {
                Some(position) => format!("{id} at position {position}"),
                None => id.to_string(),
            });
            let written = outputs.write(infer).map_err(|error| error.about_any(subject));
            self.writing = Some(written.map_ok(|written| (response, written)).boxed());
        }
        let written = ready!(self.writing.as_mut().expect("it has just been set").poll_unpin(context));
        self.writing = None;
        Poll::Ready(written)
    }

    fn poll_worker(&mut self, context: &mut Context<'_>) -> Poll<Result<Response>> {
        ready!(self.poll_queued(context))?;
        let mut is_late = |context: &mut Context<'_>| {
            self.queue_timeout.take_if(|timer| timer.poll_unpin(context).is_ready()).is_some()
        };
        let is_withdrawn = match &mut self.source {
            ResponseSource::Steps(answers) => {
                if let Poll::Ready(message) = answers.poll_next(context) {
                    let message = message?;
                    if let Some(record) = &mut self.record {
                        (record.position, record.sequence_status) =
                            (message.position, message.sequence_status);
                    }
                    self.log.version = Some(message.version);
                    let last = message.last;
                    let message = AnyResponse::Infer(encode::response(&self.envelope, message));
                    return Poll::Ready(Ok(Response { message, last }));
                }
                is_late(context) && answers.withdraw()
            }
            ResponseSource::Text(pieces, encoder) => {
                while let Poll::Ready(piece) = pieces.poll_next(context)? {
                    let last = piece.last;
                    if let Some(message) = encoder.add(piece, &self.envelope) {
                        return Poll::Ready(Ok(Response { message, last }));
                    }
                    // Pieces may be ready faster than their logprobs are written out.
                    ready!(poll_proceed(context)).made_progress();
                }
                is_late(context) && pieces.withdraw()
            }
            ResponseSource::Refused(_) | ResponseSource::Tokenizing(..) => unreachable!("it has been queued"),
        };
        if is_withdrawn {
            return Poll::Ready(Err(Error::timed_out().about_any(self.sequence())));
        }
        Poll::Pending
    }

    /// Returns the error as the client should see it.
    fn fail(&mut self, error: Error) -> Error {
        tracing::debug!(parent: &self.span, %error, "request failed");
        traces::mark_failed(&self.span, &error);
        // The ignored parameter may be the cause, as when `sequence_start` is misspelt.
        let error = error.about_any(self.envelope.warnings.text());
        self.log.end(Some(&error));
        if let (Some(client), Some(Reason::Stopping)) = (&self.log.client, error.reason()) {
            client.turned_away.notify_one();
        }
        let error = error.about_any(encode::error_subject(&self.envelope.id));
        self.end(|| error.clone().into());
        error
    }

    fn end(&mut self, status: impl FnOnce() -> Status) {
        if let Some(record) = self.record.take() {
            record.end(status());
        }
    }
}

pub(super) fn is_end(response: &Result<Response>) -> bool {
    !response.as_ref().is_ok_and(|response| !response.last)
}
