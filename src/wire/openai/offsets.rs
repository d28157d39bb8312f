//! Where each token begins in a completion's text, in characters.

use crate::text::Tokenizer;

/// Counts characters as decoding makes them: bytes that can never be one become U+FFFD.
#[derive(Default, Clone)]
pub struct Offsets {
    characters: usize,
    /// The last character's, which the next token may go on with.
    last_bytes: Vec<u8>,
}

impl Offsets {
    /// The place of the character that holds the first of these bytes.
    pub fn push(&mut self, bytes: &[u8]) -> usize {
        let mut first = None;
        for &byte in bytes {
            self.last_bytes.push(byte);
            let goes_on =
                self.last_bytes.len() > 1 && String::from_utf8_lossy(&self.last_bytes).chars().count() == 1;
            if !goes_on {
                self.characters += 1;
                self.last_bytes.drain(..self.last_bytes.len() - 1);
            }
            first.get_or_insert(self.characters - 1);
        }
        first.unwrap_or(self.characters)
    }

    pub fn after(text: &str) -> Self {
        Self { characters: text.chars().count(), last_bytes: Vec::new() }
    }
}

/// The places of a prompt's tokens in its text. What the tokenizer added, such as a first token or space, takes no room.
pub fn in_prompt(tokenizer: &Tokenizer, text: &str, tokens: impl Iterator<Item = u32>) -> Vec<usize> {
    let (mut offsets, mut rest) = (Offsets::default(), text.as_bytes());
    let place = |token| {
        let bytes = tokenizer.bytes_of(token);
        let length = match bytes.strip_prefix(b" ") {
            _ if rest.starts_with(&bytes) => bytes.len(),
            _ if tokenizer.token_name(token, true).is_none() => 0,
            Some(word) if rest.starts_with(word) => word.len(),
            _ => bytes.len().min(rest.len()),
        };
        offsets.push(rest.split_off(..length).unwrap_or_default())
    };
    tokens.map(place).collect()
}
