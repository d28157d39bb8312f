//! A request's messages and template variables, in the form that chat templates read.

use serde_json::value::RawValue;

use super::keys::{Keys, flag, list, object, one_of, string, wrong};
use super::refusal::Result;
use super::tools;
use super::write::Json;
use crate::api::invalid;
use crate::wire::proto::v1::{Chat, ChatMessage};

/// `ipython` is Llama 3's name for `tool`.
const ROLES: &[&str] = &["system", "developer", "user", "assistant", "tool", "ipython"];

pub fn take_chat(keys: &mut Keys) -> Result<Chat> {
    let messages = keys.require("messages", |json| match list(json, message)? {
        messages if messages.is_empty() => wrong("at least one message", json),
        messages => Ok(messages),
    })?;
    Ok(Chat { messages, template_kwargs_json: take_variables(keys)?, tools: Some(tools::take(keys)?) })
}

/// As in vLLM, a few keys of the request are variables too, and `chat_template_kwargs` overrides them.
fn take_variables(keys: &mut Keys) -> Result<String> {
    let boolean = |is_true| if is_true { "true" } else { "false" };
    let mut variables = Keys::default();
    if let Some(adds_prompt) = keys.take("add_generation_prompt", flag)? {
        variables.add("add_generation_prompt", boolean(adds_prompt));
    }
    if let Some(documents) = keys.take("documents", |json| list(json, object).and(Ok(json)))? {
        variables.add("documents", documents);
    }
    if let Some((effort, json)) = keys.take("reasoning_effort", |json| Ok((string(json)?, json)))? {
        variables.add("reasoning_effort", json);
        variables.add("enable_thinking", boolean(effort != "none"));
    }
    for (name, json) in keys.take("chat_template_kwargs", Keys::parse)?.iter().flat_map(Keys::rest) {
        variables.add(name, json);
    }
    Ok(variables.into_json())
}

fn message(json: &str) -> Result<ChatMessage> {
    let mut keys = Keys::parse(json)?;
    let role = keys.require("role", one_of(ROLES))?;
    let content = match role {
        "assistant" => keys.take("content", content)?.or(keys.take("refusal", string)?).unwrap_or_default(),
        _ => keys.require("content", content)?,
    };
    for key in ["function_call", "audio"] {
        keys.take(key, |_| Err::<(), _>(invalid!("it is not supported; remove it").into()))?;
    }
    let calls = keys.take("tool_calls", |json| list(json, tool_call))?.unwrap_or_default();
    let calls_json = format!("[{}]", calls.join(","));
    // Some templates take even an empty list for a call.
    if !calls.is_empty() {
        keys.add("tool_calls", &calls_json);
    }
    // No template of a supported family knows this role, and some would drop the message.
    let role = if role == "developer" { "system" } else { role };
    Ok(ChatMessage { role: role.into(), content, extra_json: keys.into_json() })
}

/// Templates of text models expect a string, so parts are joined as vLLM joins them.
fn content(json: &str) -> Result<String> {
    let part = |json: &str| {
        string(json).or_else(|_| {
            let mut part = Keys::parse(json)?;
            let kind = part.require("type", one_of(&["text", "refusal"]))?;
            part.require(kind, string)
        })
    };
    if json.starts_with('[') { Ok(list(json, part)?.join("\n")) } else { string(json) }
}

/// Templates expect the arguments as an object, and OpenAI's clients send them as a string.
fn tool_call(json: &str) -> Result<String> {
    let mut call = Keys::parse(json)?;
    call.take("type", one_of(&["function"]))?;
    let id = call.take("id", string)?.map(|id| format!(r#""id":{},"#, Json(id))).unwrap_or_default();
    call.require("function", |json| {
        let mut function = Keys::parse(json)?;
        let name = Json(function.require("name", string)?);
        let arguments = function.take("arguments", arguments)?.unwrap_or_else(|| "{}".into());
        Ok(format!(r#"{{{id}"type":"function","function":{{"name":{name},"arguments":{arguments}}}}}"#))
    })
}

/// A string that holds no object stays a string: an answer may have been cut short in the middle of a call.
fn arguments(json: &str) -> Result<String> {
    let text = string(json).unwrap_or_else(|_| json.into());
    match serde_json::from_str::<&RawValue>(&text).map(RawValue::get) {
        _ if matches!(text.trim(), "" | "null") => Ok("{}".into()),
        Ok(json) if json.starts_with('{') => Ok(json.into()),
        _ => string(json).map(|_| json.into()),
    }
}
