//! The decoder's operations as libtorch's. They queue work on the device, and none waits for it.

use tch::{Kind, TchError, Tensor};

use super::Portable;
use super::batch::{AttentionGroup, Batch};
use super::soft_cap::soft_cap;
use super::weights::{TorchLinear, TorchNorm};
use crate::llm::model::architecture::{Activation, Architecture};
use crate::llm::model::decoder::Operations;
use crate::torch::scalar;

type Result<T> = std::result::Result<T, TchError>;

pub struct TorchOps<'a> {
    architecture: &'a Architecture,
    cache: &'a [Tensor],
    batch: &'a Batch,
    /// Each rope's cosines and sines, each `[tokens, 1, its width]`. The first half's sines are negated.
    angles: Vec<[Tensor; 2]>,
}

/// Each is `[tokens, its heads, head_dim]`.
pub struct Qkv {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
}

impl<'a> TorchOps<'a> {
    pub fn new(backend: &'a Portable, batch: &'a Batch) -> Result<Self> {
        let architecture = &backend.decoder.architecture;
        let mut angles = Vec::new();
        for (rope, frequencies) in architecture.ropes.iter().zip(&backend.rope_frequencies) {
            let half = batch.positions.f_to_kind(Kind::Float)?.f_view([-1, 1, 1])?.f_mul(frequencies)?;
            let whole = Tensor::f_cat(&[half.f_neg()?, half], 2)?;
            let scaled =
                |unit: Tensor| unit.f_mul(&scalar(f64::from(rope.magnitude))?)?.f_to_kind(backend.kind);
            angles.push([scaled(whole.f_cos()?)?, scaled(whole.f_sin()?)?]);
        }
        Ok(Self { architecture, cache: &backend.cache, batch, angles })
    }
}

impl Operations for TorchOps<'_> {
    type Linear = TorchLinear;
    type Norm = TorchNorm;
    type Rows = Tensor;
    type Qkv = Qkv;
    type Error = TchError;

    fn embed(&mut self, tokens: &TorchLinear, positions: Option<&TorchLinear>) -> Result<Tensor> {
        let x = tokens.look_up(&self.batch.tokens)?;
        match positions {
            Some(positions) => x.f_add(&positions.look_up(&self.batch.positions)?),
            None => Ok(x),
        }
    }

    fn normalize(&mut self, x: &Tensor, norm: &TorchNorm) -> Result<Tensor> {
        norm.apply(x)
    }

    fn activated_linear(
        &mut self,
        x: &Tensor,
        linear: &TorchLinear,
        activation: Activation,
    ) -> Result<Tensor> {
        let out = linear.apply(x)?;
        match activation {
            Activation::Silu => out.f_silu(),
            Activation::Gelu => out.f_gelu("none"),
            Activation::GeluTanh => out.f_gelu("tanh"),
        }
    }

    fn multiply_linear(&mut self, factor: Tensor, x: &Tensor, linear: &TorchLinear) -> Result<Tensor> {
        factor.f_mul(&linear.apply(x)?)
    }

    fn add_linear(&mut self, residual: Tensor, x: &Tensor, linear: &TorchLinear) -> Result<Tensor> {
        residual.f_add(&linear.apply(x)?)
    }

    fn add_scaled_linear(
        &mut self,
        residual: Tensor,
        x: &Tensor,
        linear: &TorchLinear,
        norm: Option<&TorchNorm>,
        scale: Option<f32>,
    ) -> Result<Tensor> {
        let mut branch = linear.apply(x)?;
        if let Some(norm) = norm {
            branch = norm.apply(&branch)?;
        }
        if let Some(factor) = scale {
            branch = self.scale(branch, factor)?;
        }
        residual.f_add(&branch)
    }

    fn scale(&mut self, mut x: Tensor, factor: f32) -> Result<Tensor> {
        x.f_mul_(&scalar(factor)?)
    }

    fn soft_cap(&mut self, x: Tensor, cap: f32) -> Result<Tensor> {
        soft_cap(x, cap)
    }

    fn project_qkv(&mut self, x: Tensor, linear: &TorchLinear) -> Result<Qkv> {
        let Architecture { heads, kv_heads, head_dim, .. } = *self.architecture;
        let [heads, kv_heads, head_dim] = [heads, kv_heads, head_dim].map(|size| size as i64);
        let qkv = linear.apply(&x)?.f_view([-1, heads + 2 * kv_heads, head_dim])?;
        Ok(Qkv {
            queries: qkv.f_narrow(1, 0, heads)?,
            keys: qkv.f_narrow(1, heads, kv_heads)?,
            values: qkv.f_narrow(1, heads + kv_heads, kv_heads)?,
        })
    }

    fn normalize_heads(&mut self, qkv: &mut Qkv, [query_norm, key_norm]: &[TorchNorm; 2]) -> Result<()> {
        (qkv.queries, qkv.keys) = (query_norm.apply(&qkv.queries)?, key_norm.apply(&qkv.keys)?);
        Ok(())
    }

    fn rotate(&mut self, qkv: &mut Qkv, rope: usize) -> Result<()> {
        let [cosines, sines] = &self.angles[rope];
        let (width, head_dim) =
            (self.architecture.ropes[rope].width() as i64, self.architecture.head_dim as i64);
        let rotated = |x: &Tensor| x.f_mul(cosines)?.f_addcmul(&x.f_roll([width / 2], [2])?, sines);
        for heads in [&mut qkv.queries, &mut qkv.keys] {
            *heads = if width == head_dim {
                rotated(heads)?
            } else {
                let rest = heads.f_narrow(2, width, head_dim - width)?;
                Tensor::f_cat(&[rotated(&heads.f_narrow(2, 0, width)?)?, rest], 2)?
            };
        }
        Ok(())
    }

    fn store_kv(&mut self, layer: usize, Qkv { queries, keys, values }: Qkv) -> Result<Tensor> {
        let entries = Tensor::f_cat(&[keys, values], 1)?;
        _ = self.cache[layer].shallow_clone().f_index_copy_(0, &self.batch.slots, &entries)?;
        Ok(queries)
    }

    fn attend(&mut self, layer: usize, window: Option<usize>, queries: Tensor) -> Result<Tensor> {
        let (cache, scales) = (&self.cache[layer], self.architecture.scales);
        let attended = self.batch.groups.iter().map(|group| match group {
            AttentionGroup::Padded(padded) => padded.attend(&queries, cache, window, scales),
            AttentionGroup::Ragged(ragged) => ragged.attend(&queries, cache, window, scales),
        });
        let mut attended = attended.collect::<Result<Vec<_>>>()?;
        if attended.len() == 1 { Ok(attended.remove(0)) } else { Tensor::f_cat(&attended, 0) }
    }

    fn wanted_rows(&mut self, x: Tensor) -> Result<Tensor> {
        x.f_index_select(0, &self.batch.wanted_rows)
    }

    fn logits(&mut self, x: &Tensor, head: &TorchLinear) -> Result<Tensor> {
        head.apply(x)?.f_to_kind(Kind::Float)
    }
}
