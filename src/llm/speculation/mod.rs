//! Guesses at a choice's next tokens, which a step checks beside the token that it has to compute anyway.
//!
//! `repeats` finds where the latest tokens have occurred before, and the guess is what followed them there. The
//! `guesser` knows how often such guesses have been right. The `budget` picks those that are worth their rows.
//!
//! A guess never chooses a token. The choice's own sampler does, and if it agrees, the next logits are already there.

mod budget;
mod guesser;
mod repeats;
#[cfg(test)]
mod tests;

pub(super) use budget::{MAX_GUESSES, choose, room_beside};
pub(super) use guesser::Guesser;
