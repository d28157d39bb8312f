//! Bounds a JSON body before it is parsed. Two bytes of it may take a hundred once they have been.

use crate::api::{Result, invalid};
use crate::wire::protobuf::{MAX_PARTS, too_many};

pub const MAX_DEPTH: usize = 64;
/// Numbers, strings, lists and objects, where all are kept.
const MAX_VALUES: usize = 1 << 22;
/// The text with Python's words replaced, and a string's copies on its way to a request.
const TEXT_COPIES: usize = 3;

/// What becomes of a body's values.
#[derive(Clone, Copy)]
pub enum Parsed {
    /// Its long lists are tensors' elements.
    Tensors,
    /// Each may be a `serde_json::Value`.
    Tree,
}

/// Upper bounds, from one pass that doesn't check the syntax.
#[derive(Default, Debug, PartialEq)]
pub struct Measure {
    values: usize,
    strings: usize,
    keys: usize,
    depth: usize,
    /// It has `NaN` or `Infinity`, or is malformed.
    pub has_python_numbers: bool,
}

impl Measure {
    pub fn of(json: &[u8]) -> Self {
        let (mut measure, mut depth, mut bytes) =
            (Self { values: 1, ..Self::default() }, 0usize, json.iter());
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => {
                    measure.strings += 1;
                    while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                        bytes.next();
                    }
                }
                b'[' | b'{' => {
                    depth += 1;
                    measure.depth = measure.depth.max(depth);
                    measure.values += 1;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => measure.values += 1,
                b':' => measure.keys += 1,
                b'N' | b'I' => measure.has_python_numbers = true,
                _ => {}
            }
        }
        measure
    }
}

/// The most memory that a body takes, beside its own bytes, on its way to becoming a request.
/// It refuses one that is too deep, or holds too many things.
pub fn parsing_bytes(json: &[u8], parsed: Parsed) -> Result<usize> {
    let Measure { values, strings, keys, depth, .. } = Measure::of(json);
    if depth > MAX_DEPTH {
        return Err(invalid!("expected JSON that nests at most {MAX_DEPTH} deep, got {depth}"));
    }
    // Each is twice its size in a vector or map that has doubled.
    let (value_bytes, string_bytes) = match parsed {
        Parsed::Tensors if keys > MAX_PARTS => return Err(too_many(MAX_PARTS, "keys")),
        Parsed::Tree if values > MAX_VALUES => return Err(too_many(MAX_VALUES, "values")),
        Parsed::Tensors => (32, 128),
        Parsed::Tree => (320, 64),
    };
    Ok(values * value_bytes + strings * string_bytes + keys * 256 + json.len() * TEXT_COPIES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_inside_a_string_counts_for_nothing() {
        let measure = Measure::of(br#"{"a\\": ["[[[\",: NaN", 1]}"#);
        assert_eq!(measure, Measure { values: 4, strings: 2, keys: 1, depth: 2, has_python_numbers: false });
    }
}
