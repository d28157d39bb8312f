//! A body of OpenAI's API, from its bytes to the answer that would be written. The first byte chooses the route.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::request::{LANGUAGE_MODEL, check_text};
use super::{Target, assert_one_line, edgy, parse_json, pick, sampling, tool_calls};
use crate::api::{Result, invalid};
use crate::wire::json::measure::Parsed;
use crate::wire::openai::tokenize::{Detokenize, Tokenize};
use crate::wire::openai::{Answer, Refusal, Request, Requests, Route};
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{FinishReason, GenerateRequest, GenerateResponse, Logprob, PromptToken};
use crate::wire::text::generate;

pub const OPENAI: Target = Target { check, sample };

const MAX_ANSWER_BYTES: usize = 256 << 10;

fn check(input: &[u8]) -> Result<()> {
    let (route, body) = input.split_first().ok_or_else(|| invalid!("it chooses no route"))?;
    let checked = match route % 8 {
        0 => parse(body, Detokenize::parse).map(drop),
        1 => parse(body, Tokenize::parse).map(|parsed| check_generate(parsed.request)),
        route => {
            let route = if route % 2 == 0 { Route::Completions } else { Route::Chat };
            parse(body, |body| Request::parse(route, body)?.with_defaults(&Map::new())).and_then(answer)
        }
    };
    checked.inspect_err(assert_one_line)
}

fn parse<T>(body: &[u8], read: impl FnOnce(&[u8]) -> Result<T, Refusal>) -> Result<T> {
    parse_json(body, Parsed::Tree, || read(body).map_err(|refusal| refusal.named_error()))
}

/// The model is tiny, and may well refuse it. But the JSON that was put together for it must be JSON.
fn check_generate(request: GenerateRequest) {
    if let Some(Input::Chat(chat)) = &request.input {
        let tools = chat.tools.iter().map(|tools| &tools.definitions_json);
        let messages = chat.messages.iter().map(|message| &message.extra_json);
        for json in messages.chain(tools).chain([&chat.template_kwargs_json]).filter(|json| !json.is_empty())
        {
            assert!(serde_json::from_str::<serde::de::IgnoredAny>(json).is_ok(), "{json}");
        }
    }
    _ = generate::request(&LANGUAGE_MODEL, request).and_then(check_text).inspect_err(assert_one_line);
}

/// Gives each choice one token, with text that needs escaping.
fn answer(requests: Requests) -> Result<()> {
    let model = ("a\"", LANGUAGE_MODEL.tokenizer.clone());
    let (mut answer, is_streamed) =
        (Answer::new(&requests, model, (1, 2), MAX_ANSWER_BYTES), requests.is_streamed());
    let (mut events, mut choices) = (String::new(), 0);
    for request in requests.take(4) {
        let (prompt, sampling) = (answer.begin_prompt(&request), request.sampling.clone().unwrap());
        let logprob = Logprob { token_id: 1, logprob: f32::NEG_INFINITY, rank: 1, text: "\"\n".into() };
        let scored = |is_wanted: bool| Vec::from_iter(is_wanted.then(|| logprob.clone()));
        let prompt_tokens =
            [false, true].map(|is_scored| PromptToken { token_id: 1, logprobs: scored(is_scored) });
        for index in 0..sampling.n.max(1) {
            let has_prompt = index == 0 && sampling.prompt_logprobs.is_some();
            let response = GenerateResponse {
                index,
                text: "\"\n".into(),
                finish_reason: FinishReason::Stop.into(),
                logprobs: scored(sampling.logprobs.is_some()),
                prompt_logprobs: if has_prompt { prompt_tokens.to_vec() } else { Vec::new() },
                ..Default::default()
            };
            events += &answer.add(prompt, response)?;
            choices += 1;
        }
        check_generate(request);
    }
    let bodies = match is_streamed {
        true => (events + &answer.last_events()).split_terminator("\n\n").map(String::from).collect(),
        false => vec![answer.body()?],
    };
    let finished = bodies.iter().filter(|body| *body != "data: [DONE]").flat_map(|body| {
        let json = if is_streamed { body.strip_prefix("data: ").unwrap() } else { body };
        assert!(!json.contains('\n'), "{json}");
        serde_json::from_str::<Value>(json).unwrap()["choices"].as_array().unwrap().clone()
    });
    let finished = finished.filter(|choice| choice["finish_reason"].is_string());
    assert!(finished.map(|choice| choice["index"].as_u64().unwrap()).eq(0..choices));
    Ok(())
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let route = rng.u8(..8);
    let mut body: Value = serde_json::from_slice(&sampling::sample(rng)).unwrap();
    let mut options = vec![
        ("stream", rng.bool().into()),
        ("stream_options", json!({"include_usage": true, "continuous_usage_stats": rng.bool()})),
        ("n", edgy(rng).into()),
        ("response_format", json!({"type": "json_schema", "json_schema": {"schema": {"type": "object"}}})),
        ("structured_outputs", json!({"choice": ["a.", "é"]})),
    ];
    match route {
        0 => body = json!({"tokens": [edgy(rng), edgy(rng)]}),
        1 => body = pick(rng, &[json!({"prompt": "Café"}), json!({"messages": messages()})]),
        _ if route.is_multiple_of(2) => {
            body["prompt"] = pick(rng, &[json!("Café"), json!(["a", "b"]), json!([1, 2]), json!([[1], [2]])]);
            options.extend([("echo", true.into()), ("prompt_logprobs", edgy(rng).into())]);
        }
        _ => {
            (body["messages"], body["tools"]) = (messages(), tool_calls::definitions());
            let named = json!({"type": "function", "function": {"name": "f"}});
            options.extend([
                ("tool_choice", pick(rng, &["none".into(), "required".into(), named])),
                ("chat_template_kwargs", json!({"enable_thinking": false})),
                ("logprobs", true.into()),
            ]);
        }
    }
    for (key, value) in options.into_iter().filter(|_| route > 1 && rng.u8(..3) == 0) {
        body[key] = value;
    }
    [vec![route], body.to_string().into()].concat()
}

fn messages() -> Value {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": r#"{"a": 1}"#}});
    json!([
        {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ])
}
