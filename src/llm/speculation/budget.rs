//! Which guesses are worth their rows in a step.

use super::guesser::Guess;

/// A step of this many tokens is bound by arithmetic, so even right guesses would gain little.
const FULL_STEP_TOKENS: usize = 16;
/// In one step, of all its sequences together.
pub const MAX_GUESSES: usize = FULL_STEP_TOKENS - 1;

/// A step of up to this many tokens spends most of its time waiting for the weights.
const CHEAP_TOKENS: usize = 4;
/// What a further token adds to a step, as a share of a step of one: up to `CHEAP_TOKENS`, and beyond.
const CHEAP_COST: f32 = 0.15;
const FULL_COST: f32 = 0.17;

/// How many guesses a step may take beside this many known tokens.
pub fn room_beside(known_tokens: usize) -> usize {
    FULL_STEP_TOKENS.saturating_sub(known_tokens)
}

/// How many to run of each sequence's guesses, and at most `room` in all. It takes the likeliest for as long as that
/// raises the tokens that the step is expected to give for its time.
pub fn choose(sequences: &[Vec<Guess>], known_tokens: usize, room: usize) -> Vec<usize> {
    let (mut counts, mut expected) = (vec![0; sequences.len()], known_tokens as f32);
    for tokens in known_tokens..known_tokens + room {
        let next =
            sequences.iter().zip(&mut counts).filter_map(|(all, count)| Some((all.get(*count)?, count)));
        let Some((guess, count)) = next.max_by(|(a, _), (b, _)| a.chance.total_cmp(&b.chance)) else { break };
        if (expected + guess.chance) / step_cost(tokens + 1) <= expected / step_cost(tokens) {
            break;
        }
        expected += guess.chance;
        *count += 1;
    }
    counts
}

fn step_cost(tokens: usize) -> f32 {
    let cheap = tokens.min(CHEAP_TOKENS);
    1.0 + CHEAP_COST * (cheap - 1) as f32 + FULL_COST * (tokens - cheap) as f32
}
