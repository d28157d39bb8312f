//! What a replay measured: gathered in bounded memory, and told as text, JSON or a page of plots.

mod chart;
mod format;
mod page;
mod plain;
mod plots;
mod spread;
mod timeline;

use std::time::Duration;

use self::spread::Spread;
use self::timeline::Timeline;

/// A request that is sent this long after it was due has not kept the pace.
const LATE: Duration = Duration::from_millis(100);
const MAX_CAUSES: usize = 20;
const MAX_CAUSE_CHARS: usize = 400;

/// One finished request. Times count from the start of the replay.
#[derive(Debug, Clone, Default)]
pub struct Outcome {
    pub scheduled: Duration,
    pub sent: Duration,
    /// When its first step arrived.
    pub first: Option<Duration>,
    pub ended: Duration,
    pub steps: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The cause. Those that differ only in their numbers are counted together.
    pub failure: Option<String>,
    pub mismatched: bool,
}

/// A reading of the server. `steps` (batches run) and `rows` (in those batches) are running totals.
#[derive(Debug, Clone, Copy, Default)]
pub struct ServerSample {
    pub steps: u64,
    pub rows: u64,
    pub active_bytes: u64,
    pub reserved_bytes: u64,
}

impl ServerSample {
    fn batch_size(self) -> Option<f64> {
        (self.steps > 0).then(|| self.rows as f64 / self.steps as f64)
    }
}

/// What the outcomes cannot tell about a replay.
#[derive(Debug, Clone, Default)]
pub struct Run {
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

struct Cause {
    /// The message without its numbers.
    pattern: String,
    example: String,
    requests: u64,
}

#[derive(Default)]
pub struct Tally {
    requests: u64,
    failed: u64,
    mismatched: u64,
    late: u64,
    steps: u64,
    input_tokens: u64,
    output_tokens: u64,
    /// Of successful requests alone, since a quick refusal would flatter it.
    latency: Spread,
    first_step: Spread,
    between_steps: Spread,
    longest_delay: Duration,
    last_scheduled: Duration,
    last_ended: Duration,
    causes: Vec<Cause>,
    timeline: Timeline,
}

impl Tally {
    pub fn add(&mut self, outcome: &Outcome) {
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

    pub fn finish(mut self, mut run: Run) -> Summary {
        self.causes.sort_by_key(|cause| std::cmp::Reverse(cause.requests));
        let unlisted = self.failed - self.causes.iter().map(|cause| cause.requests).sum::<u64>();
        let mut errors: Vec<_> = self.causes.drain(..).map(|cause| (cause.example, cause.requests)).collect();
        errors.extend((unlisted > 0).then(|| ("other causes".to_owned(), unlisted)));

        let behind = run.speed.and_then(|_| self.sent_late().or_else(|| self.served_late()));
        let kept_pace = run.speed.map(|_| behind.is_none());
        run.notices.splice(..0, behind);
        run.elapsed = run.elapsed.max(self.last_ended);
        Summary { tally: self, run, errors, kept_pace }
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

    /// An open loop sends on time however far behind the server is, so that shows only as a backlog.
    fn served_late(&self) -> Option<String> {
        let (due, ended) = (self.last_scheduled, self.last_ended);
        let backlog = self.timeline.ended_after(due + LATE);
        // Long requests are also unfinished at the end, but they were no quicker at the start.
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

pub struct Summary {
    tally: Tally,
    run: Run,
    /// A message for each cause and its count of requests, the commonest first.
    errors: Vec<(String, u64)>,
    /// `None` when there was no pace to keep.
    kept_pace: Option<bool>,
}

impl Summary {
    /// No request failed or differed from its recording.
    fn passed(&self) -> bool {
        self.tally.failed == 0 && self.tally.mismatched == 0
    }

    /// Why the replay as a whole has failed, counting the results from before `--resume`.
    pub fn faults(&self) -> Option<String> {
        let Tally { requests, failed, mismatched, .. } = self.tally;
        match (self.passed(), self.run.earlier_faults) {
            (false, _) => {
                Some(format!("of {requests} requests, {failed} failed and {mismatched} mismatched"))
            }
            (true, 0) => None,
            (true, earlier) => {
                Some(format!("{earlier} of the results from before --resume failed or mismatched"))
            }
        }
    }

    fn per_second(&self, count: u64) -> f64 {
        if self.run.elapsed.is_zero() { 0.0 } else { count as f64 / self.run.elapsed.as_secs_f64() }
    }

    /// Failed requests are not throughput.
    fn requests_per_second(&self) -> f64 {
        self.per_second(self.tally.requests - self.tally.failed)
    }

    fn has_tokens(&self) -> bool {
        self.tally.input_tokens + self.tally.output_tokens > 0
    }

    /// Those worth showing, with their units. A language model's step is a token.
    fn rates(&self) -> impl Iterator<Item = (f64, &'static str)> {
        let Tally { requests, steps, output_tokens, .. } = self.tally;
        let steps = (steps > requests && steps != output_tokens).then(|| (self.per_second(steps), "steps/s"));
        let tokens = self.has_tokens().then(|| (self.per_second(output_tokens), "output tokens/s"));
        [Some((self.requests_per_second(), "requests/s")), steps, tokens].into_iter().flatten()
    }

    /// The mean batch size and the totals, if the server gave samples.
    fn server(&self) -> Option<(Option<f64>, ServerSample)> {
        self.tally.timeline.total().server.map(|total| (total.batch_size(), total))
    }

    /// Each with its key in JSON and its title.
    fn spreads(&self) -> [(&'static str, &'static str, &Spread); 3] {
        [
            ("latency_seconds", "latency", &self.tally.latency),
            ("first_step_seconds", "time to first step", &self.tally.first_step),
            ("between_steps_seconds", "time between steps", &self.tally.between_steps),
        ]
    }
}

#[cfg(test)]
mod tests;
