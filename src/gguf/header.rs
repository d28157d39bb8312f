//! The header as a whole.

use std::collections::BTreeMap;
use std::io::Read;

use super::reader::{Reader, truncated};
use super::tensor::TensorInfo;
use super::value::{FromValue, Value};
use crate::api::quoted;

/// Of keys, and of tensors. Real files have up to a few thousand.
const MAX_ENTRIES: u64 = 1 << 16;
const DEFAULT_ALIGNMENT: u32 = 32;

/// It holds the whole vocabulary, so drop it once the model is loaded.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Header {
    pub metadata: BTreeMap<String, Value>,
    /// Each lies inside the file, and none overlaps another.
    pub tensors: BTreeMap<String, TensorInfo>,
    /// Of the header's bytes.
    pub fingerprint: String,
}

impl Header {
    /// `source` is at the start of a file of `file_bytes`, and needs no buffer. An error does not name the file.
    pub fn read(source: impl Read, file_bytes: u64) -> Result<Self, String> {
        let mut reader = Reader::new(source, file_bytes);
        check_magic(&mut reader, file_bytes)?;
        check_version(reader.u32()?)?;
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
        let metadata = read_entries(&mut reader, "key", key_count, Value::read)?;
        let tensors = read_entries(&mut reader, "tensor", tensor_count, TensorInfo::read)?;
        let mut header = Self { metadata, tensors, fingerprint: reader.fingerprint.finish() };
        header.place_tensors(reader.position, file_bytes)?;
        Ok(header)
    }

    /// `None` if the key is absent, and an error if its value is not a `T`.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, String> {
        let Some(value) = self.metadata.get(key) else { return Ok(None) };
        let mismatch = || format!("{}: expected {}, got {}", quoted(key), T::EXPECTED, value.describe());
        T::from_value(value).map(Some).ok_or_else(mismatch)
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, String> {
        self.get(key)?.ok_or_else(|| format!("{} is missing: expected {}", quoted(key), T::EXPECTED))
    }

    /// Of each tensor's offset, and of the file's length.
    pub fn alignment(&self) -> Result<u64, String> {
        Ok(self.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT).into())
    }

    /// Makes the offsets count from the file's start, and checks them.
    fn place_tensors(&mut self, header_bytes: u64, file_bytes: u64) -> Result<(), String> {
        let alignment = self.alignment()?;
        if !alignment.is_power_of_two() {
            return Err(format!("`general.alignment`: expected a power of two, got {alignment}"));
        }
        let data_start = header_bytes.next_multiple_of(alignment);
        let mut tensors: Vec<_> = self.tensors.iter_mut().collect();
        tensors.sort_by_key(|(_, tensor)| (tensor.offset, tensor.bytes));
        let mut end = 0;
        for (name, tensor) in tensors {
            if tensor.offset < end || !tensor.offset.is_multiple_of(alignment) {
                return Err(format!(
                    "tensor {}: damaged: expected an offset of {end} or more that is a multiple of {alignment}, got {}",
                    quoted(name),
                    tensor.offset
                ));
            }
            end = tensor.offset.saturating_add(tensor.bytes);
            tensor.offset = tensor.offset.saturating_add(data_start);
        }
        match data_start.saturating_add(end) {
            // A file without tensors need not be padded.
            needed if needed > file_bytes && !self.tensors.is_empty() => Err(truncated(needed, file_bytes)),
            _ => Ok(()),
        }
    }
}

fn check_magic(reader: &mut Reader<impl Read>, file_bytes: u64) -> Result<(), String> {
    if file_bytes == 0 {
        return Err("the file is empty; fetch it again".into());
    }
    match &reader.bytes()? {
        b"GGUF" => Ok(()),
        b"vers" if reader.bytes().is_ok_and(|rest| &rest == b"ion https://git-lfs") => {
            Err("this is a Git LFS pointer, not the model; run `git lfs pull`".into())
        }
        b"lmgg" | b"fmgg" | b"tjgg" => {
            Err("not a GGUF file, but one in the older GGML format; convert the model again".into())
        }
        other => {
            Err(format!("not a GGUF file: expected it to begin with `GGUF`, got `{}`", other.escape_ascii()))
        }
    }
}

fn check_version(version: u32) -> Result<(), String> {
    match version {
        2 | 3 => Ok(()),
        _ if (1..=3).contains(&version.swap_bytes()) => {
            Err("big-endian GGUF files are not supported; expected a little-endian one".into())
        }
        _ => Err(format!("GGUF version {version} is not supported; expected 2 or 3")),
    }
}

fn read_entries<R: Read, T>(
    reader: &mut Reader<R>,
    kind: &str,
    count: u64,
    read: impl Fn(&mut Reader<R>) -> Result<T, String>,
) -> Result<BTreeMap<String, T>, String> {
    if count > MAX_ENTRIES {
        return Err(format!("damaged: expected at most {MAX_ENTRIES} {kind}s, got {count}"));
    }
    let mut entries = BTreeMap::new();
    for _ in 0..count {
        let name = String::from_utf8(reader.string()?)
            .map_err(|_| format!("damaged: the name of a {kind} is not UTF-8"))?;
        if entries.contains_key(&name) {
            return Err(format!("damaged: the {kind} {} appears twice", quoted(&name)));
        }
        let entry = read(reader).map_err(|cause| format!("{kind} {}: {cause}", quoted(&name)))?;
        entries.insert(name, entry);
    }
    Ok(entries)
}
