//! Reads safetensors files, sharded or not.
//!
//! They are read, not mapped, so nothing stays resident and a file that shrinks gives an error instead of SIGBUS.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;

use super::ModelError;
use super::config::Config;
use super::source::WeightSource;
use super::weights::{LinearSpec, TensorSpec, WeightLayout};
use crate::api::Fingerprint;
use crate::kernels::WeightType;
use crate::telemetry::note_progress;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const READ_BYTES: usize = 256 << 10;

pub struct Safetensors {
    /// The file that lists the tensors.
    listing: PathBuf,
    entries: HashMap<String, (Arc<Shard>, Entry)>,
    /// Of each tensor that has been read, by name.
    fingerprints: Mutex<BTreeMap<String, String>>,
}

struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    _metadata: Option<serde::de::IgnoredAny>,
    #[serde(flatten)]
    entries: BTreeMap<String, Entry>,
}

impl Header {
    /// The format has no checksum, but its tensors must follow each other with no gap or overlap.
    fn data_bytes(&self) -> Result<u64, String> {
        let mut ranges: Vec<_> =
            self.entries.iter().map(|(name, entry)| (entry.data_offsets, name)).collect();
        ranges.sort_unstable();
        ranges.into_iter().try_fold(0, |expected, ([start, end], name)| {
            if start == expected && start <= end {
                return Ok(end);
            }
            Err(format!(
                "damaged: expected tensor `{name}` to begin at {expected}, got the range {start} to {end}; \
                 fetch it again"
            ))
        })
    }
}

impl Safetensors {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let (single, index) = (folder.join(SINGLE_FILE), folder.join(INDEX_FILE));
        let (listing, files) = if single.is_symlink() || single.exists() {
            (single, BTreeSet::from([SINGLE_FILE.to_owned()]))
        } else if index.exists() {
            let files = shard_names(&Config::read(&index)?)?;
            (index, files)
        } else {
            let cause = format!("found neither {SINGLE_FILE} nor {INDEX_FILE}; weights must be safetensors");
            return Err(ModelError::file(folder, cause));
        };
        let mut entries = HashMap::new();
        for path in files.iter().map(|name| folder.join(name)) {
            let (shard, header) = Shard::open(&path).map_err(|cause| ModelError::file(&path, cause))?;
            let shard = Arc::new(shard);
            for (name, entry) in header.entries {
                if let Some((other, _)) = entries.insert(name.clone(), (Arc::clone(&shard), entry)) {
                    let cause = format!(
                        "tensor `{name}` is also in {}, so the files are not from one checkpoint; fetch them again",
                        other.path.display()
                    );
                    return Err(ModelError::file(&path, cause));
                }
            }
        }
        Ok(Self { listing, entries, fingerprints: Mutex::default() })
    }

    /// A checkpoint saved from the bare decoder lacks the leading `model.` or `transformer.`.
    fn find(&self, name: &str) -> Option<&(Arc<Shard>, Entry)> {
        self.entries.get(name).or_else(|| self.entries.get(name.split_once('.')?.1))
    }

    /// Finds a tensor, and checks its type and shape.
    fn tensor(&self, TensorSpec { name, shape }: &TensorSpec) -> Result<StoredTensor<'_>, ModelError> {
        let (shard, entry) = self
            .find(name)
            .ok_or_else(|| ModelError::file(&self.listing, format!("tensor `{name}` is missing")))?;
        let error = |cause: String| ModelError::file(&shard.path, format!("tensor `{name}`: {cause}"));
        let dtype = match entry.dtype.as_str() {
            "F32" => WeightType::F32,
            "F16" => WeightType::F16,
            "BF16" => WeightType::Bf16,
            other => return Err(error(format!("{other} is not supported; expected F32, F16 or BF16"))),
        };
        if entry.shape != *shape {
            return Err(error(format!("config.json implies the shape {shape:?}, got {:?}", entry.shape)));
        }
        let [start, end] = entry.data_offsets;
        let bytes = shape.iter().fold(dtype.bytes(1), |bytes, &size| bytes.saturating_mul(size));
        if end.checked_sub(start) != Some(bytes as u64) {
            return Err(error(format!("expected {bytes} bytes, got the range {start} to {end}")));
        }
        Ok(StoredTensor { shard, start: shard.data_start + start, bytes, dtype })
    }

    /// As in transformers, a stored head that differs from the embedding wins over a configuration that ties them.
    pub fn untie_stored_head(&self, layout: &mut WeightLayout) -> Result<(), ModelError> {
        let head = LinearSpec::new("lm_head", layout.embedding.inputs, layout.embedding.outputs, false);
        if layout.head.is_none()
            && self.find(&head.parts[0].name).is_some()
            && !self.tensor(&head.parts[0])?.equals(&self.tensor(&layout.embedding.parts[0])?)?
        {
            layout.head = Some(head);
        }
        Ok(())
    }
}

impl WeightSource for Safetensors {
    fn type_of(&self, tensor: &TensorSpec) -> Result<WeightType, ModelError> {
        Ok(self.tensor(tensor)?.dtype)
    }

    /// It holds only a few rows at a time.
    fn for_each_row(&self, tensor: &TensorSpec, take: &mut dyn FnMut(&[u8])) -> Result<(), ModelError> {
        let stored = self.tensor(tensor)?;
        let row_bytes = stored.dtype.bytes(tensor.shape[tensor.shape.len() - 1]);
        let mut buffer = vec![0; READ_BYTES.next_multiple_of(row_bytes).min(stored.bytes)];
        let mut fingerprint = Fingerprint::default();
        for offset in (0..stored.bytes).step_by(buffer.len()) {
            buffer.truncate(stored.bytes - offset);
            stored.read_at(offset, &mut buffer)?;
            buffer.chunks_exact(row_bytes).for_each(&mut *take);
            fingerprint.extend(&buffer);
        }
        self.fingerprints.lock().insert(tensor.name.clone(), fingerprint.finish());
        Ok(())
    }

    fn read(&self, tensor: &TensorSpec) -> Result<Vec<u8>, ModelError> {
        let stored = self.tensor(tensor)?;
        let mut bytes = vec![0; stored.bytes];
        stored.read_at(0, &mut bytes)?;
        let mut fingerprint = Fingerprint::default();
        fingerprint.extend(&bytes);
        self.fingerprints.lock().insert(tensor.name.clone(), fingerprint.finish());
        Ok(bytes)
    }

    fn fingerprint(&self) -> String {
        self.fingerprints.lock().values().collect::<Fingerprint>().finish()
    }
}

fn shard_names(index: &Config) -> Result<BTreeSet<String>, ModelError> {
    let files: HashMap<String, String> = index.require("weight_map", index.get("weight_map")?)?;
    match files.values().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(index.error("weight_map", format!("expected a file in this folder, got {name}"))),
        None => Ok(files.into_values().collect()),
    }
}

impl Shard {
    /// A file is its header's length as eight bytes, the header as JSON, and then the data.
    fn open(path: &Path) -> Result<(Self, Header), Box<dyn std::error::Error>> {
        let file = File::open(path)?;
        let file_bytes = file.metadata()?.len();
        let reaches = |end: u64| {
            let truncated =
                || format!("truncated: expected at least {end} bytes, got {file_bytes}; fetch it again");
            if end <= file_bytes { Ok(()) } else { Err(truncated()) }
        };
        let read = |start: u64, bytes: usize| -> Result<_, Box<dyn std::error::Error>> {
            reaches(start + bytes as u64)?;
            let mut buffer = vec![0; bytes];
            file.read_exact_at(&mut buffer, start)?;
            Ok(buffer)
        };

        if read(0, LFS_POINTER.len()).is_ok_and(|start| start == LFS_POINTER) {
            return Err("this is a Git LFS pointer, not the weights; run `git lfs pull`".into());
        }
        let header_bytes = u64::from_le_bytes(read(0, 8)?.as_chunks().0[0]);
        if header_bytes > MAX_HEADER_BYTES {
            return Err(format!("not a safetensors file: its header would be {header_bytes} bytes").into());
        }
        let header: Header = serde_json::from_slice(&read(8, header_bytes as usize)?)
            .map_err(|error| format!("not a safetensors file: {error}"))?;
        let data_start = 8 + header_bytes;
        let end = data_start.saturating_add(header.data_bytes()?);
        reaches(end)?;
        if end < file_bytes {
            return Err(format!("damaged: expected {end} bytes, got {file_bytes}; fetch it again").into());
        }
        Ok((Self { path: path.to_owned(), file, data_start }, header))
    }
}

/// A tensor in a file: row-major and little-endian.
struct StoredTensor<'a> {
    shard: &'a Shard,
    start: u64,
    bytes: usize,
    dtype: WeightType,
}

impl StoredTensor<'_> {
    fn equals(&self, other: &Self) -> Result<bool, ModelError> {
        if (self.dtype, self.bytes) != (other.dtype, other.bytes) {
            return Ok(false);
        }
        let (mut ours, mut theirs) = (vec![0; READ_BYTES], vec![0; READ_BYTES]);
        for offset in (0..self.bytes).step_by(READ_BYTES) {
            let length = READ_BYTES.min(self.bytes - offset);
            self.read_at(offset, &mut ours[..length])?;
            other.read_at(offset, &mut theirs[..length])?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn read_at(&self, offset: usize, buffer: &mut [u8]) -> Result<(), ModelError> {
        let Shard { path, file, .. } = self.shard;
        note_progress();
        file.read_exact_at(buffer, self.start + offset as u64).map_err(|error| ModelError::file(path, error))
    }
}
