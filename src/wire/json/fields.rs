//! The members of a JSON object and their values, as people and pandas write them.
//!
//! Values stay as JSON text until they are read, so a large tensor never becomes a tree.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::api::{Error, Number, Result, invalid, quoted};
use crate::wire::names::same_name;

/// In order, repeats included. Nulls are left out: pandas writes one for each key that a row lacks.
pub struct Fields<'a>(pub Vec<(String, &'a str)>);

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        serde_json::from_str(json).map_err(|_| expected("an object", json))
    }

    /// Removes and reads the member that has one of these names, in any letter case and spacing.
    pub fn take<T>(&mut self, names: &[&str], read: impl FnOnce(&'a str) -> Result<T>) -> Result<Option<T>> {
        let mut found = self.0.extract_if(.., |(key, _)| names.iter().any(|name| same_name(key, name)));
        match (found.next(), found.next()) {
            (None, _) => Ok(None),
            (Some((key, json)), None) => read(json).map(Some).map_err(|error| error.about(quoted(&key))),
            (Some((first, _)), Some((second, _))) => {
                Err(invalid!("{} and {} say the same thing; keep one", quoted(&first), quoted(&second)))
            }
        }
    }

    pub fn peek(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(key, _)| same_name(key, name)).map(|&(_, json)| json)
    }

    pub fn require<T>(&mut self, names: &[&str], read: impl FnOnce(&'a str) -> Result<T>) -> Result<T> {
        self.take(names, read)?.ok_or_else(|| invalid!("`{}` is missing", names[0]))
    }
}

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, Option<&RawValue>>()? {
            self.0.extend(value.map(|value| (key, value.get())));
        }
        Ok(self)
    }
}

pub fn expected(what: &str, got: &str) -> Error {
    invalid!("expected {what}, got {}", if got.is_empty() { "nothing".into() } else { quoted(got) })
}

/// An error without its place, which counts from the start of the piece that was parsed and not of the file.
pub fn cause(error: &serde_json::Error) -> String {
    error.to_string().replace(&format!(" at line {} column {}", error.line(), error.column()), "")
}

/// A string's contents, or a number as it is written.
pub fn string(json: &str) -> Result<String> {
    match json.as_bytes().first() {
        Some(b'"') => serde_json::from_str(json).map_err(|_| expected("a string of whole characters", json)),
        Some(b'-' | b'0'..=b'9') => Ok(json.to_owned()),
        _ => Err(expected("a string", json)),
    }
}

/// A string, or a number without the `.0` that pandas adds in a column with gaps.
pub fn name(json: &str) -> Result<String> {
    string(json.strip_suffix(".0").unwrap_or(json))
}

pub fn flag(json: &str) -> Result<bool> {
    match Number::parse(json.trim_matches('"')).and_then(Number::to_whole) {
        Some(value @ (0 | 1)) => Ok(value == 1),
        _ => Err(expected("true or false", json)),
    }
}

pub fn number(json: &str) -> Result<f64> {
    let number = json.trim_matches('"').trim().parse().ok();
    number.filter(|number: &f64| number.is_finite()).ok_or_else(|| expected("a number", json))
}

/// From JSON or a table's cell: `12`, `"12"`, `12.0` or `1.2e1`.
pub fn integer<T: TryFrom<i128>>(written: &str) -> Result<T> {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let text = written.trim_matches('"').trim();
    let float = || number(text).ok().filter(|float| float.fract() == 0.0 && float.abs() <= EXACT);
    let integer = text.parse().ok().or_else(|| float().map(|float| float as i128));
    let integer = integer.ok_or_else(|| expected("a whole number", written))?;
    T::try_from(integer).map_err(|_| invalid!("{integer} is out of range"))
}

/// A count of tokens. `4.000` is four in one country and four thousand in the next.
pub fn whole(written: &str) -> Result<u64> {
    let grouped = |(_, tail): (_, &str)| tail.len() == 3 && tail.bytes().all(|byte| byte.is_ascii_digit());
    if written.trim_matches('"').rsplit_once(['.', ',']).is_some_and(grouped) {
        return Err(expected("a whole number without grouping or decimals", written));
    }
    integer(written)
}

pub fn list<'a, T>(json: &'a str, read: impl FnMut(&'a str) -> Result<T>) -> Result<Vec<T>> {
    let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| expected("a list", json))?;
    items.into_iter().map(RawValue::get).map(read).collect()
}
