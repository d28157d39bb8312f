//! What a client is told of parameters that have no effect, though they look meant to have one.

use std::fmt::{Display, Write};

use super::names::{foreign_key, typos};
use crate::api::quoted;

/// Comparing a name takes microseconds, and a request may have thousands.
const MAX_NAMES_COMPARED: usize = 32;
/// No key is nearly this long.
const MAX_NAME_BYTES: usize = 64;
/// The text is repeated in every response.
const MAX_WARNINGS: usize = 4;

/// One request's warnings.
#[derive(Default)]
pub struct Warnings {
    text: String,
    count: usize,
    names_compared: usize,
}

impl Warnings {
    pub fn text(&self) -> Option<&str> {
        (self.count > 0).then_some(&self.text)
    }

    pub fn ignored(&mut self, name: &str, reason: impl Display) {
        if self.count < MAX_WARNINGS {
            let separator = if self.count > 0 { "; " } else { "" };
            _ = write!(self.text, "{separator}parameter {} is ignored ({reason})", quoted(name));
            self.count += 1;
        }
    }

    /// Warns if `name` is not one of `known`, but resembles one or is another server's word for it.
    pub fn check_name(&mut self, name: &str, known: &[&str]) {
        if known.contains(&name) || name.len() > MAX_NAME_BYTES || self.names_compared == MAX_NAMES_COMPARED {
            return;
        }
        self.names_compared += 1;
        let foreign = foreign_key(name).filter(|_| known.contains(&"max_tokens"));
        match foreign.or_else(|| nearest(name, known).map(Some)) {
            Some(Some(meant)) => self.ignored(name, format_args!("did you mean `{meant}`?")),
            Some(None) => self.ignored(name, "it is not supported"),
            None => {}
        }
    }
}

pub(super) fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    // The shorter a key is, the more words resemble it by chance.
    let most_typos = |key: &str| match key.len() {
        ..4 => 0,
        4..13 => 1,
        _ => 2,
    };
    let near = known.iter().filter_map(|&key| Some((typos(name, key, most_typos(key))?, key)));
    near.min_by_key(|&(typos, _)| typos).map(|(_, key)| key)
}
