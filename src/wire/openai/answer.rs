//! The responses to a request's prompts, as server-sent events or as one body.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use super::choice::Choice;
use super::request::{Form, Requests, Route};
use super::write::Json;
use crate::api::units::show_size;
use crate::api::{Error, Result};
use crate::text::Tokenizer;
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{FinishReason, GenerateRequest, GenerateResponse, Logprob};

/// Growing strings have room to spare, and the body is a copy of them.
const MEMORY_FACTOR: usize = 3;
/// A logprob's keys and numbers as JSON, and what each byte of its token can add to them.
const LOGPROB_BYTES: usize = 96;
const ESCAPED_BYTES: usize = 10;
/// Enough for most.
const EVENT_BYTES: usize = 320;
const ADVICE: &str = "stream it, or ask for fewer tokens, choices or logprobs";

pub struct Answer {
    form: Form,
    tokenizer: Arc<Tokenizer>,
    /// The keys that the body and every event begin with.
    head: String,
    max_bytes: usize,
    /// Those with a choice that has not begun, by their number.
    prompts: BTreeMap<usize, Prompt>,
    prompt_count: usize,
    /// By their index. A stream keeps only those that have not finished.
    choices: BTreeMap<usize, Choice>,
    /// The sum over `choices`, and over the prompts' openings.
    choice_bytes: usize,
    opening_bytes: usize,
    prompt_tokens: u64,
    completion_tokens: u64,
}

struct Prompt {
    echo: Option<Input>,
    /// Made from its first response.
    opening: Option<Choice>,
    choices_begun: u32,
}

impl Answer {
    /// `created` is in seconds since 1970. A whole answer may have `max_bytes`.
    pub fn new(
        requests: &Requests,
        (model, tokenizer): (&str, Arc<Tokenizer>),
        (id, created): (u128, u64),
        max_bytes: usize,
    ) -> Self {
        let form = requests.form;
        let (prefix, object) = match (form.route, form.stream) {
            (Route::Completions, _) => ("cmpl", "text_completion"),
            (Route::Chat, false) => ("chatcmpl", "chat.completion"),
            (Route::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let model = Json(model);
        Self {
            head: format!(
                r#"{{"id":"{prefix}-{id:032x}","object":"{object}","created":{created},"model":{model},"choices":["#
            ),
            form,
            tokenizer,
            max_bytes,
            prompts: BTreeMap::new(),
            prompt_count: 0,
            choices: BTreeMap::new(),
            choice_bytes: 0,
            opening_bytes: 0,
            prompt_tokens: 0,
            completion_tokens: 0,
        }
    }

    /// To be called for each prompt in turn, before it is sent. Returns its number.
    pub fn begin_prompt(&mut self, request: &GenerateRequest) -> usize {
        let echo = request.input.as_ref().filter(|_| self.form.echo).cloned();
        self.prompts.insert(self.prompt_count, Prompt { echo, opening: None, choices_begun: 0 });
        self.prompt_count += 1;
        self.prompt_count - 1
    }

    /// A bound on the JSON that a response adds.
    pub fn added_bytes(&self, prompt: usize, response: &GenerateResponse) -> usize {
        let of = |logprobs: &[Logprob]| -> usize {
            logprobs.iter().map(|entry| LOGPROB_BYTES + ESCAPED_BYTES * entry.text.len()).sum()
        };
        let opening_bytes = match self.prompts.get(&prompt) {
            _ if self.choices.contains_key(&self.index(prompt, response)) => 0,
            Some(Prompt { opening: Some(opening), .. }) => opening.bytes(),
            Some(Prompt { echo: Some(Input::Prompt(text)), .. }) => ESCAPED_BYTES * text.len(),
            Some(Prompt { echo: Some(Input::TokenIds(tokens)), .. }) => LOGPROB_BYTES * tokens.ids.len(),
            _ => 0,
        };
        let prompt_bytes: usize = response.prompt_logprobs.iter().map(|token| of(&token.logprobs)).sum();
        opening_bytes + prompt_bytes + of(&response.logprobs) + ESCAPED_BYTES * response.text.len()
    }

    /// The host memory that it needs once `added_bytes` have been added.
    pub fn memory_bytes(&self, added_bytes: usize) -> usize {
        MEMORY_FACTOR * (self.choice_bytes + added_bytes)
            + self.opening_bytes
            + self.choices.len() * 2 * size_of::<Choice>()
    }

    /// Returns the events that a stream now has to send, if any.
    pub fn add(&mut self, prompt: usize, response: GenerateResponse) -> Result<String> {
        let mut events = String::with_capacity(if self.form.stream { EVENT_BYTES } else { 0 });
        let index = self.index(prompt, &response);
        let mut choice = match self.choices.remove(&index) {
            Some(choice) => {
                self.choice_bytes -= choice.bytes();
                choice
            }
            None => self.begin_choice(prompt, &response, &mut events),
        };
        self.completion_tokens += u64::from(self.form.generates);
        choice.add(&self.tokenizer, &self.form, response);
        if self.form.stream && !choice.is_empty() {
            self.write_event(&mut events, self.form.continuous_usage, |out| {
                choice.write(&self.form, index, out)
            });
            if choice.finish != FinishReason::Unspecified {
                return Ok(events);
            }
            choice.clear();
        }
        self.choice_bytes += choice.bytes();
        self.choices.insert(index, choice);
        if !self.form.stream {
            check_size(self.choice_bytes, self.max_bytes, ADVICE)?;
        }
        Ok(events)
    }

    /// Those that end a stream.
    pub fn last_events(&self) -> String {
        let mut events = String::new();
        if self.form.include_usage {
            self.write_event(&mut events, true, |_| {});
        }
        events + "data: [DONE]\n\n"
    }

    pub fn body(&self) -> Result<String> {
        let mut body = String::with_capacity(self.choice_bytes + self.choices.len() * size_of::<Choice>());
        body.push_str(&self.head);
        for (&index, choice) in &self.choices {
            body.push_str(if index == 0 { "" } else { "," });
            choice.write(&self.form, index, &mut body);
        }
        body.push(']');
        if let (Route::Chat, Some(first)) = (self.form.route, self.choices.get(&0)) {
            first.write_prompt_logprobs(&mut body);
        }
        self.write_usage(&mut body);
        body.push('}');
        check_size(body.len(), self.max_bytes, ADVICE).and(Ok(body))
    }

    fn index(&self, prompt: usize, response: &GenerateResponse) -> usize {
        prompt * self.form.choices as usize + response.index as usize
    }

    fn begin_choice(&mut self, number: usize, response: &GenerateResponse, events: &mut String) -> Choice {
        let mut prompt = self.prompts.remove(&number).expect("each of a prompt's choices begins once");
        let opening = prompt.opening.take().inspect(|opening| self.opening_bytes -= opening.bytes());
        let opening = opening.unwrap_or_else(|| {
            self.prompt_tokens += u64::from(response.prompt_tokens);
            if self.form.stream && self.form.route == Route::Chat {
                self.write_roles(events);
            }
            let echo = match prompt.echo.take() {
                Some(Input::Prompt(text)) => text,
                Some(Input::TokenIds(tokens)) => self.tokenizer.decode(&tokens.ids, false),
                _ => String::new(),
            };
            Choice::opening(&self.tokenizer, &self.form, &echo, &response.prompt_logprobs)
        });
        prompt.choices_begun += 1;
        if prompt.choices_begun < self.form.choices {
            self.opening_bytes += opening.bytes();
            self.prompts.insert(number, Prompt { opening: Some(opening.clone()), ..prompt });
        }
        opening
    }

    /// OpenAI's stream helper needs the choices to begin in order, and counts any logprobs of the first event twice.
    fn write_roles(&self, events: &mut String) {
        const REST: &str =
            r#""delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null"#;
        for index in 0..self.form.choices {
            self.write_event(events, self.form.continuous_usage, |out| {
                _ = write!(out, r#"{{"index":{index},{REST}}}"#)
            });
        }
    }

    fn write_event(&self, out: &mut String, has_usage: bool, write_choice: impl FnOnce(&mut String)) {
        out.push_str("data: ");
        out.push_str(&self.head);
        write_choice(out);
        out.push(']');
        if has_usage {
            self.write_usage(out);
        } else if self.form.include_usage {
            out.push_str(r#","usage":null"#);
        }
        out.push_str("}\n\n");
    }

    fn write_usage(&self, out: &mut String) {
        let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
        let total = prompt + completion;
        _ = write!(
            out,
            r#","usage":{{"prompt_tokens":{prompt},"completion_tokens":{completion},"total_tokens":{total}}}"#
        );
    }
}

pub fn check_size(bytes: usize, max_bytes: usize, advice: &str) -> Result<()> {
    if bytes <= max_bytes {
        return Ok(());
    }
    let (size, limit) = (show_size(bytes), show_size(max_bytes));
    Err(Error::TooLarge(format!("the answer has reached {size}, and --max-message is {limit}; {advice}")))
}
