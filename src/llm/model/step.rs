//! What a step is made of, and the checks that both back ends make before running one.

use std::ops::Range;

use super::architecture::Architecture;
use super::{Capacity, ModelError, PAGE_TOKENS};
use crate::kernels::Slot;

/// The next tokens of one sequence: a chunk of its prompt, or the token that it last sampled.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    /// At least one.
    pub tokens: &'a [u32],
    /// How many tokens come before these. They are in the cache, or another segment of this step puts them there.
    pub start: usize,
    /// The sequence's pages in order, covering `start + tokens.len()` tokens. Slots past those may hold
    /// anything. Sequences may share pages, so long as a step writes to each slot only once.
    pub pages: &'a [u32],
    /// For how many tokens, counted from the last, to compute the logits that follow them.
    pub logit_rows: usize,
}

impl Segment<'_> {
    pub(super) fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }

    pub(super) fn slot(&self, position: usize) -> Slot {
        Slot { page: self.pages[position / PAGE_TOKENS], token: position % PAGE_TOKENS }
    }

    fn check(&self, architecture: &Architecture, pool_pages: usize) -> Result<(), String> {
        let Architecture { vocab_size, context_tokens, .. } = *architecture;
        let end = self.start.saturating_add(self.tokens.len());
        if self.tokens.is_empty() {
            return Err("it has no tokens".into());
        }
        if self.logit_rows > self.tokens.len() {
            return Err(format!(
                "{} tokens cannot give {} rows of logits",
                self.tokens.len(),
                self.logit_rows
            ));
        }
        if let Some(token) = self.tokens.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(format!("expected token ids below {vocab_size}, got {token}"));
        }
        if end > context_tokens {
            return Err(format!("the context holds {context_tokens} tokens, got {end}"));
        }
        let needed = end.div_ceil(PAGE_TOKENS);
        let Some(pages) = self.pages.get(..needed) else {
            return Err(format!("{end} tokens need {needed} pages, got {}", self.pages.len()));
        };
        match pages.iter().find(|&&page| page as usize >= pool_pages) {
            Some(page) => Err(format!("expected pages below {pool_pages}, got {page}")),
            None => Ok(()),
        }
    }
}

pub fn check(
    segments: &[Segment],
    architecture: &Architecture,
    capacity: Capacity,
) -> Result<(), ModelError> {
    let tokens: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
    let logit_rows = segments.iter().map(|segment| segment.logit_rows).sum();
    for (what, got, most) in
        [("tokens", tokens, capacity.step.tokens), ("rows of logits", logit_rows, capacity.step.logit_rows)]
    {
        if got > most {
            return Err(ModelError::Step(format!("expected at most {most} {what}, got {got}")));
        }
    }
    segments.iter().enumerate().try_for_each(|(index, segment)| {
        let outcome = segment.check(architecture, capacity.pages);
        outcome.map_err(|cause| ModelError::Step(format!("segment {index}: {cause}")))
    })
}
