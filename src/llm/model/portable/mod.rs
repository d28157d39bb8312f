//! The back end that runs on libtorch's operations, on any device.
//!
//! A step uploads its indices, queues every layer, and waits for the device once, to read the logits.

mod layers;
mod plan;
mod ragged;
#[cfg(test)]
mod tests;

use tch::{Device, Kind, TchError, Tensor};

use super::architecture::{Activation, Architecture};
use super::checkpoint::TensorSpec;
use super::weights::{Layer, Weights};
use super::{Backend, Capacity, Footprint, Model, ModelError, PAGE_TOKENS, Segment, StepLimits, step};
use layers::{Linear, Loader, Norm, Rotary, Turns};
use plan::{Group, Padded, Plan};

pub struct Portable {
    architecture: Architecture,
    capacity: Capacity,
    device: Device,
    kind: Kind,
    weights: Weights<Linear, Norm>,
    rotary: Option<Rotary>,
    /// For each layer, `[slots, 2 * kv_heads, head_dim]`: a token's keys and then its values.
    cache: Vec<Tensor>,
    logits: Vec<f32>,
}

pub fn footprint(model: &Model, device: Device, step: StepLimits) -> Result<Footprint, ModelError> {
    let (a, element_bytes) = (&model.architecture, compute_kind(model, device)?.elt_size_in_bytes());
    let activations = step.tokens * (4 * a.hidden_width + 4 * a.qkv_width() + 3 * a.mlp_width);
    let gathered = plan::max_gathered_tokens(a) * 2 * a.kv_width();
    // Fused attention keeps no scores, but each group has a mask, which libtorch widens from bytes.
    let masks = 2 * (a.heads / a.kv_heads) * step.tokens * a.context_tokens;
    let logits = 2 * step.logit_rows.min(step.tokens) * a.vocab_size;
    Ok(Footprint {
        weight_bytes: model.layout.tensors().map(TensorSpec::elements).sum::<usize>() * element_bytes,
        scratch_bytes: (activations + gathered + masks) * element_bytes + logits * size_of::<f32>(),
        page_bytes: a.layers() * PAGE_TOKENS * 2 * a.kv_width() * element_bytes,
    })
}

/// libtorch's 16-bit products are slow on most CPUs.
fn compute_kind(model: &Model, device: Device) -> Result<Kind, ModelError> {
    let stored = model.checkpoint.common_dtype(&model.layout.embedding.parts)?;
    Ok(if device == Device::Cpu { Kind::Float } else { layers::kind_of(stored) })
}

impl Backend for Portable {
    fn forward(&mut self, segments: &[Segment]) -> Result<&mut [f32], ModelError> {
        step::check(segments, &self.architecture, self.capacity)?;
        if segments.is_empty() {
            return Ok(&mut []);
        }
        let logits = self.run(&Plan::new(segments, &self.architecture, self.device)?)?;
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
            // Or the layers that did grow would hold memory that no page uses.
            _ = self.cache.iter_mut().try_for_each(|layer| resize_to(layer, kept));
            return Err(error.into());
        }
        self.capacity.pages = pages;
        Ok(())
    }
}

impl Portable {
    pub fn load(model: &Model, device: Device, capacity: Capacity) -> Result<Self, ModelError> {
        let Model { architecture, layout, checkpoint } = model;
        let kind = compute_kind(model, device)?;
        let loader = Loader { checkpoint, device, kind };
        let weights = layout
            .try_map(|spec| loader.linear(spec), |spec| loader.norm(spec, architecture.norm_epsilon))?;
        let rotary = architecture.rope.as_ref().map(|rope| loader.rotary(rope)).transpose()?;
        let shape = [capacity.pages * PAGE_TOKENS, 2 * architecture.kv_heads, architecture.head_dim]
            .map(|n| n as i64);
        let cache =
            layout.layers.iter().map(|_| Tensor::f_empty(shape, (kind, device))).collect::<Result<_, _>>()?;
        let architecture = architecture.clone();
        Ok(Self { architecture, capacity, device, kind, weights, rotary, cache, logits: Vec::new() })
    }

    #[cfg(test)]
    pub fn fill_cache_with_nan(&mut self) {
        self.cache.iter_mut().for_each(|layer| drop(layer.f_fill_(f64::NAN).unwrap()));
    }

    fn run(&self, plan: &Plan) -> Result<Tensor, TchError> {
        let Self { weights, rotary, .. } = self;
        let mut residual = weights.embedding.look_up(&plan.tokens)?;
        if let Some(positions) = &weights.positions {
            residual = residual.f_add(&positions.look_up(&plan.positions)?)?;
        }
        let turns = rotary.as_ref().map(|rotary| rotary.turns(&plan.positions, self.kind)).transpose()?;
        for (index, layer) in weights.layers.iter().enumerate() {
            let queries = self.project_and_remember(index, &residual, turns.as_ref(), plan)?;
            let attended = plan.groups.iter().map(|group| match group {
                Group::Padded(padded) => self.attend(index, &queries, padded),
                Group::Ragged(ragged) => {
                    ragged.attend(&queries, &self.cache[index], self.architecture.windows[index])
                }
            });
            let attended = Tensor::f_cat(&attended.collect::<Result<Vec<_>, _>>()?, 0)?;
            residual = residual.f_add(&layer.attention_out.apply(&attended)?)?;
            residual = residual.f_add(&self.feed_forward(layer, &residual)?)?;
        }
        let wanted = residual.f_index_select(0, &plan.wanted_rows)?;
        weights.head().apply(&weights.final_norm.apply(&wanted)?)?.f_to_kind(Kind::Float)
    }

    /// Puts each token's keys and values in the cache, and returns its queries: `[tokens, heads, head_dim]`.
    fn project_and_remember(
        &self,
        index: usize,
        residual: &Tensor,
        turns: Option<&Turns>,
        plan: &Plan,
    ) -> Result<Tensor, TchError> {
        let (layer, [heads, kv_heads, head_dim]) = (&self.weights.layers[index], self.head_sizes());
        let qkv = layer.qkv.apply(&layer.attention_norm.apply(residual)?)?;
        let qkv = qkv.f_view([-1, heads + 2 * kv_heads, head_dim])?;
        let (mut queries, mut keys) = (qkv.f_narrow(1, 0, heads)?, qkv.f_narrow(1, heads, kv_heads)?);
        if let Some([query_norm, key_norm]) = &layer.head_norms {
            (queries, keys) = (query_norm.apply(&queries)?, key_norm.apply(&keys)?);
        }
        if let Some(turns) = turns {
            (queries, keys) = (turns.apply(&queries)?, turns.apply(&keys)?);
        }
        let entries = Tensor::f_cat(&[keys, qkv.f_narrow(1, heads + kv_heads, kv_heads)?], 1)?;
        let _cache = self.cache[index].shallow_clone().f_index_copy_(0, &plan.slots, &entries)?;
        Ok(queries)
    }

    /// Returns `[the group's tokens, heads * head_dim]`.
    fn attend(&self, index: usize, queries: &Tensor, group: &Padded) -> Result<Tensor, TchError> {
        let [heads, kv_heads, head_dim] = self.head_sizes();
        let (sequences, tokens, sharing) = (group.sequences, group.tokens_each, heads / kv_heads);
        let seen = self.cache[index].f_index_select(0, &group.seen_slots)?;
        let seen = seen.f_view([sequences, -1, 2 * kv_heads, head_dim])?.f_transpose(1, 2)?;
        // Query heads that share a key head go in as further tokens, so that no key is repeated.
        let queries = queries
            .f_narrow(0, group.first_row, sequences * tokens)?
            .f_reshape([sequences, tokens, kv_heads, sharing, head_dim])?
            .f_transpose(1, 2)?
            .f_reshape([sequences, kv_heads, tokens * sharing, head_dim])?;
        let (keys, values) = (seen.f_narrow(1, 0, kv_heads)?, seen.f_narrow(1, kv_heads, kv_heads)?);
        let mask = &group.masks[&self.architecture.windows[index]];
        Tensor::f_scaled_dot_product_attention(&queries, &keys, &values, Some(mask), 0.0, false, None, false)?
            .f_reshape([sequences, kv_heads, tokens, sharing, head_dim])?
            .f_transpose(1, 2)?
            .f_reshape([sequences * tokens, heads * head_dim])
    }

    fn feed_forward(&self, layer: &Layer<Linear, Norm>, residual: &Tensor) -> Result<Tensor, TchError> {
        let normed = layer.mlp_norm.apply(residual)?;
        let mut inner = match self.architecture.activation {
            Activation::Silu => layer.mlp_in.apply(&normed)?.f_silu()?,
            Activation::Gelu => layer.mlp_in.apply(&normed)?.f_gelu("none")?,
            Activation::GeluTanh => layer.mlp_in.apply(&normed)?.f_gelu("tanh")?,
        };
        if let Some(gated) = &layer.mlp_gated {
            inner = inner.f_mul(&gated.apply(&normed)?)?;
        }
        layer.mlp_out.apply(&inner)
    }

    fn head_sizes(&self) -> [i64; 3] {
        let Architecture { heads, kv_heads, head_dim, .. } = self.architecture;
        [heads, kv_heads, head_dim].map(|size| size as i64)
    }
}
