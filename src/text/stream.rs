//! One request's generated tokens as text. Unary answers are the pieces joined, so the two cannot differ.

use std::sync::Arc;

use super::Tokenizer;
use super::detokenizer::Detokenizer;
use super::stop::StopStrings;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TextOptions {
    pub skip_special_tokens: bool,
    /// Special tokens that stay in the text even so.
    pub never_skipped: Vec<u32>,
    pub stop: Vec<String>,
    pub include_stop_str_in_output: bool,
    /// A stop string that ends within this many tokens is ordinary text.
    pub min_tokens: usize,
}

pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    stops: StopStrings,
    include_stop: bool,
    tokens_before_stops: usize,
    /// Decoded but not given out, since it may be the start of a stop string.
    held: String,
    stopped: bool,
}

impl TextStream {
    /// The text continues `prompt`: its first word keeps a leading space. Stop strings don't look back into it.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], options: TextOptions) -> Self {
        Self {
            detokenizer: Detokenizer::after(&tokenizer, prompt, options.skip_special_tokens)
                .never_skipping(options.never_skipped),
            tokenizer,
            stops: StopStrings::new(options.stop),
            include_stop: options.include_stop_str_in_output,
            tokens_before_stops: options.min_tokens,
            held: String::new(),
            stopped: false,
        }
    }

    /// For a text that is matched against a grammar, which sees its first word's space even after an empty prompt.
    pub fn keep_leading_space(&mut self) {
        self.detokenizer.at_start = false;
    }

    /// Appends to `out` the text that is now certain. True means that a stop string has ended the text:
    /// the first to be complete, wherever the tokens' edges fall.
    pub fn push(&mut self, token: u32, out: &mut String) -> bool {
        if self.stopped {
            return true;
        }
        let may_stop = self.tokens_before_stops == 0;
        self.tokens_before_stops = self.tokens_before_stops.saturating_sub(1);

        let seen = self.held.len();
        self.detokenizer.push(&self.tokenizer, token, &mut self.held);
        // Stop strings are whole characters, so every cut below falls between characters.
        for (index, &byte) in self.held.as_bytes().iter().enumerate().skip(seen) {
            if let Some(stop_bytes) = self.stops.push(byte).filter(|_| may_stop) {
                out.push_str(&self.held[..index + 1 - if self.include_stop { 0 } else { stop_bytes }]);
                self.stopped = true;
                return true;
            }
        }
        let certain = self.held.len() - if self.include_stop { 0 } else { self.stops.undecided_bytes() };
        out.push_str(self.held.drain(..certain).as_str());
        false
    }

    /// For a token that ends the text by its id. As in vLLM, its text is kept only if a stop string's would be.
    pub fn push_stop_token(&mut self, token: u32, out: &mut String) {
        if self.include_stop {
            self.push(token, out);
        }
    }

    /// Appends what was held back. After a stop string that is nothing.
    pub fn finish(&mut self, out: &mut String) {
        if !self.stopped {
            out.push_str(&std::mem::take(&mut self.held));
            self.detokenizer.finish(out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::testing::{BOS, WORDS, byte_level_json, byte_token, load, sentencepiece, word};

    fn options(stop: &[&str]) -> TextOptions {
        let stop = stop.iter().map(|&text| text.to_owned()).collect();
        TextOptions {
            skip_special_tokens: true,
            never_skipped: Vec::new(),
            stop,
            include_stop_str_in_output: false,
            min_tokens: 0,
        }
    }

    /// What each token gives until a stop, then what `finish` gives.
    fn pieces(
        tokenizer: &Arc<Tokenizer>,
        prompt: &[u32],
        tokens: &[u32],
        options: TextOptions,
    ) -> Vec<String> {
        let mut stream = TextStream::new(tokenizer.clone(), prompt, options);
        let mut pieces = Vec::new();
        for &token in tokens {
            if stream.push(token, pieces.push_mut(String::new())) {
                break;
            }
        }
        stream.finish(pieces.push_mut(String::new()));
        pieces
    }

    #[test]
    fn stop_string_across_tokens_is_held_back_and_cut() {
        let run = |options| pieces(&sentencepiece(), &[], &["x", "ab", "c", "de"].map(word), options);
        assert_eq!(run(options(&["bcd"])), ["x", "a", "", "", ""]);
        assert_eq!(run(options(&["bcx", "ex"])), ["x", "a", "", "bcd", "e"]);
        let included = TextOptions { include_stop_str_in_output: true, ..options(&["bcd"]) };
        assert_eq!(run(included), ["x", "ab", "c", "d", ""]);
    }

    #[test]
    fn stop_strings_wait_for_min_tokens() {
        let options = TextOptions { min_tokens: 2, ..options(&["x"]) };
        assert_eq!(pieces(&sentencepiece(), &[], &["x", "x", "c", "x"].map(word), options).concat(), "xxc");
    }

    #[test]
    fn first_word_keeps_its_space_only_after_text() {
        let after = |prompt| pieces(&sentencepiece(), prompt, &[word("▁b")], options(&[])).concat();
        let (text, empty) = ([word("▁a"), BOS], [BOS]);
        assert_eq!([after(&text), after(&empty)], [" b", "b"]);
    }

    #[test]
    fn character_comes_with_its_last_byte_or_is_replaced_at_the_end() {
        let tokens: Vec<_> = "中🦀".bytes().take(5).map(byte_token).collect();
        assert_eq!(pieces(&sentencepiece(), &[], &tokens, options(&[])), ["", "", "中", "", "", "\u{FFFD}"]);
    }

    #[test]
    fn random_bytes_stream_as_they_decode_at_once() {
        let json = byte_level_json();
        let (ours, library) = (load(&json), json.to_string().parse::<tokenizers::Tokenizer>().unwrap());
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            // A few ids lie past the vocabulary.
            let tokens: Vec<_> = (0..40).map(|_| rng.u32(..260)).collect();
            let pieces = pieces(&ours, &[], &tokens, options(&[]));
            assert_eq!(pieces.concat(), library.decode(&tokens, true).unwrap(), "seed {seed}");
            assert!(pieces.iter().all(|piece| piece.len() <= ours.longest_token_bytes()), "seed {seed}");
        }
    }

    #[test]
    fn random_stops_cut_where_a_search_of_the_whole_text_does() {
        let tokenizer = sentencepiece();
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let tokens: Vec<_> = (0..16).map(|_| word(WORDS[rng.usize(..4)])).collect();
            let mut stop =
                || (0..rng.usize(2..7)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]).collect::<String>();
            let stops = [stop(), stop(), stop()];

            let whole = tokenizer.decode(&tokens, true);
            let found =
                stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at))).min();
            let expected = &whole[..found.map_or(whole.len(), |(_, start)| start)];
            let options = TextOptions { stop: stops.to_vec(), ..options(&[]) };
            assert_eq!(pieces(&tokenizer, &[], &tokens, options).concat(), expected, "seed {seed}");
        }
    }
}
