//! The counts and times of a group of requests: a whole replay's, or one model's.

use super::distribution::Distribution;
use super::format;
use super::samples::RequestOutcome;

pub(super) const MAX_CAUSES: usize = 20;
const MAX_CAUSE_CHARS: usize = 400;

struct Cause {
    /// The message without its numbers.
    pattern: String,
    example: String,
    requests: u64,
}

#[derive(Default)]
pub struct Tally {
    pub requests: u64,
    pub failed: u64,
    pub mismatched: u64,
    pub steps: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// Only of successful requests, since quick refusals would make it look better.
    pub latency: Distribution,
    first_step: Distribution,
    pub between_steps: Distribution,
    causes: Vec<Cause>,
}

impl Tally {
    pub fn add(&mut self, outcome: &RequestOutcome) {
        self.requests += 1;
        self.mismatched += u64::from(outcome.largest_difference.is_some());
        self.steps += outcome.steps;
        self.input_tokens += outcome.input_tokens;
        self.output_tokens += outcome.output_tokens;
        if let Some(first) = outcome.first {
            self.first_step.add(first.saturating_sub(outcome.scheduled));
        }
        match &outcome.failure {
            Some(cause) => self.fail(cause),
            None => self.latency.add(outcome.ended.saturating_sub(outcome.scheduled)),
        }
    }

    /// Each with its key in JSON and its title.
    pub fn distributions(&self) -> [(&'static str, &'static str, &Distribution); 3] {
        [
            ("latency_seconds", "latency", &self.latency),
            ("first_step_seconds", "time to first step", &self.first_step),
            ("between_steps_seconds", "time between steps", &self.between_steps),
        ]
    }

    /// A message for each cause of failure and its count of requests, the commonest first.
    pub fn errors(&self) -> Vec<(String, u64)> {
        let mut errors: Vec<_> =
            self.causes.iter().map(|cause| (cause.example.clone(), cause.requests)).collect();
        errors.sort_by_key(|&(_, requests)| std::cmp::Reverse(requests));
        let unlisted = self.failed - self.causes.iter().map(|cause| cause.requests).sum::<u64>();
        errors.extend((unlisted > 0).then(|| ("other causes".to_owned(), unlisted)));
        errors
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
}
