//! JSON that a client has sent, on its way to a template.

use minijinja::Value;
use serde_json::Value as Json;

use crate::api::{Result, invalid, quoted};

/// `tojson` indents each level, so a small value that lies deep becomes a long text.
const MAX_DEPTH: usize = 64;

/// `kind` says in an error what was expected, such as "object".
pub fn parse(json: &str, kind: &str) -> Result<Json> {
    match serde_json::from_str(json) {
        Ok(value) if depth(&value) > MAX_DEPTH => {
            Err(invalid!("expected at most {MAX_DEPTH} levels of nesting, got {}", depth(&value)))
        }
        Ok(value) => Ok(value),
        Err(error) => Err(invalid!("expected a JSON {kind}, got {}: {error}", quoted(json))),
    }
}

fn depth(json: &Json) -> usize {
    match json {
        Json::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Json::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

pub fn template_value(json: Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(template_value).collect(),
        Json::Object(members) => {
            Value::from_pairs(members.into_iter().map(|(key, value)| (key, template_value(value))))
        }
    }
}
