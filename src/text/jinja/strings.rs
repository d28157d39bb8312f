//! The methods of Python's `str`. Positions count characters, not bytes.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::arguments::{by_position, invalid, padding};
use super::characters::{self, is_line_break, is_space};
use super::format;

pub fn method(state: &State, text: &str, name: &str, args: &[Value]) -> Result<Value, Error> {
    if let Some(result) = without_arguments(state, text, name) {
        let () = from_args(args)?;
        return result;
    }
    Ok(match name {
        "strip" | "lstrip" | "rstrip" => strip(text, name, from_args::<(_,)>(args)?.0).into(),
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" | "count" => search(text, name, from_args(args)?)?.into(),
        "startswith" | "endswith" => has_affix(text, name, from_args(args)?)?.into(),
        "split" | "rsplit" => split(text, name, from_args(&by_position(args, &["sep", "maxsplit"])?)?)?,
        "splitlines" => lines(text, by_position(args, &["keepends"])?[0].is_true()).into_iter().collect(),
        "partition" | "rpartition" => partition(text, name, from_args::<(_,)>(args)?.0)?,
        "join" => join(text, from_args::<(_,)>(args)?.0)?.into(),
        "replace" => replace(text, from_args(&by_position(args, &["old", "new", "count"])?)?).into(),
        "center" | "ljust" | "rjust" => justify(text, name, from_args(args)?)?.into(),
        "zfill" => zero_fill(text, from_args::<(_,)>(args)?.0)?.into(),
        "expandtabs" => expand_tabs(text, from_args(&by_position(args, &["tabsize"])?)?)?.into(),
        "format" => {
            let (given, named): (&[Value], Kwargs) = from_args(args)?;
            format::with_braces(text, given, &named.into())?.into()
        }
        "format_map" => format::with_braces(text, &[], from_args::<(_,)>(args)?.0)?.into(),
        "maketrans" => translation_table(from_args(args)?)?,
        "translate" => translate(text, from_args::<(_,)>(args)?.0)?.into(),
        "encode" => check_utf8(args).map(|()| Value::from_bytes(text.into()))?,
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

fn without_arguments(state: &State, text: &str, name: &str) -> Option<Result<Value, Error>> {
    let all = |test: fn(char) -> bool| Value::from(!text.is_empty() && text.chars().all(test));
    Some(Ok(match name {
        "lower" => text.to_lowercase().into(),
        "upper" => text.to_uppercase().into(),
        "casefold" => unicase::UniCase::unicode(text).to_folded_case().into(),
        "swapcase" => characters::swap_case(text).into(),
        "capitalize" => return Some(characters::capitalize(state, text.into())),
        "title" => return Some(characters::title(state, text).map(Value::from)),
        "isalnum" => all(characters::is_alphanumeric),
        "isalpha" => all(characters::is_alpha),
        "isdecimal" => all(characters::is_decimal),
        "isdigit" => all(characters::is_digit),
        "isnumeric" => all(characters::is_numeric),
        "isspace" => all(is_space),
        "isascii" => text.is_ascii().into(),
        "isprintable" => text.chars().all(characters::is_printable).into(),
        "isidentifier" => characters::is_identifier(text).into(),
        "islower" => characters::all_cased(text, char::is_lowercase).into(),
        "isupper" => characters::all_cased(text, char::is_uppercase).into(),
        "istitle" => characters::is_title(text).into(),
        _ => return None,
    }))
}

pub fn strip<'a>(text: &'a str, name: &str, set: Option<&str>) -> &'a str {
    let strips = |character| set.map_or_else(|| is_space(character), |set| set.contains(character));
    match name {
        "lstrip" => text.trim_start_matches(strips),
        "rstrip" => text.trim_end_matches(strips),
        _ => text.trim_matches(strips),
    }
}

/// `text[start:end]`, and the position where it begins. `None` if it would begin after its end.
fn window(text: &str, start: Option<i64>, end: Option<i64>) -> Option<(usize, &str)> {
    let length = text.chars().count();
    let resolve = |at: i64| if at < 0 { (at + length as i64).max(0) } else { at } as usize;
    let (start, end) = (start.map_or(0, resolve), end.map_or(length, resolve).min(length));
    let byte = |at| text.char_indices().nth(at).map_or(text.len(), |(byte, _)| byte);
    (start <= end).then(|| (start, &text[byte(start)..byte(end)]))
}

fn search(
    text: &str,
    name: &str,
    (part, start, end): (&str, Option<i64>, Option<i64>),
) -> Result<i64, Error> {
    let window = window(text, start, end);
    if name == "count" {
        return Ok(window.map_or(0, |(_, text)| text.matches(part).count() as i64));
    }
    let found = window.and_then(|(start, text)| {
        let byte = if name.starts_with('r') { text.rfind(part) } else { text.find(part) }?;
        Some((start + text[..byte].chars().count()) as i64)
    });
    found.or(name.ends_with("find").then_some(-1)).ok_or_else(|| invalid("substring not found"))
}

fn has_affix(
    text: &str,
    name: &str,
    (affixes, start, end): (&Value, Option<i64>, Option<i64>),
) -> Result<bool, Error> {
    let affixes =
        if affixes.kind() == ValueKind::Seq { affixes.try_iter()?.collect() } else { vec![affixes.clone()] };
    let (affixes, window) = (as_strings(&affixes)?, window(text, start, end));
    let has = |text: &str, affix| {
        if name == "startswith" { text.starts_with(affix) } else { text.ends_with(affix) }
    };
    Ok(window.is_some_and(|(_, text)| affixes.into_iter().any(|affix| has(text, affix))))
}

fn as_strings(items: &[Value]) -> Result<Vec<&str>, Error> {
    let refusal = |item: &Value| invalid(format!("expected a string, got {}", item.kind()));
    items.iter().map(|item| item.as_str().ok_or_else(|| refusal(item))).collect()
}

/// A negative limit is none.
fn limit(count: Option<i64>) -> usize {
    count.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX)
}

fn split(text: &str, name: &str, (separator, cuts): (Option<&str>, Option<i64>)) -> Result<Value, Error> {
    let (most, from_right) = (limit(cuts).saturating_add(1), name == "rsplit");
    let mut parts = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_right => text.rsplitn(most, separator).collect(),
        Some(separator) => text.splitn(most, separator).collect(),
        None => words(text, most, from_right),
    };
    if from_right {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

/// At most `most` parts, in the order that they are cut off. The last keeps its inner and far white space.
fn words(mut rest: &str, most: usize, from_right: bool) -> Vec<&str> {
    let mut parts = Vec::new();
    loop {
        rest = strip(rest, if from_right { "rstrip" } else { "lstrip" }, None);
        let cut = if from_right {
            rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
        } else {
            rest.split_once(is_space)
        };
        let Some((word, others)) = cut.filter(|_| parts.len() + 1 < most) else {
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return parts;
        };
        parts.push(word);
        rest = others;
    }
}

pub fn lines(mut rest: &str, keep_ends: bool) -> Vec<&str> {
    let mut lines = Vec::new();
    while let Some((at, ending)) = rest.match_indices(is_line_break).next() {
        let end = at + if rest[at..].starts_with("\r\n") { 2 } else { ending.len() };
        lines.push(&rest[..if keep_ends { end } else { at }]);
        rest = &rest[end..];
    }
    lines.extend(Some(rest).filter(|rest| !rest.is_empty()));
    lines
}

fn partition(text: &str, name: &str, separator: &str) -> Result<Value, Error> {
    let (cut, otherwise) = match name {
        _ if separator.is_empty() => return Err(invalid("empty separator")),
        "partition" => (text.split_once(separator), [text, "", ""]),
        _ => (text.rsplit_once(separator), ["", "", text]),
    };
    let parts = cut.map_or(otherwise, |(before, after)| [before, separator, after]);
    Ok(Tuple::from(parts.map(Value::from)).into())
}

fn join(separator: &str, items: &Value) -> Result<String, Error> {
    Ok(as_strings(&items.try_iter()?.collect::<Vec<_>>())?.join(separator))
}

pub fn replace(text: &str, (old, new, count): (&str, &str, Option<i64>)) -> String {
    text.replacen(old, new, limit(count))
}

pub fn justify(text: &str, name: &str, (width, fill): (i64, Option<char>)) -> Result<String, Error> {
    let (spare, fill) = (width.saturating_sub(text.chars().count() as i64).max(0), fill.unwrap_or(' '));
    let left = match name {
        "ljust" => 0,
        "rjust" => spare,
        // An odd character goes to the left if the width is odd too.
        _ => spare / 2 + (spare & width & 1),
    };
    Ok(padding(fill, left)? + text + &padding(fill, spare - left)?)
}

fn zero_fill(text: &str, width: i64) -> Result<String, Error> {
    let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
    Ok(sign.to_owned() + &justify(digits, "rjust", (width.saturating_sub(sign.len() as i64), Some('0')))?)
}

fn expand_tabs(text: &str, (size,): (Option<i64>,)) -> Result<String, Error> {
    let (size, mut column, mut expanded) = (size.unwrap_or(8), 0, String::new());
    for character in text.chars() {
        if character != '\t' {
            expanded.push(character);
        } else if size > 0 {
            expanded += &padding(' ', size - column % size)?;
        }
        column = if matches!(character, '\t' | '\n' | '\r') { 0 } else { column + 1 };
    }
    Ok(expanded)
}

fn translation_table((from, to, dropped): (&Value, Option<&str>, Option<&str>)) -> Result<Value, Error> {
    let code = |key: Value| char::try_from(key.clone()).map_or(key, |character| u32::from(character).into());
    let mut pairs: Vec<(Value, Value)> = match to.map(Value::from) {
        None => from
            .try_iter()?
            .map(|key| Ok((code(key.clone()), from.get_item(&key)?)))
            .collect::<Result<_, Error>>()?,
        Some(to) if to.len() == from.len() => {
            from.try_iter()?.map(code).zip(to.try_iter()?.map(code)).collect()
        }
        Some(_) => return Err(invalid("the first two arguments of `maketrans` must have one length")),
    };
    pairs.extend(dropped.unwrap_or_default().chars().map(|character| (code(character.into()), ().into())));
    Ok(Value::from_pairs(pairs))
}

fn translate(text: &str, table: &Value) -> Result<String, Error> {
    let translated = text.chars().map(|character| {
        let entry = table.get_item(&u32::from(character).into())?;
        Ok(match entry.kind() {
            ValueKind::Undefined => character.to_string(),
            ValueKind::None => String::new(),
            ValueKind::String => entry.to_string(),
            _ => char::from_u32(entry.try_into()?)
                .ok_or_else(|| invalid("not a character's code"))?
                .to_string(),
        })
    });
    translated.collect()
}

/// Checks the arguments of `encode` or `decode`.
pub fn check_utf8(args: &[Value]) -> Result<(), Error> {
    match by_position(args, &["encoding", "errors"])?[0].as_str().map(str::to_ascii_lowercase).as_deref() {
        None | Some("utf-8" | "utf8" | "utf_8") => Ok(()),
        Some(other) => Err(invalid(format!("only the encoding utf-8 is supported, got {other}"))),
    }
}
