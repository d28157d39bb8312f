//! Rewrites a chat's messages, so that a template can show the model its tools, calls and results.

use std::mem;

use serde_json::{Value as Json, json};

use super::format::{CallFormat, HERMES_CLOSE, HERMES_OPEN, ID_LENGTH, call_id};
use crate::api::{Error, Result, invalid, quoted};
use crate::text::jinja;
use crate::text::json::template_value;

const BEFORE_TOOLS: &str = "You can use these tools. Each line describes one of them in JSON.";
const AFTER_TOOLS: &str = r#"To use a tool, reply in this form, once for each call:
<tool_call>
{"name": "the tool's name", "arguments": {"a parameter": "its value"}}
</tool_call>
Its result will come back in <tool_response> tags. If you need no tool, answer as usual."#;

/// For a template that writes calls itself: removes what clients send and such templates trip over.
pub fn tidy(messages: &mut [Json], format: CallFormat) {
    let fit_id = |id: Option<&mut Json>| {
        if let Some(Json::String(id)) = id.filter(|_| format.is_mistral())
            && !(id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        {
            *id = call_id(id.as_bytes());
        }
    };
    for message in messages.iter_mut().filter_map(Json::as_object_mut) {
        fit_id(message.get_mut("tool_call_id"));
        let Some(Json::Array(calls)) = message.get_mut("tool_calls") else { continue };
        calls.iter_mut().for_each(|call| fit_id(call.get_mut("id")));
        if calls.is_empty() {
            message.shift_remove("tool_calls");
        }
        message.entry("content").or_insert("".into());
    }
}

/// OpenAI's form may leave out keys that some templates read unchecked.
pub fn complete(tools: &mut Json) {
    let functions = tools.as_array_mut().into_iter().flatten().map(|tool| &mut tool["function"]);
    for function in functions {
        for (key, empty) in
            [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))]
        {
            if function[key].is_null() {
                function[key] = empty;
            }
        }
    }
}

/// Calls become the assistant's text, and results the user's, in the Hermes form.
pub fn write_as_text(messages: &mut Vec<Json>) -> Result<()> {
    let mut follows_result = false;
    for (index, mut message) in mem::take(messages).into_iter().enumerate() {
        let is_result = message["role"] == "tool";
        let about = |error: Error| error.about(format_args!("`messages[{index}]`"));
        if is_result {
            let result = text_of(&message).map_err(about)?;
            message =
                json!({"role": "user", "content": format!("<tool_response>\n{result}\n</tool_response>")});
        } else if let Some(calls) = message.as_object_mut().and_then(|keys| keys.shift_remove("tool_calls")) {
            message["content"] = with_calls(&message, &calls).map_err(about)?.into();
        }
        // Many templates demand that the user and the assistant take turns.
        match messages.last_mut().map(|last| last.get_mut("content")) {
            Some(Some(Json::String(results))) if follows_result && message["role"] == "user" => {
                results.push('\n');
                results.push_str(&text_of(&message).map_err(about)?);
            }
            _ => messages.push(message),
        }
        follows_result = is_result;
    }
    Ok(())
}

/// Describes the tools in the system message, or in the user's first if the template writes none.
pub fn describe(messages: &mut Vec<Json>, tools: &Json, writes_system: bool) -> Result<()> {
    let lines = tools.as_array().into_iter().flatten().map(|tool| spaced(&tool["function"]));
    let description = format!("{BEFORE_TOOLS}\n{}\n\n{AFTER_TOOLS}", Vec::from_iter(lines).join("\n"));
    let role = if writes_system { "system" } else { "user" };
    match messages.iter().position(|message| message["role"] == role) {
        Some(index) if index == 0 || !writes_system => {
            let own = text_of(&messages[index])
                .map_err(|error| error.about(format_args!("`messages[{index}]`")))?;
            let parts = if writes_system { [own, description] } else { [description, own] };
            messages[index]["content"] = parts.join("\n\n").into();
        }
        _ => messages.insert(0, json!({"role": role, "content": description})),
    }
    Ok(())
}

fn with_calls(message: &Json, calls: &Json) -> Result<String> {
    let wrong = || {
        let got = quoted(&calls.to_string());
        invalid!("`tool_calls`: expected a list of objects, each with a `function.name`, got {got}")
    };
    let mut text = text_of(message)?;
    if !text.is_empty() && calls.get(0).is_some() {
        text.push('\n');
    }
    for call in calls.as_array().ok_or_else(wrong)? {
        let function = call.get("function").unwrap_or(call);
        let name = function.get("name").filter(|name| name.is_string()).ok_or_else(wrong)?;
        let arguments = match &function["arguments"] {
            Json::Null => "{}".into(),
            Json::String(json) => json.clone(),
            value => spaced(value),
        };
        text += &format!("{HERMES_OPEN}\n{{\"name\": {name}, \"arguments\": {arguments}}}\n{HERMES_CLOSE}");
    }
    Ok(text)
}

fn text_of(message: &Json) -> Result<String> {
    match &message["content"] {
        Json::Null => Ok(String::new()),
        Json::String(text) => Ok(text.clone()),
        Json::Array(parts) if parts.iter().all(|part| part["text"].is_string()) => {
            Ok(Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n"))
        }
        other if message["role"] == "tool" => Ok(spaced(other)),
        other => Err(invalid!("`content`: expected text, got {}", quoted(&other.to_string()))),
    }
}

fn spaced(json: &Json) -> String {
    jinja::json_text(&template_value(json.clone())).expect("it came from JSON")
}
