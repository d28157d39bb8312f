//! Where weights come from. A file format implements [`WeightSource`], and every back end can then load it.

use std::iter::repeat_n;

use super::ModelError;
use super::weights::{LinearSpec, TensorSpec};
use crate::kernels::{Quantization, WeightType};

pub trait WeightSource {
    /// Checks that the tensor is there, in its shape, with rows of whole blocks.
    fn type_of(&self, tensor: &TensorSpec) -> Result<WeightType, ModelError>;

    /// Passes each row of a tensor to `take`, as little-endian bytes. A vector is one row.
    fn for_each_row(&self, tensor: &TensorSpec, take: &mut dyn FnMut(&[u8])) -> Result<(), ModelError>;

    /// All the rows at once.
    fn read(&self, tensor: &TensorSpec) -> Result<Vec<u8>, ModelError>;

    /// Of the tensors that have been read, so it costs no read of its own.
    fn fingerprint(&self) -> String;

    fn read_vector(&self, tensor: &TensorSpec) -> Result<Vec<f32>, ModelError> {
        Ok(self.type_of(tensor)?.decode(&self.read(tensor)?))
    }
}

/// Adjacent outputs of a linear layer whose weights have one type.
#[derive(Clone, Copy)]
pub struct Run {
    pub weight_type: WeightType,
    pub outputs: usize,
}

impl LinearSpec {
    /// The types in which [`StoredLinear::for_each_output`] gives its weights.
    pub fn runs(&self, source: &dyn WeightSource) -> Result<Vec<Run>, ModelError> {
        let (mut runs, mut left) = (Vec::<Run>::new(), self.outputs);
        for part in &self.parts {
            let stored = source.type_of(part)?;
            let weight_type = self.quantization_of(stored).map_or(stored, Quantization::weight_type);
            let outputs = left.min(part.shape[usize::from(self.transposed)]);
            left -= outputs;
            match runs.last_mut() {
                Some(run) if run.weight_type == weight_type => run.outputs += outputs,
                _ => runs.push(Run { weight_type, outputs }),
            }
        }
        Ok(runs)
    }

    fn quantization_of(&self, stored: WeightType) -> Option<Quantization> {
        let fits = |wanted: &Quantization| self.inputs.is_multiple_of(wanted.weight_type().block_len());
        self.quantization.filter(|wanted| fits(wanted) && !stored.is_quantized())
    }
}

/// A linear layer whose matrix has yet to be read.
pub struct StoredLinear<'a> {
    source: &'a dyn WeightSource,
    pub spec: &'a LinearSpec,
    pub runs: Vec<Run>,
    pub bias: Option<Vec<f32>>,
}

impl<'a> StoredLinear<'a> {
    pub fn open(source: &'a dyn WeightSource, spec: &'a LinearSpec) -> Result<Self, ModelError> {
        let biases =
            spec.biases.iter().map(|bias| source.read_vector(bias)).collect::<Result<Vec<_>, _>>()?;
        let bias =
            (!biases.is_empty()).then(|| biases.concat()[spec.first_output..][..spec.outputs].to_vec());
        Ok(Self { source, spec, runs: spec.runs(source)?, bias })
    }

    /// Passes the weights of each output to `take`, in order, whichever way round they are stored. With them come the
    /// index of their run, and the output's index in that run.
    pub fn for_each_output(&self, mut take: impl FnMut(usize, usize, &[u8])) -> Result<(), ModelError> {
        let places =
            self.runs.iter().enumerate().flat_map(|(index, run)| (0..run.outputs).map(move |at| (index, at)));
        let mut places = repeat_n(None, self.spec.first_output).chain(places.map(Some));
        for part in &self.spec.parts {
            let stored = self.source.type_of(part)?;
            let take = &mut |weights: &[u8]| {
                let Some((run, output)) = places.next().flatten() else { return };
                match self.spec.quantization_of(stored) {
                    Some(quantization) => take(run, output, &quantization.encode(&stored.decode(weights))),
                    None => take(run, output, weights),
                }
            };
            match (self.spec.transposed, stored) {
                (false, _) => self.source.for_each_row(part, take)?,
                (true, WeightType::F32) => {
                    for_each_column::<4>(&self.source.read(part)?, part.shape[1], take)
                }
                (true, WeightType::F16 | WeightType::Bf16) => {
                    for_each_column::<2>(&self.source.read(part)?, part.shape[1], take)
                }
                (true, _) => unreachable!("no source has blocks that run across outputs"),
            }
        }
        Ok(())
    }
}

fn for_each_column<const ELEMENT_BYTES: usize>(matrix: &[u8], width: usize, take: &mut dyn FnMut(&[u8])) {
    // Several columns at a time, or each element would cost a cache miss.
    const STRIP: usize = 16;
    let rows = matrix.as_chunks::<ELEMENT_BYTES>().0.chunks_exact(width);
    let mut strip = vec![Vec::new(); STRIP];
    for first in (0..width).step_by(STRIP) {
        for row in rows.clone() {
            strip.iter_mut().zip(&row[first..]).for_each(|(column, &element)| column.push(element));
        }
        for column in strip.iter_mut().take(width - first) {
            take(column.as_flattened());
            column.clear();
        }
    }
}
