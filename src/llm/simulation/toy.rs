//! A back end whose logits depend on every slot of the cache that a sequence reads, so that a wrong page shows.

use std::hash::BuildHasher;

use fastrand::Rng;
use rustc_hash::FxBuildHasher;
use tch::{Device, Kind, Tensor};

use crate::llm::model::{Backend, ModelError, Segment};
use crate::schedule::TokenLimits;

/// Tokens 0 and 1 are ordinary. With so few, shared prefixes are common.
pub const VOCAB_SIZE: usize = 3;
/// A step that holds this token fails. It is never generated.
pub const POISON: u32 = 2;
/// What a step takes from the allocator for each of its tokens.
pub const TOKEN_BYTES: usize = 2 << 10;

/// The logit of token 1 after `tokens`, between -1 and 1. That of token 0 is 0.
pub fn logit_after(tokens: &[u32]) -> f32 {
    Rng::with_seed(FxBuildHasher.hash_one(tokens)).f32() * 2.0 - 1.0
}

pub struct ToyBackend {
    rng: Rng,
    limits: TokenLimits,
    /// Whether to fail some of the steps in which a sequence wants several rows of logits.
    guesses_fail: bool,
    /// For each slot, the tokens up to and including the one that it holds. It is empty until it is written.
    cache: Vec<Vec<u32>>,
    logits: Vec<f32>,
}

impl ToyBackend {
    pub fn new(limits: TokenLimits, guesses_fail: bool, rng: Rng) -> Self {
        Self { rng, limits, guesses_fail, cache: vec![Vec::new(); limits.cache_tokens()], logits: Vec::new() }
    }
}

impl Backend for ToyBackend {
    fn forward(&mut self, segments: &[Segment]) -> Result<&mut [f32], ModelError> {
        let TokenLimits { step_tokens, step_rows, page_tokens, .. } = self.limits;
        let tokens: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        assert!((1..=step_rows).contains(&segments.len()) && tokens <= step_tokens);
        assert!(segments.iter().map(|segment| segment.logit_rows).sum::<usize>() <= step_rows);
        let _working = Tensor::f_empty([(tokens * TOKEN_BYTES) as i64], (Kind::Uint8, Device::Cpu))?;

        let slot =
            |pages: &[u32], at: usize| pages[at / page_tokens] as usize * page_tokens + at % page_tokens;
        for &Segment { tokens, start, pages, .. } in segments {
            let mut history =
                start.checked_sub(1).map_or(Vec::new(), |at| self.cache[slot(pages, at)].clone());
            for (at, &token) in (start..).zip(tokens) {
                history.push(token);
                self.cache[slot(pages, at)].clone_from(&history);
            }
        }
        if segments.iter().any(|segment| segment.tokens.contains(&POISON)) {
            return Err(ModelError::Step("poisoned".into()));
        }
        if self.guesses_fail && segments.iter().any(|segment| segment.logit_rows > 1) && self.rng.bool() {
            return Err(ModelError::Step("it held guesses".into()));
        }
        // Read after every write, so that two segments that were given one slot show.
        self.logits.clear();
        for &Segment { tokens, start, pages, logit_rows } in segments {
            let history = &self.cache[slot(pages, start + tokens.len() - 1)];
            assert_eq!(history.get(start..), Some(tokens), "a sequence reads another's tokens");
            for at in 0..history.len() {
                assert_eq!(self.cache[slot(pages, at)], history[..=at], "a sequence reads another's tokens");
            }
            for end in history.len() + 1 - logit_rows..=history.len() {
                self.logits.extend([0.0, logit_after(&history[..end]), f32::NEG_INFINITY]);
            }
        }
        Ok(&mut self.logits)
    }

    fn resize_cache(&mut self, pages: usize) -> Result<(), ModelError> {
        let slots = pages * self.limits.page_tokens;
        self.cache.truncate(slots);
        if self.rng.u8(..4) == 0 {
            return Err(ModelError::System(std::io::ErrorKind::OutOfMemory.into()));
        }
        self.cache.resize(slots, Vec::new());
        Ok(())
    }
}
