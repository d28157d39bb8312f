//! An entry of a sequence's log as one safetensors file. This is a stored format, of version 1.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::api::{DType, SequenceId, Tensor, quoted};

const FORMAT_VERSION: &str = "1";
const LENGTH_BYTES: usize = size_of::<u64>();
/// The checksum's place in the header. It is taken with its own digits as zeros.
const CHECKSUM_KEY: &str = "\"checksum\":\"";
const NO_CHECKSUM: &str = "00000000";

const DTYPES: [(DType, Dtype); 11] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// What a sequence is stored under.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub model: Arc<str>,
    pub id: SequenceId,
}

impl Key {
    /// The model, the id's type and the id.
    pub(super) fn parts(&self) -> [String; 3] {
        let id_type = if let SequenceId::Number(_) = self.id { "integer" } else { "string" };
        [self.model.to_string(), id_type.into(), self.id.text()]
    }
}

const KEY_FIELDS: [&str; 3] = ["model", "sequence_id_type", "sequence_id"];

#[derive(Debug, Clone, PartialEq)]
pub struct Snapshot {
    pub version: u64,
    pub position: u64,
    pub seed: u64,
    /// It was written as the sequence left memory, so no client has seen a later step.
    pub is_closed: bool,
    pub tensors: Vec<(String, Tensor)>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Entry {
    Snapshot(Snapshot),
    /// With the number of the entry that holds the state, if any does.
    Claim(Option<u64>),
    /// A claim was given up unused, so the snapshot in that entry counts as closed again.
    Release(u64),
    Tombstone,
}

/// An entry's metadata, which can be read from the start of its file.
#[derive(Default, Deserialize)]
pub struct Header {
    #[serde(rename = "__metadata__", default)]
    fields: HashMap<String, String>,
}

impl Header {
    /// Empty if it cannot be read.
    pub fn read(start: &[u8]) -> Self {
        let json = start
            .split_first_chunk()
            .and_then(|(length, rest)| rest.get(..u64::from_le_bytes(*length) as usize));
        json.and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
    }

    /// Names the claim under which it was written.
    pub fn writer(&self) -> &str {
        self.text("writer")
    }

    /// The entry that holds the sequence's state, if this is entry `number`. A damaged one stands for itself.
    pub fn snapshot(&self, number: u64) -> Option<u64> {
        match self.text("kind") {
            "claim" | "release" => self.number("snapshot").ok(),
            "tombstone" => None,
            _ => Some(number),
        }
    }

    pub fn checksum(&self) -> &str {
        self.text("checksum")
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.text("kind"), "closed" | "release")
    }

    fn text(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    fn number(&self, name: &str) -> Result<u64, String> {
        self.text(name).parse().map_err(|_| format!("its `{name}` is not a number"))
    }
}

/// The file, in pieces that share the tensors' memory.
pub fn encode(key: &Key, writer: &str, entry: &Entry) -> Vec<Bytes> {
    let (kind, numbers, mut tensors) = match entry {
        Entry::Snapshot(Snapshot { version, position, seed, is_closed, tensors }) => (
            if *is_closed { "closed" } else { "checkpoint" },
            vec![("model_version", *version), ("position", *position), ("seed", *seed)],
            tensors.clone(),
        ),
        Entry::Claim(snapshot) => {
            ("claim", Vec::from_iter(snapshot.map(|number| ("snapshot", number))), Vec::new())
        }
        Entry::Release(snapshot) => ("release", vec![("snapshot", *snapshot)], Vec::new()),
        Entry::Tombstone => ("tombstone", Vec::new(), Vec::new()),
    };
    let words =
        [("format_version", FORMAT_VERSION), ("kind", kind), ("writer", writer), ("checksum", NO_CHECKSUM)];
    let fields = (words.into_iter().map(|(name, word)| (name, word.to_owned())))
        .chain(KEY_FIELDS.into_iter().zip(key.parts()))
        .chain(numbers.into_iter().map(|(name, number)| (name, number.to_string())));
    // Widest first, so that each is aligned.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    let mut end = 0;
    let places = tensors.iter().map(|(name, tensor)| {
        let (_, dtype) = *DTYPES.iter().find(|(ours, _)| *ours == tensor.dtype()).expect("state is numbers");
        let start = end;
        end += tensor.data().len();
        (name.clone(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets: (start, end) })
    });
    let metadata =
        Metadata::new(Some(fields.map(|(name, text)| (name.to_owned(), text)).collect()), places.collect());
    let mut json =
        serde_json::to_vec(&metadata.expect("the tensors are adjacent")).expect("it is plain data");
    json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');

    let mut header = [&json.len().to_le_bytes()[..], &json].concat();
    let data: Vec<_> = tensors.into_iter().map(|(_, tensor)| tensor.into_data()).collect();
    let digits = checksum([&header[..]].into_iter().chain(data.iter().map(|data| &data[..])));
    let at = checksum_place(&header).expect("it has just been written");
    header[at..][..digits.len()].copy_from_slice(digits.as_bytes());
    [header.into()].into_iter().chain(data).collect()
}

/// The error says what is wrong with the file.
pub fn decode(key: &Key, file: &Bytes) -> Result<Entry, String> {
    let header = Header::read(file);
    match header.text("format_version") {
        FORMAT_VERSION => {}
        "" => return Err("it is damaged, or is no snapshot: its header cannot be read".into()),
        other => {
            return Err(format!(
                "it has format version {}, and this server reads version {FORMAT_VERSION}; upgrade the server",
                quoted(other)
            ));
        }
    }
    let (json_bytes, metadata) =
        SafeTensors::read_metadata(file).map_err(|error| format!("it is damaged: {error}"))?;
    let data = file.slice(LENGTH_BYTES + json_bytes..);
    let is_whole = checksum_place(&file[..LENGTH_BYTES + json_bytes]).is_some_and(|at| {
        checksum([&file[..at], NO_CHECKSUM.as_bytes(), &file[at + NO_CHECKSUM.len()..]])
            == header.text("checksum")
    });
    if !is_whole {
        return Err("it is damaged: its checksum is wrong".into());
    }
    if let Some((name, _)) = KEY_FIELDS.iter().zip(key.parts()).find(|(name, ours)| header.text(name) != ours)
    {
        return Err(format!("it belongs to another sequence: its `{name}` is {}", quoted(header.text(name))));
    }
    let is_closed = match header.text("kind") {
        "claim" => return Ok(Entry::Claim(header.number("snapshot").ok())),
        "release" => return header.number("snapshot").map(Entry::Release),
        "tombstone" => return Ok(Entry::Tombstone),
        kind @ ("closed" | "checkpoint") => kind == "closed",
        other => return Err(format!("it is of the unknown kind {}", quoted(other))),
    };
    let tensors = metadata.offset_keys().into_iter().map(|name| {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } =
            metadata.info(&name).expect("it is a key");
        let known = DTYPES.iter().find(|(_, theirs)| theirs == dtype);
        let (dtype, _) = known.ok_or_else(|| format!("its tensor {} has the type {dtype}", quoted(&name)))?;
        let tensor = Tensor::new(*dtype, shape[..].into(), data.slice(start..end));
        Ok((name.clone(), tensor.map_err(|error| format!("its tensor {}: {error}", quoted(&name)))?))
    });
    Ok(Entry::Snapshot(Snapshot {
        version: header.number("model_version")?,
        position: header.number("position")?,
        seed: header.number("seed")?,
        is_closed,
        tensors: tensors.collect::<Result<_, String>>()?,
    }))
}

/// A quote inside another string is escaped, so nothing else in the header reads like the key.
fn checksum_place(header: &[u8]) -> Option<usize> {
    let mut places = header.windows(CHECKSUM_KEY.len() + NO_CHECKSUM.len()).enumerate();
    let (at, _) = places.find(|&(at, text)| {
        text.starts_with(CHECKSUM_KEY.as_bytes()) && header[..at].last() != Some(&b'\\')
    })?;
    Some(at + CHECKSUM_KEY.len())
}

fn checksum<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    pieces.into_iter().for_each(|piece| hasher.update(piece));
    format!("{:08x}", hasher.finalize())
}
