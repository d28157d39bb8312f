//! The messages of `Generate`.

use std::num::NonZeroU64;
use std::time::Duration;

use serde_json::{Map, Value};

use super::outputs::Generation;
use super::tools;
use crate::api::{Result, invalid};
use crate::llm::{
    Finish, GeneratedToken, LanguageModel, Logprob, Prompt, PromptToken, SamplingParams, TextRequest,
};
use crate::text::{Chat, ChatMessage, Constraint};
use crate::wire::proto::v1::constraint::Kind;
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{self, FinishReason, GenerateRequest, GenerateResponse, Sampling};

pub fn request(model: &LanguageModel, mut message: GenerateRequest) -> Result<TextRequest> {
    let tools = tools::take(&model.tokenizer, &mut message)?;
    let never_skipped = tools::marker_tokens(&model.tokenizer, tools.as_ref());
    let turn = |v1::ChatMessage { role, content, extra_json }| ChatMessage { role, content, extra_json };
    let prompt = match message.input {
        Some(Input::Prompt(text)) => Prompt::Text(text),
        Some(Input::TokenIds(tokens)) => {
            Prompt::Tokens(model.token_ids(tokens.ids.into_iter().map(i64::from))?)
        }
        Some(Input::Chat(v1::Chat { messages, template_kwargs_json, .. })) => Prompt::Chat(Chat {
            messages: messages.into_iter().map(turn).collect(),
            template_kwargs_json,
            tools,
        }),
        None => return Err(invalid!("expected one of `prompt`, `token_ids` and `chat`, got none")),
    };
    let sampling = message.sampling.unwrap_or_default();
    Ok(TextRequest {
        prompt,
        open_ended: sampling.max_tokens.is_none(),
        sampling: SamplingParams { never_skipped, ..parameters(sampling) },
        constraint: message.constraint.and_then(|constraint| constraint.kind).map(|kind| match kind {
            Kind::JsonSchema(json) => Constraint::JsonSchema(json),
            Kind::Regex(regex) => Constraint::Regex(regex),
            Kind::Lark(lark) => Constraint::Lark(lark),
        }),
        cumulative_logprob: false,
        echo: false,
        streams: true,
        priority: NonZeroU64::new(message.priority),
        timeout: Some(Duration::from_micros(message.queue_timeout_microseconds))
            .filter(|timeout| !timeout.is_zero()),
    })
}

fn parameters(sampling: Sampling) -> SamplingParams {
    let default = SamplingParams::default();
    SamplingParams {
        max_tokens: sampling.max_tokens.map_or(default.max_tokens, |tokens| tokens as usize),
        min_tokens: sampling.min_tokens as usize,
        temperature: sampling.temperature.unwrap_or(default.temperature),
        top_p: sampling.top_p.unwrap_or(default.top_p),
        top_k: sampling.top_k as usize,
        min_p: sampling.min_p,
        repetition_penalty: sampling.repetition_penalty.unwrap_or(default.repetition_penalty),
        presence_penalty: sampling.presence_penalty,
        frequency_penalty: sampling.frequency_penalty,
        seed: sampling.seed,
        stop: sampling.stop,
        stop_token_ids: sampling.stop_token_ids,
        ignore_eos: sampling.ignore_eos,
        skip_special_tokens: sampling.skip_special_tokens.unwrap_or(default.skip_special_tokens),
        never_skipped: default.never_skipped,
        include_stop_str_in_output: sampling.include_stop_str_in_output,
        logprobs: sampling.logprobs.map(|top| top as usize),
        prompt_logprobs: sampling.prompt_logprobs.map(|top| top as usize),
        n: sampling.n.max(1) as usize,
        logit_bias: sampling.logit_bias,
    }
}

/// The typed fields for the keys of `sampling_parameters`. Token ids are left for the server to check.
pub fn sampling(mut keys: Map<String, Value>) -> Result<Sampling> {
    let has_limit = keys.contains_key("max_tokens");
    // The other form's default would refuse a larger `min_tokens`.
    keys.entry("max_tokens").or_insert(u32::MAX.into());
    let given = SamplingParams::from_json(&keys, u32::MAX as usize)?;
    Ok(Sampling {
        max_tokens: has_limit.then_some(given.max_tokens as u32),
        min_tokens: given.min_tokens as u32,
        temperature: Some(given.temperature),
        top_p: Some(given.top_p),
        top_k: given.top_k as u32,
        min_p: given.min_p,
        repetition_penalty: Some(given.repetition_penalty),
        presence_penalty: given.presence_penalty,
        frequency_penalty: given.frequency_penalty,
        seed: given.seed,
        stop: given.stop,
        stop_token_ids: given.stop_token_ids,
        ignore_eos: given.ignore_eos,
        skip_special_tokens: Some(given.skip_special_tokens),
        include_stop_str_in_output: given.include_stop_str_in_output,
        logprobs: given.logprobs.map(|top| top as u32),
        // 0 means 1, and keeps the fingerprints of results that `replay` wrote before there were choices.
        n: if given.n == 1 { 0 } else { given.n as u32 },
        logit_bias: given.logit_bias,
        prompt_logprobs: None,
    })
}

pub(super) fn response(generation: &Generation, piece: GeneratedToken) -> GenerateResponse {
    let logprob = |Logprob { token, logprob, rank }| v1::Logprob {
        token_id: token,
        text: generation.model.tokenizer.token_text(token),
        logprob,
        rank,
    };
    let prompt_token = |PromptToken { token, logprobs }| v1::PromptToken {
        token_id: token,
        logprobs: logprobs.into_iter().map(logprob).collect(),
    };
    let finish_reason = match piece.finish {
        None => FinishReason::Unspecified,
        Some(Finish::Stop) => FinishReason::Stop,
        Some(Finish::Length) => FinishReason::Length,
    };
    GenerateResponse {
        text: piece.text,
        token_id: piece.token,
        finish_reason: finish_reason.into(),
        seed: generation.seed,
        prompt_tokens: generation.prompt_tokens as u32,
        generated_tokens: generation.generated_tokens[piece.index] as u32,
        logprobs: piece.logprobs.into_iter().map(logprob).collect(),
        cumulative_logprob: piece.cumulative_logprob,
        index: piece.index as u32,
        prompt_logprobs: piece.prompt_logprobs.into_iter().map(prompt_token).collect(),
        ..Default::default()
    }
}
