//! Guessed tokens, which a step computes after a sequence's last known one.
//!
//! They get only what a plan has left of its budget, and only slots of the page that the sequence is filling. So they
//! cost nobody a page or a place. A guess counts as computed once the same token is pushed, and until then its page is
//! not full, so no other sequence can see it.

use super::{Chunk, TokenScheduler};

impl<T> TokenScheduler<T> {
    /// How many guesses a planned step has room for.
    pub fn spare_tokens(&self, chunks: &[Chunk]) -> usize {
        let tokens: usize = chunks.iter().map(Chunk::tokens).sum();
        let logit_rows: usize = chunks.iter().map(Chunk::logit_rows).sum();
        (self.limits.step_tokens - tokens).min(self.limits.step_rows - logit_rows)
    }

    /// How many guesses may follow a chunk. Only one that decodes takes any.
    pub fn spare_slots(&self, chunk: &Chunk) -> usize {
        let (end, decodes) = (chunk.positions.end, chunk.samples && chunk.positions.len() == 1);
        if decodes { end.next_multiple_of(self.limits.page_tokens) - end } else { 0 }
    }

    /// Adds guesses to a planned chunk, within [`Self::spare_tokens`] and [`Self::spare_slots`].
    pub fn guess(&self, chunk: &mut Chunk, guesses: impl IntoIterator<Item = u32>) {
        chunk.draft =
            self.tokens(chunk.key)[chunk.positions.clone()].iter().copied().chain(guesses).collect();
        assert!(chunk.guesses().len() <= self.spare_slots(chunk), "guesses stay in their page");
    }

    /// All that a step computes for a chunk: its known tokens, and then any guesses.
    pub fn tokens_of<'a>(&'a self, chunk: &'a Chunk) -> &'a [u32] {
        if chunk.draft.is_empty() { &self.tokens(chunk.key)[chunk.positions.clone()] } else { &chunk.draft }
    }
}
