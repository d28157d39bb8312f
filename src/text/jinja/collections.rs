//! The methods of Python's dicts, lists and bytes. As in transformers' sandbox, none changes its object.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, Tuple, ValueKind, from_args};
use minijinja::{Error, ErrorKind, Value};
use parking_lot::Mutex;

use super::arguments::invalid;
use super::display::repr;
use super::strings::check_utf8;

pub fn method(value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    Ok(match (value.kind(), name) {
        (ValueKind::Map, "get") => {
            let (key, default): (&Value, &[Value]) = from_args(args)?;
            let found = value.as_object().and_then(|object| object.get_value(key));
            found.or(default.first().cloned()).unwrap_or(().into())
        }
        (ValueKind::Map, "keys" | "values" | "items") => {
            let () = from_args(args)?;
            let pairs = value.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten();
            let items = pairs.map(|(key, value)| match name {
                "keys" => key,
                "values" => value,
                _ => Tuple::from([key, value]).into(),
            });
            Value::from_object(DictView { name: name.to_owned(), items: items.collect() })
        }
        // The function `dict` has it too.
        (ValueKind::Map | ValueKind::Plain, "fromkeys") => {
            let (keys, fill): (&Value, Option<Value>) = from_args(args)?;
            Value::from_pairs(keys.try_iter()?.map(|key| (key, fill.clone())))
        }
        (ValueKind::Map | ValueKind::Seq | ValueKind::Iterable, "copy") => value.clone(),
        (ValueKind::Seq | ValueKind::Iterable, "count") => {
            let (wanted,): (&Value,) = from_args(args)?;
            value.try_iter()?.filter(|item| item == wanted).count().into()
        }
        (ValueKind::Seq | ValueKind::Iterable, "index") => index(value, from_args(args)?)?.into(),
        (ValueKind::Bytes, "decode") => {
            check_utf8(args)?;
            let text = str::from_utf8(value.as_bytes().unwrap_or_default());
            text.map_err(|error| invalid(error.to_string()))?.into()
        }
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

fn index(list: &Value, (wanted, start, end): (&Value, Option<i64>, Option<i64>)) -> Result<i64, Error> {
    let items: Vec<_> = list.try_iter()?.collect();
    let resolve = |at: i64| if at < 0 { at + items.len() as i64 } else { at };
    let range = start.map_or(0, resolve)..end.map_or(i64::MAX, resolve);
    let found = (0..).zip(&items).find(|(at, item)| range.contains(at) && *item == wanted);
    found.map(|(at, _)| at).ok_or_else(|| invalid(format!("{} is not in the list", repr(wanted, false))))
}

/// What `keys`, `values` and `items` return.
#[derive(Debug)]
pub struct DictView {
    name: String,
    items: Vec<Value>,
}

impl Object for DictView {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.items.clone())
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "dict_{}({})", self.name, repr(&self.items.clone().into(), false))
    }
}

/// What filters such as `select` return in Jinja2. It is true even when empty, and gives each item only once.
/// Unlike MiniJinja's one-shot iterator it knows what is left, which `loop.last` needs.
#[derive(Debug)]
pub struct Generator(Mutex<std::vec::IntoIter<Value>>);

impl Generator {
    pub fn over(items: impl Iterator<Item = Value>) -> Value {
        Value::from_object(Self(Mutex::new(items.collect::<Vec<_>>().into_iter())))
    }
}

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let (this, left) = (self.clone(), self.0.lock().len());
        Enumerator::Iter(Box::new((0..left).map(move |_| this.0.lock().next().unwrap_or_default())))
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("<generator object>")
    }
}
