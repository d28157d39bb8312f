//! `str.format` and the `format` filter. MiniJinja writes the numbers, but would measure a string's width in bytes.

use std::sync::LazyLock;

use minijinja::formatting::{self, FormatStyle};
use minijinja::value::ValueKind;
use minijinja::{Error, Value};
use regex::{Captures, Regex};

use super::arguments::{invalid, padding};
use super::display;

static FIELD: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"\{\{|\}\}|\{(?<name>[^{}!:.\[]*)(?<path>[^{}!:]*)(?:!(?<conversion>[rs]))?(?::(?<spec>[^{}]*))?\}|[{}]",
    )
});
static TEXT_SPEC: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"(?s)^(?:(?<fill>.)?(?<align>[<^>]))?(?<width>[1-9][0-9]*)?(?:\.(?<most>[0-9]+))?s?$")
});
static PERCENT: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"%(?:\((?<name>[^)]*)\))?(?<spec>(?<flags>[-+ #0]*)(?<width>[0-9]+)?(?:\.(?<most>[0-9]+))?(?<conversion>.?))",
    )
});

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is valid")
}

/// `template.format(*given, **named)`.
pub fn with_braces(template: &str, given: &[Value], named: &Value) -> Result<String, Error> {
    let mut unnumbered = 0..;
    fill_in(template, &FIELD, |field| {
        let name = match &field[0] {
            "{{" | "}}" => return Ok(field[0][1..].to_owned()),
            "{" | "}" => {
                return Err(invalid("a format string has a lone brace, or a field that is not supported"));
            }
            _ => &field["name"],
        };
        let position = if name.is_empty() { unnumbered.next() } else { name.parse::<usize>().ok() };
        let mut value = argument(name, position.map(|at| given.get(at)), named)?;
        for key in field["path"].split(['.', '[', ']']).filter(|key| !key.is_empty()) {
            value = value.get_item(&key.parse::<usize>().map_or(key.into(), Value::from))?;
        }
        let (conversion, spec) = (group(field, "conversion"), group(field, "spec"));
        if conversion.is_empty()
            && !spec.is_empty()
            && matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
        {
            return formatting::format(FormatStyle::StrFormat, &format!("{{:{spec}}}"), &[value]);
        }
        let spec =
            TEXT_SPEC.captures(spec).ok_or_else(|| invalid(format!("`{spec}` is not a format for text")))?;
        let fill = group(&spec, "fill").chars().next().unwrap_or(' ');
        fit(&value, conversion, &spec, fill, group(&spec, "align"))
    })
}

/// `template % given`, or `template % named`.
pub fn with_percent(template: &str, given: &[Value], named: &Value) -> Result<String, Error> {
    let mut given = given.iter();
    fill_in(template, &PERCENT, |field| {
        if &field[0] == "%%" {
            return Ok("%".into());
        }
        let name = group(field, "name");
        let value = argument(name, name.is_empty().then(|| given.next()), named)?;
        match &field["conversion"] {
            conversion @ ("s" | "r") => {
                fit(&value, conversion, field, ' ', if field["flags"].contains('-') { "<" } else { ">" })
            }
            _ => formatting::format(FormatStyle::Printf, &format!("%{}", &field["spec"]), &[value]),
        }
    })
}

fn fill_in(
    template: &str,
    fields: &Regex,
    mut write: impl FnMut(&Captures) -> Result<String, Error>,
) -> Result<String, Error> {
    let mut text = String::new();
    let mut between = fields.split(template);
    for field in fields.captures_iter(template) {
        text = text + between.next().unwrap_or_default() + &write(&field)?;
    }
    Ok(text + between.next().unwrap_or_default())
}

fn group<'a>(found: &Captures<'a>, name: &str) -> &'a str {
    found.name(name).map_or("", |group| group.as_str())
}

/// `at_position` is `None` for a field that goes by `name`.
fn argument(name: &str, at_position: Option<Option<&Value>>, named: &Value) -> Result<Value, Error> {
    let found =
        at_position.map_or_else(|| named.as_object()?.get_value(&name.into()), |value| value.cloned());
    found.ok_or_else(|| invalid("a field of the format string has no argument"))
}

/// `value` as text, cut to the group `most` of `spec` and padded to its group `width`.
fn fit(value: &Value, conversion: &str, spec: &Captures, fill: char, align: &str) -> Result<String, Error> {
    let text =
        if conversion == "r" { display::repr(value, false) } else { display::string(value).to_string() };
    let text: String = text.chars().take(group(spec, "most").parse().unwrap_or(usize::MAX)).collect();
    let spare = group(spec, "width").parse().unwrap_or(0) - text.chars().count() as i64;
    let left = match align {
        ">" => spare,
        "^" => spare / 2,
        _ => 0,
    };
    Ok(padding(fill, left)? + &text + &padding(fill, spare - left)?)
}
