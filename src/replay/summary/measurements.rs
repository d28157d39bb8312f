//! What a replay has measured so far, in bounded memory.

use std::collections::BTreeMap;
use std::time::Duration;

use super::format;
use super::samples::{RequestOutcome, ServerSample};
use super::tally::Tally;
use super::timeline::Timeline;

/// A request that is sent this long after it was due has not kept the pace.
const LATE: Duration = Duration::from_millis(100);
/// Further models are counted together, since a file may name any number of them.
pub(super) const MAX_MODELS: usize = 50;
const OTHER_MODELS: &str = "(other models)";
pub(super) const MISMATCHES_KEPT: usize = 10;

pub struct Mismatch {
    /// Of the request's largest difference.
    pub size: f64,
    /// Among the results.
    pub place: u64,
    pub sentence: String,
}

#[derive(Default)]
pub struct ModelTally {
    pub tally: Tally,
    /// The largest first, and then in the order of the file.
    pub worst: Vec<Mismatch>,
}

#[derive(Default)]
pub struct Measurements {
    pub(super) total: Tally,
    models: BTreeMap<String, ModelTally>,
    late: u64,
    longest_delay: Duration,
    last_scheduled: Duration,
    pub(super) last_ended: Duration,
    pub(super) timeline: Timeline,
}

impl Measurements {
    pub fn add(&mut self, model: &str, outcome: &RequestOutcome) {
        self.total.add(outcome);
        self.of_model(model).tally.add(outcome);
        let delay = outcome.sent.saturating_sub(outcome.scheduled);
        self.late += u64::from(delay > LATE);
        self.longest_delay = self.longest_delay.max(delay);
        self.last_scheduled = self.last_scheduled.max(outcome.scheduled);
        self.last_ended = self.last_ended.max(outcome.ended);
        self.timeline.add(outcome);
    }

    /// The time between two steps of one request.
    pub fn gap(&mut self, model: &str, gap: Duration) {
        self.total.between_steps.add(gap);
        self.of_model(model).tally.between_steps.add(gap);
    }

    pub fn mismatch(&mut self, model: &str, mismatch: Mismatch) {
        let worst = &mut self.of_model(model).worst;
        worst.push(mismatch);
        worst.sort_by(|left, right| right.size.total_cmp(&left.size).then(left.place.cmp(&right.place)));
        worst.truncate(MISMATCHES_KEPT);
    }

    /// Samples come in order of time. The first is the baseline, so take one before any request.
    pub fn server(&mut self, at: Duration, sample: ServerSample) {
        self.timeline.server(at, sample);
    }

    pub fn has_model(&self, model: &str) -> bool {
        self.models.contains_key(model) || self.models.contains_key(OTHER_MODELS)
    }

    /// The one with the largest difference first, then by failures, then by name.
    pub(super) fn models(&self) -> Vec<(&str, &ModelTally)> {
        let mut models: Vec<_> = self.models.iter().map(|(name, model)| (name.as_str(), model)).collect();
        let size = |model: &ModelTally| model.worst.first().map_or(-1.0, |worst| worst.size);
        models.sort_by(|(_, left), (_, right)| {
            size(right).total_cmp(&size(left)).then(right.tally.failed.cmp(&left.tally.failed))
        });
        models
    }

    fn of_model(&mut self, model: &str) -> &mut ModelTally {
        let has_room = self.models.len() < MAX_MODELS || self.models.contains_key(model);
        self.models.entry(if has_room { model } else { OTHER_MODELS }.to_owned()).or_default()
    }

    /// A notice, if the replay or the server fell behind the recorded pace.
    pub(super) fn fell_behind(&self) -> Option<String> {
        self.sent_late().or_else(|| self.served_late())
    }

    fn sent_late(&self) -> Option<String> {
        (self.late * 100 > self.total.requests).then(|| {
            format!(
                "The replay could not keep the recorded pace: {} of {} requests were sent over {} late, by up \
                 to {}. Their latency includes the delay.",
                format::count(self.late),
                format::count(self.total.requests),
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
        let queued = self.total.latency.quantile(0.9) > 3.0 * self.total.latency.quantile(0.0);
        (backlog >= 10 && backlog * 5 > self.total.requests && queued).then(|| {
            format!(
                "The server could not keep the recorded pace: requests that were due within {} took {} to \
                 serve, and at least {} of {} were unfinished when the last was due.",
                format::seconds(due.as_secs_f64()),
                format::seconds(ended.as_secs_f64()),
                format::count(backlog),
                format::count(self.total.requests),
            )
        })
    }
}
