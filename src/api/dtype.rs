//! Element types, and single elements read from or written to little-endian bytes.

use std::cmp::Ordering;
use std::fmt;

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
    /// Strings, each a 4-byte length and then its bytes.
    Bytes,
}

/// Each type's name on the wire, its name in PyTorch, and its size. In the order of the enum.
const TYPES: [(DType, &str, &str, usize); 14] = [
    (DType::Bool, "BOOL", "bool", 1),
    (DType::U8, "UINT8", "uint8", 1),
    (DType::U16, "UINT16", "uint16", 2),
    (DType::U32, "UINT32", "uint32", 4),
    (DType::U64, "UINT64", "uint64", 8),
    (DType::I8, "INT8", "int8", 1),
    (DType::I16, "INT16", "int16", 2),
    (DType::I32, "INT32", "int32", 4),
    (DType::I64, "INT64", "int64", 8),
    (DType::F16, "FP16", "float16", 2),
    (DType::BF16, "BF16", "bfloat16", 2),
    (DType::F32, "FP32", "float32", 4),
    (DType::F64, "FP64", "float64", 8),
    (DType::Bytes, "BYTES", "bytes", 4),
];

impl DType {
    pub fn all() -> impl Iterator<Item = Self> {
        TYPES.iter().map(|entry| entry.0)
    }

    pub fn from_wire_name(name: &str) -> Option<Self> {
        Self::all().find(|dtype| dtype.wire_name() == name)
    }

    pub fn wire_name(self) -> &'static str {
        TYPES[self as usize].1
    }

    pub fn torch_name(self) -> &'static str {
        TYPES[self as usize].2
    }

    /// The bytes in one element. For strings, that is the length prefix alone.
    pub fn size(self) -> usize {
        TYPES[self as usize].3
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool | Self::Bytes)
    }

    /// The elements in `data`, which holds a whole number of them.
    pub fn read(self, data: &[u8]) -> impl Iterator<Item = Number> {
        data.chunks_exact(self.size()).map(move |element| {
            let mut wide = [0; 8];
            wide[..element.len()].copy_from_slice(element);
            let bits = u64::from_le_bytes(wide);
            match self {
                Self::Bool | Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::Bytes => {
                    Number::Int(bits.into())
                }
                Self::I8 => Number::Int((bits as i8).into()),
                Self::I16 => Number::Int((bits as i16).into()),
                Self::I32 => Number::Int((bits as i32).into()),
                Self::I64 => Number::Int((bits as i64).into()),
                Self::F16 => Number::Float(f16::from_bits(bits as u16).into()),
                Self::BF16 => Number::Float(bf16::from_bits(bits as u16).into()),
                Self::F32 => Number::Float(f32::from_bits(bits as u32).into()),
                Self::F64 => Number::Float(f64::from_bits(bits)),
            }
        })
    }

    /// Appends one element. A float may be rounded; any other change of value gives `None`.
    #[must_use]
    pub fn write(self, number: Number, data: &mut Vec<u8>) -> Option<()> {
        let float = number.to_f64();
        let unless_overflowed =
            |is_finite: bool, bits: u64| (is_finite || !float.is_finite()).then_some(bits);
        let bits = match self {
            Self::F16 => {
                unless_overflowed(f16::from_f64(float).is_finite(), f16::from_f64(float).to_bits().into())?
            }
            Self::BF16 => {
                unless_overflowed(bf16::from_f64(float).is_finite(), bf16::from_f64(float).to_bits().into())?
            }
            Self::F32 => unless_overflowed((float as f32).is_finite(), (float as f32).to_bits().into())?,
            Self::F64 => float.to_bits(),
            Self::Bytes => return None,
            _ => {
                let whole = number.to_whole()?;
                let width = self.size() * 8;
                let bounds = match self {
                    Self::Bool => 0..2,
                    Self::U8 | Self::U16 | Self::U32 | Self::U64 => 0..1 << width,
                    _ => -(1 << (width - 1))..1 << (width - 1),
                };
                bounds.contains(&whole).then_some(whole as u64)?
            }
        };
        data.extend_from_slice(&bits.to_le_bytes()[..self.size()]);
        Some(())
    }

    /// The bytes of one element, under the rule of [`DType::write`].
    pub fn encode(self, number: Number) -> Option<Vec<u8>> {
        let mut element = Vec::new();
        self.write(number, &mut element).map(|()| element)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.wire_name())
    }
}

/// One element of any numeric type, held exactly.
#[derive(Debug, Clone, Copy)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    /// As a person or a spreadsheet writes it. `true` and `false` are 1 and 0.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().replace('\u{2212}', "-");
        match text.to_lowercase().as_str() {
            "true" => Some(Self::Int(1)),
            "false" => Some(Self::Int(0)),
            _ => text.parse().map(Self::Int).ok().or_else(|| text.parse().map(Self::Float).ok()),
        }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub fn to_whole(self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(value),
            Self::Float(value) => (value.fract() == 0.0).then_some(value as i128),
        }
    }

    pub fn is_nan(self) -> bool {
        self.to_f64().is_nan()
    }
}

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(left), Self::Int(right)) => left.partial_cmp(right),
            _ => self.to_f64().partial_cmp(&other.to_f64()),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Int(value) => value.fmt(f),
            // Most floats began as 32 bits, and read better without the digits that widening added.
            Self::Float(value) if f64::from(value as f32) == value => (value as f32).fmt(f),
            Self::Float(value) => value.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_follows_the_enum() {
        assert!(TYPES.iter().enumerate().all(|(index, entry)| entry.0 as usize == index));
    }

    #[test]
    fn integers_survive_up_to_their_bounds_and_are_refused_past_them() {
        let bounds = [
            (DType::Bool, 0, 1),
            (DType::U8, 0, 255),
            (DType::I8, -128, 127),
            (DType::I16, -32768, 32767),
            (DType::U64, 0, u64::MAX.into()),
            (DType::I64, i64::MIN.into(), i64::MAX.into()),
        ];
        for (dtype, low, high) in bounds {
            for value in [low, high].map(Number::Int) {
                assert_eq!(dtype.read(&dtype.encode(value).unwrap()).collect::<Vec<_>>(), [value]);
            }
            assert_eq!(dtype.encode(Number::Int(low - 1)), None);
            assert_eq!(dtype.encode(Number::Int(high + 1)), None);
        }
    }

    #[test]
    fn floats_are_rounded_but_never_truncated_or_overflowed() {
        assert_eq!(DType::F32.encode(Number::Float(0.1)), Some(0.1f32.to_le_bytes().to_vec()));
        assert_eq!(DType::F16.encode(Number::Float(1e6)), None);
        assert_eq!(DType::I32.encode(Number::Float(1.5)), None);
        assert_eq!(DType::I32.encode(Number::Float(f64::NAN)), None);
        assert!(DType::BF16.encode(Number::Float(f64::NAN)).is_some());
    }
}
