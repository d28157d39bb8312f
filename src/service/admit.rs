//! Takes a request from its message to its worker's inbox: decodes it, checks it, and finds room for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::wait;
use crate::api::{Delivery, Error, Result, SequenceId, draw_seed};
use crate::llm::{LanguageModel, Piece, Submission, TextRequest};
use crate::memory::HostReservation;
use crate::registry::{Incoming, Language, Registry};
use crate::wire::AnyRequest;
use crate::wire::decode::{self, Envelope};
use crate::wire::text::{self, Encoder, Form};
use crate::worker::reply::Answers;

/// Tokenizing takes far more memory than its text, and takes cores from the worker.
static TOKENIZERS: Semaphore = Semaphore::const_new(4);

/// A request that has been read, and not yet checked against its model.
pub enum Decoded {
    Steps(Incoming),
    Text(Language, Result<(TextRequest, Form)>),
    NoModel(Error),
}

/// Where a request's responses come from.
pub enum Source {
    Refused(Error),
    Steps(Answers),
    /// It holds so many bytes of the queue's budget, and is queued once it has been tokenized.
    Tokenizing(BoxFuture<'static, Result<Source>>, usize),
    Text(Answers<Piece>, Encoder),
}

impl Decoded {
    /// It takes time in proportion to the message's size.
    pub fn new(registry: &Registry, message: AnyRequest, delivery: Delivery) -> (Envelope, Self) {
        match message {
            AnyRequest::Infer(message) => {
                let Some(language) = registry.find_language(&message.model_name, &message.model_version)
                else {
                    let (envelope, incoming) = decode::request(message, delivery);
                    return (envelope, Self::Steps(incoming));
                };
                let (envelope, request) = text::inputs::request(&language.model, message, delivery);
                let request = request.map(|(request, wanted)| (request, Form::Tensors(wanted)));
                (envelope, Self::Text(language, request))
            }
            AnyRequest::Generate(message) => {
                let found = registry.language(&message.model, &message.model_version);
                let decoded = found.map_or_else(Self::NoModel, |language| {
                    let request = text::generate::request(&language.model, message);
                    Self::Text(language, request.map(|request| (request, Form::Generate)))
                });
                (Envelope::default(), decoded)
            }
        }
    }

    /// The seed of a request that begins a sequence. It is drawn now if there is none, so that a recording
    /// has it even if no response ever carries it.
    pub fn fix_seed(&mut self) -> Option<u64> {
        let seed = match self {
            Self::Steps(Incoming { sequence, request: Ok(request), .. })
                if sequence.is_none() || request.options.sequence_start =>
            {
                &mut request.options.seed
            }
            Self::Text(_, Ok((request, _))) => &mut request.sampling.seed,
            _ => return None,
        };
        Some(*seed.get_or_insert_with(draw_seed))
    }

    pub fn sequence(&self) -> Option<SequenceId> {
        if let Self::Steps(incoming) = self { incoming.sequence.clone() } else { None }
    }

    pub fn timeout(&self) -> Option<Duration> {
        match self {
            Self::Steps(Incoming { request: Ok(request), .. }) => request.timeout,
            Self::Text(_, Ok((request, _))) => request.timeout,
            _ => None,
        }
    }

    /// `memory` covers the message.
    pub async fn admit(self, registry: &Registry, model: &str, memory: HostReservation) -> Source {
        let start_by = self.timeout().and_then(|timeout| Instant::now().checked_add(timeout));
        let admitted = match self {
            Self::Steps(incoming) => steps(registry, model, incoming, memory, start_by).await,
            Self::Text(language, request) => {
                drop(memory);
                text(registry, language, request, start_by)
            }
            Self::NoModel(error) => Err(error),
        };
        admitted.unwrap_or_else(Source::Refused)
    }
}

/// Finds host memory for each stage before it is used.
async fn steps(
    registry: &Registry,
    model: &str,
    incoming: Incoming,
    memory: HostReservation,
    start_by: Option<Instant>,
) -> Result<Source> {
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
    checked.submit(registry, reserved.map(|()| memory)).map(Source::Steps)
}

fn text(
    registry: &Registry,
    language: Language,
    request: Result<(TextRequest, Form)>,
    start_by: Option<Instant>,
) -> Result<Source> {
    let (arrived, model) = (Instant::now(), language.model.clone());
    let count = move |error: &Error| model.count_failure(error, arrived.elapsed());
    let (request, form) = request.inspect_err(&count)?;
    let permit = registry.admit_text(&language, &request).inspect_err(&count)?;
    let (held_bytes, memory) = (permit.bytes(), registry.intake.host().empty());
    let queue = async move {
        let waiting = language.model.metrics.wait();
        let submission = tokenize(language.model.clone(), request, memory, arrived, start_by).await?;
        let encoder = Encoder::new(form, language.model.clone(), &submission);
        Ok(Source::Text(language.submit(submission, permit, waiting)?, encoder))
    };
    Ok(Source::Tokenizing(queue.map(|queued| queued.inspect_err(count)).boxed(), held_bytes))
}

async fn tokenize(
    model: Arc<LanguageModel>,
    request: TextRequest,
    memory: HostReservation,
    arrived: Instant,
    start_by: Option<Instant>,
) -> Result<Submission> {
    if request.is_quick() {
        return model.prepare(request, arrived);
    }
    let take_turn = async || TOKENIZERS.acquire().await.expect("it is never closed");
    let (mut turn, bytes) = (take_turn().await, request.tokenizing_bytes());
    if memory.grow_to(bytes).is_err() {
        // Shorter prompts may have room meanwhile.
        drop(turn);
        let reserved = wait::for_memory_by(&memory, bytes, start_by).await;
        reserved.map_err(|error| error.about("tokenizing the prompt"))?;
        turn = take_turn().await;
    }
    // The turn and the memory go with the work, which a cancelled call cannot stop.
    let prepared = spawn_blocking(move || (model.prepare(request, arrived), turn, memory).0).await;
    prepared.unwrap_or_else(|_| Err(Error::Internal("the tokenizer failed; see the server's log".into())))
}
