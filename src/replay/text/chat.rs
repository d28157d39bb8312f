//! Chat messages and their options as a request for `Generate`.

use serde_json::{Map, Value};

use super::{Entry, prompt};
use crate::api::{Result, invalid};
use crate::wire::AnyRequest;
use crate::wire::json::fields::{Fields, expected, flag, integer, list};
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{Chat, ChatMessage, GenerateRequest};
use crate::wire::text::generate;

/// Beside the sampling keys.
pub const KEYS: [&str; 6] = ["messages", "tools", "documents", "chat_template_kwargs", "priority", "timeout"];

/// `None` when the line has no messages.
pub fn read(fields: &mut Fields) -> Result<Option<Entry>> {
    let Some(messages) = fields.take(&["messages"], |json| list(json, message))? else { return Ok(None) };
    let mut variables =
        fields.take(&["chat_template_kwargs", "template_kwargs"], object)?.unwrap_or_default();
    for name in ["tools", "documents"] {
        if let Some(objects) = fields.take(&[name], |json| list(json, object))?
            && variables.insert(name.into(), objects.into()).is_some_and(|other| !other.is_null())
        {
            return Err(invalid!("`{name}` is given twice; keep one"));
        }
    }
    // `Generate` streams either way.
    fields.take(&["stream"], flag)?;
    let request = GenerateRequest {
        input: Some(Input::Chat(Chat { messages, template_kwargs_json: text(variables), tools: None })),
        sampling: Some(generate::sampling(prompt::sampling(fields)?)?),
        priority: fields.take(&["priority"], integer)?.unwrap_or(0),
        queue_timeout_microseconds: fields.take(&["timeout"], integer)?.unwrap_or(0),
        ..Default::default()
    };
    Ok(Some(Entry::new(AnyRequest::Generate(request), true, false)))
}

fn message(json: &str) -> Result<ChatMessage> {
    let mut keys = object(json)?;
    let field = |key| keys.get(key).and_then(Value::as_str).map(str::to_owned);
    let role = field("role").ok_or_else(|| expected("a message whose `role` is a string", json))?;
    let content = field("content").filter(|_| keys.keys().take(2).eq(["role", "content"]));
    if content.is_some() {
        keys.retain(|key, _| key != "role" && key != "content");
    } else {
        // It goes whole, to keep its order. A null takes the place of the field's empty string.
        keys.entry("content").or_insert(Value::Null);
    }
    if !keys
        .get("content")
        .is_none_or(|content| content.is_null() || content.is_string() || content.is_array())
    {
        return Err(expected("a message whose `content` is a string or a list", json));
    }
    if content.is_none() && keys.iter().all(|(key, value)| key == "role" || value.is_null()) {
        return Err(expected("a message with `content`", json));
    }
    Ok(ChatMessage { role, content: content.unwrap_or_default(), extra_json: text(keys) })
}

fn object(json: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(json).map_err(|_| expected("an object", json))
}

fn text(object: Map<String, Value>) -> String {
    if object.is_empty() { String::new() } else { Value::Object(object).to_string() }
}
