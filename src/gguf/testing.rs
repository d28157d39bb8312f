//! Writes GGUF files, right or wrong.

use super::Value;

pub fn string(text: &str) -> Vec<u8> {
    [&text.len().to_le_bytes(), text.as_bytes()].concat()
}

/// A key and its value.
pub fn entry(key: &str, value: &Value) -> Vec<u8> {
    fn array(type_id: u32, elements: impl ExactSizeIterator<Item = Vec<u8>>) -> (u32, Vec<u8>) {
        let start = [&type_id.to_le_bytes()[..], &elements.len().to_le_bytes()].concat();
        (9, start.into_iter().chain(elements.flatten()).collect())
    }
    let (type_id, bytes) = match value {
        Value::Integer(number) => (11, (*number as i64).to_le_bytes().into()),
        Value::Float(number) => (12, number.to_le_bytes().into()),
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Integers(numbers) => array(5, numbers.iter().map(|&one| (one as i32).to_le_bytes().into())),
        Value::Floats(numbers) => array(6, numbers.iter().map(|&one| (one as f32).to_le_bytes().into())),
        Value::Bools(flags) => array(7, flags.iter().map(|&flag| vec![u8::from(flag)])),
        Value::Strings(strings) => array(8, strings.iter().map(string)),
    };
    [string(key), type_id.to_le_bytes().into(), bytes].concat()
}

/// `shape` is in PyTorch's order, and `offset` counts from the start of the data.
pub fn tensor(name: &str, shape: &[u64], type_id: u32, offset: u64) -> Vec<u8> {
    let mut bytes = string(name);
    bytes.extend((shape.len() as u32).to_le_bytes());
    bytes.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
    [&bytes[..], &type_id.to_le_bytes(), &offset.to_le_bytes()].concat()
}

/// A header, its padding, and `data_bytes` of zeros.
pub fn file(entries: &[Vec<u8>], tensors: &[Vec<u8>], data_bytes: usize) -> Vec<u8> {
    let counts = [tensors.len(), entries.len()].map(usize::to_le_bytes).concat();
    let mut file = [b"GGUF\x03\0\0\0".to_vec(), counts, entries.concat(), tensors.concat()].concat();
    file.resize(file.len().next_multiple_of(32) + data_bytes, 0);
    file
}
