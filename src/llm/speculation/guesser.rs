//! One choice's guesses, and its record of how often they were right.

use super::repeats::{MAX_MATCH, Match, RepeatIndex};

/// Matches fall into classes by length. Each has its shortest length, and the chance that a choice begins with.
/// These are about the rates in SmolLM2's answers. A match of one token is right too seldom to pay.
const CLASSES: [(usize, f32); 5] = [(2, 0.35), (3, 0.5), (4, 0.65), (8, 0.85), (MAX_MATCH, 0.95)];
/// How far one outcome moves the chance of its class.
const LEARNING_RATE: f32 = 0.15;
/// After steps that had no room for guesses, at most this many tokens are scored.
const MAX_SCORED: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Guess {
    pub token: u32,
    /// That this guess and all before it are right.
    pub chance: f32,
}

pub struct Guesser {
    /// The prompt and the longest answer.
    max_tokens: usize,
    /// Made for the first guess, which a busy server may never ask for.
    index: Option<RepeatIndex>,
    /// The first position that is neither the prompt's nor in `chances`.
    unscored: usize,
    /// For each of `CLASSES`, that a match goes on for one more token.
    chances: [f32; CLASSES.len()],
}

impl Guesser {
    pub fn new(prompt_tokens: usize, new_tokens: usize) -> Self {
        let (max_tokens, chances) = (prompt_tokens + new_tokens, CLASSES.map(|(_, chance)| chance));
        Self { max_tokens, index: None, unscored: prompt_tokens, chances }
    }

    /// What the first guess will allocate, until it has.
    pub fn unallocated_bytes(&self) -> Option<usize> {
        self.index.is_none().then(|| RepeatIndex::bytes(self.max_tokens))
    }

    /// Up to `most` tokens that may follow `tokens`, which is the whole sequence so far.
    pub fn guess(&mut self, tokens: &[u32], most: usize) -> Vec<Guess> {
        let index = self.index.get_or_insert_with(|| RepeatIndex::new(self.max_tokens));
        // A guess need not have been run to be scored, so a choice that has stopped guessing can start again.
        for position in self.unscored.max(tokens.len().saturating_sub(MAX_SCORED))..tokens.len() {
            if let Some(Match { next, length }) = index.find(&tokens[..position]) {
                let (chance, is_hit) = (&mut self.chances[class(length)], tokens[next] == tokens[position]);
                *chance += LEARNING_RATE * (f32::from(is_hit) - *chance);
            }
        }
        self.unscored = tokens.len();

        let Some(Match { next, length }) = index.find(tokens) else { return Vec::new() };
        // Nothing follows the answer's last token, so it is never computed.
        let most = most.min(self.max_tokens - 1 - tokens.len());
        let mut chance = 1.0;
        // A match that runs into the end of the sequence is a loop, and goes round again.
        let guesses = tokens[next..].iter().cycle().zip(length..).map(|(&token, length)| {
            chance *= self.chances[class(length)];
            Guess { token, chance }
        });
        guesses.take(most).collect()
    }
}

fn class(length: usize) -> usize {
    CLASSES.iter().rposition(|&(shortest, _)| shortest <= length).unwrap_or(0)
}
