//! A grammar, in llguidance's Lark, of calls that follow their tools' schemas.

use serde_json::{Value as Json, json};

use super::definitions::Definitions;
use super::format::{
    CallFormat, HERMES_CLOSE, HERMES_OPEN, ID_LENGTH, MISTRAL_ARGUMENTS, MISTRAL_ID, MISTRAL_OPEN,
};
use crate::api::{Result, invalid, quoted};
use crate::text::config::Object;

/// Beside any of these, `properties` need not list every argument.
const WIDENING_KEYWORDS: [&str; 7] =
    ["additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"];

pub struct CallGrammar<'a> {
    pub format: CallFormat,
    pub single_call: bool,
    /// The token that a marker is, if the vocabulary has one for it.
    pub marker_token: &'a dyn Fn(&str) -> Option<u32>,
}

impl CallGrammar<'_> {
    pub fn calls(&self, tools: Definitions) -> String {
        format!("start: calls\n{}", self.rules(tools))
    }

    /// Either calls, or JSON that follows `schema`.
    pub fn calls_or_json(&self, tools: Definitions, schema: &str) -> Result<String> {
        let schema = match crate::text::json::parse(schema, "Schema")? {
            Json::Object(schema) => schema,
            Json::Bool(true) => Object::new(),
            _ => return Err(invalid!("expected a JSON Schema, got {}", quoted(schema))),
        };
        Ok(format!("start: calls | answer\nanswer: {}\n{}", json_rule(schema), self.rules(tools)))
    }

    fn rules(&self, tools: Definitions) -> String {
        let more = |rule: &str| if self.single_call { String::new() } else { format!("({rule})*") };
        let calls = match self.format {
            CallFormat::Hermes | CallFormat::Described => {
                // An untrained model writes a newline to go on in prose. That must not commit it to another call.
                let next = if self.format == CallFormat::Hermes { r#""\n" tagged"# } else { "tagged" };
                let (open, close) = (self.marker(HERMES_OPEN), self.marker(HERMES_CLOSE));
                format!("tagged {}\ntagged: {open} \"\\n\" call \"\\n\" {close}", more(next))
            }
            // Its templates refuse a turn with several calls.
            CallFormat::Llama => "call".into(),
            CallFormat::MistralList => {
                format!(r#"{} " "? "[" call {} "]""#, self.marker(MISTRAL_OPEN), more(r#"", " call"#))
            }
            CallFormat::MistralNamed { .. } => format!("call {}", more("call")),
        };
        let choices = Vec::from_iter((0..tools.0.len()).map(|index| format!("call_{index}")));
        let mut rules = format!("calls: {calls}\ncall: {}\n", choices.join(" | "));
        for (index, (name, schema)) in tools.0.into_iter().enumerate() {
            // Each schema stays a document of its own, so its `$ref`s keep their meaning.
            let arguments = format!("arguments_{index}");
            rules += &format!("call_{index}: {}\n", self.call(&name, &arguments));
            rules += &format!("{arguments}: {}\n", json_rule(arguments_schema(schema)));
        }
        rules
    }

    fn call(&self, name: &str, arguments: &str) -> String {
        if let CallFormat::MistralNamed { with_id } = self.format {
            let id = format!("{} /[a-zA-Z0-9]{{{ID_LENGTH}}}/", self.marker(MISTRAL_ID));
            let (open, id) = (self.marker(MISTRAL_OPEN), if with_id { &id } else { "" });
            return format!("{open} {} {id} {} {arguments}", literal(name), self.marker(MISTRAL_ARGUMENTS));
        }
        let key = if self.format == CallFormat::Llama { "parameters" } else { "arguments" };
        // The lexer never backs up, so these are cut where a JSON answer that begins alike would be.
        let [name_key, name, key] = ["name", name, key].map(|text| literal(&literal(text)));
        format!(r#""{{" {name_key} ": " {name} ", " {key} ": " {arguments} "}}""#)
    }

    fn marker(&self, marker: &str) -> String {
        (self.marker_token)(marker).map_or_else(|| literal(marker), |token| format!("<[{token}]>"))
    }
}

fn literal(text: &str) -> String {
    Json::from(text).to_string()
}

/// Spaced as templates write JSON. Where any space is allowed, a weak model may write nothing else.
fn json_rule(mut schema: Object) -> String {
    let spacing = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    schema.insert("x-guidance".into(), spacing);
    format!("%json {}", Json::Object(schema))
}

/// JSON Schema allows keys that it doesn't list, but a function would refuse them.
fn arguments_schema(mut schema: Object) -> Object {
    if schema.is_empty() {
        schema.insert("properties".into(), json!({}));
    }
    let lists_all = schema.get("properties").is_some_and(|listed| {
        let mut required = schema.get("required").and_then(Json::as_array).into_iter().flatten();
        required.all(|key| key.as_str().is_some_and(|key| listed.get(key).is_some()))
    });
    if lists_all && !WIDENING_KEYWORDS.iter().any(|&keyword| schema.contains_key(keyword)) {
        schema.insert("additionalProperties".into(), false.into());
    }
    schema.insert("type".into(), "object".into());
    schema
}
