//! A file's tokens, and what each is for.

use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use crate::api::quoted;
use crate::gguf::{Header, Strings};

// Each is at least four times what the largest real vocabulary needs.
const MAX_TOKENS: usize = 1 << 20;
const MAX_TOKEN_BYTES: usize = 4 << 10;
pub const MAX_MERGES: usize = 1 << 21;
/// Of all tokens together, and of all merges together.
const MAX_TEXT_BYTES: usize = 32 << 20;
/// Of the tokens that are matched whole, since the matcher has a state for each byte.
const MAX_ADDED_BYTES: usize = 1 << 20;

const TOKENS: &str = "tokenizer.ggml.tokens";

/// A file has room for only one end-of-sequence token, so llama.cpp knows the others by their names. These are the
/// ones that our families use.
const END_OF_TURN: [&str; 10] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
    "<EOT>",
];
/// These end a text only as control tokens: to Qwen and Gemma, `</s>` is HTML.
const END_OF_TEXT: [&str; 2] = ["</s>", "<eos>"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Normal,
    /// It is matched whole in a prompt, and left out of an answer's text.
    Control,
    /// It is matched whole in a prompt, and is text.
    UserDefined,
    Byte,
    /// It pads the vocabulary to the model's size, and has no text.
    Unused,
}

pub struct Vocabulary<'a> {
    names: &'a Strings,
    kinds: Vec<Kind>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// `eos` is the first.
    pub stop_ids: Vec<u32>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(header: &'a Header) -> Result<Self, String> {
        let names: &Strings = header.require(TOKENS)?;
        let count = names.iter().len();
        at_most(MAX_TOKENS, "tokens", count)?;
        at_most(MAX_TOKEN_BYTES, "bytes in a token", names.iter().map(str::len).max().unwrap_or(0))?;
        at_most(MAX_TEXT_BYTES, "bytes of tokens", names.iter().map(str::len).sum())?;
        let types: Option<&[i64]> = header.get("tokenizer.ggml.token_type")?;
        one_each("tokenizer.ggml.token_type", count, types.map_or(count, <[_]>::len))?;
        let kinds =
            names.iter().enumerate().map(|(id, name)| kind(id, name, types.map_or(1, |types| types[id])));
        let mut vocabulary =
            Self { names, kinds: kinds.collect(), bos: None, eos: None, stop_ids: Vec::new() };
        vocabulary.find_roles(header)?;
        let added_bytes = vocabulary.added_tokens().map(|token| token.content.len()).sum();
        at_most(MAX_ADDED_BYTES, "bytes of control and user-defined tokens", added_bytes)?;
        Ok(vocabulary)
    }

    fn find_roles(&mut self, header: &Header) -> Result<(), String> {
        let with_role = |role: &str| {
            let key = format!("tokenizer.ggml.{role}_token_id");
            match header.get(&key)? {
                Some(id) if self.name(id).is_none() => Err(format!("`{key}`: no token has the id {id}")),
                id => Ok(id),
            }
        };
        let control = |name| {
            self.tokens().find(|token| (token.1, token.2) == (name, Kind::Control)).map(|token| token.0)
        };
        let bos = with_role("bos")?.or_else(|| control("<s>"));
        let eos = with_role("eos")?.or_else(|| control("</s>"));
        let mut stop_ids = Vec::new();
        let by_name = self.tokens().filter(|(_, name, kind)| {
            END_OF_TURN.contains(name) || *kind == Kind::Control && END_OF_TEXT.contains(name)
        });
        let stated = [eos, with_role("eot")?, with_role("eom")?].into_iter().flatten();
        for id in stated.chain(by_name.map(|(id, ..)| id).take(END_OF_TURN.len() + END_OF_TEXT.len())) {
            if !stop_ids.contains(&id) {
                stop_ids.push(id);
            }
        }
        // Older converters left some of these as ordinary tokens.
        for &id in stop_ids.iter().chain(&bos) {
            self.kinds[id as usize] = Kind::Control;
        }
        (self.bos, self.eos, self.stop_ids) = (bos, eos, stop_ids);
        Ok(())
    }

    /// With the unused tokens.
    pub fn size(&self) -> usize {
        self.kinds.len()
    }

    pub fn name(&self, id: u32) -> Option<&'a str> {
        self.names.get(id as usize).filter(|_| self.kinds[id as usize] != Kind::Unused)
    }

    /// The id, name and kind of each token that is used.
    pub fn tokens(&self) -> impl Iterator<Item = (u32, &'a str, Kind)> {
        let all = (0..).zip(self.names.iter()).zip(&self.kinds).map(|((id, name), &kind)| (id, name, kind));
        all.filter(|&(.., kind)| kind != Kind::Unused)
    }

    pub fn longest_name_bytes(&self) -> usize {
        self.tokens().map(|(_, name, _)| name.len()).max().unwrap_or(0)
    }

    pub fn ids_by_name(&self) -> Result<Vocab, String> {
        let mut ids = Vocab::with_capacity(self.size());
        for (id, name, _) in self.tokens() {
            if let Some(other) = ids.insert(name.to_owned(), id) {
                return Err(format!(
                    "`{TOKENS}`: damaged: {} is both token {other} and token {id}",
                    quoted(name)
                ));
            }
        }
        Ok(ids)
    }

    /// The tokens that are matched whole in a prompt.
    pub fn added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        self.tokens()
            .filter(|(.., kind)| matches!(kind, Kind::Control | Kind::UserDefined))
            .map(|(_, name, kind)| AddedToken::from(name, kind == Kind::Control).normalized(false))
    }
}

fn kind(id: usize, name: &str, token_type: i64) -> Kind {
    // Converters have given their padding several types.
    let is_padding = name.starts_with("[PAD") && name == format!("[PAD{id}]");
    match token_type {
        _ if is_padding || name.is_empty() => Kind::Unused,
        2 | 3 => Kind::Control,
        4 => Kind::UserDefined,
        5 => Kind::Unused,
        6 => Kind::Byte,
        _ => Kind::Normal,
    }
}

/// Both halves of each merge, and what they make, must be in `ids`: the library may panic otherwise.
pub fn bpe(ids: Vocab, merges: Vec<(&str, &str)>) -> Result<BpeBuilder, String> {
    at_most(MAX_MERGES, "merges", merges.len())?;
    at_most(
        MAX_TEXT_BYTES,
        "bytes of merges",
        merges.iter().map(|(left, right)| left.len() + right.len()).sum(),
    )?;
    let merges = merges.into_iter().map(|(left, right)| (left.to_owned(), right.to_owned()));
    Ok(BPE::builder().vocab_and_merges(ids, merges.collect()))
}

pub fn one_each(key: &str, tokens: usize, got: usize) -> Result<(), String> {
    if got == tokens {
        Ok(())
    } else {
        Err(format!("`{key}`: expected one for each of {tokens} tokens, got {got}"))
    }
}

fn at_most(limit: usize, things: &str, got: usize) -> Result<(), String> {
    if got <= limit {
        Ok(())
    } else {
        Err(format!("the vocabulary is too large: expected at most {limit} {things}, got {got}"))
    }
}
