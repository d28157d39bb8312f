//! Tokens to valid UTF-8, one at a time.

use super::Tokenizer;

pub struct Detokenizer {
    skip_special_tokens: bool,
    never_skipped: Vec<u32>,
    /// No token has left text yet, so SentencePiece's leading space is still to be dropped.
    pub at_start: bool,
    /// The first bytes of a character whose rest may follow: at most three between calls.
    unfinished: Vec<u8>,
}

impl Detokenizer {
    /// For the tokens that follow `prompt`.
    pub fn after(tokenizer: &Tokenizer, prompt: &[u32], skip_special_tokens: bool) -> Self {
        let at_start =
            prompt.iter().rev().all(|&token| tokenizer.token_name(token, skip_special_tokens).is_none());
        Self { skip_special_tokens, never_skipped: Vec::new(), at_start, unfinished: Vec::new() }
    }

    pub fn never_skipping(self, tokens: Vec<u32>) -> Self {
        Self { never_skipped: tokens, ..self }
    }

    /// Appends the characters that `token` completes, and U+FFFD for bytes that can never be one.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, out: &mut String) {
        let may_skip = self.skip_special_tokens && !self.never_skipped.contains(&token);
        let Some(name) = tokenizer.token_name(token, may_skip) else { return };
        tokenizer.token_bytes.append_bytes(name, std::mem::take(&mut self.at_start), &mut self.unfinished);

        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        out.push_str(&String::from_utf8_lossy(&self.unfinished[..settled]));
        self.unfinished.drain(..settled);
    }

    /// A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self, out: &mut String) {
        if !std::mem::take(&mut self.unfinished).is_empty() {
            out.push(char::REPLACEMENT_CHARACTER);
        }
    }
}

impl Tokenizer {
    /// Ids that the tokenizer lacks have no text: models often pad their vocabulary.
    pub fn decode(&self, tokens: &[u32], skip_special_tokens: bool) -> String {
        let (mut detokenizer, mut text) = (Detokenizer::after(self, &[], skip_special_tokens), String::new());
        for &token in tokens {
            detokenizer.push(self, token, &mut text);
        }
        detokenizer.finish(&mut text);
        text
    }
}
