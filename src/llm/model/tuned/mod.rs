//! The back end that runs on our own CPU kernels. Activations are f32 and the cache is f16.

mod operations;

use super::architecture::Architecture;
use super::decoder::Decoder;
use super::source::{Run, StoredLinear};
use super::weights::{LinearSpec, TensorSpec};
use super::{Backend, Capacity, Checkpoint, Footprint, ModelError, Segment, StepLimits, step};
use crate::kernels::{Arena, CacheShape, Cpu, Isa, KvCache, Matrix, Norm};
use operations::{StepScratch, TunedOps};

pub struct Tuned {
    decoder: Decoder<PackedLinear, Norm>,
    capacity: Capacity,
    cache: KvCache,
    scratch: StepScratch,
    cpu: Cpu,
}

pub fn footprint(checkpoint: &Checkpoint, threads: usize, step: StepLimits) -> Result<Footprint, ModelError> {
    let vector_elements: usize = checkpoint.layout.vectors().map(TensorSpec::elements).sum();
    let attention_bytes = threads * Cpu::attention_scratch_bytes(checkpoint.context_tokens());
    let widest = checkpoint.layout.linears().map(|spec| spec.inputs).max().unwrap_or(0);
    let product_bytes = Cpu::product_scratch_bytes(step.tokens, widest);
    Ok(Footprint {
        weight_bytes: matrix_bytes(checkpoint)? + vector_elements * size_of::<f32>(),
        scratch_bytes: StepScratch::bytes(&checkpoint.architecture, step) + attention_bytes + product_bytes,
        page_bytes: cache_shape(&checkpoint.architecture).page_bytes(),
    })
}

fn matrix_bytes(Checkpoint { layout, source, .. }: &Checkpoint) -> Result<usize, ModelError> {
    let bytes = |spec: &LinearSpec| {
        let runs = spec.runs(&**source)?;
        Ok(runs.iter().map(|run| Matrix::bytes(run.weight_type, run.outputs, spec.inputs)).sum::<usize>())
    };
    layout.linears().map(bytes).sum()
}

fn cache_shape(architecture: &Architecture) -> CacheShape {
    CacheShape {
        layers: architecture.layers(),
        kv_heads: architecture.kv_heads,
        head_dim: architecture.head_dim,
    }
}

impl Tuned {
    pub fn load(checkpoint: &Checkpoint, threads: usize, capacity: Capacity) -> Result<Self, ModelError> {
        let architecture = &checkpoint.architecture;
        let mut arena = Arena::new(matrix_bytes(checkpoint)?).map_err(ModelError::System)?;
        Ok(Self {
            decoder: Decoder::load(checkpoint, |stored| PackedLinear::load(stored, &mut arena), Ok)?,
            capacity,
            cache: KvCache::new(cache_shape(architecture), capacity.pages).map_err(ModelError::System)?,
            scratch: StepScratch::new(architecture, capacity.step).map_err(ModelError::System)?,
            cpu: Cpu::new(Isa::best(), threads).map_err(ModelError::System)?,
        })
    }

    #[cfg(test)]
    pub fn fill_cache_with_nan(&mut self) {
        self.cache.fill_with_nan();
    }
}

impl Backend for Tuned {
    fn forward(&mut self, segments: &[Segment]) -> Result<&mut [f32], ModelError> {
        let Self { decoder, capacity, cache, scratch, cpu } = self;
        step::check(segments, &decoder.architecture, *capacity)?;
        let ops = TunedOps::new(segments, &decoder.architecture, cpu, cache, scratch);
        let Ok(len) = decoder.forward(ops).map(|logits| logits.len());
        Ok(&mut scratch.logits.get_mut()[..len])
    }

    fn resize_cache(&mut self, pages: usize) -> Result<(), ModelError> {
        self.cache.resize(pages).map_err(ModelError::System)?;
        self.capacity.pages = pages;
        Ok(())
    }
}

pub struct PackedLinear {
    /// One for each run of outputs of the same type.
    matrices: Vec<Matrix>,
    bias: Option<Vec<f32>>,
}

impl PackedLinear {
    fn load(stored: StoredLinear, arena: &mut Arena) -> Result<Self, ModelError> {
        let zeroed = |run: &Run| Matrix::zeroed(arena, run.weight_type, run.outputs, stored.spec.inputs);
        let mut matrices: Vec<_> = stored.runs.iter().map(zeroed).collect();
        stored.for_each_output(|run, output, weights| matrices[run].set_row(output, weights))?;
        Ok(Self { matrices, bias: stored.bias })
    }

    /// For an embedding table, which is one stored matrix.
    fn add_row_to(&self, row: usize, sums: &mut [f32]) {
        self.matrices[0].add_row_to(row, sums);
    }
}
