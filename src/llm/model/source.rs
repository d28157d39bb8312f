//! Where weights come from. A file format implements [`WeightSource`], and every back end can then load it.

use super::ModelError;
use super::weights::{LinearSpec, TensorSpec};
use crate::kernels::WeightType;

pub trait WeightSource {
    /// Checks that each tensor is there, in its shape, and returns the type that they must all share.
    fn weight_type(&self, tensors: &[TensorSpec]) -> Result<WeightType, ModelError>;

    /// Passes each row of a tensor to `take`, as little-endian bytes. A vector is one row.
    fn for_each_row(&self, tensor: &TensorSpec, take: &mut dyn FnMut(&[u8])) -> Result<(), ModelError>;

    /// All the rows at once.
    fn read(&self, tensor: &TensorSpec) -> Result<Vec<u8>, ModelError>;

    /// Of the tensors that have been read, so it costs no read of its own.
    fn fingerprint(&self) -> String;

    fn type_of(&self, tensor: &TensorSpec) -> Result<WeightType, ModelError> {
        self.weight_type(std::slice::from_ref(tensor))
    }

    fn read_vector(&self, tensor: &TensorSpec) -> Result<Vec<f32>, ModelError> {
        Ok(self.type_of(tensor)?.decode(&self.read(tensor)?))
    }
}

/// A linear layer whose matrix has yet to be read.
pub struct StoredLinear<'a> {
    pub source: &'a dyn WeightSource,
    pub spec: &'a LinearSpec,
    pub weight_type: WeightType,
    pub bias: Option<Vec<f32>>,
}

impl<'a> StoredLinear<'a> {
    pub fn open(source: &'a dyn WeightSource, spec: &'a LinearSpec) -> Result<Self, ModelError> {
        let biases =
            spec.biases.iter().map(|bias| source.read_vector(bias)).collect::<Result<Vec<_>, _>>()?;
        let bias = (!biases.is_empty()).then(|| biases.concat());
        Ok(Self { source, spec, weight_type: source.weight_type(&spec.parts)?, bias })
    }

    /// Passes the weights of each output to `take`, in order, whichever way round they are stored.
    pub fn for_each_output(&self, mut take: impl FnMut(&[u8])) -> Result<(), ModelError> {
        let for_each_column = match self.weight_type {
            WeightType::F32 => for_each_column::<4>,
            WeightType::F16 | WeightType::Bf16 => for_each_column::<2>,
        };
        for part in &self.spec.parts {
            if self.spec.transposed {
                for_each_column(&self.source.read(part)?, part.shape[1], &mut take);
            } else {
                self.source.for_each_row(part, &mut take)?;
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
