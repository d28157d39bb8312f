//! `tools`, `tool_choice` and `parallel_tool_calls`.

use std::collections::BTreeSet;

use super::keys::{Keys, flag, list, one_of, string};
use super::refusal::{Refusal, Result};
use crate::api::{Error, unknown_name};
use crate::wire::proto::v1::{ToolChoice, Tools};

#[derive(Default)]
struct Choice {
    mode: ToolChoice,
    only: Only,
}

/// Which tools may be called.
#[derive(Default)]
enum Only {
    #[default]
    Any,
    Named(String),
    /// The template is given no others.
    Allowed(Vec<String>),
}

pub fn take(keys: &mut Keys) -> Result<Tools> {
    let mut tools =
        keys.take("tools", |json| list(json, |tool| Ok((name(tool)?, tool))))?.unwrap_or_default();
    let Choice { mode, only } = keys.take("tool_choice", choice)?.unwrap_or_default();
    let single_call = keys.take("parallel_tool_calls", flag)? == Some(false);

    let known: BTreeSet<_> = tools.iter().map(|(name, _)| name.as_str()).collect();
    let chosen = match &only {
        Only::Any => &[],
        Only::Named(name) => std::slice::from_ref(name),
        Only::Allowed(names) => &names[..],
    };
    if let Some(name) = chosen.iter().find(|name| !known.contains(name.as_str())) {
        return Err(Refusal::of("tool_choice", Error::Invalid(unknown_name("tool", name, known))));
    }
    if let Only::Allowed(names) = &only {
        let allowed: BTreeSet<_> = names.iter().collect();
        tools.retain(|(name, _)| allowed.contains(name));
    }
    if tools.is_empty() && mode == ToolChoice::Required {
        return Err(Refusal::of(
            "tool_choice",
            Error::Invalid("it requires a call, and there are no tools".into()),
        ));
    }
    let definitions: Vec<_> = tools.into_iter().map(|(_, json)| json).collect();
    // Even an empty list keeps a chat's earlier calls from being lost.
    Ok(Tools {
        definitions_json: format!("[{}]", definitions.join(",")),
        choice: mode.into(),
        name: if let Only::Named(name) = only { name } else { String::new() },
        single_call,
    })
}

/// That of `{"type": "function", "function": {"name": ...}}`.
fn name(json: &str) -> Result<String> {
    let mut tool = Keys::parse(json)?;
    tool.take("type", one_of(&["function"]))?;
    tool.require("function", |json| Keys::parse(json)?.require("name", string))
}

fn choice(json: &str) -> Result<Choice> {
    if !json.starts_with('{') {
        return Ok(Choice { mode: mode(json)?, only: Only::Any });
    }
    let allowed = Keys::parse(json)?.take("allowed_tools", |json| {
        let mut allowed = Keys::parse(json)?;
        let only = Only::Allowed(allowed.require("tools", |json| list(json, name))?);
        Ok(Choice { mode: allowed.require("mode", mode)?, only })
    })?;
    allowed.map_or_else(|| Ok(Choice { mode: ToolChoice::Required, only: Only::Named(name(json)?) }), Ok)
}

fn mode(json: &str) -> Result<ToolChoice> {
    Ok(match one_of(&["auto", "none", "required"])(json)? {
        "auto" => ToolChoice::Unspecified,
        "none" => ToolChoice::None,
        _ => ToolChoice::Required,
    })
}
