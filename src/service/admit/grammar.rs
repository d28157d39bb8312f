//! Compiles a request's constraint, where a slow one delays neither the model nor the tokenizing of other prompts.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};
use tokio::time::{timeout, timeout_at};

use crate::api::{Error, Result, invalid};
use crate::llm::{LanguageModel, TextSubmission, start_mask_threads};
use crate::memory::HostReservation;
use crate::service::wait;
use crate::sys::lower_thread_priority;

/// For the longest chain of rules that a grammar has room for. Only the part that is used becomes resident.
const STACK_BYTES: usize = 1 << 30;
/// About how many times its size a constraint takes in memory while it is compiled.
const EXPANSION: usize = 200;
/// For a turn, and again for the work. llguidance's own limits miss some regular expressions that take minutes.
const PATIENCE: Duration = Duration::from_secs(30);

/// Large constraints have turns of their own, so that a small one never waits for them.
const SMALL_BYTES: usize = 16 << 10;
static SMALL_TURNS: Semaphore = Semaphore::const_new(4);
static LARGE_TURNS: Semaphore = Semaphore::const_new(2);

/// A request without a constraint comes back at once.
pub async fn compile(
    model: Arc<LanguageModel>,
    submission: TextSubmission,
    memory: HostReservation,
) -> Result<TextSubmission> {
    let Some(bytes) = submission.constraint.as_ref().map(|constraint| constraint.bytes()) else {
        return Ok(submission);
    };
    let start_by = submission.start_by;
    let compiled = async move {
        let turns = if bytes <= SMALL_BYTES { &SMALL_TURNS } else { &LARGE_TURNS };
        let busy = |_| Error::Unavailable(format!("other constraints were being compiled for {PATIENCE:?}"));
        let turn = timeout(PATIENCE, turns.acquire()).await.map_err(busy)?.expect("it is never closed");
        wait::for_memory(&memory, bytes * EXPANSION)
            .await
            .map_err(|error| error.about("compiling the constraint"))?;
        // Not from the thread below, whose priority they would inherit.
        start_mask_threads()?;
        let (done, outcome) = oneshot::channel();
        // The turn and the memory go with the work, which a cancelled call cannot stop.
        let work = move || {
            lower_thread_priority();
            _ = done.send((model.constrain(submission), model, turn, memory).0);
        };
        let spawned = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES).spawn(work);
        spawned.map_err(|error| {
            Error::Unavailable(format!("cannot start a thread for the constraint: {error}"))
        })?;
        let failed = |_| Err(Error::Internal("compiling the constraint failed; see the server's log".into()));
        let slow = |_| invalid!("the constraint is too complex: it was not compiled within {PATIENCE:?}");
        timeout(PATIENCE, outcome).await.map_err(slow)?.unwrap_or_else(failed)
    };
    match start_by {
        Some(due) => timeout_at(due.into(), compiled).await.unwrap_or_else(|_| Err(Error::timed_out())),
        None => compiled.await,
    }
}
