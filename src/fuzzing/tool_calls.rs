//! A model's answer, as the parser of tool calls reads it. The first byte chooses the format, and the second where the
//! text is split. An answer with no whole call counts as refused.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Target, pick};
use crate::api::{Result, invalid};
use crate::text::tools::{CallFormat, CallParser, CallSyntax};

pub const TOOL_CALLS: Target = Target { check, sample };

const NAMES: [&str; 2] = ["f", "go"];
const FORMATS: [CallFormat; 4] = [
    CallFormat::Hermes,
    CallFormat::Llama,
    CallFormat::MistralList,
    CallFormat::MistralNamed { with_id: true },
];

#[derive(Debug, Default, PartialEq)]
struct Answer {
    text: String,
    /// Each name, and its arguments.
    calls: Vec<(String, String)>,
    is_whole: bool,
}

fn check(input: &[u8]) -> Result<()> {
    let [format, seed, bytes @ ..] = input else { return Err(invalid!("it chooses no format")) };
    let (single_call, format) = (format & 4 > 0, FORMATS[usize::from(format % 4)]);
    let syntax = Arc::new(CallSyntax { format, names: NAMES.map(String::from).into(), single_call });
    let (text, mut rng) = (String::from_utf8_lossy(bytes), Rng::with_seed((*seed).into()));
    let answer = read(&syntax, [&*text]);
    assert_eq!(read(&syntax, text.split_inclusive(|_| rng.bool()).chain([""])), answer);

    assert!(!answer.calls.is_empty() || answer.text == text, "{answer:?}");
    assert!(!single_call || answer.calls.len() <= 1);
    for (name, arguments) in &answer.calls {
        assert!(NAMES.contains(&name.as_str()) && arguments.starts_with('{'), "{answer:?}");
        // Brackets are counted, and not matched: unless a call is forced, its arguments are as the model wrote them.
        assert!(!answer.is_whole || arguments.ends_with(['}', ']']), "{answer:?}");
    }
    if answer.is_whole { Ok(()) } else { Err(invalid!("it has no whole call")) }
}

fn read<'a>(syntax: &Arc<CallSyntax>, pieces: impl IntoIterator<Item = &'a str>) -> Answer {
    let (mut parser, mut answer) = (CallParser::new(syntax.clone()), Answer::default());
    let mut pieces = pieces.into_iter().peekable();
    while let Some(piece) = pieces.next() {
        let parsed = parser.push(piece, pieces.peek().is_none());
        answer.text += &parsed.text;
        for part in parsed.parts {
            answer.calls.extend(part.name.map(|name| (name, String::new())));
            assert_eq!(part.index as usize + 1, answer.calls.len());
            answer.calls[part.index as usize].1 += &part.arguments;
        }
    }
    Answer { is_whole: parser.has_whole_calls(), ..answer }
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let (format, mut text) = (rng.u8(..8), String::from(pick(rng, &["", "Café.\n", " "])));
    for _ in 0..rng.u8(..3) {
        let (name, arguments) = (pick(rng, &NAMES), pick(rng, &["{}", r#"{"a": [1, {"b": "}\"<"}]}"#]));
        let object = match rng.bool() {
            true => format!(r#"{{"name": "{name}", "arguments": {arguments}}}"#),
            false => format!(r#"{{"parameters": {arguments}, "name": "{name}"}}"#),
        };
        text += &match FORMATS[usize::from(format % 4)] {
            CallFormat::Hermes | CallFormat::Described => format!("<tool_call>\n{object}\n</tool_call>\n"),
            CallFormat::Llama => format!("{}{object}", pick(rng, &["", "<|python_tag|>"])),
            CallFormat::MistralList => format!("[TOOL_CALLS][{object}]"),
            CallFormat::MistralNamed { .. } => {
                format!("[TOOL_CALLS]{name}[CALL_ID]abcdefghi[ARGS]{arguments}")
            }
        };
    }
    [vec![format, rng.u8(..)], text.into()].concat()
}

/// The tools that the samples call, in OpenAI's form.
pub fn definitions() -> Value {
    let schema = json!({"type": "object", "properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": {}}});
    NAMES.map(|name| json!({"type": "function", "function": {"name": name, "parameters": schema}})).into()
}
