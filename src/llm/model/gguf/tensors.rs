//! Reads a GGUF file's tensors. Like safetensors they are read, not mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::names::stored_name;
use crate::api::{Fingerprint, quoted};
use crate::gguf::{Header, TensorInfo};
use crate::kernels::WeightType;
use crate::llm::model::ModelError;
use crate::llm::model::source::WeightSource;
use crate::llm::model::weights::TensorSpec;
use crate::telemetry::note_progress;

const READ_BYTES: usize = 256 << 10;
const TYPES: [WeightType; 11] = {
    use WeightType::*;
    [F32, F16, Bf16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K]
};

pub struct GgufTensors {
    path: PathBuf,
    file: File,
    entries: BTreeMap<String, (TensorInfo, WeightType)>,
    /// The size of a head, if those of the queries and keys are stored with their halves interleaved.
    pub(super) interleaved_head_dim: Option<usize>,
    /// Of the header, under no name, and of each tensor that has been read.
    fingerprints: Mutex<BTreeMap<String, String>>,
}

impl GgufTensors {
    pub(super) fn new(path: &Path, file: File, header: &Header) -> Result<Self, ModelError> {
        let mut tensors = Self {
            path: path.to_owned(),
            file,
            entries: BTreeMap::new(),
            interleaved_head_dim: None,
            fingerprints: Mutex::new([(String::new(), header.fingerprint.clone())].into()),
        };
        let type_names = TYPES.map(|weight_type| weight_type.to_string());
        for (name, info) in &header.tensors {
            let Some(index) = type_names.iter().position(|known| known == info.type_name) else {
                let cause =
                    format!("{} is not supported; expected {}", info.type_name, type_names.join(", "));
                return Err(tensors.error(name, cause));
            };
            tensors.entries.insert(name.clone(), (info.clone(), TYPES[index]));
        }
        Ok(tensors)
    }

    pub(super) fn error(&self, stored_name: &str, cause: impl Display) -> ModelError {
        ModelError::file(&self.path, format!("tensor {}: {cause}", quoted(stored_name)))
    }

    pub(super) fn contains(&self, stored_name: &str) -> bool {
        self.entries.contains_key(stored_name)
    }

    /// The file must have these tensors and no others. Any other would change the answers in some way that we miss.
    pub(super) fn check<'a>(&self, wanted: impl Iterator<Item = &'a TensorSpec>) -> Result<(), ModelError> {
        let used = wanted.map(|spec| Ok(self.find(spec)?.0)).collect::<Result<BTreeSet<_>, ModelError>>()?;
        match self.entries.keys().find(|name| !used.contains(name.as_str())) {
            Some(name) => Err(self.error(name, "not supported: this architecture would make no use of it")),
            None => Ok(()),
        }
    }

    /// Finds a tensor's stored name and its entry, and checks its shape.
    fn find(&self, spec: &TensorSpec) -> Result<(&str, &TensorInfo, WeightType), ModelError> {
        let name = stored_name(&spec.name);
        let missing = || ModelError::file(&self.path, format!("tensor `{name}` is missing"));
        let (name, (info, weight_type)) = self.entries.get_key_value(&name).ok_or_else(missing)?;
        if info.shape != spec.shape {
            let cause = format!("the metadata implies the shape {:?}, got {:?}", spec.shape, info.shape);
            return Err(self.error(name, cause));
        }
        if spec.shape.len() == 1 && weight_type.is_quantized() {
            return Err(self.error(name, format!("expected a vector of F32, F16 or BF16, got {weight_type}")));
        }
        Ok((name, info, *weight_type))
    }
}

impl WeightSource for GgufTensors {
    fn type_of(&self, tensor: &TensorSpec) -> Result<WeightType, ModelError> {
        Ok(self.find(tensor)?.2)
    }

    /// It holds only a few rows at a time, or one head's.
    fn for_each_row(&self, tensor: &TensorSpec, take: &mut dyn FnMut(&[u8])) -> Result<(), ModelError> {
        let (name, info, weight_type) = self.find(tensor)?;
        let (bytes, row_bytes) = (info.bytes as usize, weight_type.bytes(info.shape[info.shape.len() - 1]));
        let is_rotated = name.contains(".attn_q.") || name.contains(".attn_k.");
        // A head's outputs are rows of a matrix, or elements of a bias.
        let output_bytes = bytes / info.shape[0];
        let head_bytes =
            self.interleaved_head_dim.filter(|_| is_rotated).map(|outputs| outputs * output_bytes);
        let unit_bytes = row_bytes.max(head_bytes.unwrap_or(0));

        let mut buffer = vec![0; READ_BYTES.next_multiple_of(unit_bytes).min(bytes)];
        let mut fingerprint = Fingerprint::default();
        for offset in (0..bytes).step_by(buffer.len()) {
            buffer.truncate(bytes - offset);
            note_progress();
            let read = self.file.read_exact_at(&mut buffer, info.offset + offset as u64);
            read.map_err(|error| self.error(name, error))?;
            fingerprint.extend(&buffer);
            if let Some(head_bytes) = head_bytes {
                buffer.chunks_exact_mut(head_bytes).for_each(|head| separate_halves(head, output_bytes));
            }
            buffer.chunks_exact(row_bytes).for_each(&mut *take);
        }
        self.fingerprints.lock().insert(name.to_owned(), fingerprint.finish());
        Ok(())
    }

    fn read(&self, tensor: &TensorSpec) -> Result<Vec<u8>, ModelError> {
        let mut bytes = Vec::with_capacity(self.find(tensor)?.1.bytes as usize);
        self.for_each_row(tensor, &mut |row| bytes.extend_from_slice(row))?;
        Ok(bytes)
    }

    fn fingerprint(&self) -> String {
        self.fingerprints.lock().values().collect::<Fingerprint>().finish()
    }
}

/// Puts a head's even outputs before its odd ones.
fn separate_halves(head: &mut [u8], output_bytes: usize) {
    let stored = head.to_vec();
    let outputs = stored.chunks_exact(output_bytes);
    let ordered = outputs.clone().step_by(2).chain(outputs.skip(1).step_by(2));
    head.chunks_exact_mut(output_bytes)
        .zip(ordered)
        .for_each(|(place, output)| place.copy_from_slice(output));
}
