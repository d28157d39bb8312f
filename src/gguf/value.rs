//! The values of metadata.

use std::io::Read;

use super::reader::Reader;
use crate::api::quoted;

/// Writers disagree on how wide a number is, so widths are not kept.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Integer(i128),
    Float(f64),
    Bool(bool),
    String(String),
    /// A `u64` that is too large for this wraps.
    Integers(Vec<i64>),
    Floats(Vec<f64>),
    Bools(Vec<bool>),
    Strings(Strings),
}

/// Many strings in two allocations, so that a vocabulary leaves no holes in the heap when it is freed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    pub fn get(&self, index: usize) -> Option<&str> {
        let end = *self.ends.get(index)?;
        Some(&self.text[index.checked_sub(1).map_or(0, |previous| self.ends[previous])..end])
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.ends.len()).map(|index| self.get(index).expect("the index is in range"))
    }
}

/// Bytes that are not UTF-8 become U+FFFD: a stray one in a description should not cost the model.
impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(strings: I) -> Self {
        let mut all = Self::default();
        for string in strings {
            all.text.push_str(&String::from_utf8_lossy(string.as_ref()));
            all.ends.push(all.text.len());
        }
        all
    }
}

/// A type of the format, with its size in bytes.
#[derive(Clone, Copy)]
enum Type {
    Unsigned(u64),
    Signed(u64),
    Float(u64),
    Bool,
    String,
    Array,
}

impl Type {
    fn read(reader: &mut Reader<impl Read>) -> Result<Self, String> {
        Ok(match reader.u32()? {
            0 => Self::Unsigned(1),
            1 => Self::Signed(1),
            2 => Self::Unsigned(2),
            3 => Self::Signed(2),
            4 => Self::Unsigned(4),
            5 => Self::Signed(4),
            6 => Self::Float(4),
            7 => Self::Bool,
            8 => Self::String,
            9 => Self::Array,
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            other => return Err(format!("damaged: expected a value type from 0 to 12, got {other}")),
        })
    }
}

impl Value {
    pub(super) fn read(reader: &mut Reader<impl Read>) -> Result<Self, String> {
        Ok(match Type::read(reader)? {
            Type::Unsigned(bytes) => Self::Integer(unsigned(reader, bytes)?.into()),
            Type::Signed(bytes) => Self::Integer(signed(reader, bytes)?.into()),
            Type::Float(bytes) => Self::Float(float(reader, bytes)?),
            Type::Bool => Self::Bool(unsigned(reader, 1)? != 0),
            Type::String => Self::String(String::from_utf8_lossy(&reader.string()?).into_owned()),
            Type::Array => match Type::read(reader)? {
                Type::Unsigned(bytes) => Self::Integers(
                    reader.array(bytes, |reader| unsigned(reader, bytes).map(u64::cast_signed))?,
                ),
                Type::Signed(bytes) => Self::Integers(reader.array(bytes, |reader| signed(reader, bytes))?),
                Type::Float(bytes) => Self::Floats(reader.array(bytes, |reader| float(reader, bytes))?),
                Type::Bool => Self::Bools(reader.array(1, |reader| Ok(unsigned(reader, 1)? != 0))?),
                Type::String => Self::Strings(reader.array(8, Reader::string)?),
                // llama.cpp refuses them too, so no model has one.
                Type::Array => return Err("arrays of arrays are not supported".into()),
            },
        })
    }

    /// For a message, after "got".
    pub fn describe(&self) -> String {
        match self {
            Self::Integer(number) => number.to_string(),
            Self::Float(number) => format!("{number:?}"),
            Self::Bool(flag) => flag.to_string(),
            Self::String(text) => quoted(text),
            Self::Integers(_) => <&[i64]>::EXPECTED.into(),
            Self::Floats(_) => <&[f64]>::EXPECTED.into(),
            Self::Bools(_) => <&[bool]>::EXPECTED.into(),
            Self::Strings(_) => <&Strings>::EXPECTED.into(),
        }
    }
}

fn unsigned(reader: &mut Reader<impl Read>, bytes: u64) -> Result<u64, String> {
    let mut wide = [0; 8];
    reader.fill(&mut wide[..bytes as usize]).map(|()| u64::from_le_bytes(wide))
}

fn signed(reader: &mut Reader<impl Read>, bytes: u64) -> Result<i64, String> {
    let spare_bits = 64 - 8 * bytes;
    Ok((unsigned(reader, bytes)? << spare_bits).cast_signed() >> spare_bits)
}

fn float(reader: &mut Reader<impl Read>, bytes: u64) -> Result<f64, String> {
    let bits = unsigned(reader, bytes)?;
    Ok(if bytes == 4 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) })
}

/// What [`Header::get`](super::Header::get) can give.
pub trait FromValue<'a>: Sized {
    /// For a message, after "expected".
    const EXPECTED: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($target:ty, $expected:literal, $($pattern:pat => $result:expr),+) => {
        impl<'a> FromValue<'a> for $target {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $result,)+
                    _ => None,
                }
            }
        }
    };
}

from_value!(u32, "an integer from 0 to 4294967295", Value::Integer(number) => (*number).try_into().ok());
from_value!(usize, "an integer that is not negative", Value::Integer(number) => (*number).try_into().ok());
from_value!(f64, "a finite number",
    Value::Float(number) => number.is_finite().then_some(*number),
    Value::Integer(number) => Some(*number as f64));
from_value!(bool, "true or false", Value::Bool(flag) => Some(*flag));
from_value!(&'a str, "a string", Value::String(text) => Some(text));
from_value!(&'a [i64], "an array of integers", Value::Integers(numbers) => Some(numbers));
from_value!(&'a [f64], "an array of floats", Value::Floats(numbers) => Some(numbers));
from_value!(&'a [bool], "an array of booleans", Value::Bools(flags) => Some(flags));
from_value!(&'a Strings, "an array of strings", Value::Strings(strings) => Some(strings));
