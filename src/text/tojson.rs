//! The `tojson` filter, laid out as Python's `json.dumps` does: a model was trained on those exact spaces.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

struct JsonStyle {
    indent: Option<usize>,
    after_item: String,
    after_key: String,
}

pub fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let indent: Option<usize> = options.get("indent")?;
    let [after_item, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be a pair".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;

    let mut json = serde_json::to_value(&value).map_err(|error| invalid(error.to_string()))?;
    if sort_keys {
        json.sort_all_objects();
    }
    let text = JsonStyle { indent, after_item, after_key }.write(&json, 0);
    Ok(if ensure_ascii { escape_to_ascii(&text) } else { text })
}

impl JsonStyle {
    fn write(&self, json: &Json, depth: usize) -> String {
        let inner = |json| self.write(json, depth + 1);
        let field =
            |(key, json): (&String, _)| format!("{}{}{}", Json::from(&**key), self.after_key, inner(json));
        let (open, items, close): (_, Vec<_>, _) = match json {
            Json::Array(items) if !items.is_empty() => ('[', items.iter().map(inner).collect(), ']'),
            Json::Object(fields) if !fields.is_empty() => ('{', fields.iter().map(field).collect(), '}'),
            _ => return json.to_string(),
        };
        let line =
            |depth| self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
        let items = items.join(&format!("{}{}", self.after_item, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}

fn escape_to_ascii(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7F) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}
