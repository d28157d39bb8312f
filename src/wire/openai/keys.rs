//! Reads the keys of a request, so that each error knows where it lies. A null is the same as no key.

use std::ops::RangeInclusive;

use serde_json::value::RawValue;

use super::refusal::{Refusal, Result};
use super::write::{Json, push_item};
use crate::api::invalid;
use crate::wire::json::fields::{self, Fields, expected};

/// The keys of an object that have not been read yet, with their values as JSON text.
#[derive(Default)]
pub struct Keys<'a>(Vec<(String, &'a str)>);

impl<'a> Keys<'a> {
    pub fn of_body(body: &'a [u8]) -> Result<Self> {
        let fields: Fields = serde_json::from_slice(body)
            .map_err(|error| invalid!("expected a JSON object as the body: {}", shortened(&error)))?;
        Ok(Self(fields.0))
    }

    pub fn parse(json: &'a str) -> Result<Self> {
        Ok(Self(Fields::parse(json)?.0))
    }

    /// If the key is repeated, the last counts.
    pub fn take<T>(&mut self, key: &str, read: impl FnOnce(&'a str) -> Result<T>) -> Result<Option<T>> {
        let found = self.0.extract_if(.., |(name, _)| name == key).last();
        found.map(|(_, json)| read(json).map_err(|refusal| refusal.within(key))).transpose()
    }

    pub fn require<T>(&mut self, key: &str, read: impl FnOnce(&'a str) -> Result<T>) -> Result<T> {
        self.take(key, read)?.ok_or_else(|| Refusal::of(key, invalid!("it is required, and is missing")))
    }

    pub fn is_set(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key, flag)?.unwrap_or(false))
    }

    pub fn rest(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.0.iter().map(|(key, json)| (key.as_str(), *json))
    }

    pub fn add(&mut self, key: &str, json: &'a str) {
        self.0.push((key.into(), json));
    }

    /// What is left as an object, or nothing if nothing is.
    pub fn into_json(self) -> String {
        let mut members = String::new();
        self.rest().for_each(|(key, json)| push_item(&mut members, format_args!("{}:{json}", Json(key))));
        if members.is_empty() { members } else { format!("{{{members}}}") }
    }
}

/// serde's message holds the whole of a string that stands in place of an object.
fn shortened(error: &serde_json::Error) -> String {
    if error.is_data() { "it is another kind of value".into() } else { error.to_string() }
}

pub fn wrong<T>(what: &str, json: &str) -> Result<T> {
    Err(expected(what, json).into())
}

pub fn string(json: &str) -> Result<String> {
    if json.starts_with('"') { Ok(fields::string(json)?) } else { wrong("a string", json) }
}

pub fn flag(json: &str) -> Result<bool> {
    Ok(fields::flag(json)?)
}

pub fn integer(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32> {
    move |json| match fields::integer(json) {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => wrong(&format!("a whole number from {} to {}", range.start(), range.end()), json),
    }
}

/// An object, as it is written.
pub fn object(json: &str) -> Result<&str> {
    if json.starts_with('{') { Ok(json) } else { wrong("an object", json) }
}

pub fn list<'a, T>(json: &'a str, mut read: impl FnMut(&'a str) -> Result<T>) -> Result<Vec<T>> {
    let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) else { return wrong("a list", json) };
    let read = |(index, item): (usize, &'a RawValue)| {
        read(item.get()).map_err(|refusal| refusal.within(&format!("[{index}]")))
    };
    items.into_iter().enumerate().map(read).collect()
}

pub fn token_ids(json: &str) -> Result<Vec<u32>> {
    // The second way is slower, and finds the id that is wrong.
    serde_json::from_str(json).or_else(|_| list(json, integer(0..=u32::MAX)))
}

/// A string that must be one of `names`.
pub fn one_of(names: &'static [&'static str]) -> impl Fn(&str) -> Result<&'static str> {
    move |json| {
        let given = string(json)?;
        let known = names.iter().find(|&&name| name == given);
        known.map_or_else(|| wrong(&format!("`{}`", names.join("` or `")), &given), |&name| Ok(name))
    }
}
