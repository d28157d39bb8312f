//! The back end that runs on libtorch's operations, on any device.
//!
//! The host makes a `plan` of a step, whose indices go to the device in one copy and become a `batch` there. Every layer
//! is then queued, and the host waits once. `gpu` adds sampling on the device, and captured graphs.

mod batch;
mod gpu;
mod indices;
mod operations;
mod padded;
mod plan;
mod ragged;
mod soft_cap;
#[cfg(test)]
mod tests;
mod weights;

use tch::{Device, Kind, TchError, Tensor};

use super::decoder::Decoder;
use super::weights::TensorSpec;
use super::{Backend, Capacity, Checkpoint, Footprint, ModelError, PAGE_TOKENS, Segment, StepLimits, step};
use batch::Batch;
pub use gpu::GpuBackend;
use indices::Indices;
use operations::TorchOps;
use plan::{Plan, StepShape};
use weights::{TorchLinear, TorchNorm, kind_of, upload_vector};

pub struct Portable {
    decoder: Decoder<TorchLinear, TorchNorm>,
    capacity: Capacity,
    device: Device,
    kind: Kind,
    rope_frequencies: Vec<Tensor>,
    /// For each layer, `[slots, 2 * kv_heads, head_dim]`: a token's keys and then its values.
    cache: Vec<Tensor>,
    logits: Vec<f32>,
}

pub fn footprint(checkpoint: &Checkpoint, device: Device, step: StepLimits) -> Result<Footprint, ModelError> {
    let (a, element_bytes) =
        (&checkpoint.architecture, compute_kind(checkpoint, device)?.elt_size_in_bytes());
    let activations = step.tokens * (4 * a.hidden_width + 4 * a.qkv_width() + 3 * a.mlp_width);
    let gathered = plan::max_gathered_tokens(a) * 2 * a.kv_width();
    // Fused attention keeps no scores, but each group has a mask, which libtorch widens from bytes.
    let masks = 2 * (a.heads / a.kv_heads) * step.tokens * a.context_tokens;
    // Capped attention is not fused, and holds up to three copies of its scores.
    let scores = a.scales.score_cap.map_or(0, |_| 3 * a.heads * step.tokens * a.context_tokens);
    let logits = 2 * step.logit_rows.min(step.tokens) * a.vocab_size;
    let matrices = checkpoint.layout.linears().map(|linear| linear.inputs * linear.outputs);
    let weights: usize = matrices.chain(checkpoint.layout.vectors().map(TensorSpec::elements)).sum();
    let page_bytes = a.layers() * PAGE_TOKENS * 2 * a.kv_width() * element_bytes;
    let gpu_bytes = if device == Device::Cpu { 0 } else { gpu::scratch_bytes(a, step, page_bytes) };
    Ok(Footprint {
        weight_bytes: weights * element_bytes,
        scratch_bytes: (activations + gathered + masks) * element_bytes
            + (scores + logits) * size_of::<f32>()
            + gpu_bytes,
        page_bytes,
    })
}

/// libtorch's 16-bit products are slow on most CPUs.
fn compute_kind(checkpoint: &Checkpoint, device: Device) -> Result<Kind, ModelError> {
    let stored = checkpoint.source.type_of(&checkpoint.layout.embedding.parts[0])?;
    // Gemma, the family that normalises each branch, has a residual stream that overflows f16.
    let needs_range = checkpoint.layout.layers.iter().any(|layer| layer.post_norms.is_some());
    Ok(match kind_of(stored) {
        _ if device == Device::Cpu => Kind::Float,
        Kind::Half if needs_range => Kind::BFloat16,
        kind => kind,
    })
}

impl Backend for Portable {
    fn forward(&mut self, segments: &[Segment]) -> Result<&mut [f32], ModelError> {
        step::check(segments, &self.decoder.architecture, self.capacity)?;
        if segments.is_empty() {
            return Ok(&mut []);
        }
        let Plan { shape, indices } = Plan::new(segments, &self.decoder.architecture);
        let logits = self.compute(&shape, &Tensor::f_from_slice(&indices)?.f_to_device(self.device)?)?;
        let len = logits.numel();
        self.logits.resize(len, 0.0);
        if len > 0 {
            logits.f_copy_data(&mut self.logits, len)?;
        }
        Ok(&mut self.logits)
    }

    /// A layer at a time, so that it needs little room beyond the larger cache.
    fn resize_cache(&mut self, pages: usize) -> Result<(), ModelError> {
        let kept = self.capacity.pages.min(pages);
        self.capacity.pages = kept;
        let resize_to = |layer: &mut Tensor, pages: usize| {
            let (slots, heads, head_dim) = layer.size3()?;
            let (wanted, kept) = ((pages * PAGE_TOKENS) as i64, (kept * PAGE_TOKENS) as i64);
            if slots != wanted {
                let resized = Tensor::f_empty([wanted, heads, head_dim], (self.kind, self.device))?;
                resized.f_narrow(0, 0, kept)?.f_copy_(&layer.f_narrow(0, 0, kept)?)?;
                *layer = resized;
            }
            Ok::<_, TchError>(())
        };
        if let Err(error) = self.cache.iter_mut().try_for_each(|layer| resize_to(layer, pages)) {
            // Shrink the layers that did grow, which would otherwise hold memory that no page uses.
            _ = self.cache.iter_mut().try_for_each(|layer| resize_to(layer, kept));
            return Err(error.into());
        }
        self.capacity.pages = pages;
        Ok(())
    }
}

impl Portable {
    pub fn load(checkpoint: &Checkpoint, device: Device, capacity: Capacity) -> Result<Self, ModelError> {
        let (a, kind) = (&checkpoint.architecture, compute_kind(checkpoint, device)?);
        let decoder = Decoder::load(
            checkpoint,
            |linear| TorchLinear::load(linear, (kind, device)),
            |norm| TorchNorm::load(norm, (kind, device)),
        )?;
        let rope_frequencies = a
            .ropes
            .iter()
            .map(|rope| upload_vector(&rope.frequencies, (Kind::Float, device)))
            .collect::<Result<_, _>>()?;
        let shape = [capacity.pages * PAGE_TOKENS, 2 * a.kv_heads, a.head_dim].map(|size| size as i64);
        let cache =
            (0..a.layers()).map(|_| Tensor::f_empty(shape, (kind, device))).collect::<Result<_, _>>()?;
        Ok(Self { decoder, capacity, device, kind, rope_frequencies, cache, logits: Vec::new() })
    }

    /// Queues a planned step, and gives its logits.
    fn compute(&self, shape: &StepShape, indices: &Tensor) -> Result<Tensor, TchError> {
        let batch = Batch::new(shape, &mut Indices::new(indices), (&self.decoder.architecture, self.kind))?;
        self.decoder.forward(TorchOps::new(self, &batch)?)
    }

    #[cfg(test)]
    pub fn fill_cache_with_nan(&mut self) {
        self.cache.iter_mut().for_each(|layer| drop(layer.f_fill_(f64::NAN).unwrap()));
    }
}
