//! The filters that MiniJinja lacks, or that take other arguments or give other results than Jinja2's.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters as builtin};
use minijinja_contrib::filters as contrib;

use super::arguments::{by_position, invalid};
use super::characters::is_space;
use super::collections::Generator;
use super::predicates::is_dict;
use super::tojson::tojson;
use super::wordwrap::wordwrap;
use super::{display, text_filters as text};

pub fn add_to(jinja: &mut Environment<'static>) {
    macro_rules! add {
        ($($($name:literal)|+ => $filter:expr,)*) => {$($(
            let filter: Value = $filter;
            jinja.add_filter($name, move |state: &mut State, args: Rest<ValueOrKwargs>| filter.call(state, &args.into_values()));
        )+)*};
    }
    use Value as V;
    add! {
        "attr" => positional(V::from_function(attr), &["name"]),
        "batch" => generator(positional(V::from_function(builtin::batch), &["linecount", "fill_with"])),
        "center" => positional(V::from_function(text::center), &["width"]),
        "default" | "d" => V::from_function(default),
        "dictsort" => named(V::from_function(builtin::dictsort), &["case_sensitive", "by", "reverse"]),
        "escape" | "e" => V::from_function(text::escape),
        "filesizeformat" => positional(V::from_function(text::file_size), &["binary"]),
        "float" => positional(V::from_function(float), &["default"]),
        "forceescape" => V::from_function(text::force_escape),
        "format" => V::from_function(text::format),
        "groupby" => named(V::from_function(builtin::groupby), &["attribute", "default", "case_sensitive"]),
        "indent" => positional(V::from_function(text::indent), &["width", "first", "blank"]),
        "int" => positional(V::from_function(int), &["default", "base"]),
        "items" => generator(V::from_function(builtin::items)),
        "join" => positional(V::from_function(text::join), &["d", "attribute"]),
        "map" => generator(V::from_function(map)),
        "max" => named(V::from_function(builtin::max), &["case_sensitive", "attribute"]),
        "min" => named(V::from_function(builtin::min), &["case_sensitive", "attribute"]),
        "pprint" => V::from_function(text::pprint),
        "random" => V::from_function(random),
        "reject" => generator(V::from_function(builtin::reject)),
        "rejectattr" => generator(V::from_function(builtin::rejectattr)),
        "replace" => positional(V::from_function(text::replace), &["old", "new", "count"]),
        "select" => generator(V::from_function(builtin::select)),
        "selectattr" => generator(V::from_function(builtin::selectattr)),
        "slice" => generator(positional(V::from_function(builtin::slice), &["slices", "fill_with"])),
        "sort" => named(V::from_function(builtin::sort), &["reverse", "case_sensitive", "attribute"]),
        "string" => V::from_function(display::string),
        "striptags" => V::from_function(text::strip_tags),
        "tojson" => positional(V::from_function(tojson), &["ensure_ascii", "indent", "separators", "sort_keys"]),
        "trim" => positional(V::from_function(text::trim), &["chars"]),
        "truncate" => named(V::from_function(contrib::truncate), &["length", "killwords", "end", "leeway"]),
        "unique" => generator(named(V::from_function(builtin::unique), &["case_sensitive", "attribute"])),
        "urlencode" => V::from_function(text::url_encode),
        "wordcount" => V::from_function(text::word_count),
        "wordwrap" => positional(V::from_function(wordwrap), &["width", "break_long_words", "wrapstring", "break_on_hyphens"]),
        "xmlattr" => positional(V::from_function(text::xml_attributes), &["autospace"]),
    }
}

/// Takes Jinja2's arguments `names` in either way, for a filter that takes them by position.
fn positional(filter: Value, names: &'static [&str]) -> Value {
    Value::from_function(move |state: &mut State, value: Value, args: Rest<ValueOrKwargs>| {
        filter.call(state, &[vec![value], by_position(&args.into_values(), names)?].concat())
    })
}

/// The same, for a filter that takes them by name.
fn named(filter: Value, names: &'static [&str]) -> Value {
    Value::from_function(move |state: &mut State, value: Value, args: Rest<ValueOrKwargs>| {
        let args = names.iter().copied().zip(by_position(&args.into_values(), names)?);
        let given: Kwargs = args.filter(|(_, value)| !value.is_undefined()).collect();
        filter.call(state, &[value, given.into()])
    })
}

/// Makes a generator of a filter's list. In Jinja2 these filters find nothing in none, such as absent `tools`.
fn generator(filter: Value) -> Value {
    Value::from_function(move |state: &mut State, value: Value, args: Rest<ValueOrKwargs>| {
        let is_empty = !value.is_true();
        let list = if is_empty {
            Value::UNDEFINED
        } else {
            filter.call(state, &[vec![value], args.into_values()].concat())?
        };
        Ok(Generator::over(list.try_iter()?))
    })
}

/// A dict's items are not its attributes.
fn attr(value: &Value, name: &str) -> Result<Value, Error> {
    if is_dict(value) { Ok(Value::UNDEFINED) } else { value.get_attr(name) }
}

/// MiniJinja's would drop the named arguments of the filter that it applies.
fn map(state: &mut State, items: Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args = args.into_values();
    let Some(name) = args.first().and_then(Value::as_str) else {
        return Value::from_function(builtin::map).call(state, &[vec![items], args].concat());
    };
    items.try_iter()?.map(|item| state.apply_filter(name, &[&[item], &args[1..]].concat())).collect()
}

fn default(value: Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args = args.into_values();
    let has_default = args.first().is_some_and(|first| !first.is_kwargs());
    let args = by_position(&args, &["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (args[1].is_true() && !value.is_true());
    Ok(match is_missing {
        false => value,
        true if args[0].is_undefined() && !has_default => "".into(),
        true => args[0].clone(),
    })
}

/// Python reads a number between white space, with `_` between its digits.
fn plain_number(value: &Value) -> Value {
    let is_grouped = |text: &str| text.split('_').all(|digits| !digits.is_empty());
    match value.as_str().map(|text| text.trim_matches(is_space)) {
        Some(text) if is_grouped(text) => text.replace('_', "").into(),
        _ => value.clone(),
    }
}

fn int(state: &State, value: &Value, default: Value, base: Option<u32>) -> Result<Value, Error> {
    let (value, default) = (plain_number(value), if default.is_undefined() { 0.into() } else { default });
    if value.to_string().parse().is_ok_and(|number: f64| !number.is_finite()) {
        return Ok(default);
    }
    builtin::int(state, &value, Some(default), base, Kwargs::from_iter(None::<(&str, Value)>))
}

fn float(state: &State, value: &Value, default: Value) -> Result<Value, Error> {
    let default = if default.is_undefined() { 0.0.into() } else { default };
    builtin::float(state, &plain_number(value), Some(default), Kwargs::from_iter(None::<(&str, Value)>))
}

fn random(items: &Value) -> Result<Value, Error> {
    if items.kind() == ValueKind::Map {
        return Err(invalid("expected a sequence, got a dict"));
    }
    Ok(fastrand::choice(items.try_iter()?.collect::<Vec<_>>()).unwrap_or_default())
}
