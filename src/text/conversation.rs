//! A client's chat, as the variables that transformers' `apply_chat_template` gives a template.

use std::sync::Arc;

use serde_json::Value as Json;

use super::config::Object;
use super::json;
use super::tools::CallSyntax;
use crate::api::{Result, invalid, quoted};

/// Arguments that transformers acts on itself. As variables they would silently do nothing.
const ARGUMENTS: [&str; 6] = [
    "chat_template",
    "continue_final_message",
    "sanitize_control_tokens",
    "padding",
    "truncation",
    "max_length",
];
/// Names for a message's reasoning. The first that it has counts.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Its JSON stays text until it is rendered, when there is room for what that expands to.
#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub messages: Vec<ChatMessage>,
    /// An object of further variables, or empty.
    pub template_kwargs_json: String,
    pub tools: Option<ChatTools>,
}

#[derive(Debug, Clone)]
pub struct ChatTools {
    /// A list that has passed `Definitions::parse`.
    pub definitions_json: String,
    /// `None` leaves the answer as text.
    pub calls: Option<Arc<CallSyntax>>,
}

#[derive(Debug, Clone, Default)]
pub struct ChatMessage {
    pub role: String,
    pub content: String,
    /// An object of its other keys, or empty. It may replace the two above.
    pub extra_json: String,
}

impl Chat {
    pub fn bytes(&self) -> usize {
        let of = |turn: &ChatMessage| turn.role.len() + turn.content.len() + turn.extra_json.len();
        let tools = self.tools.as_ref().map_or(0, |tools| tools.definitions_json.len());
        self.messages.iter().map(of).sum::<usize>() + self.template_kwargs_json.len() + tools
    }

    pub(super) fn tool_definitions(&self) -> Option<&str> {
        self.tools.as_ref().map(|tools| tools.definitions_json.as_str()).filter(|list| !list.is_empty())
    }

    pub(super) fn variables(&self) -> Result<Object> {
        if self.messages.is_empty() {
            return Err(invalid!("`messages`: expected at least 1, got 0"));
        }
        let mut variables = object(&self.template_kwargs_json)
            .and_then(check_variables)
            .map_err(|error| error.about("`template_kwargs_json`"))?;
        if self.tool_definitions().is_some() && variables.get("tools").is_some_and(|tools| !tools.is_null()) {
            return Err(invalid!("`template_kwargs_json`: `tools` would replace the chat's own; remove it"));
        }
        let messages = self.messages.iter().enumerate().map(|(index, message)| {
            message.keys().map_err(|error| error.about(format_args!("`messages[{index}].extra_json`")))
        });
        variables.insert("messages".into(), messages.collect::<Result<_>>()?);
        Ok(variables)
    }
}

impl ChatMessage {
    fn keys(&self) -> Result<Object> {
        let extra = object(&self.extra_json)?;
        let mut keys = Object::new();
        for (key, text) in [("role", &self.role), ("content", &self.content)] {
            // One that is replaced stands where the client has put it.
            keys.extend((!extra.contains_key(key)).then(|| (key.into(), text.as_str().into())));
        }
        // As in transformers, a null is left out, and reasoning goes under the names that templates read.
        keys.extend(extra.into_iter().filter(|(_, value)| !value.is_null()));
        if let Some(reasoning) = REASONING.iter().find_map(|&key| keys.get(key)).cloned() {
            let first = ("thinking".into(), reasoning.clone());
            keys = [first].into_iter().chain(keys).chain([("reasoning_content".into(), reasoning)]).collect();
        }
        Ok(keys)
    }
}

fn check_variables(variables: Object) -> Result<Object> {
    let is_object_list =
        |value: &Json| value.as_array().is_some_and(|items| items.iter().all(Json::is_object));
    for (name, value) in &variables {
        match name.as_str() {
            "messages" => return Err(invalid!("`messages` would replace the chat's own; remove it")),
            "tools" | "documents" if !value.is_null() && !is_object_list(value) => {
                return Err(invalid!(
                    "`{name}`: expected a list of objects, got {}",
                    quoted(&value.to_string())
                ));
            }
            name if ARGUMENTS.contains(&name) && !matches!(value, Json::Null | Json::Bool(false)) => {
                return Err(invalid!("`{name}` is not supported; remove it"));
            }
            _ => {}
        }
    }
    Ok(variables)
}

fn object(json: &str) -> Result<Object> {
    if json.is_empty() {
        return Ok(Object::new());
    }
    match json::parse(json, "object")? {
        Json::Object(object) => Ok(object),
        _ => Err(invalid!("expected a JSON object, got {}", quoted(json))),
    }
}
