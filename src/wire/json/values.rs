//! A tensor's `data`, flat or nested, straight into its raw bytes.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, SeqAccess, Visitor};

use super::fields::cause;
use crate::api::{DType, Number, Result, Shape, Tensor, element_count, invalid, quoted};

const MIXED: &str = "the lists are ragged: elements stand beside lists";

/// Its shape is that of its lists.
pub fn nested(json: &str, dtype: DType) -> Result<Tensor> {
    let Reader { lengths, count, data, .. } = Reader::run(json, dtype)?;
    let shape: Shape = lengths.into_iter().flatten().collect();
    if element_count(&shape) != Some(count) {
        return Err(invalid!("{MIXED}"));
    }
    Tensor::new(dtype, shape, data.into())
}

pub fn read(json: &str, dtype: DType, shape: &[usize]) -> Result<Vec<u8>> {
    let reader = Reader::run(json, dtype)?;
    if element_count(shape) != Some(reader.count) {
        return Err(invalid!("the shape {shape:?} does not match its {} elements", reader.count));
    }
    // Axes of size 1 cannot reorder anything. Other nesting may be the transpose of what was meant.
    let nested: Vec<_> = reader.lengths.into_iter().flatten().collect();
    let long = |sizes: &[usize]| sizes.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    if long(&nested).len() > 1 && reader.count > 0 && long(&nested) != long(shape) {
        return Err(invalid!("expected a flat list or the shape {shape:?}, got lists nested as {nested:?}"));
    }
    let mut data = reader.data;
    data.shrink_to_fit();
    Ok(data)
}

struct Reader {
    dtype: DType,
    data: Vec<u8>,
    count: usize,
    depth: usize,
    /// The length of the lists at each depth, once one of them has ended.
    lengths: Vec<Option<usize>>,
    leaf_depth: Option<usize>,
}

impl Reader {
    fn run(json: &str, dtype: DType) -> Result<Self> {
        let mut reader =
            Self { dtype, data: Vec::new(), count: 0, depth: 0, lengths: Vec::new(), leaf_depth: None };
        let outcome = reader.deserialize(&mut serde_json::Deserializer::from_str(json));
        outcome.map(|()| reader).map_err(|error| invalid!("{}", cause(&error)))
    }

    fn count_element<E: Error>(&mut self) -> Result<(), E> {
        self.count += 1;
        if *self.leaf_depth.get_or_insert(self.depth) != self.depth {
            return Err(E::custom(MIXED));
        }
        Ok(())
    }

    fn number<E: Error>(&mut self, number: Number) -> Result<(), E> {
        let dtype = self.dtype;
        dtype
            .write(number, &mut self.data)
            .ok_or_else(|| E::custom(format_args!("{number} does not fit {dtype}")))?;
        self.count_element()
    }
}

impl<'a> DeserializeSeed<'a> for &mut Reader {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for &mut Reader {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a list of {}", self.dtype)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        self.depth += 1;
        self.lengths.resize(self.lengths.len().max(self.depth), None);
        let mut length = 0;
        while items.next_element_seed(&mut *self)?.is_some() {
            length += 1;
        }
        self.depth -= 1;
        match *self.lengths[self.depth].get_or_insert(length) {
            first if first == length => Ok(()),
            first => {
                Err(Error::custom(format_args!("the lists are ragged: expected {first} items, got {length}")))
            }
        }
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        if self.dtype == DType::Bytes {
            self.data.extend((text.len() as u32).to_le_bytes());
            self.data.extend(text.bytes());
            return self.count_element();
        }
        let refuse = || E::custom(format_args!("expected a number, got {}", quoted(text)));
        self.number(Number::parse(text).ok_or_else(refuse)?)
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        self.number(Number::Int(flag.into()))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.number(Number::Int(number.into()))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.number(Number::Int(number.into()))
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.number(Number::Float(number))
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.number(Number::Float(f64::NAN))
    }
}
