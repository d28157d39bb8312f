//! `response_format`, and vLLM's `structured_outputs` and `guided_*`, as a constraint.

use super::keys::{Keys, flag, list, object, one_of, string, wrong};
use super::refusal::{Refusal, Result};
use crate::api::{invalid, quoted};
use crate::wire::proto::v1::Constraint;
use crate::wire::proto::v1::constraint::Kind;

const ANY_OBJECT: &str = r#"{"type":"object"}"#;

type Reader = fn(&str) -> Result<Option<Kind>>;

pub fn take(keys: &mut Keys) -> Result<Option<Constraint>> {
    let readers: [(&str, Reader); _] = [
        ("response_format", response_format),
        ("structured_outputs", structured_outputs),
        ("guided_json", schema),
        ("guided_regex", pattern),
        ("guided_choice", choices),
        ("guided_grammar", grammar),
    ];
    Ok(at_most_one(keys, &readers)?.map(|kind| Constraint { kind: Some(kind) }))
}

fn at_most_one(keys: &mut Keys, readers: &[(&str, Reader)]) -> Result<Option<Kind>> {
    let mut found = None;
    for &(key, read) in readers {
        let Some(kind) = keys.take(key, read)?.flatten() else { continue };
        if let Some((first, _)) = found.replace((key, kind)) {
            return Err(Refusal::of(key, invalid!("it cannot be used together with `{first}`; keep one")));
        }
    }
    Ok(found.map(|(_, kind)| kind))
}

fn response_format(json: &str) -> Result<Option<Kind>> {
    let mut format = Keys::parse(json)?;
    let given = match format.require("type", one_of(&["text", "json_object", "json_schema"]))? {
        "text" => return Ok(None),
        // llama.cpp's clients put a schema here.
        "json_object" => format.take("schema", object)?,
        _ => format.require("json_schema", |json| Keys::parse(json)?.take("schema", object))?,
    };
    Ok(Some(Kind::JsonSchema(given.unwrap_or(ANY_OBJECT).into())))
}

fn structured_outputs(json: &str) -> Result<Option<Kind>> {
    let mut options = Keys::parse(json)?;
    let any_object: Reader = |json| Ok(flag(json)?.then(|| Kind::JsonSchema(ANY_OBJECT.into())));
    let readers: [(&str, Reader); _] = [
        ("json", schema),
        ("json_object", any_object),
        ("regex", pattern),
        ("choice", choices),
        ("grammar", grammar),
    ];
    let kind = at_most_one(&mut options, &readers)?;
    match options.rest().find(|&(_, json)| json != "false") {
        Some((key, _)) => Err(invalid!("{} is not supported; remove it", quoted(key)).into()),
        None => Ok(kind),
    }
}

/// An object, or a string that holds one.
fn schema(json: &str) -> Result<Option<Kind>> {
    Ok(Some(Kind::JsonSchema(string(json).or_else(|_| object(json).map(str::to_owned))?)))
}

fn pattern(json: &str) -> Result<Option<Kind>> {
    Ok(Some(Kind::Regex(string(json)?)))
}

fn choices(json: &str) -> Result<Option<Kind>> {
    let choices = list(json, |choice| Ok(regex::escape(&string(choice)?)))?;
    if choices.is_empty() {
        wrong("at least one string", json)
    } else {
        Ok(Some(Kind::Regex(choices.join("|"))))
    }
}

fn grammar(json: &str) -> Result<Option<Kind>> {
    let grammar = string(json)?;
    let is_gbnf = |line: &str| line.split_once("::=").is_some_and(|(rule, _)| rule.trim() == "root");
    if grammar.lines().any(is_gbnf) {
        return Err(invalid!("expected a grammar in Lark's syntax, got one in GBNF").into());
    }
    Ok(Some(Kind::Lark(grammar)))
}
