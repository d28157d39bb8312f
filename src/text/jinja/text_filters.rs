//! The filters that write text.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, State, Value};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::arguments::{indentation, invalid};
use super::characters::{is_space, is_word};
use super::{display, format, strings};

fn text(value: &Value) -> String {
    display::string(value).to_string()
}

pub fn trim(value: &Value, set: Option<&str>) -> String {
    strings::strip(&text(value), "strip", set).to_owned()
}

pub fn center(value: &Value, width: Option<i64>) -> Result<String, Error> {
    strings::justify(&text(value), "center", (width.unwrap_or(80), None))
}

pub fn replace(value: &Value, old: &Value, new: &Value, count: Option<i64>) -> String {
    strings::replace(&text(value), (&text(old), &text(new), count))
}

pub fn format(template: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (given, named): (&[Value], Kwargs) = from_args(&args)?;
    format::with_percent(&text(template), given, &named.into())
}

pub fn join(
    state: &mut State,
    items: Value,
    separator: &Value,
    attribute: Option<Value>,
) -> Result<String, Error> {
    let items = match attribute {
        Some(attribute) => {
            let named = Kwargs::from_iter([("attribute", attribute)]);
            state.apply_filter("map", &[items, named.into()])?
        }
        None => items,
    };
    Ok(items.try_iter()?.map(|item| text(&item)).collect::<Vec<_>>().join(&text(separator)))
}

pub fn indent(value: &str, width: Option<Value>, first: &Value, blank: &Value) -> Result<String, Error> {
    let (indent, ended) = (indentation(&width.unwrap_or(4.into()))?, format!("{value}\n"));
    let lines = strings::lines(&ended, false).into_iter().enumerate().map(|(number, line)| {
        let is_indented = if number == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        [if is_indented { &indent } else { "" }, line].concat()
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

pub fn word_count(value: &Value) -> usize {
    text(value).split(|character| !is_word(character)).filter(|word| !word.is_empty()).count()
}

pub fn file_size(state: &mut State, bytes: Value, binary: &Value) -> Result<String, Error> {
    let bytes = f64::try_from(state.apply_filter("float", &[bytes])?)?;
    let is_small = bytes != 1.0 && bytes < if binary.is_true() { 1024.0 } else { 1000.0 };
    Ok(match is_small {
        true => format!("{} Bytes", bytes as i64),
        false => minijinja_contrib::filters::filesizeformat(bytes, Some(binary.is_true())),
    })
}

pub fn pprint(value: &Value) -> Result<String, Error> {
    const LINE: usize = 80;
    let line = display::repr(value, true);
    match line.chars().count() {
        ..=LINE => Ok(line),
        length => Err(invalid(format!("`pprint` supports values of up to {LINE} characters, got {length}"))),
    }
}

pub fn escape(value: &Value) -> Value {
    if value.is_safe() { value.clone() } else { force_escape(value) }
}

pub fn force_escape(value: &Value) -> Value {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    Value::from_safe_string(
        entities.into_iter().fold(text(value), |text, (mark, entity)| text.replace(mark, entity)),
    )
}

/// The library's filter would also drop everything after a `<` that begins no tag.
pub fn strip_tags(value: &Value) -> String {
    let text = text(value);
    let (mut kept, mut rest) = (String::new(), text.as_str());
    while let Some((before, tag)) = rest.split_once('<') {
        let Some((_, after)) = tag.split_once(if tag.starts_with("!--") { "-->" } else { ">" }) else {
            break;
        };
        (kept, rest) = (kept + before, after);
    }
    minijinja_contrib::filters::striptags((kept + rest).replace(is_space, " ").replace('<', "&lt;"))
}

pub fn xml_attributes(fields: &Value, leading_space: Option<bool>) -> Result<String, Error> {
    let mut attributes = String::new();
    for key in fields.try_iter()? {
        let value = fields.get_item(&key)?;
        if !value.is_none() && !value.is_undefined() {
            attributes += &format!(" {}=\"{}\"", escape(&key), escape(&value));
        }
    }
    Ok(if leading_space == Some(false) { attributes.trim_start().to_owned() } else { attributes })
}

/// A string as a URL's path, and a dict or a list of pairs as its query.
pub fn url_encode(value: &Value) -> Result<String, Error> {
    const QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'.').remove(b'-').remove(b'~');
    const PATH: &AsciiSet = &QUERY.remove(b'/');
    let part = |part: Value| utf8_percent_encode(&text(&part), QUERY).to_string().replace("%20", "+");
    let pairs = match value.kind() {
        ValueKind::Map => minijinja::filters::items(value)?,
        ValueKind::Seq | ValueKind::Iterable => value.clone(),
        _ => return Ok(utf8_percent_encode(&text(value), PATH).to_string()),
    };
    let pair = |pair: Value| Ok(pair.try_iter()?.map(part).collect::<Vec<_>>().join("="));
    Ok(pairs.try_iter()?.map(pair).collect::<Result<Vec<_>, Error>>()?.join("&"))
}
