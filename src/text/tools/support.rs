//! What a chat template does with tools, found by rendering a sample chat.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::format::{CallFormat, MISTRAL_ARGUMENTS, MISTRAL_ID};
use super::history;
use super::parser::{CallParser, CallSyntax};
use crate::api::Result;
use crate::text::config::Object;

const NAME: &str = "sample_tool";
const DESCRIPTION: &str = "sample-description";
const ARGUMENT: &str = "sample-argument";
const RESULT: &str = "sample-result";
const INSTRUCTION: &str = "sample-instruction";

#[derive(Debug, Clone, Copy)]
pub struct TemplateSupport {
    /// Set if the template writes tools, calls and results, and its calls can be parsed.
    native: Option<CallFormat>,
    /// In a chat that has no tools, it leaves out earlier calls.
    drops_calls: bool,
    writes_system: bool,
}

impl TemplateSupport {
    pub fn probe(render: impl Fn(Object) -> Result<String>) -> Self {
        let render = |messages: &[&Json], tools: Json| {
            render(Object::from_iter([("messages".into(), json!(messages)), ("tools".into(), tools)])).ok()
        };
        let parameters = json!({
            "type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"],
        });
        let tool = json!({"name": NAME, "description": DESCRIPTION, "parameters": parameters});
        let (id, function) = ("sample123", json!({"name": NAME, "arguments": {"key": ARGUMENT}}));
        let calls = json!([{"id": id, "type": "function", "function": function}]);
        let system = json!({"role": "system", "content": INSTRUCTION});
        let user = json!({"role": "user", "content": "Hello."});
        let call = json!({"role": "assistant", "content": "", "tool_calls": calls});
        let result = json!({"role": "tool", "content": RESULT, "tool_call_id": id, "name": NAME});
        Self {
            native: render(&[&user, &call, &result], json!([{"type": "function", "function": tool}]))
                .filter(|text| text.contains(DESCRIPTION) && text.contains(RESULT))
                .and_then(|text| format_in(&text)),
            drops_calls: render(&[&user, &call], Json::Null)
                .is_some_and(|text| !text.contains(ARGUMENT) && !text.contains(NAME)),
            writes_system: render(&[&system, &user], Json::Null)
                .is_some_and(|text| text.contains(INSTRUCTION)),
        }
    }

    /// How the model is shown calls, and so how it will write them.
    pub fn format(self) -> CallFormat {
        self.native.unwrap_or(CallFormat::Described)
    }

    /// Puts `tools` among a chat's variables, and sees that the template loses neither them nor earlier calls.
    pub fn adapt(self, variables: &mut Object, tools: Option<Json>) -> Result<()> {
        // A client that gives the template its `tools` directly gets just what the template makes of them.
        let is_direct = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let Some(Json::Array(messages)) = variables.get_mut("messages") else { return Ok(()) };
        match (self.native, tools) {
            (Some(format), Some(mut tools)) => {
                history::complete(&mut tools);
                history::tidy(messages, format);
                variables.insert("tools".into(), tools);
            }
            (None, Some(tools)) => {
                history::write_as_text(messages)?;
                history::describe(messages, &tools, self.writes_system)?;
            }
            (_, None) if is_direct => {}
            (_, None) if self.drops_calls => history::write_as_text(messages)?,
            (Some(format), None) => history::tidy(messages, format),
            (None, None) => {}
        }
        Ok(())
    }
}

fn format_in(text: &str) -> Option<CallFormat> {
    let mistral = match text.contains(MISTRAL_ARGUMENTS) {
        true => CallFormat::MistralNamed { with_id: text.contains(MISTRAL_ID) },
        false => CallFormat::MistralList,
    };
    // Llama's parser would also find the JSON inside the markers of a format that we don't know.
    let llama = text.contains(r#""parameters": {"key""#).then_some(CallFormat::Llama);
    [CallFormat::Hermes, mistral].into_iter().chain(llama).find(|&format| {
        let syntax = CallSyntax { format, names: [NAME.into()].into(), single_call: false };
        let parts = CallParser::new(Arc::new(syntax)).push(text, true).parts;
        parts.iter().any(|part| part.arguments.contains(ARGUMENT))
    })
}
