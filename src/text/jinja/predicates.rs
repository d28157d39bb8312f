//! The tests, such as `x is iterable`, that MiniJinja lacks or answers differently.

use minijinja::value::ValueKind;
use minijinja::{Environment, Value};

use super::characters::all_cased;
use super::collections::{DictView, Generator};

pub fn add_to(jinja: &mut Environment<'static>) {
    jinja.add_test("iterable", |value: &Value| is_sequence(value) || value.kind() == ValueKind::Iterable);
    jinja.add_test("sequence", is_sequence);
    jinja.add_test("mapping", is_dict);
    jinja.add_test("callable", is_callable);
    jinja.add_test("lower", |value: &Value| all_cased(&value.to_string(), char::is_lowercase));
    jinja.add_test("upper", |value: &Value| all_cased(&value.to_string(), char::is_uppercase));
}

/// Whatever has a length and can be indexed, strings and dicts included.
fn is_sequence(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String | ValueKind::Bytes | ValueKind::Seq => true,
        ValueKind::Iterable => {
            value.downcast_object_ref::<Generator>().is_none()
                && value.downcast_object_ref::<DictView>().is_none()
        }
        _ => is_dict(value),
    }
}

/// To MiniJinja, macros, namespaces and `loop` are maps too. A dict is what a literal or `Value::from_pairs` makes.
pub fn is_dict(value: &Value) -> bool {
    value.downcast_object_ref::<indexmap::IndexMap<Value, Value>>().is_some() || value.is_kwargs()
}

fn is_callable(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Undefined | ValueKind::Plain => true,
        // A macro and `loop` are shown in angle brackets, and a namespace is shown as a dict.
        ValueKind::Map => !is_dict(value) && value.to_string().starts_with('<'),
        _ => false,
    }
}
