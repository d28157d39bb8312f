//! Writes a streamed answer as a Zarr store of version 3, with the names of dimensions that xarray needs.
//!
//! The root's consolidated metadata is replaced last, so the store is whole whenever the writer is killed.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, iter};

use serde_json::{Map, Value, json};

use super::response::{Reply, file_name, has_members, is_per_request};
use crate::api::{DType, Number, Shape, StepOptions, Tensor, quoted};

const METADATA: &str = "zarr.json";
/// The attribute that marks a store as ours, and so as safe to replace.
const MARK: &str = "stepserve";
/// Small steps share a chunk of about this size, which is also what is held in memory for each output.
const CHUNK_BYTES: usize = 1 << 20;
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);

pub struct ZarrStore {
    path: PathBuf,
    /// The most steps that can arrive.
    most_steps: usize,
    /// The outputs that were asked for, by name or by default. Any other is the state of `--return-state`.
    asked: Vec<String>,
    arrays: Vec<Array>,
    attributes: Map<String, Value>,
    /// `None` until the first answer, so that a failed request leaves an earlier result alone.
    flushed: Option<Instant>,
}

struct Array {
    /// The output's, and the array's own.
    output: Option<String>,
    name: String,
    dtype: DType,
    /// Of one step: the axes before the one for steps, and those after it.
    outer: Shape,
    inner: Shape,
    /// So far, and in each chunk. An array with no step axis has one step, which each answer replaces.
    steps: usize,
    chunk_steps: Option<usize>,
    /// The last chunk.
    chunk: Vec<u8>,
    is_saved: bool,
}

impl ZarrStore {
    pub fn new(path: &Path, options: &StepOptions, asked: Vec<String>) -> Result<Self, String> {
        let root =
            fs::read(path.join(METADATA)).ok().and_then(|root| serde_json::from_slice::<Value>(&root).ok());
        let is_ours = root.is_some_and(|root| root["attributes"].get(MARK).is_some());
        let is_empty = fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
        if path.exists() && !is_ours && !is_empty {
            return Err(format!(
                "--save: {} is not a store that stepserve wrote; remove it, or name another",
                path.display()
            ));
        }
        Ok(Self {
            path: path.to_owned(),
            most_steps: options.steps.unwrap_or(1).div_ceil(options.every.map_or(1, u64::from)) as usize,
            asked,
            arrays: Vec::new(),
            attributes: Map::from_iter([(MARK.into(), env!("CARGO_PKG_VERSION").into())]),
            flushed: None,
        })
    }

    pub fn append(&mut self, reply: Reply) -> io::Result<()> {
        let (is_first, members) = (self.flushed.is_none(), reply.members());
        if is_first && reply.outputs.is_empty() {
            return Err(io::Error::other("the answer has no outputs to save"));
        }
        if is_first {
            fs::create_dir_all(&self.path)?;
            for entry in fs::read_dir(&self.path)? {
                let path = entry?.path();
                if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
            }
        }
        let step = Tensor::from_numbers(DType::I64, Shape::new(), [Number::Int(reply.step().into())]);
        let step = (self.most_steps > 0).then_some((None, step.map_err(io::Error::other)?));
        let values: Vec<_> =
            reply.outputs.into_iter().map(|(name, tensor)| (Some(name), tensor)).chain(step).collect();
        for (output, tensor) in &values {
            let known = self.arrays.iter().find(|array| array.output == *output);
            if let Some(array) =
                known.filter(|array| !array.outer.iter().chain(&array.inner).eq(tensor.shape()))
            {
                let problem = format!("changed its shape to {:?}; slice it to one shape", tensor.shape());
                return Err(io::Error::other(format!("output {} {problem}", quoted(&array.name))));
            }
        }
        for (output, tensor) in values {
            // Zarr has no bfloat16.
            let dtype = if tensor.dtype() == DType::BF16 { DType::F32 } else { tensor.dtype() };
            let tensor = tensor.converted(dtype).map_err(io::Error::other)?;
            let index = self.arrays.iter().position(|array| array.output == output).unwrap_or_else(|| {
                // An input's next value comes with the last step alone.
                let has_steps = is_first
                    && self.most_steps > 0
                    && output.as_ref().is_none_or(|name| {
                        self.asked.contains(name) && !is_per_request(name, &tensor, members)
                    });
                self.arrays.push(Array::new(output, &tensor, members, has_steps.then_some(self.most_steps)));
                self.arrays.len() - 1
            });
            self.arrays[index].append(&self.path, &tensor)?;
        }
        let parameters = reply.parameters.into_iter().filter(|(name, _)| name != "step");
        self.attributes.extend(parameters.map(|(name, number)| (name, number.into())));
        if self.flushed.is_none_or(|flushed| flushed.elapsed() >= FLUSH_INTERVAL) {
            self.flush()?;
        }
        Ok(())
    }

    /// Makes every step so far readable.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.arrays.is_empty() {
            return Ok(());
        }
        let mut metadata = Map::new();
        for array in &mut self.arrays {
            array.save_chunk(&self.path)?;
            let own = array.metadata();
            replace(&self.path.join(&array.name).join(METADATA), own.to_string().as_bytes())?;
            metadata.insert(array.name.clone(), own);
        }
        let root = json!({
            "zarr_format": 3,
            "node_type": "group",
            "attributes": self.attributes,
            "consolidated_metadata": {"kind": "inline", "must_understand": false, "metadata": metadata},
        });
        self.flushed = Some(Instant::now());
        replace(&self.path.join(METADATA), root.to_string().as_bytes())
    }
}

impl Array {
    /// With no `output`, it is the coordinate of the step axis.
    fn new(
        output: Option<String>,
        first: &Tensor,
        members: Option<usize>,
        most_steps: Option<usize>,
    ) -> Self {
        let outer_axes = output.as_ref().map_or(0, |name| 1 + usize::from(has_members(name, first, members)));
        let (outer, inner) = first.shape().split_at(outer_axes.min(first.shape().len()));
        let name = output.as_deref().map_or("step".into(), |name| {
            let is_reserved = ["row", "member", "step", METADATA].contains(&name)
                || name.starts_with("__")
                || name.chars().all(|letter| letter == '.');
            let name = file_name(name).replace('\\', "%5C");
            if is_reserved { format!("output_{name}") } else { name }
        });
        Self {
            output,
            name,
            dtype: first.dtype(),
            outer: outer.into(),
            inner: inner.into(),
            steps: 0,
            chunk_steps: most_steps.map(|most| (CHUNK_BYTES / first.data().len().max(1)).clamp(1, most)),
            chunk: Vec::new(),
            is_saved: true,
        }
    }

    fn append(&mut self, store: &Path, tensor: &Tensor) -> io::Result<()> {
        let (chunk_steps, cell_bytes) =
            (self.chunk_steps.unwrap_or(1), self.inner.iter().product::<usize>() * self.dtype.size());
        self.steps = if self.chunk_steps.is_some() { self.steps + 1 } else { 1 };
        let slot = (self.steps - 1) % chunk_steps;
        self.chunk.resize(tensor.data().len() * chunk_steps, 0);
        for (row, cell) in tensor.data().chunks(cell_bytes.max(1)).enumerate() {
            self.chunk[(row * chunk_steps + slot) * cell_bytes..][..cell_bytes].copy_from_slice(cell);
        }
        self.is_saved = false;
        if self.chunk_steps == Some(slot + 1) { self.save_chunk(store) } else { Ok(()) }
    }

    fn save_chunk(&mut self, store: &Path) -> io::Result<()> {
        if std::mem::replace(&mut self.is_saved, true) {
            return Ok(());
        }
        let index = self.axes(|_| 0, (self.steps - 1) / self.chunk_steps.unwrap_or(1));
        let key: Vec<_> = iter::once("c".to_owned()).chain(index.iter().map(usize::to_string)).collect();
        replace(&store.join(&self.name).join(key.join(".")), &self.chunk)
    }

    /// A number for each axis: one made from its size, or else `for_steps`.
    fn axes(&self, of_size: fn(&usize) -> usize, for_steps: usize) -> Vec<usize> {
        let for_steps = self.chunk_steps.map(|_| for_steps);
        self.outer.iter().map(of_size).chain(for_steps).chain(self.inner.iter().map(of_size)).collect()
    }

    fn metadata(&self) -> Value {
        let leading =
            ["row", "member"].into_iter().take(self.outer.len()).chain(self.chunk_steps.map(|_| "step"));
        let own = (0..self.inner.len()).map(|axis| format!("{}_{axis}", self.name));
        let chunk_shape = self.axes(|&size| size.max(1), self.chunk_steps.unwrap_or(1));
        json!({
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.axes(|&size| size, self.steps),
            "dimension_names": leading.map(String::from).chain(own).collect::<Vec<_>>(),
            "data_type": self.dtype.torch_name(),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
            "fill_value": if self.dtype == DType::Bool { json!(false) } else { json!(0) },
            "attributes": {},
        })
    }
}

/// A reader sees the old file or the new one.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let partial = path.with_file_name(".partial");
    fs::create_dir_all(partial.parent().expect("it is inside the store"))?;
    fs::write(&partial, bytes)?;
    fs::rename(partial, path)
}
