//! One request as the executor holds it.

use std::time::Instant;

use super::choice::{Choice, GeneratedToken, PromptToken};
use crate::schedule::{AnswerKey, Rank};
use crate::telemetry::Timing;
use crate::text::Constraint;
use crate::worker::reply::ReplySender;

/// A request that is checked and tokenized, so that the worker need not.
pub struct TextSubmission {
    pub prompt: Vec<u32>,
    pub seed: u64,
    pub start_by: Option<Instant>,
    /// The host memory that it holds until it is answered, apart from its compiled grammar. Matchers add to it as they go.
    pub held_bytes: usize,
    /// It must go through [`LanguageModel::constrain`](super::LanguageModel::constrain) while this is set.
    pub constraint: Option<Constraint>,
    /// What is charged for the compiled grammar.
    pub(super) grammar_bytes: usize,
    pub(super) arrived: Instant,
    pub(super) rank: Rank,
    pub(super) choices: Vec<Choice>,
    /// How many of the likeliest tokens to report beside each of the prompt's.
    pub(super) prompt_logprobs: Option<usize>,
    /// What goes in front of the first token's text.
    pub(super) echo: String,
}

impl TextSubmission {
    pub fn choice_count(&self) -> usize {
        self.choices.len()
    }

    /// What to charge against `--max-queue`.
    pub fn bytes(&self) -> usize {
        self.held_bytes + self.grammar_bytes
    }
}

pub struct TextJob {
    pub submission: TextSubmission,
    pub replier: ReplySender<GeneratedToken>,
}

pub(super) struct Task {
    /// The scheduler has its prompt and its first choice, and gets the others once the prompt has been computed.
    pub submission: TextSubmission,
    pub replier: ReplySender<GeneratedToken>,
    /// Its choices in the scheduler.
    pub answers: Vec<AnswerKey>,
    /// So far, and until they are sent.
    pub prompt_logprobs: Vec<PromptToken>,
    pub timing: Timing,
    pub first_step: Option<Instant>,
    /// The number of the last step that `timing` counts, which several choices may have shared.
    pub timed_step: u64,
    pub has_tokens: bool,
}

impl Task {
    pub fn new(TextJob { submission, replier }: TextJob) -> Self {
        let (answers, prompt_logprobs, timing, first_step, timed_step, has_tokens) = Default::default();
        Self { submission, replier, answers, prompt_logprobs, timing, first_step, timed_step, has_tokens }
    }
}
