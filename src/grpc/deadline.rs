//! A call's gRPC deadline.

use std::task::Poll;
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::time::{Instant, sleep_until};
use tonic::Status;

pub fn exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline passed")
}

/// Fails the responses once the deadline has passed.
pub fn limit<T>(
    mut responses: impl Stream<Item = Result<T, Status>> + Unpin,
    deadline: Option<Instant>,
) -> impl Stream<Item = Result<T, Status>> + Unpin {
    let mut timer = deadline.map(|deadline| Box::pin(sleep_until(deadline)));
    stream::poll_fn(move |context| match timer.take_if(|timer| timer.poll_unpin(context).is_ready()) {
        Some(_) => Poll::Ready(Some(Err(exceeded()))),
        None => responses.poll_next_unpin(context),
    })
}

/// `timeout` is up to eight digits, and a unit.
pub fn after(timeout: &str) -> Option<Instant> {
    let (digits, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Instant::now().checked_add(unit.checked_mul(digits.parse().ok()?)?)
}
