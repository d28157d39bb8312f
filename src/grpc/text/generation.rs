//! One request for text, from its admission to its last piece.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout_at;

use crate::api::{Error, Result};
use crate::grpc::wait;
use crate::llm::{LanguageModel, Piece, Submission, TextRequest};
use crate::memory::HostReservation;
use crate::registry::{Language, Registry};
use crate::worker::Permit;
use crate::worker::reply::Answers;

/// Tokenizing takes far more memory than its text, and takes cores from the worker.
static TOKENIZERS: Semaphore = Semaphore::const_new(4);

/// A request that counts against `--max-queue`, and has yet to be tokenized.
pub struct Admitted {
    language: Language,
    request: TextRequest,
    permit: Permit,
    /// Empty until its turn to be tokenized.
    tokenizing: HostReservation,
    arrived: Instant,
}

impl Admitted {
    pub fn new(registry: &Registry, language: Language, request: Result<TextRequest>) -> Result<Self> {
        let arrived = Instant::now();
        let admitted = request.and_then(|request| Ok((registry.admit_text(&language, &request)?, request)));
        let (permit, request) =
            admitted.inspect_err(|error| language.model.count_failure(error, arrived.elapsed()))?;
        Ok(Self { language, request, permit, tokenizing: registry.intake.host().empty(), arrived })
    }

    pub fn held_bytes(&self) -> usize {
        self.permit.bytes()
    }

    pub async fn start(self) -> Result<Generation> {
        let Self { language, request, permit, tokenizing, arrived } = self;
        let waiting = language.model.metrics.wait();
        let started =
            prepare(language.model.clone(), request, tokenizing, arrived).await.and_then(|submission| {
                let (seed, prompt_tokens, start_by) =
                    (submission.seed, submission.prompt.len(), submission.start_by);
                let pieces = language.submit(submission, permit, waiting)?;
                Ok(Generation {
                    model: language.model.clone(),
                    seed,
                    prompt_tokens,
                    generated_tokens: 0,
                    pieces,
                    start_by,
                })
            });
        started.inspect_err(|error| language.model.count_failure(error, arrived.elapsed()))
    }
}

async fn prepare(
    model: Arc<LanguageModel>,
    request: TextRequest,
    memory: HostReservation,
    arrived: Instant,
) -> Result<Submission> {
    if request.is_quick() {
        return model.prepare(request, arrived);
    }
    let take_turn = async || TOKENIZERS.acquire().await.expect("it is never closed");
    let (mut turn, bytes) = (take_turn().await, request.tokenizing_bytes());
    if memory.grow_to(bytes).is_err() {
        // Shorter prompts may have room meanwhile.
        drop(turn);
        let start_by = request.timeout.and_then(|timeout| arrived.checked_add(timeout));
        let reserved = wait::for_memory_by(&memory, bytes, start_by).await;
        reserved.map_err(|error| error.about("tokenizing the prompt"))?;
        turn = take_turn().await;
    }
    // The turn and the memory go with the work, which a cancelled call cannot stop.
    let prepared = spawn_blocking(move || (model.prepare(request, arrived), turn, memory).0).await;
    prepared.unwrap_or_else(|_| Err(Error::Internal("the tokenizer failed; see the server's log".into())))
}

/// Dropping it cancels the request.
pub struct Generation {
    pub model: Arc<LanguageModel>,
    pub seed: u64,
    pub prompt_tokens: usize,
    /// Those read so far.
    pub generated_tokens: usize,
    pieces: Answers<Piece>,
    /// The worker keeps this deadline too, but cannot while it is inside a step.
    start_by: Option<Instant>,
}

impl Generation {
    /// Not to be called after an error or the last piece.
    pub async fn next(&mut self) -> Result<Piece> {
        let mut in_time = None;
        if let Some(start_by) = self.start_by.take() {
            in_time = timeout_at(start_by.into(), self.receive()).await.ok();
            if in_time.is_none() && self.pieces.withdraw() {
                return Err(Error::timed_out());
            }
        }
        let piece = match in_time {
            Some(piece) => piece,
            None => self.receive().await,
        };
        self.generated_tokens += 1;
        piece
    }

    async fn receive(&mut self) -> Result<Piece> {
        poll_fn(|context| self.pieces.poll_next(context)).await
    }
}
