//! Turns one request's logits into tokens.

use std::mem;

use super::logprobs::{LogSoftmax, Logprob};
use super::penalties::Penalties;
use super::select::Candidate;
use super::{SamplingParams, draw, filter};
use crate::api::{Error, Result};
use crate::kernels::logits::{argmax, into_weights};
use crate::text::TokenMask;

/// Buffers that all samplers of a thread share. They carry nothing from one call to the next.
#[derive(Default)]
pub struct Scratch {
    raw_logits: Vec<f32>,
    candidates: Vec<Candidate>,
    block_sums: Vec<f32>,
}

impl Scratch {
    /// The log-probabilities of `token` and of the `top` likeliest. It overwrites `logits`.
    pub fn score(&mut self, logits: &mut [f32], token: u32, top: usize) -> Vec<Logprob> {
        filter::sanitize(logits);
        LogSoftmax::new(logits).report(token, top, &mut self.candidates)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

impl Finish {
    /// The `finish_reason` on the wire.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sample {
    pub token: u32,
    /// The chosen token first, then the rest of the top N. Empty unless `logprobs` is set.
    pub logprobs: Vec<Logprob>,
    /// `Stop` for an end-of-sequence or stop id, otherwise `Length` at `max_tokens`.
    pub finish: Option<Finish>,
}

/// All that it takes to choose one token from a row of logits, for a back end that does so on its device.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Draw {
    Greedy,
    /// The token that lies `fraction` of the way through the weights that the filters leave, in order of id.
    Random {
        temperature: f32,
        top_k: usize,
        top_p: f32,
        min_p: f32,
        fraction: f64,
    },
}

/// Called once for each new token, and kept across preemption.
pub struct Sampler {
    params: SamplingParams,
    seed: u64,
    eos_ids: Vec<u32>,
    penalties: Option<Penalties>,
    generated_tokens: usize,
    /// `None` unless it was asked for.
    cumulative_logprob: Option<f64>,
}

impl Sampler {
    /// `params` must be valid. `seed` is the one in `params`, or else one that the caller drew.
    pub fn new(params: &SamplingParams, seed: u64, prompt: &[u32], eos_ids: &[u32]) -> Self {
        Self {
            params: params.clone(),
            seed,
            eos_ids: eos_ids.to_vec(),
            penalties: Penalties::new(params, prompt),
            generated_tokens: 0,
            cumulative_logprob: params.logprobs.map(|_| 0.0),
        }
    }

    /// Turns on [`Self::cumulative_logprob`], which costs passes over the logits. `logprobs` implies it.
    pub fn with_cumulative_logprob(mut self, wanted: bool) -> Self {
        self.cumulative_logprob = self.cumulative_logprob.or(wanted.then_some(0.0));
        self
    }

    pub fn cumulative_logprob(&self) -> Option<f32> {
        self.cumulative_logprob.map(|sum| sum as f32)
    }

    #[cfg(any(test, fuzzing))]
    pub fn sample(&mut self, logits: &mut [f32], scratch: &mut Scratch) -> Result<Sample> {
        self.sample_among(None, logits, scratch)
    }

    /// Overwrites `logits`. NaN counts as minus infinity; it fails, changing nothing, when no token is left.
    pub fn sample_among(
        &mut self,
        mask: Option<&TokenMask>,
        logits: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<Sample> {
        if self.cumulative_logprob.is_some() {
            scratch.raw_logits.clear();
            scratch.raw_logits.extend_from_slice(logits);
            filter::sanitize(&mut scratch.raw_logits);
        }
        for (&token, bias) in &self.params.logit_bias {
            logits[token as usize] += bias;
        }
        if let Some(penalties) = &self.penalties {
            penalties.apply(logits);
        }
        if let Some(mask) = mask {
            mask.apply(logits);
        }
        self.put_off_the_end(logits, mask.is_some());
        let mut sample = self.accept_drawn(self.choose(logits, scratch).map(|token| token as u32))?;
        // Nothing may follow the end of a constrained text, whatever `ignore_eos` says.
        if mask.is_some() && self.eos_ids.contains(&sample.token) {
            sample.finish = Some(Finish::Stop);
        }
        if let Some(sum) = &mut self.cumulative_logprob {
            let log_softmax = LogSoftmax::new(&scratch.raw_logits);
            *sum += f64::from(log_softmax.logprob(sample.token));
            if let Some(count) = self.params.logprobs {
                sample.logprobs = log_softmax.report(sample.token, count, &mut scratch.candidates);
            }
        }
        Ok(sample)
    }

    /// How to choose the next token. `None` if that takes more than a [`Draw`] can say, or if the logits are reported.
    pub fn draw(&self) -> Option<Draw> {
        let SamplingParams { temperature, top_k, top_p, min_p, min_tokens, ignore_eos, .. } = self.params;
        let can_stop = !ignore_eos || !self.params.stop_token_ids.is_empty();
        let changes_logits = self.penalties.is_some()
            || !self.params.logit_bias.is_empty()
            || can_stop && self.generated_tokens < min_tokens;
        if changes_logits || self.cumulative_logprob.is_some() {
            return None;
        }
        let random = || Draw::Random { temperature, top_k, top_p, min_p, fraction: self.fraction() };
        Some(if self.is_greedy() { Draw::Greedy } else { random() })
    }

    /// Records what a draw gave, which is `None` if it found no token to choose.
    pub fn accept_drawn(&mut self, token: Option<u32>) -> Result<Sample> {
        token.map(|token| self.accept(token)).ok_or_else(|| {
            Error::Internal("no token can be chosen: every logit is NaN, minus infinity or masked".into())
        })
    }

    /// Records `token` as the next one.
    pub(super) fn accept(&mut self, token: u32) -> Sample {
        self.generated_tokens += 1;
        if let Some(penalties) = &mut self.penalties {
            penalties.record(token);
        }
        let is_eos = !self.params.ignore_eos && self.eos_ids.contains(&token);
        let finish = if is_eos || self.params.stop_token_ids.contains(&token) {
            Some(Finish::Stop)
        } else {
            (self.generated_tokens >= self.params.max_tokens).then_some(Finish::Length)
        };
        Sample { token, logprobs: Vec::new(), finish }
    }

    fn fraction(&self) -> f64 {
        draw::uniform(self.seed, self.generated_tokens as u64)
    }

    fn is_greedy(&self) -> bool {
        self.params.temperature == 0.0 || self.params.top_k == 1
    }

    /// Rules out the tokens that would end the text too early, unless a constraint allows no other.
    fn put_off_the_end(&self, logits: &mut [f32], is_constrained: bool) {
        let is_early = self.generated_tokens < self.params.min_tokens;
        let holds_eos = if self.params.ignore_eos { is_constrained } else { is_early };
        let ids = self
            .eos_ids
            .iter()
            .filter(|_| holds_eos)
            .chain(self.params.stop_token_ids.iter().filter(|_| is_early));
        let rule_out = |&id: &u32| Some((id, mem::replace(logits.get_mut(id as usize)?, f32::NEG_INFINITY)));
        let before: Vec<_> = ids.filter_map(rule_out).collect();
        if is_constrained && !before.is_empty() && !logits.iter().any(|&logit| logit > f32::NEG_INFINITY) {
            // Backwards, since an id may be listed twice.
            before.into_iter().rev().for_each(|(id, logit)| logits[id as usize] = logit);
        }
    }

    fn choose(&self, logits: &mut [f32], scratch: &mut Scratch) -> Option<usize> {
        if self.is_greedy() {
            return argmax(logits).filter(|&token| logits[token] > f32::NEG_INFINITY);
        }
        let SamplingParams { temperature, top_k, top_p, min_p, .. } = self.params;
        filter::sanitize(logits);
        if (1..logits.len()).contains(&top_k) {
            filter::top_k(logits, top_k, &mut scratch.candidates);
        }
        let total = into_weights(logits, temperature);
        let weights = logits;
        // The largest logit has weight 1, unless it was minus infinity.
        if total.is_nan() || total < 1.0 {
            return None;
        }
        // Top-p measures against the total before min-p, which goes first only to leave it less to look at.
        if min_p > 0.0 {
            filter::min_p(weights, min_p);
        }
        if top_p < 1.0 {
            filter::top_p(weights, top_p * total, &mut scratch.candidates);
        }
        draw::pick(weights, self.fraction(), &mut scratch.block_sums)
    }
}
