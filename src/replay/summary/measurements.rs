//! What a replay has measured so far, in bounded memory.

use std::time::Duration;

use super::distribution::Distribution;
use super::format;
use super::samples::{RequestOutcome, ServerSample};
use super::timeline::Timeline;

/// A request that is sent this long after it was due has not kept the pace.
const LATE: Duration = Duration::from_millis(100);
pub(super) const MAX_CAUSES: usize = 20;
const MAX_CAUSE_CHARS: usize = 400;

struct Cause {
    /// The message without its numbers.
    pattern: String,
    example: String,
    requests: u64,
}

#[derive(Default)]
pub struct Measurements {
    pub(super) requests: u64,
    pub(super) failed: u64,
    pub(super) mismatched: u64,
    late: u64,
    pub(super) steps: u64,
    pub(super) input_tokens: u64,
    pub(super) output_tokens: u64,
    /// Only of successful requests, since quick refusals would make it look better.
    pub(super) latency: Distribution,
    pub(super) first_step: Distribution,
    pub(super) between_steps: Distribution,
    longest_delay: Duration,
    last_scheduled: Duration,
    pub(super) last_ended: Duration,
    causes: Vec<Cause>,
    pub(super) timeline: Timeline,
}

impl Measurements {
    pub fn add(&mut self, outcome: &RequestOutcome) {
        let since_due = |time: Duration| time.saturating_sub(outcome.scheduled);
        self.requests += 1;
        self.mismatched += u64::from(outcome.mismatched);
        self.late += u64::from(since_due(outcome.sent) > LATE);
        self.steps += outcome.steps;
        self.input_tokens += outcome.input_tokens;
        self.output_tokens += outcome.output_tokens;
        self.longest_delay = self.longest_delay.max(since_due(outcome.sent));
        self.last_scheduled = self.last_scheduled.max(outcome.scheduled);
        self.last_ended = self.last_ended.max(outcome.ended);
        if let Some(first) = outcome.first {
            self.first_step.add(since_due(first));
        }
        match &outcome.failure {
            Some(cause) => self.fail(cause),
            None => self.latency.add(since_due(outcome.ended)),
        }
        self.timeline.add(outcome);
    }

    /// The time between two steps of one request.
    pub fn gap(&mut self, gap: Duration) {
        self.between_steps.add(gap);
    }

    /// Samples come in order of time. The first is the baseline, so take one before any request.
    pub fn server(&mut self, at: Duration, sample: ServerSample) {
        self.timeline.server(at, sample);
    }

    /// A message for each cause of failure and its count of requests, the commonest first.
    pub(super) fn errors(&self) -> Vec<(String, u64)> {
        let mut errors: Vec<_> =
            self.causes.iter().map(|cause| (cause.example.clone(), cause.requests)).collect();
        errors.sort_by_key(|&(_, requests)| std::cmp::Reverse(requests));
        let unlisted = self.failed - self.causes.iter().map(|cause| cause.requests).sum::<u64>();
        errors.extend((unlisted > 0).then(|| ("other causes".to_owned(), unlisted)));
        errors
    }

    /// A notice, if the replay or the server fell behind the recorded pace.
    pub(super) fn fell_behind(&self) -> Option<String> {
        self.sent_late().or_else(|| self.served_late())
    }

    fn fail(&mut self, message: &str) {
        self.failed += 1;
        let example = format::one_line(message, MAX_CAUSE_CHARS);
        let pattern: String = example.chars().filter(|character| !character.is_ascii_digit()).collect();
        if let Some(cause) = self.causes.iter_mut().find(|cause| cause.pattern == pattern) {
            cause.requests += 1;
        } else if self.causes.len() < MAX_CAUSES {
            self.causes.push(Cause { pattern, example, requests: 1 });
        }
    }

    fn sent_late(&self) -> Option<String> {
        (self.late * 100 > self.requests).then(|| {
            format!(
                "The replay could not keep the recorded pace: {} of {} requests were sent over {} late, by up \
                 to {}. Their latency includes the delay.",
                format::count(self.late),
                format::count(self.requests),
                format::seconds(LATE.as_secs_f64()),
                format::seconds(self.longest_delay.as_secs_f64()),
            )
        })
    }

    /// Requests are sent on time however slow the server is, so a slow server shows only as a backlog.
    fn served_late(&self) -> Option<String> {
        let (due, ended) = (self.last_scheduled, self.last_ended);
        let backlog = self.timeline.ended_after(due + LATE);
        // Long requests leave a backlog too, but only a queue makes most of them much slower than the quickest.
        let queued = self.latency.quantile(0.9) > 3.0 * self.latency.quantile(0.0);
        (backlog >= 10 && backlog * 5 > self.requests && queued).then(|| {
            format!(
                "The server could not keep the recorded pace: requests that were due within {} took {} to \
                 serve, and at least {} of {} were unfinished when the last was due.",
                format::seconds(due.as_secs_f64()),
                format::seconds(ended.as_secs_f64()),
                format::count(backlog),
                format::count(self.requests),
            )
        })
    }
}
