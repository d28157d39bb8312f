//! What a large request waits for before it is queued: host memory, and a thread to be checked on.

use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout_at};

use crate::api::{Delivery, Error, Result};
use crate::memory::HostReservation;

/// Work on fewer bytes takes a few milliseconds at most, and is done where the request arrived.
const OFFLOAD_BYTES: usize = 4 << 20;
pub const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// A rollout may hold its memory for hours, and the first in line holds up every other large request.
const PATIENCE: Duration = Duration::from_secs(10);

/// Grows a reservation to `bytes`. A large one waits in line if it must, while the line moves.
pub async fn for_memory(memory: &HostReservation, bytes: usize) -> Result<()> {
    match memory.grow_to(bytes) {
        Err(full @ Error::Unavailable(_)) => Box::pin(in_line(memory, bytes, 0, full)).await,
        outcome => outcome,
    }
}

/// As [`for_memory`], for a request whose `timeout` passes at `start_by`.
pub async fn for_memory_by(memory: &HostReservation, bytes: usize, start_by: Option<Instant>) -> Result<()> {
    let Some(start_by) = start_by else { return for_memory(memory, bytes).await };
    let in_time = Box::pin(timeout_at(start_by.into(), for_memory(memory, bytes))).await;
    in_time.unwrap_or_else(|_| Err(Error::timed_out()))
}

/// As [`for_memory`], but a stream goes on asking where that is refused at once, since a refusal ends all its requests.
pub async fn for_decoding(memory: &HostReservation, bytes: usize, delivery: Delivery) -> Result<()> {
    let began = Instant::now();
    loop {
        match for_memory(memory, bytes).await {
            Err(Error::Unavailable(_))
                if delivery == Delivery::Stream
                    && began.elapsed() < PATIENCE
                    && !memory.would_deadlock(bytes) =>
            {
                sleep(RETRY_INTERVAL).await
            }
            outcome => return outcome,
        }
    }
}

/// For a reservation that has just been refused with `full`.
pub async fn in_line(memory: &HostReservation, bytes: usize, spare_bytes: usize, full: Error) -> Result<()> {
    let ticket = memory.join_waiters(bytes).ok_or(full)?;
    loop {
        match memory.grow_with_ticket(bytes, spare_bytes, Some(&ticket)) {
            Err(Error::Unavailable(_)) if ticket.advanced().elapsed() < PATIENCE => {
                sleep(RETRY_INTERVAL).await
            }
            outcome => return outcome,
        }
    }
}

/// Does work that takes time in proportion to `bytes`, but not on a thread that answers probes if they are many.
///
/// The work must own its reservation, since it goes on if the call is cancelled.
pub async fn offload<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    if bytes < OFFLOAD_BYTES {
        return Ok(work());
    }
    let failed = |_| Error::Internal("checking the request failed; see the server's log".into());
    spawn_blocking(work).await.map_err(failed)
}
