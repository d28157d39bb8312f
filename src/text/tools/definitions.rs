//! A request's tools, checked.

use indexmap::IndexMap;
use serde_json::Value as Json;

use crate::api::{Error, Result, invalid, quoted, unknown_name};
use crate::text::config::Object;
use crate::text::json;

/// They are parsed before the request has been given memory.
const MAX_BYTES: usize = 1 << 20;
pub const MAX_NAME_BYTES: usize = 128;

/// Each tool's name, and the schema of its arguments.
pub struct Definitions(pub(super) IndexMap<String, Object>);

impl Definitions {
    /// `json` is a list in OpenAI's form, or empty.
    pub fn parse(json: &str) -> Result<Self> {
        let tools = match json.len() {
            0 => Vec::new(),
            1..=MAX_BYTES => match json::parse(json, "list")? {
                Json::Array(tools) => tools,
                _ => return Err(invalid!("expected a JSON list, got {}", quoted(json))),
            },
            bytes => return Err(invalid!("expected at most {MAX_BYTES} bytes, got {bytes}")),
        };
        let mut schemas = IndexMap::new();
        for (index, tool) in tools.into_iter().enumerate() {
            let (name, schema) = function(tool).map_err(|error| error.about(format_args!("tool {index}")))?;
            if schemas.contains_key(&name) {
                return Err(invalid!("two tools are named {}", quoted(&name)));
            }
            schemas.insert(name, schema);
        }
        Ok(Self(schemas))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn only(mut self, name: &str) -> Result<Self> {
        match self.0.swap_remove_entry(name) {
            Some(tool) => Ok(Self([tool].into())),
            None => Err(Error::Invalid(unknown_name("tool", name, self.names()))),
        }
    }
}

fn function(mut tool: Json) -> Result<(String, Object)> {
    let wrong = |key, expected: &str, got: &Json| {
        invalid!("`{key}`: expected {expected}, got {}", quoted(&got.to_string()))
    };
    if tool["type"] != "function" {
        return Err(wrong("type", "\"function\"", &tool["type"]));
    }
    let function = &mut tool["function"];
    // A name stands unquoted in some formats.
    let is_plain = |letter: char| letter.is_alphanumeric() || "_-.:/".contains(letter);
    let is_name = |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain);
    let Some(name) = function.get("name").and_then(Json::as_str).filter(is_name).map(str::to_owned) else {
        let expected = format!("1 to {MAX_NAME_BYTES} bytes of letters, digits and `_-.:/`");
        return Err(wrong("function.name", &expected, function.get("name").unwrap_or(&Json::Null)));
    };
    match function["parameters"].take() {
        Json::Null => Ok((name, Object::new())),
        Json::Object(schema) if schema.get("type").is_none_or(|kind| kind == "object") => Ok((name, schema)),
        other => Err(wrong("function.parameters", "the JSON Schema of an object", &other)),
    }
}
