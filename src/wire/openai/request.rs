//! A request for completions, as a `GenerateRequest` for each of its prompts.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::keys::{Keys, flag, integer, list, string, token_ids, wrong};
use super::refusal::{Refusal, Result};
use super::sampling::SamplingKeys;
use super::{constraint, messages, unsupported};
use crate::api::invalid;
use crate::llm::{MAX_CHOICES, MAX_LOGPROBS, MAX_PROMPT_LOGPROBS};
use crate::wire::json::fields;
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{GenerateRequest, Sampling, TokenIds};

const MAX_PROMPTS: usize = 2048;
/// OpenAI's default for plain completions. A chat goes on for as long as it has room.
const COMPLETION_TOKENS: u32 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Completions,
    Chat,
}

/// How the answer is to be written.
#[derive(Debug, Clone, Copy)]
pub struct Form {
    pub route: Route,
    pub stream: bool,
    pub include_usage: bool,
    /// Every event has the usage so far.
    pub continuous_usage: bool,
    /// For each prompt.
    pub choices: u32,
    pub echo: bool,
    /// False for a `max_tokens` of 0. The model then makes one token, which is left out.
    pub generates: bool,
    /// How many of the likeliest tokens go with each token.
    pub logprobs: Option<u32>,
    /// The same for vLLM's `prompt_logprobs`.
    pub prompt_logprobs: Option<u32>,
    pub tokens_as_ids: bool,
    pub skip_special_tokens: bool,
}

#[derive(Debug)]
pub struct Request {
    form: Form,
    prompts: Vec<Input>,
    sampling_keys: SamplingKeys,
    /// Everything else that the prompts share.
    shared: GenerateRequest,
}

/// A request for each prompt, made only when it is needed, since each has a copy of what they share.
pub struct Requests {
    pub(super) form: Form,
    prompts: std::vec::IntoIter<Input>,
    shared: GenerateRequest,
}

impl Request {
    pub fn parse(route: Route, body: &[u8]) -> Result<Self> {
        let keys = &mut Keys::of_body(body)?;
        let is_chat = route == Route::Chat;
        let prompts = if is_chat {
            vec![Input::Chat(messages::take_chat(keys)?)]
        } else {
            keys.require("prompt", prompts)?
        };
        // A template writes its own special tokens.
        if keys.take("add_special_tokens", flag)? == Some(is_chat)
            && !matches!(prompts[0], Input::TokenIds(_))
        {
            let error = invalid!("only `{}` is supported here; send token ids instead", !is_chat);
            return Err(Refusal::of("add_special_tokens", error));
        }
        let max_tokens = take_max_tokens(keys, route)?;
        let form = take_form(keys, route, max_tokens != Some(0))?;
        let sampling = Sampling {
            max_tokens: max_tokens.map(|tokens| tokens.max(1)),
            n: form.choices,
            logprobs: form.logprobs,
            prompt_logprobs: form.prompt_logprobs.max(form.logprobs.filter(|_| form.echo)),
            ..Default::default()
        };
        let shared = GenerateRequest {
            model: keys.take("model", string)?.unwrap_or_default(),
            sampling: Some(sampling),
            priority: keys.take("priority", |json| Ok(fields::integer(json)?))?.unwrap_or(0),
            constraint: constraint::take(keys)?,
            ..Default::default()
        };
        let sampling_keys = SamplingKeys::take(keys)?;
        unsupported::refuse(keys)?;
        Ok(Self { form, prompts, sampling_keys, shared })
    }

    /// Empty for the only language model.
    pub fn model(&self) -> &str {
        &self.shared.model
    }

    /// `defaults` are the model's, for the sampling keys that the request left out.
    pub fn with_defaults(self, defaults: &Map<String, Value>) -> Result<Requests> {
        let Self { mut form, prompts, sampling_keys, mut shared } = self;
        let Sampling { max_tokens, n, logprobs, prompt_logprobs, .. } = shared.sampling.unwrap_or_default();
        let rest = sampling_keys.with_defaults(defaults)?;
        if let Some(most) = max_tokens.filter(|&most| most < rest.min_tokens) {
            let error = invalid!("expected at most `max_tokens` ({most}), got {}", rest.min_tokens);
            return Err(Refusal::of("min_tokens", error));
        }
        form.skip_special_tokens = rest.skip_special_tokens != Some(false);
        shared.sampling = Some(Sampling { max_tokens, n, logprobs, prompt_logprobs, ..rest });
        Ok(Requests { form, prompts: prompts.into_iter(), shared })
    }
}

impl Requests {
    pub fn is_streamed(&self) -> bool {
        self.form.stream
    }
}

impl Iterator for Requests {
    type Item = GenerateRequest;

    fn next(&mut self) -> Option<GenerateRequest> {
        let input = Some(self.prompts.next()?);
        let is_last = self.prompts.len() == 0;
        let shared = if is_last { std::mem::take(&mut self.shared) } else { self.shared.clone() };
        Some(GenerateRequest { input, ..shared })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.prompts.size_hint()
    }
}

impl ExactSizeIterator for Requests {}

/// A string or a list of token ids, or a list of either.
fn prompts(json: &str) -> Result<Vec<Input>> {
    let prompt = |json: &str| match json.as_bytes()[0] {
        b'"' => Ok(Input::Prompt(string(json)?)),
        b'[' => Ok(Input::TokenIds(TokenIds { ids: token_ids(json)? })),
        _ => wrong("a string or a list of token ids", json),
    };
    if !json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['"', '['])) {
        return Ok(vec![prompt(json)?]);
    }
    match serde_json::from_str::<Vec<IgnoredAny>>(json).map_or(0, |items| items.len()) {
        ..=MAX_PROMPTS => list(json, prompt),
        count => Err(invalid!("expected at most {MAX_PROMPTS} prompts, got {count}").into()),
    }
}

fn take_max_tokens(keys: &mut Keys, route: Route) -> Result<Option<u32>> {
    let count = integer(u32::from(route == Route::Chat)..=u32::MAX);
    let (newer, older) = (keys.take("max_completion_tokens", &count)?, keys.take("max_tokens", &count)?);
    Ok(newer.or(older).or((route == Route::Completions).then_some(COMPLETION_TOKENS)))
}

fn take_form(keys: &mut Keys, route: Route, generates: bool) -> Result<Form> {
    let echo = route == Route::Completions && keys.is_set("echo")?;
    let count = integer(0..=if echo { MAX_PROMPT_LOGPROBS } else { MAX_LOGPROBS } as u32);
    let logprobs = match route {
        Route::Completions => {
            keys.take("logprobs", |json| (json != "false").then(|| count(json)).transpose())?.flatten()
        }
        Route::Chat => match (keys.is_set("logprobs")?, keys.take("top_logprobs", &count)?.unwrap_or(0)) {
            (false, 1..) => {
                return Err(Refusal::of("top_logprobs", invalid!("it needs `logprobs` to be true")));
            }
            (is_wanted, top) => is_wanted.then_some(top),
        },
    };
    let stream = keys.is_set("stream")?;
    let usage = keys.take("stream_options", |json| {
        let mut options = Keys::parse(json)?;
        Ok((options.is_set("include_usage")?, options.is_set("continuous_usage_stats")?))
    })?;
    let (include_usage, continuous_usage) = usage.unwrap_or_default();
    let prompt_logprobs = keys.take("prompt_logprobs", integer(0..=MAX_PROMPT_LOGPROBS as u32))?;
    if stream && prompt_logprobs.is_some() {
        return Err(Refusal::of("prompt_logprobs", invalid!("it cannot be used together with `stream`")));
    }
    let choices = keys.take("n", integer(1..=MAX_CHOICES as u32))?.unwrap_or(1);
    // The best n of n are all of them.
    keys.take("best_of", integer(choices..=choices)).map_err(|_| {
        Refusal::of("best_of", invalid!("only the same value as `n` ({choices}) is supported"))
    })?;
    Ok(Form {
        route,
        stream,
        include_usage,
        continuous_usage: include_usage && continuous_usage,
        choices,
        echo,
        generates,
        logprobs,
        prompt_logprobs,
        tokens_as_ids: keys.is_set("return_tokens_as_token_ids")?,
        skip_special_tokens: true,
    })
}
