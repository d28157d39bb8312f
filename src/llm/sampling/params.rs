//! What a request may say about sampling, and the limits on it.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::api::{Result, invalid};
use crate::text::TextOptions;

// Each of these costs the worker time at every token.
pub const MAX_LOGPROBS: usize = 100;
pub const MAX_PROMPT_LOGPROBS: usize = 20;
pub const MAX_CHOICES: usize = 128;
const MAX_BIASES: usize = 1024;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKEN_IDS: usize = 1024;

/// They apply in this order: `logit_bias`, penalties, any constraint, `min_tokens`, `temperature`, `top_k`, `top_p`, `min_p`.
#[derive(Debug, Clone, PartialEq)]
pub struct SamplingParams {
    pub max_tokens: usize,
    /// No stop token is chosen until this many tokens have been.
    pub min_tokens: usize,
    /// 0 is greedy.
    pub temperature: f32,
    pub top_p: f32,
    /// 0 is off.
    pub top_k: usize,
    pub min_p: f32,
    /// Counts the prompt's tokens too; the other two penalties count only the output's.
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub skip_special_tokens: bool,
    /// Special tokens that mark a tool call. No client sets it.
    pub never_skipped: Vec<u32>,
    pub include_stop_str_in_output: bool,
    /// How many of the likeliest tokens to report beside the chosen one.
    pub logprobs: Option<usize>,
    /// The same for each token of the prompt.
    pub prompt_logprobs: Option<usize>,
    /// How many answers to make.
    pub n: usize,
    /// Added to these tokens' logits.
    pub logit_bias: BTreeMap<u32, f32>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            max_tokens: 16,
            min_tokens: 0,
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: None,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            skip_special_tokens: true,
            never_skipped: Vec::new(),
            include_stop_str_in_output: false,
            logprobs: None,
            prompt_logprobs: None,
            n: 1,
            logit_bias: BTreeMap::new(),
        }
    }
}

impl SamplingParams {
    pub fn validate(&self, vocab_size: usize) -> Result<()> {
        let Self { max_tokens, min_tokens, temperature, top_p, min_p, repetition_penalty, .. } = *self;
        check("max_tokens", max_tokens, max_tokens >= 1, "at least 1")?;
        check(
            "min_tokens",
            min_tokens,
            min_tokens <= max_tokens,
            format_args!("at most `max_tokens` ({max_tokens})"),
        )?;
        check(
            "temperature",
            temperature,
            (0.0..=f32::MAX).contains(&temperature),
            "a finite number, 0 or more",
        )?;
        check("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "more than 0 and at most 1")?;
        check("min_p", min_p, (0.0..=1.0).contains(&min_p), "0 to 1")?;
        let is_positive = repetition_penalty > 0.0 && repetition_penalty.is_finite();
        check("repetition_penalty", repetition_penalty, is_positive, "a finite number above 0")?;
        for (key, penalty) in
            [("presence_penalty", self.presence_penalty), ("frequency_penalty", self.frequency_penalty)]
        {
            check(key, penalty, (-2.0..=2.0).contains(&penalty), "-2 to 2")?;
        }
        let logprobs = self.logprobs.unwrap_or(0);
        check("logprobs", logprobs, logprobs <= MAX_LOGPROBS, format_args!("0 to {MAX_LOGPROBS}"))?;
        let top = self.prompt_logprobs.unwrap_or(0);
        check(
            "prompt_logprobs",
            top,
            top <= MAX_PROMPT_LOGPROBS,
            format_args!("0 to {MAX_PROMPT_LOGPROBS}"),
        )?;
        self.validate_n()?;
        self.validate_biases(vocab_size)?;
        self.validate_stops(vocab_size)
    }

    pub fn validate_n(&self) -> Result<()> {
        check("n", self.n, (1..=MAX_CHOICES).contains(&self.n), format_args!("1 to {MAX_CHOICES}"))
    }

    fn validate_biases(&self, vocab_size: usize) -> Result<()> {
        let (count, last) = (self.logit_bias.len(), vocab_size.saturating_sub(1));
        check("logit_bias", count, count <= MAX_BIASES, format_args!("at most {MAX_BIASES} tokens"))?;
        for (&id, bias) in &self.logit_bias {
            check("logit_bias", id, (id as usize) < vocab_size, format_args!("token ids from 0 to {last}"))?;
            let is_in_range = (-100.0..=100.0).contains(bias);
            check("logit_bias", bias, is_in_range, format_args!("-100 to 100 for token {id}"))?;
        }
        Ok(())
    }

    fn validate_stops(&self, vocab_size: usize) -> Result<()> {
        let (strings, ids) = (self.stop.len(), self.stop_token_ids.len());
        check("stop", strings, strings <= MAX_STOPS, format_args!("at most {MAX_STOPS} strings"))?;
        for bytes in self.stop.iter().map(String::len) {
            let fits = (1..=MAX_STOP_BYTES).contains(&bytes);
            check("stop", bytes, fits, format_args!("strings of 1 to {MAX_STOP_BYTES} bytes"))?;
        }
        check(
            "stop_token_ids",
            ids,
            ids <= MAX_STOP_TOKEN_IDS,
            format_args!("at most {MAX_STOP_TOKEN_IDS} ids"),
        )?;
        let last = vocab_size.saturating_sub(1);
        for &id in &self.stop_token_ids {
            check("stop_token_ids", id, (id as usize) < vocab_size, format_args!("0 to {last}"))?;
        }
        Ok(())
    }

    pub fn text_options(&self) -> TextOptions {
        TextOptions {
            skip_special_tokens: self.skip_special_tokens,
            never_skipped: self.never_skipped.clone(),
            stop: self.stop.clone(),
            include_stop_str_in_output: self.include_stop_str_in_output,
            min_tokens: self.min_tokens,
        }
    }
}

fn check(key: &str, got: impl Display, holds: bool, expected: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(invalid!("sampling parameter `{key}`: expected {expected}, got {got}")) }
}
