//! The global functions of Jinja2 and transformers that MiniJinja lacks.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::arguments::invalid;

pub fn add_to(jinja: &mut Environment<'static>) {
    jinja.add_function("cycler", |items: Rest<Value>| {
        Value::from_object(Cycler { items: items.0, turn: 0.into() })
    });
    jinja.add_function("dict", dict);
    jinja.add_function("joiner", minijinja_contrib::globals::joiner);
    jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    jinja.add_function("strftime_now", strftime_now);
}

/// From dicts, lists of pairs and named arguments.
fn dict(sources: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for source in sources.into_values() {
        for item in source.try_iter()? {
            pairs.push(match source.kind() {
                ValueKind::Map => (item.clone(), source.get_item(&item)?),
                _ => (item.get_item_by_index(0)?, item.get_item_by_index(1)?),
            });
        }
    }
    Ok(Value::from_pairs(pairs))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    // transformers' time has no zone, and Python's `%f` is microseconds.
    let as_in_python = |part: &str| part.replace("%z", "").replace("%Z", "").replace("%f", "%6f");
    let format = format.split("%%").map(as_in_python).collect::<Vec<_>>().join("%%");
    let now = BrokenDownTime::from(&jiff::ZonedDateTime::now());
    now.to_string_with_config(&Config::new().custom(PosixCustom::new()), format)
        .map_err(|error| invalid(error.to_string()))
}

#[derive(Debug)]
struct Cycler {
    items: Vec<Value>,
    turn: AtomicUsize,
}

impl Cycler {
    fn item(&self, turn: usize) -> Option<Value> {
        Some(self.items[turn.checked_rem(self.items.len())?].clone())
    }
}

impl Object for Cycler {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.item(self.turn.load(Relaxed)).filter(|_| name.as_str() == Some("current"))
    }

    fn call_method(self: &Arc<Self>, _: &mut State, name: &str, _: &[Value]) -> Result<Value, Error> {
        match name {
            "next" => {
                self.item(self.turn.fetch_add(1, Relaxed)).ok_or_else(|| invalid("the cycler has no items"))
            }
            "reset" => {
                self.turn.store(0, Relaxed);
                Ok(().into())
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
