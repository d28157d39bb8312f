//! A finished replay, and the figures that every form of its summary shares.

use std::time::Duration;

use super::distribution::Distribution;
use super::measurements::Measurements;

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
        run.notices.splice(..0, behind);
        run.elapsed = run.elapsed.max(self.last_ended);
        Summary { measured: self, run, kept_pace }
    }
}

impl Summary {
    /// No request failed or differed from its recording.
    pub(super) fn passed(&self) -> bool {
        self.measured.failed == 0 && self.measured.mismatched == 0
    }

    /// Why the replay as a whole has failed, counting the results from before `--resume`.
    pub fn faults(&self) -> Option<String> {
        let Measurements { requests, failed, mismatched, .. } = self.measured;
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
        self.per_second(self.measured.requests - self.measured.failed)
    }

    pub(super) fn has_tokens(&self) -> bool {
        self.measured.input_tokens + self.measured.output_tokens > 0
    }

    /// The rates worth showing, with their units. A language model's step is a token.
    pub(super) fn rates(&self) -> impl Iterator<Item = (f64, &'static str)> {
        let Measurements { requests, steps, output_tokens, .. } = self.measured;
        let steps = (steps > requests && steps != output_tokens).then(|| (self.per_second(steps), "steps/s"));
        let tokens = self.has_tokens().then(|| (self.per_second(output_tokens), "output tokens/s"));
        [Some((self.requests_per_second(), "requests/s")), steps, tokens].into_iter().flatten()
    }

    /// Each with its key in JSON and its title.
    pub(super) fn distributions(&self) -> [(&'static str, &'static str, &Distribution); 3] {
        [
            ("latency_seconds", "latency", &self.measured.latency),
            ("first_step_seconds", "time to first step", &self.measured.first_step),
            ("between_steps_seconds", "time between steps", &self.measured.between_steps),
        ]
    }
}
