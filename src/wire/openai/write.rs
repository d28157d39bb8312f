//! Pieces of JSON text. Answers are kept as text from the start, so that their size is always known.

use std::fmt::{self, Display, Write};

use serde::Serialize;

/// Shows a value as JSON.
pub struct Json<T>(pub T);

impl<T: Serialize> Display for Json<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&serde_json::to_string(&self.0).map_err(|_| fmt::Error)?)
    }
}

/// Adds to what will stand between the quotes of a string.
pub fn push_text(contents: &mut String, text: &str) {
    let string = serde_json::to_string(text).expect("any text can be written");
    contents.push_str(&string[1..string.len() - 1]);
}

/// Adds to what will stand between the brackets of a list, or the braces of an object.
pub fn push_item(contents: &mut String, item: impl Display) {
    let comma = if contents.is_empty() { "" } else { "," };
    _ = write!(contents, "{comma}{item}");
}
