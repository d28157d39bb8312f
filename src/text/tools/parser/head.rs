//! Reads what stands before a call's arguments.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::text::tools::format::{MISTRAL_ARGUMENTS, MISTRAL_ID};

/// It refuses unknown and repeated keys, so an object is read only a few times before it is settled.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Head<'a> {
    name: Option<String>,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
    #[serde(rename = "type")]
    _kind: Option<String>,
    #[serde(rename = "id")]
    _id: Option<String>,
}

pub enum Verdict {
    Undecided,
    Text,
    /// This tool's arguments have just been opened.
    Begins(String),
    /// The arguments came first, or there were none.
    Whole {
        name: String,
        arguments: String,
    },
}

/// Judges the `start` of an object, where `next` follows at its outermost level. Unless it is `marked` as a call, it
/// must have arguments.
pub fn judge(start: &str, next: char, marked: bool, names: &HashSet<String>) -> Verdict {
    // What would make a whole object of it.
    let ending = match next {
        ':' => ":null}",
        '{' => "{}}",
        '}' => "}",
        _ => return Verdict::Text,
    };
    let object = format!("{start}{ending}");
    let Ok(Head { name, arguments, .. }) = serde_json::from_str(&object) else { return Verdict::Text };
    let arguments = arguments.map(RawValue::get).or(marked.then_some("{}"));
    match (next, name, arguments.filter(|arguments| arguments.starts_with('{'))) {
        (_, Some(name), _) if !names.contains(&name) => Verdict::Text,
        ('{', Some(name), _) => Verdict::Begins(name),
        ('}', Some(name), Some(arguments)) => Verdict::Whole { name, arguments: arguments.into() },
        ('}', ..) => Verdict::Text,
        _ => Verdict::Undecided,
    }
}

/// The name in Mistral's `name[CALL_ID]id[ARGS]`, where either marker may be missing.
pub fn bare_name(head: &str) -> &str {
    let head = head.trim_end();
    let head = head.strip_suffix(MISTRAL_ARGUMENTS).unwrap_or(head);
    head.split_once(MISTRAL_ID).map_or(head, |(name, _)| name).trim_end()
}
