//! Values as Python's `str` and `repr` write them.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::characters::is_printable;

/// Python's `str`.
pub fn string(value: &Value) -> Value {
    match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Undefined => "".into(),
        _ => repr(value, false).into(),
    }
}

/// A dict's keys are sorted if `sorted`, as `pprint` has them.
pub fn repr(value: &Value, sorted: bool) -> String {
    let items = || value.try_iter().into_iter().flatten();
    let listed = || items().map(|item| repr(&item, sorted)).collect::<Vec<_>>().join(", ");
    match value.kind() {
        ValueKind::Undefined => "Undefined".into(),
        ValueKind::String => quote(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(value.clone().try_into().unwrap_or(f64::NAN)),
        ValueKind::Seq if value.is_tuple() && value.len() == Some(1) => format!("({},)", listed()),
        ValueKind::Seq if value.is_tuple() => format!("({})", listed()),
        // MiniJinja makes an iterable of a list's slice, and of a sum of lists.
        ValueKind::Seq | ValueKind::Iterable if format!("{value:?}").starts_with('[') => {
            format!("[{}]", listed())
        }
        ValueKind::Map => {
            let mut keys: Vec<_> = items().collect();
            if sorted {
                keys.sort();
            }
            let entry = |key| {
                format!("{}: {}", repr(key, sorted), repr(&value.get_item(key).unwrap_or_default(), sorted))
            };
            format!("{{{}}}", keys.iter().map(entry).collect::<Vec<_>>().join(", "))
        }
        _ => format!("{value:?}"),
    }
}

/// Rust's `Debug` has the same digits, and turns to an exponent at the same sizes.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn quote(text: &str) -> String {
    let mark = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |character: char| match u32::from(character) {
        _ if character == mark || "\\\t\n\r".contains(character) => character.escape_default().to_string(),
        _ if is_printable(character) => character.to_string(),
        code @ ..=0xff => format!("\\x{code:02x}"),
        code @ ..=0xffff => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    format!("{mark}{}{mark}", text.chars().map(escape).collect::<String>())
}
