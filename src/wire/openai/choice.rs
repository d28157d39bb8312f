//! One of an answer's choices: all of it, or in a stream what has not been sent yet.

use std::fmt::Write;

use super::logprobs::{self, Logprobs};
use super::offsets::{self, Offsets};
use super::request::{Form, Route};
use super::write::{Json, push_item, push_text};
use crate::text::Tokenizer;
use crate::wire::proto::v1::{FinishReason, GenerateResponse, PromptToken, ToolCallPart};

/// The keys around a choice's contents, or around a call's.
const KEYS_BYTES: usize = 64;

#[derive(Default, Clone)]
pub struct Choice {
    /// As it stands in a JSON string.
    text: String,
    logprobs: Logprobs,
    prompt_logprobs: Option<String>,
    /// Their arguments stand as in a JSON string.
    calls: Vec<ToolCallPart>,
    pub finish: FinishReason,
    offsets: Offsets,
}

impl Choice {
    /// What every choice of a prompt begins with. `echo` is the prompt's text, if that is wanted.
    pub fn opening(tokenizer: &Tokenizer, form: &Form, echo: &str, prompt: &[PromptToken]) -> Self {
        let prompt_logprobs = form.prompt_logprobs.map(|top| logprobs::of_prompt(prompt, top));
        let mut choice = Self { prompt_logprobs, offsets: Offsets::after(echo), ..Default::default() };
        push_text(&mut choice.text, echo);
        if form.echo && form.logprobs.is_some() {
            let places = offsets::in_prompt(tokenizer, echo, prompt.iter().map(|token| token.token_id));
            for (token, place) in prompt.iter().zip(places) {
                choice.logprobs.push(tokenizer, form, token.token_id, &token.logprobs, place);
            }
        }
        choice
    }

    pub fn add(&mut self, tokenizer: &Tokenizer, form: &Form, response: GenerateResponse) {
        if !form.generates {
            self.finish = FinishReason::Length;
            return;
        }
        self.finish = response.finish_reason();
        push_text(&mut self.text, &response.text);
        if form.logprobs.is_some() {
            let token = response.token_id;
            let has_text = tokenizer.token_name(token, form.skip_special_tokens).is_some();
            let place = self.offsets.push(&if has_text { tokenizer.bytes_of(token) } else { Vec::new() });
            self.logprobs.push(tokenizer, form, token, &response.logprobs, place);
        }
        for mut part in response.tool_calls {
            let arguments = std::mem::take(&mut part.arguments);
            let place = self.calls.iter().rposition(|call| call.index == part.index);
            let call = match place {
                Some(place) => &mut self.calls[place],
                None => self.calls.push_mut(part),
            };
            push_text(&mut call.arguments, &arguments);
        }
    }

    /// About as many as [`Self::write`] writes.
    pub fn bytes(&self) -> usize {
        let of_call =
            |call: &ToolCallPart| KEYS_BYTES + call.id.len() + call.name.len() + call.arguments.len();
        let prompt_bytes = self.prompt_logprobs.as_ref().map_or(0, String::len);
        KEYS_BYTES
            + self.text.len()
            + self.logprobs.bytes()
            + prompt_bytes
            + self.calls.iter().map(of_call).sum::<usize>()
    }

    /// Whether there is nothing to tell a stream's reader, as when a token is held back for a stop string.
    pub fn is_empty(&self) -> bool {
        self.bytes() == KEYS_BYTES && self.finish == FinishReason::Unspecified
    }

    /// Forgets what has been sent.
    pub fn clear(&mut self) {
        *self = Self { offsets: std::mem::take(&mut self.offsets), ..Default::default() };
    }

    /// A chat has them beside its choices, and a plain completion in each.
    pub fn write_prompt_logprobs(&self, out: &mut String) {
        if let Some(items) = &self.prompt_logprobs {
            _ = write!(out, r#","prompt_logprobs":[{items}]"#);
        }
    }

    pub fn write(&self, form: &Form, index: usize, out: &mut String) {
        _ = write!(out, r#"{{"index":{index},"#);
        let text = &self.text;
        _ = match (form.route, form.stream, text.is_empty()) {
            (Route::Completions, ..) => write!(out, r#""text":"{text}""#),
            (Route::Chat, true, true) => write!(out, r#""delta":{{{}}}"#, self.calls_member(form, "")),
            (Route::Chat, true, false) => {
                write!(out, r#""delta":{{"content":"{text}"{}}}"#, self.calls_member(form, ","))
            }
            (Route::Chat, false, is_empty) => {
                out.push_str(r#""message":{"role":"assistant","refusal":null,"content":"#);
                _ = if is_empty && !self.calls.is_empty() {
                    write!(out, "null")
                } else {
                    write!(out, r#""{text}""#)
                };
                write!(out, "{}}}", self.calls_member(form, ","))
            }
        };
        if form.route == Route::Completions {
            self.write_prompt_logprobs(out);
        }
        out.push_str(r#","logprobs":"#);
        self.logprobs.write(form, out);
        out.push_str(match self.finish {
            FinishReason::Unspecified => r#","finish_reason":null}"#,
            FinishReason::Stop => r#","finish_reason":"stop"}"#,
            FinishReason::Length => r#","finish_reason":"length"}"#,
            FinishReason::ToolCalls => r#","finish_reason":"tool_calls"}"#,
        });
    }

    /// Nothing if there are no calls.
    fn calls_member(&self, form: &Form, comma: &str) -> String {
        let mut items = String::new();
        for ToolCallPart { index, id, name, arguments } in &self.calls {
            let index = if form.stream { format!(r#""index":{index},"#) } else { String::new() };
            // Clients join the parts of a call key by key, so only its first may have these.
            let opening = match id.as_str() {
                "" => r#""function":{"#.to_owned(),
                id => format!(r#""id":{},"type":"function","function":{{"name":{},"#, Json(id), Json(name)),
            };
            push_item(&mut items, format_args!(r#"{{{index}{opening}"arguments":"{arguments}"}}}}"#));
        }
        if items.is_empty() { items } else { format!(r#"{comma}"tool_calls":[{items}]"#) }
    }
}
