//! What the scheduler knows of one sequence.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::chunk::{AnswerKey, Chunk};
use crate::schedule::Rank;

/// Priority, the number of the request's arrival, and the number of the fork. The smaller goes first.
pub type QueueOrder = (Rank, u64, u64);

pub struct Sequence<T> {
    pub task: T,
    pub order: QueueOrder,
    pub tokens: Vec<u32>,
    pub computed: usize,
    /// Positions of the prompt whose logits are still wanted.
    pub unscored: Range<usize>,
    pub pages: Vec<u32>,
    /// Some of it has been computed, if only before a preemption.
    pub begun: bool,
    pub paused: bool,
    /// Its last logits have been computed, and the token that they choose has not been pushed.
    pub awaits_token: bool,
    /// Guesses that follow `tokens` in its last page, until a pushed token differs from one.
    pub guesses: VecDeque<u32>,
    pub deadline: Option<Instant>,
}

impl<T> Sequence<T> {
    pub fn new(task: T, order: QueueOrder, tokens: Vec<u32>) -> Self {
        let (computed, unscored, pages, begun, paused, awaits_token, guesses, deadline) = Default::default();
        Self {
            task,
            order,
            tokens,
            computed,
            unscored,
            pages,
            begun,
            paused,
            awaits_token,
            guesses,
            deadline,
        }
    }

    pub fn wants_step(&self) -> bool {
        !self.paused && !self.awaits_token
    }

    pub fn uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// The first position whose logits are needed. Only tokens before it can come from the prefix cache.
    pub fn first_logits(&self) -> usize {
        if self.unscored.is_empty() { self.tokens.len() - 1 } else { self.unscored.start }
    }

    /// As much as fits in so many tokens and rows of logits, if any does.
    pub fn next_chunk(&self, key: AnswerKey, tokens: usize, logit_rows: usize) -> Option<Chunk> {
        let end = self.tokens.len().min(self.computed + tokens).min(self.first_logits() + logit_rows);
        (end > self.computed).then(|| Chunk {
            key,
            positions: self.computed..end,
            scores: self.unscored.start.min(end)..self.unscored.end.min(end),
            samples: end == self.tokens.len(),
            draft: Vec::new(),
        })
    }
}
