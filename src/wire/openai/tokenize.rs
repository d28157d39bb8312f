//! The bodies of vLLM's `/tokenize` and `/detokenize`.

use super::keys::{Keys, flag, string, token_ids};
use super::refusal::Result;
use super::write::{Json, push_item};
use super::{messages, unsupported};
use crate::llm::LanguageModel;
use crate::wire::proto::v1::GenerateRequest;
use crate::wire::proto::v1::generate_request::Input;

pub struct Tokenize {
    /// It has only its model and its input.
    pub request: GenerateRequest,
    pub add_special_tokens: bool,
    pub return_token_strs: bool,
}

impl Tokenize {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let keys = &mut Keys::of_body(body)?;
        let model = keys.take("model", string)?.unwrap_or_default();
        let is_chat = keys.rest().any(|(key, _)| key == "messages");
        let input = Some(match is_chat {
            true => Input::Chat(messages::take_chat(keys)?),
            false => Input::Prompt(keys.require("prompt", string)?),
        });
        let add_special_tokens = keys.take("add_special_tokens", flag)?.unwrap_or(!is_chat);
        let return_token_strs = keys.is_set("return_token_strs")?;
        unsupported::refuse(keys)?;
        Ok(Self {
            request: GenerateRequest { model, input, ..Default::default() },
            add_special_tokens,
            return_token_strs,
        })
    }
}

pub fn tokens_body(model: &LanguageModel, tokens: &[u32], with_names: bool) -> String {
    let names = with_names.then(|| {
        let mut names = String::new();
        tokens
            .iter()
            .for_each(|&token| push_item(&mut names, Json(model.tokenizer.token_name(token, false))));
        format!("[{names}]")
    });
    let (count, context, names) = (tokens.len(), model.context_tokens, names.as_deref().unwrap_or("null"));
    format!(r#"{{"count":{count},"max_model_len":{context},"tokens":{},"token_strs":{names}}}"#, Json(tokens))
}

pub struct Detokenize {
    pub model: String,
    pub tokens: Vec<u32>,
}

impl Detokenize {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let keys = &mut Keys::of_body(body)?;
        Ok(Self {
            model: keys.take("model", string)?.unwrap_or_default(),
            tokens: keys.require("tokens", token_ids)?,
        })
    }
}

pub fn text_body(text: &str) -> String {
    format!(r#"{{"prompt":{}}}"#, Json(text))
}
