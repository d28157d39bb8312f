//! What must always hold of the scheduler's books, for tests and the simulation to check.

use super::{Chunk, TokenScheduler};

impl<T> TokenScheduler<T> {
    /// `cache_pages` is the size that the caller believes the cache to have.
    pub fn audit(&self, cache_pages: usize) {
        let Self { limits, sequences, running, waiting, deadlines, pool, .. } = self;
        pool.audit(sequences.values().flat_map(|sequence| sequence.pages.iter().copied()));
        assert_eq!(pool.held() + pool.available(), cache_pages, "the scheduler has the wrong cache size");
        assert!(running.values().chain(waiting.values()).all(|&key| sequences.contains_key(key)));
        assert_eq!(
            deadlines.len(),
            sequences.values().filter(|sequence| sequence.deadline.is_some()).count()
        );
        let is_held_up =
            self.runnable().next().is_none() && running.values().any(|&key| sequences[key].awaits_token);
        let is_wanted = sequences.values().any(|sequence| sequence.wants_step());
        assert!(self.can_step() == is_wanted || is_wanted && is_held_up);
        for sequence in sequences.values() {
            assert_eq!(running.contains_key(&sequence.order), !sequence.pages.is_empty());
            assert_eq!(
                waiting.contains_key(&sequence.order),
                sequence.pages.is_empty() && sequence.wants_step()
            );
            assert!(sequence.uncomputed_tokens() > 0 || sequence.awaits_token);
            assert!(sequence.computed + sequence.guesses.len() <= sequence.pages.len() * limits.page_tokens);
            assert!(
                sequence.guesses.is_empty() || sequence.awaits_token && sequence.uncomputed_tokens() == 0
            );
            let (full, unfilled) = sequence.pages.split_at(sequence.computed / limits.page_tokens);
            for (&page, tokens) in full.iter().zip(sequence.tokens.chunks(limits.page_tokens)) {
                assert_eq!(pool.shared_tokens(page), Some(tokens));
            }
            let is_private = |&page: &u32| pool.shared_tokens(page).is_none();
            assert!(unfilled.iter().all(is_private), "a page is shared before its tokens are certain");
        }
    }

    pub(super) fn audit_plan(&self, chunks: &[Chunk]) {
        self.audit(self.limits.pages);
        assert_eq!(self.can_step(), !chunks.is_empty());
        assert!(chunks.len() <= self.limits.step_rows);
        assert!(chunks.iter().map(Chunk::logit_rows).sum::<usize>() <= self.limits.step_rows);
        assert!(chunks.iter().map(|chunk| chunk.positions.len()).sum::<usize>() <= self.limits.step_tokens);
        for Chunk { key, positions, scores, samples, .. } in chunks {
            let sequence = &self.sequences[*key];
            assert!(sequence.wants_step() && positions.start == sequence.computed);
            assert!(
                scores.is_empty()
                    || scores.start >= positions.start && scores.end + usize::from(*samples) == positions.end
            );
            assert_eq!(*samples, positions.end == sequence.tokens.len());
        }
    }
}
