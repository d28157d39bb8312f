//! `Chat.tools` in a request of `Generate`, and `tool_calls` in its responses.

use std::collections::HashMap;
use std::sync::Arc;

use crate::api::{Result, invalid};
use crate::llm::Prompt;
use crate::text::tools::{CallGrammar, CallParser, CallPart, CallSyntax, Definitions, call_id};
use crate::text::{self, ChatTools, Tokenizer};
use crate::wire::proto::v1::constraint::Kind;
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{
    Constraint, FinishReason, GenerateRequest, GenerateResponse, ToolCallPart, ToolChoice, Tools,
};

/// Takes the tools out of a request, and leaves in it the constraint that they call for.
pub fn take(tokenizer: &Tokenizer, message: &mut GenerateRequest) -> Result<Option<ChatTools>> {
    let Some(Input::Chat(chat)) = &mut message.input else { return Ok(None) };
    let Some(Tools { definitions_json, choice, name, single_call }) = chat.tools.take() else {
        return Ok(None);
    };
    let choice = ToolChoice::try_from(choice)
        .map_err(|_| invalid!("`tools.choice`: expected a value of `ToolChoice`, got {choice}"))?;
    let mut tools = Definitions::parse(&definitions_json).map_err(|error| error.about("`tools`"))?;
    match choice {
        ToolChoice::Required if tools.is_empty() => {
            return Err(invalid!("`tools`: expected at least 1 when a call is required, got 0"));
        }
        _ if name.is_empty() => {}
        ToolChoice::Required => tools = tools.only(&name)?,
        _ => {
            return Err(invalid!(
                "`tools.name`: it needs TOOL_CHOICE_REQUIRED, got {}",
                choice.as_str_name()
            ));
        }
    }
    if tools.is_empty() {
        return Ok(Some(ChatTools { definitions_json: String::new(), calls: None }));
    }
    if choice == ToolChoice::None {
        return Ok(Some(ChatTools { definitions_json, calls: None }));
    }

    let format = tokenizer.call_format();
    let single_call = single_call || !name.is_empty() || !format.has_parallel_calls();
    let syntax = CallSyntax { format, names: tools.names().map(String::from).collect(), single_call };
    let grammar = CallGrammar { format, single_call, marker_token: &|marker| tokenizer.added_token(marker) };
    let lark = match message.constraint.take().and_then(|constraint| constraint.kind) {
        // A constraint is on the text, and a required call leaves none.
        _ if choice == ToolChoice::Required => Some(grammar.calls(tools)),
        None => None,
        Some(Kind::JsonSchema(schema)) => {
            let schema = text::Constraint::JsonSchema(schema);
            schema.check_size()?;
            Some(grammar.calls_or_json(tools, schema.source()).map_err(|error| error.about("`constraint`"))?)
        }
        Some(_) => {
            return Err(invalid!(
                "`constraint`: expected a JSON Schema when the model may call tools, got another kind"
            ));
        }
    };
    message.constraint = lark.map(|lark| Constraint { kind: Some(Kind::Lark(lark)) });
    Ok(Some(ChatTools { definitions_json, calls: Some(Arc::new(syntax)) }))
}

/// The special tokens that the parser must see.
pub fn marker_tokens(tokenizer: &Tokenizer, tools: Option<&ChatTools>) -> Vec<u32> {
    let markers = tools.iter().flat_map(|tools| &tools.calls).flat_map(|syntax| syntax.format.markers());
    markers.filter_map(|marker| tokenizer.added_token(marker)).collect()
}

/// Moves calls out of the text of a request's responses.
pub struct CallReader {
    syntax: Arc<CallSyntax>,
    /// By the answer's index.
    parsers: HashMap<u32, CallParser>,
}

impl CallReader {
    /// `None` if the answers are to be left as text.
    pub fn of(prompt: &Prompt) -> Option<Self> {
        let Prompt::Chat(chat) = prompt else { return None };
        Some(Self { syntax: chat.tools.as_ref()?.calls.clone()?, parsers: HashMap::new() })
    }

    pub fn rewrite(&mut self, response: &mut GenerateResponse) {
        let parser =
            self.parsers.entry(response.index).or_insert_with(|| CallParser::new(self.syntax.clone()));
        let parsed = parser.push(&response.text, response.finish_reason() != FinishReason::Unspecified);
        if response.finish_reason() == FinishReason::Stop && parser.has_whole_calls() {
            response.set_finish_reason(FinishReason::ToolCalls);
        }
        let part = |CallPart { index, name, arguments }| {
            // The prompt's length tells apart the turns of a chat that keeps one seed.
            let source = [response.seed, response.prompt_tokens.into(), response.index.into(), index.into()];
            let id = name.as_ref().map(|_| call_id(source.map(u64::to_le_bytes).as_flattened()));
            ToolCallPart { index, id: id.unwrap_or_default(), name: name.unwrap_or_default(), arguments }
        };
        response.tool_calls = parsed.parts.into_iter().map(part).collect();
        response.text = parsed.text;
    }
}
