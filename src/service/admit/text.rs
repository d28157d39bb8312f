//! Admits a request for a language model.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::grammar;
use crate::api::units::show_size;
use crate::api::{Error, Result};
use crate::llm::{GeneratedToken, LanguageModel, Prompt, TextRequest, TextSubmission};
use crate::memory::{HostBudget, HostReservation};
use crate::registry::{LanguageVersion, Registry, ServerState};
use crate::service::wait;
use crate::wire::text::{CallReader, Encoder, Form};
use crate::worker::reply::ReplyReceiver;

/// Tokenizing a prompt may take this much, however small `--max-queue` is.
const MIN_TOKENIZING_BYTES: usize = 128 << 20;

/// Tokenizing takes far more memory than its text, and takes cores from the worker.
static TOKENIZERS: Semaphore = Semaphore::const_new(4);

type Queued = (ReplyReceiver<GeneratedToken>, Encoder);

/// Charges the request against `--max-queue`. Returns that charge, and the work that tokenizes and queues it.
pub fn admit(
    registry: &Registry,
    language: LanguageVersion,
    (request, form): (TextRequest, Form),
    arrived: Instant,
    start_by: Option<Instant>,
) -> Result<(usize, impl Future<Output = Result<Queued>> + use<>)> {
    let held_bytes = language.model.check_and_size(&request)?;
    let allowed_bytes = allowed_tokenizing_bytes(registry);
    check_tokenizing(request.tokenizing_bytes(), allowed_bytes)?;
    if registry.state() == ServerState::Draining {
        return Err(Error::draining());
    }
    let (permit, host) = (registry.queue_budget.admit(held_bytes)?, registry.queue_budget.host().clone());
    Ok((permit.bytes(), async move {
        let calls = CallReader::of(&request.prompt);
        let waiting = language.model.metrics.wait();
        let submission =
            tokenize(language.model.clone(), request, (&host, allowed_bytes), arrived, start_by).await?;
        let submission = grammar::compile(language.model.clone(), submission, host.empty()).await?;
        // Only now are the sizes of the prompt and the grammar known.
        permit.cover_answer(submission.bytes())?;
        let encoder = Encoder::new(form, language.model.clone(), &submission).with_calls(calls);
        Ok((language.submit(submission, permit, waiting)?, encoder))
    }))
}

pub fn allowed_tokenizing_bytes(registry: &Registry) -> usize {
    registry.queue_budget.limit_bytes().max(MIN_TOKENIZING_BYTES)
}

pub fn check_tokenizing(bytes: usize, allowed_bytes: usize) -> Result<()> {
    if bytes <= allowed_bytes {
        return Ok(());
    }
    Err(Error::TooLarge(format!(
        "tokenizing the prompt would take about {}, and --max-queue allows {}",
        show_size(bytes),
        show_size(allowed_bytes)
    )))
}

async fn tokenize(
    model: Arc<LanguageModel>,
    mut request: TextRequest,
    (host, allowed_bytes): (&Arc<HostBudget>, usize),
    arrived: Instant,
    start_by: Option<Instant>,
) -> Result<TextSubmission> {
    if request.is_quick() {
        return model.prepare(request, arrived);
    }
    if matches!(request.prompt, Prompt::Chat(_)) {
        // Only its text shows how much memory the tokenizer needs.
        let model = model.clone();
        request = in_turn(request.tokenizing_bytes(), host.empty(), start_by, move || model.render(request))
            .await?;
        check_tokenizing(request.tokenizing_bytes(), allowed_bytes)?;
    }
    in_turn(request.tokenizing_bytes(), host.empty(), start_by, move || model.prepare(request, arrived)).await
}

/// Does `work` on a thread of its own, once there are `bytes` of memory for it.
pub async fn in_turn<T: Send + 'static>(
    bytes: usize,
    memory: HostReservation,
    start_by: Option<Instant>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let take_turn = async || TOKENIZERS.acquire().await.expect("it is never closed");
    let mut turn = take_turn().await;
    if memory.grow_to(bytes).is_err() {
        // Shorter prompts may have room meanwhile.
        drop(turn);
        let reserved = wait::for_memory_by(&memory, bytes, start_by).await;
        reserved.map_err(|error| error.about("tokenizing the prompt"))?;
        turn = take_turn().await;
    }
    // The turn and the memory go with the work, which a cancelled call cannot stop.
    let prepared = spawn_blocking(move || (work(), turn, memory).0).await;
    prepared.unwrap_or_else(|_| Err(Error::Internal("the tokenizer failed; see the server's log".into())))
}
