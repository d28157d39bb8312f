//! A finished replay, and the figures that every form of its summary shares.

use std::time::Duration;

use super::format::{count, one_line, seconds};
use super::measurements::{MISMATCHES_KEPT, Measurements, Mismatch, ModelTally};
use super::tally::Tally;

pub(super) const MAX_NAME_CHARS: usize = 80;

/// What the outcomes cannot tell about a replay.
#[derive(Debug, Clone, Default)]
pub struct RunInfo {
    /// The file that was played.
    pub source: String,
    /// The server's address, or the model that ran in this process.
    pub target: String,
    /// `None` when requests were not paced: `--speed max`, or a file without times.
    pub speed: Option<f64>,
    pub verified: bool,
    pub elapsed: Duration,
    /// Failures and mismatches among the results from before `--resume`.
    pub earlier_faults: u64,
    /// Why it ended before the file did.
    pub stopped: Option<String>,
    /// Whatever else a reader of the summary must know, a sentence each.
    pub notices: Vec<String>,
}

pub struct Summary {
    pub(super) measured: Measurements,
    pub(super) run: RunInfo,
    /// `None` when there was no pace to keep.
    pub(super) kept_pace: Option<bool>,
}

impl Measurements {
    pub fn finish(self, mut run: RunInfo) -> Summary {
        let behind = run.speed.and_then(|_| self.fell_behind());
        let kept_pace = run.speed.map(|_| behind.is_none());
        // Models share the room evenly, so that one with large outputs hides no other.
        let differing: Vec<_> =
            self.models().into_iter().filter(|(_, model)| !model.worst.is_empty()).collect();
        let each = MISMATCHES_KEPT.div_ceil(differing.len().max(1));
        let worst = differing.iter().flat_map(|(_, model)| model.worst.iter().take(each));
        run.notices.splice(..0, behind.into_iter().chain(worst.map(Mismatch::notice)));
        run.elapsed = run.elapsed.max(self.last_ended);
        Summary { measured: self, run, kept_pace }
    }
}

impl Mismatch {
    pub(super) fn notice(&self) -> String {
        match self.size as f32 {
            f32::INFINITY => self.sentence.clone(),
            size => format!("{}. The request's largest difference is {size}", self.sentence),
        }
    }
}

impl Summary {
    /// No request failed or differed from its recording.
    pub(super) fn passed(&self) -> bool {
        self.measured.total.failed == 0 && self.measured.total.mismatched == 0
    }

    /// Why the replay as a whole has failed, counting the results from before `--resume`.
    pub fn faults(&self) -> Option<String> {
        let Tally { requests, failed, mismatched, .. } = self.measured.total;
        if !self.passed() {
            return Some(format!("of {requests} requests, {failed} failed and {mismatched} mismatched"));
        }
        let earlier = self.run.earlier_faults;
        (earlier > 0).then(|| format!("{earlier} of the results from before --resume failed or mismatched"))
    }

    pub(super) fn per_second(&self, count: u64) -> f64 {
        if self.run.elapsed.is_zero() { 0.0 } else { count as f64 / self.run.elapsed.as_secs_f64() }
    }

    /// Failed requests do not count.
    pub(super) fn requests_per_second(&self) -> f64 {
        self.per_second(self.measured.total.requests - self.measured.total.failed)
    }

    pub(super) fn has_tokens(&self) -> bool {
        self.measured.total.input_tokens + self.measured.total.output_tokens > 0
    }

    /// The rates worth showing, with their units. A language model's step is a token.
    pub(super) fn rates(&self) -> impl Iterator<Item = (f64, &'static str)> {
        let Tally { requests, steps, output_tokens, .. } = self.measured.total;
        let steps = (steps > requests && steps != output_tokens).then(|| (self.per_second(steps), "steps/s"));
        let tokens = self.has_tokens().then(|| (self.per_second(output_tokens), "output tokens/s"));
        [Some((self.requests_per_second(), "requests/s")), steps, tokens].into_iter().flatten()
    }

    /// For a replay of several models: a title for each column, and a row for each model.
    pub(super) fn model_table(&self) -> Option<(Vec<&'static str>, Vec<Vec<String>>)> {
        let mut titles = vec!["model", "requests", "failed", "steps", "p50 latency", "p99 latency"];
        titles.extend(["mismatched", "largest difference"].iter().filter(|_| self.run.verified));
        let row = |(name, ModelTally { tally, worst }): (&str, &ModelTally)| {
            let latency = |quantile| match tally.latency.count() {
                0 => "-".into(),
                _ => seconds(tally.latency.quantile(quantile)),
            };
            let largest = worst.first().map_or("-".into(), |worst| (worst.size as f32).to_string());
            let mut cells = vec![one_line(name, MAX_NAME_CHARS)];
            cells.extend([tally.requests, tally.failed, tally.steps].map(count));
            cells.extend([latency(0.5), latency(0.99), count(tally.mismatched), largest]);
            cells.truncate(titles.len());
            cells
        };
        let rows: Vec<_> = self.measured.models().into_iter().map(row).collect();
        (rows.len() > 1).then_some((titles, rows))
    }
}
