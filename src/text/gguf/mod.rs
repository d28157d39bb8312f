//! The tokenizer that a GGUF file holds, made of the same parts as a folder's.

mod byte_level;
mod sentencepiece;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::path::Path;

use tokenizers::processors::template::{SpecialToken, TemplateProcessing};

use self::vocabulary::Vocabulary;
use super::chat::ChatTemplates;
use super::config::Object;
use super::tokenizer::Tokenizer;
use crate::api::{Result, invalid, quoted};
use crate::gguf::{Header, Value};

const SAMPLING_KEYS: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_p", "top_p"),
    ("top_k", "top_k"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

impl Tokenizer {
    /// It borrows nothing from `header`. `path` is only for messages.
    pub fn from_gguf(header: &Header, path: &Path) -> Result<Self> {
        build(header).map_err(|error| invalid!("{}: {error}", path.display()))
    }
}

fn build(header: &Header) -> tokenizers::Result<Tokenizer> {
    let (vocabulary, mut inner, adds_bos);
    match header.require("tokenizer.ggml.model")? {
        "gpt2" => {
            let scheme = byte_level::Scheme::of(header)?;
            vocabulary = Vocabulary::read(header)?;
            (inner, adds_bos) = (scheme.build(header, &vocabulary)?, scheme.adds_bos);
        }
        "llama" => {
            vocabulary = Vocabulary::read(header)?;
            (inner, adds_bos) = (sentencepiece::build(header, &vocabulary)?, true);
        }
        other => {
            return Err(format!(
                "the tokenizer {} is not supported; expected `tokenizer.ggml.model` to be `gpt2` or `llama`",
                quoted(other)
            )
            .into());
        }
    }
    let adds_bos = header.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos);
    inner.with_post_processor(Some(bos_and_eos(header, &vocabulary, adds_bos)?));
    let chat = chat_templates(header, &vocabulary)?;
    // llama.cpp adds it to chats too, so some converters take it out of the template.
    let bos = vocabulary.bos.and_then(|id| vocabulary.name(id)).filter(|_| adds_bos);
    let (longest_name_bytes, sampling) = (vocabulary.longest_name_bytes(), sampling_defaults(header));
    let mut tokenizer = Tokenizer::new(inner, longest_name_bytes, chat, vocabulary.stop_ids, sampling)?;
    tokenizer.chat_prefix = bos.unwrap_or_default().into();
    Ok(tokenizer)
}

/// What goes around a plain prompt.
fn bos_and_eos(
    header: &Header,
    vocabulary: &Vocabulary,
    adds_bos: bool,
) -> tokenizers::Result<TemplateProcessing> {
    let added = |role: &'static str, id: Option<u32>, is_added: bool| -> tokenizers::Result<_> {
        if !is_added {
            return Ok(None);
        }
        let id = id.ok_or_else(|| {
            format!("`tokenizer.ggml.{role}_token_id` is missing, and prompts need that token")
        })?;
        Ok(Some((role, id)))
    };
    let adds_eos = header.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
    let (bos, eos) = (added("bos", vocabulary.bos, adds_bos)?, added("eos", vocabulary.eos, adds_eos)?);
    let pieces = [bos.map(|(role, _)| role), Some("$A"), eos.map(|(role, _)| role)];
    Ok(TemplateProcessing::builder()
        .try_single(Vec::from_iter(pieces.into_iter().flatten()))?
        .special_tokens(Vec::from_iter(bos.into_iter().chain(eos).map(SpecialToken::from)))
        .build()?)
}

fn chat_templates(header: &Header, vocabulary: &Vocabulary) -> Result<ChatTemplates, String> {
    // Some files say that they have no such token with an id of -1.
    let optional = |key| header.get(key).ok().flatten();
    let ids = [
        ("bos_token", vocabulary.bos),
        ("eos_token", vocabulary.eos),
        ("unk_token", optional("tokenizer.ggml.unknown_token_id")),
        ("pad_token", optional("tokenizer.ggml.padding_token_id")),
    ];
    let names = ids.into_iter().filter_map(|(key, id)| Some((key.to_owned(), vocabulary.name(id?)?.into())));
    let source = |key| header.get::<&str>(key).map(|source| source.map(str::to_owned));
    let default = source("tokenizer.chat_template")?.ok_or_else(|| {
        invalid!("the model has no chat template: send a plain prompt, or use a file with a `tokenizer.chat_template`")
    });
    Ok(ChatTemplates::new(default, source("tokenizer.chat_template.tool_use")?.map(Ok), &names.collect()))
}

/// As in a folder, a value that is not a number is passed over.
fn sampling_defaults(header: &Header) -> Object {
    let read = |(theirs, ours): (&str, &str)| {
        let number = match *header.metadata.get(&format!("general.sampling.{theirs}"))? {
            Value::Integer(number) => serde_json::Number::from_i128(number),
            Value::Float(number) => serde_json::Number::from_f64(number),
            _ => None,
        };
        Some((ours.to_owned(), number?.into()))
    };
    SAMPLING_KEYS.into_iter().filter_map(read).collect()
}
