//! Takes a request from its message to its worker's inbox: decodes it, checks it, and finds room for it.

mod grammar;
mod steps;
pub(super) mod text;

use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use steps::Destination;

use super::log::LogEntry;
use crate::api::{Delivery, Error, Result, SequenceId, draw_seed};
use crate::llm::{GeneratedToken, TextRequest};
use crate::memory::HostReservation;
use crate::registry::{LanguageVersion, Registry};
use crate::wire::AnyRequest;
use crate::wire::decode::{self, Envelope, InferRequest};
use crate::wire::text::{Encoder, Form, generate, inputs};
use crate::worker::Permit;
use crate::worker::reply::ReplyReceiver;

/// A request that has been read, and not yet checked against its model.
pub enum Decoded {
    Steps(InferRequest),
    Text(LanguageVersion, Result<(TextRequest, Form)>),
    NoModel(Error),
}

/// Where a request's responses come from.
pub enum ResponseSource {
    Refused(Error),
    Steps(ReplyReceiver),
    /// It holds so many bytes of the queue's budget, and is queued once it has been tokenized.
    Tokenizing(BoxFuture<'static, Result<ResponseSource>>, usize),
    Text(ReplyReceiver<GeneratedToken>, Encoder),
}

impl Decoded {
    /// It takes time in proportion to the message's size.
    pub fn new(registry: &Registry, message: AnyRequest, delivery: Delivery) -> (Envelope, Self) {
        match message {
            AnyRequest::Infer(message) => {
                let Some(language) = registry.find_language(&message.model_name, &message.model_version)
                else {
                    let (envelope, decoded) = decode::request(message, delivery);
                    return (envelope, Self::Steps(decoded));
                };
                let (envelope, request) = inputs::request(&language.model, message, delivery);
                let request = request.map(|(request, wanted)| (request, Form::Tensors(wanted)));
                (envelope, Self::Text(language, request))
            }
            AnyRequest::Generate(message) => {
                let found = registry.language(&message.model, &message.model_version);
                let decoded = found.map_or_else(Self::NoModel, |language| {
                    let request = generate::request(&language.model, message);
                    Self::Text(language, request.map(|request| (request, Form::Generate)))
                });
                (Envelope::default(), decoded)
            }
        }
    }

    /// Makes it fail as a malformed request does: counted, and in its turn in its sequence.
    pub fn refuse(&mut self, error: Error) {
        match self {
            Self::Steps(decoded) => decoded.request = Err(error),
            Self::Text(_, request) => *request = Err(error),
            Self::NoModel(_) => {}
        }
    }

    /// The seed of a request that begins a sequence. It is drawn now if there is none, so that a recording
    /// has it even if no response ever carries it. A branch has its source's.
    pub fn fix_seed(&mut self) -> Option<u64> {
        let seed = match self {
            Self::Steps(InferRequest { sequence, request: Ok(request), .. })
                if (sequence.is_none() || request.options.sequence_start)
                    && request.options.from_sequence.is_none() =>
            {
                &mut request.options.seed
            }
            Self::Text(_, Ok((request, _))) => &mut request.sampling.seed,
            _ => return None,
        };
        Some(*seed.get_or_insert_with(draw_seed))
    }

    pub fn sequence(&self) -> Option<SequenceId> {
        if let Self::Steps(decoded) = self { decoded.sequence.clone() } else { None }
    }

    pub fn timeout(&self) -> Option<Duration> {
        match self {
            Self::Steps(InferRequest { request: Ok(request), .. }) => request.timeout,
            Self::Text(_, Ok((request, _))) => request.timeout,
            _ => None,
        }
    }

    /// `memory` covers the message. `copies` counts its inputs from shared memory until it is charged itself.
    ///
    /// A refusal is counted here. Once a request is queued its executor counts it, since only that sees the end of
    /// one whose client has gone.
    pub(super) async fn admit(
        self,
        registry: &Registry,
        model: &str,
        (memory, copies): (HostReservation, Option<Permit>),
        log: &mut LogEntry,
    ) -> Result<ResponseSource> {
        let arrived = Instant::now();
        let start_by = self.timeout().and_then(|timeout| arrived.checked_add(timeout));
        match self {
            Self::Steps(decoded) => {
                let (to, request) = Destination::find(registry, model, decoded, log.client.as_deref())?;
                let queued = to.admit(registry, request, (memory, copies), start_by).await;
                (log.version, log.is_admitted) = (Some(to.version_number()), queued.is_ok());
                queued.map(ResponseSource::Steps).map_err(|error| {
                    to.model.metrics.count_request(&to.version.statistics, Err(&error), arrived.elapsed());
                    error.about_any(to.sequence)
                })
            }
            Self::Text(language, request) => {
                drop((memory, copies));
                let model = language.model.clone();
                log.model.clone_from(&model.name);
                log.version = Some(model.number);
                let count = move |error: &Error| {
                    model.metrics.count_request(&model.statistics, Err(error), arrived.elapsed())
                };
                let admitted =
                    request.and_then(|request| text::admit(registry, language, request, arrived, start_by));
                let (held_bytes, queue) = admitted.inspect_err(&count)?;
                log.is_admitted = true;
                let queue = queue.map_ok(|(tokens, encoder)| ResponseSource::Text(tokens, encoder));
                Ok(ResponseSource::Tokenizing(queue.inspect_err(count).boxed(), held_bytes))
            }
            Self::NoModel(error) => Err(error),
        }
    }
}
