//! Log-probabilities in their three forms: a chat's, a plain completion's, and vLLM's `prompt_logprobs`.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::request::{Form, Route};
use super::write::{Json, push_item};
use crate::text::Tokenizer;
use crate::wire::proto::v1::{Logprob, PromptToken};

/// JSON has no minus infinity, and OpenAI writes this in its place.
const LEAST_LOGPROB: f32 = -9999.0;

/// The contents of the lists in a choice's `logprobs`.
#[derive(Default, Clone)]
pub struct Logprobs {
    /// A chat has this one alone, of whole entries.
    tokens: String,
    token_logprobs: String,
    top_logprobs: String,
    text_offset: String,
}

impl Logprobs {
    pub fn bytes(&self) -> usize {
        self.tokens.len() + self.token_logprobs.len() + self.top_logprobs.len() + self.text_offset.len()
    }

    /// `logprobs` has the token first, and is empty for a token that nothing predicts.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        form: &Form,
        token: u32,
        logprobs: &[Logprob],
        offset: usize,
    ) {
        let top = likeliest(logprobs, form.logprobs.unwrap_or(0));
        if form.route == Route::Chat {
            let Some(chosen) = logprobs.first() else { return };
            let keys = |entry: &Logprob| {
                let bytes = tokenizer.bytes_of(entry.token_id);
                let text =
                    id_name(form, entry.token_id).unwrap_or_else(|| String::from_utf8_lossy(&bytes).into());
                format!(r#""token":{},"logprob":{},"bytes":{}"#, Json(text), value(entry), Json(bytes))
            };
            let mut others = String::new();
            top.into_iter().for_each(|entry| push_item(&mut others, format_args!("{{{}}}", keys(entry))));
            return push_item(
                &mut self.tokens,
                format_args!(r#"{{{},"top_logprobs":[{others}]}}"#, keys(chosen)),
            );
        }
        let name = |token| id_name(form, token).unwrap_or_else(|| distinct_name(tokenizer.bytes_of(token)));
        push_item(&mut self.tokens, Json(name(token)));
        push_item(&mut self.text_offset, offset);
        let Some(chosen) = logprobs.first() else {
            push_item(&mut self.token_logprobs, "null");
            return push_item(&mut self.top_logprobs, "null");
        };
        push_item(&mut self.token_logprobs, value(chosen));
        // Where two tokens read the same, the likelier keeps the name.
        let (mut members, mut names) = (String::new(), BTreeSet::new());
        for entry in top.into_iter().chain([chosen]) {
            let name = name(entry.token_id);
            if !names.contains(&name) {
                push_item(&mut members, format_args!("{}:{}", Json(&name), value(entry)));
                names.insert(name);
            }
        }
        push_item(&mut self.top_logprobs, format_args!("{{{members}}}"));
    }

    pub fn write(&self, form: &Form, out: &mut String) {
        let Self { tokens, token_logprobs, top_logprobs, text_offset } = self;
        _ = match form.route {
            _ if form.logprobs.is_none() => write!(out, "null"),
            Route::Chat => write!(out, r#"{{"content":[{tokens}],"refusal":null}}"#),
            Route::Completions => write!(
                out,
                r#"{{"tokens":[{tokens}],"token_logprobs":[{token_logprobs}],"top_logprobs":[{top_logprobs}],"text_offset":[{text_offset}]}}"#
            ),
        };
    }
}

/// The contents of vLLM's list: for each token of the prompt, an object with token ids as its keys.
pub fn of_prompt(prompt: &[PromptToken], top: u32) -> String {
    let mut items = String::new();
    for PromptToken { logprobs, .. } in prompt {
        let Some(own) = logprobs.first() else {
            push_item(&mut items, "null");
            continue;
        };
        let mut members = String::new();
        let others = likeliest(logprobs, top).into_iter().filter(|entry| entry.token_id != own.token_id);
        for entry @ Logprob { token_id, rank, text, .. } in [own].into_iter().chain(others) {
            let (logprob, text) = (value(entry), Json(text));
            push_item(
                &mut members,
                format_args!(r#""{token_id}":{{"logprob":{logprob},"rank":{rank},"decoded_token":{text}}}"#),
            );
        }
        push_item(&mut items, format_args!("{{{members}}}"));
    }
    items
}

fn likeliest(logprobs: &[Logprob], count: u32) -> Vec<&Logprob> {
    let mut sorted: Vec<_> = logprobs.iter().collect();
    sorted.sort_by_key(|entry| entry.rank);
    sorted.truncate(count as usize);
    sorted
}

fn value(entry: &Logprob) -> Json<f32> {
    Json(entry.logprob.max(LEAST_LOGPROB))
}

fn id_name(form: &Form, token: u32) -> Option<String> {
    form.tokens_as_ids.then(|| format!("token_id:{token}"))
}

/// Parts of characters would all read as U+FFFD, so OpenAI spells out their bytes.
fn distinct_name(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| {
        error.as_bytes().iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}"))
    })
}
