//! One sequence's part of a step.

use std::ops::Range;

slotmap::new_key_type! {
    /// A sequence of tokens: a prompt, and one answer to it. A request has one for each of its choices.
    pub struct AnswerKey;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Chunk {
    pub key: AnswerKey,
    pub positions: Range<usize>,
    /// Those whose logits give the log-probability of the prompt's next token. They come last, but for one that samples.
    pub scores: Range<usize>,
    /// It reaches the last known token, so its logits choose the next.
    pub samples: bool,
    /// Its one known token and the guesses that follow it, or nothing.
    pub(super) draft: Vec<u32>,
}

impl Chunk {
    /// Tokens that may come after `positions`. Each has a row of logits.
    pub fn guesses(&self) -> &[u32] {
        self.draft.get(1..).unwrap_or_default()
    }

    pub fn without_guesses(&self) -> Self {
        Self { draft: Vec::new(), ..self.clone() }
    }

    /// How many tokens it computes, guesses included.
    pub fn tokens(&self) -> usize {
        self.positions.len() + self.guesses().len()
    }

    /// How many of its tokens, counted from the last, need logits.
    pub fn logit_rows(&self) -> usize {
        self.scores.len() + usize::from(self.samples) + self.guesses().len()
    }

    /// For a chunk of at least two tokens.
    pub fn first_half(&self) -> Self {
        let end = self.positions.start + self.positions.len() / 2;
        let scores = self.scores.start.min(end)..self.scores.end.min(end);
        Self {
            key: self.key,
            positions: self.positions.start..end,
            scores,
            samples: false,
            draft: Vec::new(),
        }
    }
}
