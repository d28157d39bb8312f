//! transformers' `tojson` filter, which is Python's `json.dumps`.

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::arguments::{indentation, invalid};
use super::display;

struct JsonStyle {
    indent: Option<String>,
    after_item: String,
    after_key: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

pub fn tojson(
    value: &Value,
    ensure_ascii: &Value,
    indent: Option<&Value>,
    separators: Option<Vec<String>>,
    sort_keys: &Value,
) -> Result<String, Error> {
    let [after_item, after_key] = match separators {
        Some(pair) => pair.try_into().map_err(|_| invalid("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let (indent, ensure_ascii, sort_keys) =
        (indent.map(indentation).transpose()?, ensure_ascii.is_true(), sort_keys.is_true());
    JsonStyle { indent, after_item, after_key, ensure_ascii, sort_keys }.write(value, 0)
}

impl JsonStyle {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let inner = |item: Value| self.write(&item, depth + 1);
        let field = |key: Value| {
            let name = key.as_str().map_or_else(|| self.scalar(&key), |name| Ok(name.to_owned()))?;
            Ok(self.string(&name) + &self.after_key + &inner(value.get_item(&key)?)?)
        };
        let (open, items, close): (_, Result<Vec<_>, Error>, _) = match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => ('[', value.try_iter()?.map(inner).collect(), ']'),
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                ('{', keys.into_iter().map(field).collect(), '}')
            }
            _ => return self.scalar(value),
        };
        let items = items?;
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let line = |depth| indent.map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        let items = items.join(&format!("{}{}", self.after_item, line(depth + 1)));
        Ok(format!("{open}{}{items}{}{close}", line(depth + 1), line(depth)))
    }

    fn scalar(&self, value: &Value) -> Result<String, Error> {
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => display::repr(value, false).replace("nan", "NaN").replace("inf", "Infinity"),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            kind => return Err(invalid(format!("a value that is {kind} cannot be written as JSON"))),
        })
    }

    fn string(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7F) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        if self.ensure_ascii { json.encode_utf16().map(escape).collect() } else { json }
    }
}
