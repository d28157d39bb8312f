//! One request as the executor holds it, and the tokens of its answer.

use std::mem;
use std::time::Instant;

use super::sampling::{Sample, Sampler, Scratch};
use super::{Finish, Logprob};
use crate::api::Result;
use crate::schedule::Rank;
use crate::telemetry::Timing;
use crate::text::TextStream;
use crate::worker::reply::{ReplyItem, ReplySender};

/// A request that is checked and tokenized, so that the worker need not.
pub struct TextSubmission {
    pub prompt: Vec<u32>,
    pub seed: u64,
    pub start_by: Option<Instant>,
    pub(super) arrived: Instant,
    pub(super) rank: Rank,
    pub(super) sampler: Sampler,
    pub(super) text: TextStream,
    /// What goes in front of the first token's text.
    pub(super) echo: String,
}

pub struct TextJob {
    pub submission: TextSubmission,
    pub replier: ReplySender<GeneratedToken>,
}

/// One new token.
#[derive(Debug)]
pub struct GeneratedToken {
    pub token: u32,
    /// The text that it made certain: whole characters that begin no stop string. It may be empty.
    pub text: String,
    /// The chosen token first. Empty unless the request set `logprobs`.
    pub logprobs: Vec<Logprob>,
    pub cumulative_logprob: Option<f32>,
    pub finish: Option<Finish>,
}

impl ReplyItem for GeneratedToken {
    fn is_last(&self) -> bool {
        self.finish.is_some()
    }

    fn bytes(&self) -> usize {
        self.text.len() + size_of_val(&self.logprobs[..])
    }
}

pub(super) struct Task {
    /// Without its prompt, which the scheduler has.
    pub submission: TextSubmission,
    pub replier: ReplySender<GeneratedToken>,
    pub timing: Timing,
    pub first_step: Option<Instant>,
    pub last_token: Option<Instant>,
}

impl Task {
    pub fn new(TextJob { submission, replier }: TextJob) -> Self {
        Self { submission, replier, timing: Timing::default(), first_step: None, last_token: None }
    }

    /// Text is made here, on the worker, because a stop string decides whether there is another step.
    pub fn next_token(&mut self, logits: &mut [f32], scratch: &mut Scratch) -> Result<GeneratedToken> {
        let TextSubmission { sampler, text: stream, echo, .. } = &mut self.submission;
        let Sample { token, logprobs, mut finish } = sampler.sample(logits, scratch)?;
        let mut text = mem::take(echo);
        if finish == Some(Finish::Stop) {
            stream.push_stop_token(token, &mut text);
        } else if stream.push(token, &mut text) {
            finish = Some(Finish::Stop);
        }
        if finish.is_some() {
            stream.finish(&mut text);
        }
        Ok(GeneratedToken { token, text, logprobs, cumulative_logprob: sampler.cumulative_logprob(), finish })
    }
}
