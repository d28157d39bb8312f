//! Python's arguments, each of which may be given by position or by name.

use minijinja::value::{Kwargs, from_args};
use minijinja::{Error, ErrorKind, Value};

/// A width can come from a message, and a failed allocation would end the process.
const MAX_PADDING: usize = 1 << 24;

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// A value for each of `names`, in order. One that was not given is undefined.
pub fn by_position(args: &[Value], names: &[&str]) -> Result<Vec<Value>, Error> {
    let (given, named): (&[Value], Kwargs) = from_args(args)?;
    if given.len() > names.len() {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut values = given.to_vec();
    for name in &names[given.len()..] {
        values.push(if named.has(name) { named.get(name)? } else { Value::UNDEFINED });
    }
    named.assert_all_used()?;
    Ok(values)
}

/// Nothing for a negative `count`.
pub fn padding(fill: char, count: i64) -> Result<String, Error> {
    match usize::try_from(count).unwrap_or(0) {
        count @ ..=MAX_PADDING => Ok(fill.to_string().repeat(count)),
        count => Err(invalid(format!("expected a width of at most {MAX_PADDING}, got {count}"))),
    }
}

/// An indent, which is a string or a number of spaces.
pub fn indentation(indent: &Value) -> Result<String, Error> {
    indent.as_str().map_or_else(|| padding(' ', indent.clone().try_into()?), |text| Ok(text.to_owned()))
}
