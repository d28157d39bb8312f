//! MiniJinja, set up to write what Jinja2 does under transformers. A model was trained on that exact text.
//!
//! Whatever MiniJinja already does as Python would is left to it.

mod arguments;
mod characters;
mod collections;
mod display;
mod filters;
mod format;
mod functions;
mod predicates;
mod source;
mod strings;
mod text_filters;
mod tojson;
mod wordwrap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value, escape_formatter};

/// What `value | tojson` writes.
pub fn json_text(value: &Value) -> Result<String, Error> {
    tojson::tojson(value, &false.into(), None, None, &false.into())
}

/// An environment that holds `source` as the template `name`.
pub fn compile(name: &'static str, source: &str) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_formatter(|out, state, value| escape_formatter(out, state, &display::string(value)));
    jinja.set_unknown_method_callback(|state, value, name, args| match (value.kind(), value.as_str()) {
        (ValueKind::String, Some(text)) => strings::method(state, text, name, args),
        _ => collections::method(value, name, args),
    });
    filters::add_to(&mut jinja);
    functions::add_to(&mut jinja);
    predicates::add_to(&mut jinja);
    jinja.add_template_owned(name, source::for_minijinja(source))?;
    Ok(jinja)
}
