//! One job: sends it, follows its responses, and judges how it ended.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::task::coop::consume_budget;

use super::amend;
use super::compare::{self, Tolerance};
use super::count::Count;
use super::counterparts::Counterparts;
use super::job::{Expected, Job};
use super::lost_outputs;
use super::pace::Speed;
use super::server::Server;
use super::summary::{Measurements, RequestOutcome};
use crate::api::quoted;
use crate::wire::status::{Code, Status};
use crate::wire::{AnyResponse, encode};

/// With no pace to keep, a request that was cancelled before its first response gets at most this long.
const BRIEFLY: Duration = Duration::from_millis(20);

/// What all jobs share.
pub struct Player<'a> {
    pub server: &'a Server,
    pub began: Instant,
    pub speed: Speed,
    pub tolerance: Option<Tolerance>,
    pub keeps_responses: bool,
    /// Sequence number n runs under the id `first_id + n`.
    pub first_id: u64,
    pub measurements: RefCell<Measurements>,
}

pub struct Played {
    pub job: Job,
    pub outcome: RequestOutcome,
    /// Each with its time, if they are to be written.
    pub responses: Vec<(Duration, AnyResponse)>,
    /// How it ended, whether or not that is a failure of the replay. `Cancelled` if we cancelled it.
    pub status: Status,
    /// The first.
    pub difference: Option<String>,
    /// The server has gone, so this is no result.
    pub is_lost: bool,
}

impl Player<'_> {
    /// `scheduled` is `None` for a job with no time to keep.
    pub async fn play(&self, job: Job, scheduled: Option<Duration>) -> Played {
        let sent = self.began.elapsed();
        let outcome = RequestOutcome { scheduled: scheduled.unwrap_or(sent), sent, ..Default::default() };
        let mut played = Played {
            job,
            outcome,
            responses: Vec::new(),
            status: Status::ok(""),
            difference: None,
            is_lost: false,
        };
        let (mut count, mut received) = (Count::default(), 0);
        let unanswered = played.job.recorded.as_ref().filter(|recorded| recorded.count == 0);
        let patience = unanswered
            .and_then(|recorded| recorded.cancel_after)
            .map(|lasted| self.speed.scale(lasted).unwrap_or(lasted.min(BRIEFLY)));
        let follow = self.follow(&mut played, &mut count, &mut received);
        played.status = match patience {
            Some(patience) => tokio::time::timeout(patience, follow).await.unwrap_or_else(|_| cancelled()),
            None => follow.await,
        };
        played.outcome.ended = self.began.elapsed();
        match played.status.code() {
            Code::Ok => count.complete(),
            _ => played.is_lost = self.server.is_gone(&played.status).await,
        }
        let Count { steps, input_tokens, output_tokens, .. } = count;
        played.outcome = RequestOutcome { steps, input_tokens, output_tokens, ..played.outcome };
        self.judge(&mut played, received);
        played
    }

    async fn follow(&self, played: &mut Played, count: &mut Count, received: &mut usize) -> Status {
        let Played { job, outcome, responses, difference, .. } = played;
        let recorded = job.recorded.as_ref();
        let stop_at =
            recorded.filter(|recorded| recorded.cancel_after.is_some()).map(|recorded| recorded.count);
        let comparable = recorded.filter(|recorded| !matches!(recorded.expected, Expected::Unknown));
        let mut answer = self.server.send(amend::outgoing(job, self.first_id), job.delivery);
        let mut counterparts = Counterparts::new(comparable.map_or(&[], |recorded| &recorded.responses));
        let mut previous = None;
        while let Some(next) = answer.next().await {
            let mut response = match next {
                Ok(response) => response,
                Err(status) => return status,
            };
            let now = self.began.elapsed();
            outcome.first.get_or_insert(now);
            if let Some(previous) = previous.replace(now).filter(|_| job.is_counted()) {
                self.measurements.borrow_mut().gap(&job.model, now - previous);
            }
            count.add(job, &response);
            // A rollout drifts, so its largest difference may come long after its first.
            if outcome.largest_difference != Some(f64::INFINITY)
                && let Some(tolerance) = self.tolerance
                && let Some(recorded) = counterparts.next(&response)
                && let Some((words, size)) = match recorded {
                    Ok(recorded) => {
                        let as_then = lost_outputs::remove(job, &recorded, &response);
                        compare::difference(job, &recorded, as_then.as_ref().unwrap_or(&response), tolerance)
                    }
                    Err(error) => Some((error.to_string(), f64::INFINITY)),
                }
            {
                difference.get_or_insert(words);
                outcome.largest_difference = Some(size.max(outcome.largest_difference.unwrap_or(0.0)));
            }
            if let AnyResponse::Infer(response) = &mut response {
                job.added_outputs.iter().for_each(|name| response.remove_output(name));
            }
            responses.extend((self.keeps_responses && job.is_counted()).then_some((now, response)));
            *received += 1;
            if stop_at == Some(*received) {
                return cancelled();
            }
            // In this process, a rollout's next response may always be ready.
            consume_budget().await;
        }
        Status::ok("")
    }

    fn judge(&self, played: &mut Played, received: usize) {
        let Played { job, status, outcome, difference, is_lost, .. } = played;
        let (code, recorded) = (status.code(), job.recorded.as_ref());
        let is_failure = match recorded.map(|recorded| (&recorded.expected, recorded.count)) {
            _ if code == Code::Ok => false,
            _ if *is_lost => true,
            None | Some((Expected::Success, _)) => true,
            // Triton's streams give an error's text without its code.
            Some((Expected::Failure(was, _), _)) => code != *was && code != Code::Unknown,
            Some((Expected::Prefix, count)) => received < count,
            Some((Expected::Unknown, _)) => false,
        };
        if is_failure {
            // Without the request's own id, failures of one cause read alike.
            let message = status.message();
            let prefix = encode::error_subject(job.request.id()).map(|subject| subject + ": ");
            let cause = message.strip_prefix(&prefix.unwrap_or_default()).unwrap_or(message);
            outcome.failure = Some(format!("{code:?}: {cause}"));
        }
        if let Some(recorded) =
            recorded.filter(|_| self.tolerance.is_some() && !is_failure && difference.is_none())
        {
            let is_short = received < recorded.count || (recorded.has_all && received > recorded.count);
            *difference = match &recorded.expected {
                Expected::Failure(was, message) if code == Code::Ok => {
                    Some(format!("it succeeded, but was recorded failing with {was:?}: {}", quoted(message)))
                }
                Expected::Success | Expected::Failure(..) if is_short => {
                    Some(format!("recorded {} responses, got {received}", recorded.count))
                }
                _ => None,
            };
            outcome.largest_difference = difference.as_ref().map(|_| f64::INFINITY);
        }
    }
}

fn cancelled() -> Status {
    Status::cancelled("it was cancelled, as in the recording")
}
