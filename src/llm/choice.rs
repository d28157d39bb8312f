//! One of a request's answers, and the tokens that it is made of.

use std::time::Instant;

use super::masks::Masks;
use super::model::Prediction;
use super::sampling::{Draw, Finish, Logprob, Sample, Sampler, Scratch};
use super::speculation::Guesser;
use crate::api::Result;
use crate::text::TextStream;
use crate::worker::Wakeup;
use crate::worker::reply::ReplyItem;

/// One new token.
#[derive(Debug)]
pub struct GeneratedToken {
    /// The choice that it belongs to, from 0.
    pub index: usize,
    pub token: u32,
    /// The text that it made certain: whole characters that begin no stop string. It may be empty.
    pub text: String,
    /// The chosen token first. Empty unless the request set `logprobs`.
    pub logprobs: Vec<Logprob>,
    pub cumulative_logprob: Option<f32>,
    /// Empty unless this is the first token of a request that set `prompt_logprobs`.
    pub prompt_logprobs: Vec<PromptToken>,
    /// Why its choice ends here.
    pub finish: Option<Finish>,
    /// Every choice has now ended.
    pub last: bool,
}

#[derive(Debug)]
pub struct PromptToken {
    pub token: u32,
    /// This token first. Empty for the prompt's first token, which nothing predicts.
    pub logprobs: Vec<Logprob>,
}

impl ReplyItem for GeneratedToken {
    fn is_last(&self) -> bool {
        self.last
    }

    fn bytes(&self) -> usize {
        let prompt =
            self.prompt_logprobs.iter().map(|entry| size_of_val(entry) + size_of_val(&entry.logprobs[..]));
        self.text.len() + size_of_val(&self.logprobs[..]) + prompt.sum::<usize>()
    }
}

pub(super) struct Choice {
    index: usize,
    sampler: Sampler,
    text: TextStream,
    pub masks: Option<Masks>,
    /// As its last mask reported them.
    pub grammar_bytes: usize,
    pub last_token: Option<Instant>,
    /// `None` if it doesn't speculate.
    pub guesser: Option<Guesser>,
    /// Right guesses of its last step that have yet to be sent.
    pub unsent_guesses: u32,
}

impl Choice {
    pub fn new(index: usize, sampler: Sampler, text: TextStream, guesser: Option<Guesser>) -> Self {
        Self {
            index,
            sampler,
            text,
            masks: None,
            grammar_bytes: 0,
            last_token: None,
            guesser,
            unsent_guesses: 0,
        }
    }

    /// False while its mask is being computed. `wakeup` says when that is over.
    pub fn can_sample(&self, wakeup: &Wakeup) -> bool {
        self.masks.as_ref().is_none_or(|masks| masks.is_ready(wakeup))
    }

    /// `None` if its next token must be sampled on the host.
    pub fn draw(&self) -> Option<Draw> {
        self.sampler.draw().filter(|_| self.masks.is_none())
    }

    /// Text is made here, on the worker, because a stop string decides whether there is another step.
    pub fn next_token(&mut self, prediction: Prediction, scratch: &mut Scratch) -> Result<GeneratedToken> {
        let mask = self.masks.as_ref().map(Masks::take).transpose()?;
        let Sample { token, logprobs, mut finish } = match prediction {
            Prediction::Logits(logits) => self.sampler.sample_among(mask.as_ref(), logits, scratch)?,
            Prediction::Token(token) => self.sampler.accept_drawn(token)?,
        };
        self.grammar_bytes = mask.map_or(0, |mask| mask.grammar_bytes);
        let mut text = String::new();
        if finish == Some(Finish::Stop) {
            self.text.push_stop_token(token, &mut text);
        } else if self.text.push(token, &mut text) {
            finish = Some(Finish::Stop);
        }
        if finish.is_some() {
            self.text.finish(&mut text);
        }
        Ok(GeneratedToken {
            index: self.index,
            token,
            text,
            logprobs,
            cumulative_logprob: self.sampler.cumulative_logprob(),
            prompt_logprobs: Vec::new(),
            finish,
            last: false,
        })
    }
}
