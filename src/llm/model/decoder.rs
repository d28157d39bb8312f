//! The transformer that every family is a case of, written once for every back end and every source of weights.

use super::architecture::{Activation, Architecture, Scales};
use super::source::StoredLinear;
use super::weights::{Layer, NormSpec, Weights};
use super::{Checkpoint, ModelError};
use crate::kernels::Norm;

/// A back end's arithmetic for one step. It knows the step's tokens, their positions and their pages of the KV cache.
///
/// A linear layer comes together with what follows it, so that a back end can fuse the two.
pub trait Operations {
    /// The weights of a linear layer or an embedding table.
    type Linear;
    type Norm;
    /// Activations, with a row for each token.
    type Rows;
    /// Each token's queries, keys and values.
    type Qkv;
    type Error;

    /// `tokens[token] + positions[position]`
    fn embed(
        &mut self,
        tokens: &Self::Linear,
        positions: Option<&Self::Linear>,
    ) -> Result<Self::Rows, Self::Error>;

    fn normalize(&mut self, x: &Self::Rows, norm: &Self::Norm) -> Result<Self::Rows, Self::Error>;

    /// `activation(linear(x))`
    fn activated_linear(
        &mut self,
        x: &Self::Rows,
        linear: &Self::Linear,
        activation: Activation,
    ) -> Result<Self::Rows, Self::Error>;

    /// `factor * linear(x)`
    fn multiply_linear(
        &mut self,
        factor: Self::Rows,
        x: &Self::Rows,
        linear: &Self::Linear,
    ) -> Result<Self::Rows, Self::Error>;

    /// `residual + linear(x)`
    fn add_linear(
        &mut self,
        residual: Self::Rows,
        x: &Self::Rows,
        linear: &Self::Linear,
    ) -> Result<Self::Rows, Self::Error>;

    /// `residual + scale * norm(linear(x))`
    fn add_scaled_linear(
        &mut self,
        residual: Self::Rows,
        x: &Self::Rows,
        linear: &Self::Linear,
        norm: Option<&Self::Norm>,
        scale: Option<f32>,
    ) -> Result<Self::Rows, Self::Error>;

    /// `factor * x`
    fn scale(&mut self, x: Self::Rows, factor: f32) -> Result<Self::Rows, Self::Error>;

    /// `cap * tanh(x / cap)`
    fn soft_cap(&mut self, x: Self::Rows, cap: f32) -> Result<Self::Rows, Self::Error>;

    /// `linear(x)`, split into heads.
    fn project_qkv(&mut self, x: Self::Rows, linear: &Self::Linear) -> Result<Self::Qkv, Self::Error>;

    /// Normalises each query head with the first norm, and each key head with the second.
    fn normalize_heads(&mut self, qkv: &mut Self::Qkv, norms: &[Self::Norm; 2]) -> Result<(), Self::Error>;

    /// Applies one of [`Architecture::ropes`] to the queries and keys.
    fn rotate(&mut self, qkv: &mut Self::Qkv, rope: usize) -> Result<(), Self::Error>;

    /// Puts the keys and values in the cache, and returns the queries.
    fn store_kv(&mut self, layer: usize, qkv: Self::Qkv) -> Result<Self::Rows, Self::Error>;

    /// Causal attention over the cache, with the architecture's scale and cap for scores. A token sees the last
    /// `window` tokens, itself included.
    fn attend(
        &mut self,
        layer: usize,
        window: Option<usize>,
        queries: Self::Rows,
    ) -> Result<Self::Rows, Self::Error>;

    /// Lets a back end save work, by dropping the rows that [`Self::wanted_rows`] would drop later.
    fn drop_unwanted_rows_early(&mut self, x: Self::Rows, queries: Self::Rows) -> [Self::Rows; 2] {
        [x, queries]
    }

    /// The rows that want logits, in order.
    fn wanted_rows(&mut self, x: Self::Rows) -> Result<Self::Rows, Self::Error>;

    /// `head(x)`, in f32.
    fn logits(&mut self, x: &Self::Rows, head: &Self::Linear) -> Result<Self::Rows, Self::Error>;
}

/// A model's weights, held as one back end's linear layers `L` and norms `N`.
pub struct Decoder<L, N> {
    pub architecture: Architecture,
    weights: Weights<L, N>,
}

impl<L, N> Decoder<L, N> {
    /// Reads each layer's weights, for `linear` or `norm` to put into the back end's form.
    pub fn load(
        Checkpoint { architecture, layout, source }: &Checkpoint,
        mut linear: impl FnMut(StoredLinear) -> Result<L, ModelError>,
        mut norm: impl FnMut(Norm) -> Result<N, ModelError>,
    ) -> Result<Self, ModelError> {
        let read_norm = |NormSpec { weight, bias }: &NormSpec| {
            let bias = bias.as_ref().map(|bias| source.read_vector(bias)).transpose()?;
            let mut weight = source.read_vector(weight)?;
            weight.iter_mut().for_each(|weight| *weight += architecture.norm_offset);
            norm(Norm { weight, bias, epsilon: architecture.norm_epsilon })
        };
        let weights = layout.try_map(|spec| linear(StoredLinear::open(&**source, spec)?), read_norm)?;
        Ok(Self { architecture: architecture.clone(), weights })
    }

    pub fn forward<O: Operations<Linear = L, Norm = N>>(&self, mut ops: O) -> Result<O::Rows, O::Error> {
        let (weights, Scales { embedding, logits, logit_cap, .. }) =
            (&self.weights, self.architecture.scales);
        let mut x = ops.embed(&weights.embedding, weights.positions.as_ref())?;
        if let Some(factor) = embedding {
            x = ops.scale(x, factor)?;
        }
        for (index, layer) in weights.layers.iter().enumerate() {
            x = self.add_attention(&mut ops, x, layer, index)?;
            x = self.add_mlp(&mut ops, x, layer)?;
        }
        let x = ops.wanted_rows(x)?;
        let normed = ops.normalize(&x, &weights.final_norm)?;
        let mut out = ops.logits(&normed, weights.head())?;
        if let Some(factor) = logits {
            out = ops.scale(out, factor)?;
        }
        if let Some(cap) = logit_cap {
            out = ops.soft_cap(out, cap)?;
        }
        Ok(out)
    }

    fn add_attention<O: Operations<Linear = L, Norm = N>>(
        &self,
        ops: &mut O,
        mut x: O::Rows,
        layer: &Layer<L, N>,
        index: usize,
    ) -> Result<O::Rows, O::Error> {
        let normed = ops.normalize(&x, &layer.attention_norm)?;
        let mut qkv = ops.project_qkv(normed, &layer.qkv)?;
        if let Some(norms) = &layer.head_norms {
            ops.normalize_heads(&mut qkv, norms)?;
        }
        if let Some(rope) = self.architecture.layer_ropes[index] {
            ops.rotate(&mut qkv, rope)?;
        }
        let mut queries = ops.store_kv(index, qkv)?;
        if index + 1 == self.architecture.layers() {
            // The cache is complete, so the rest of the step matters only to the logits.
            [x, queries] = ops.drop_unwanted_rows_early(x, queries);
        }
        let attended = ops.attend(index, self.architecture.windows[index], queries)?;
        let norm = layer.post_norms.as_ref().map(|[after_attention, _]| after_attention);
        self.add_branch(ops, x, &attended, &layer.attention_out, norm)
    }

    fn add_mlp<O: Operations<Linear = L, Norm = N>>(
        &self,
        ops: &mut O,
        x: O::Rows,
        layer: &Layer<L, N>,
    ) -> Result<O::Rows, O::Error> {
        let normed = ops.normalize(&x, &layer.mlp_norm)?;
        let mut inner = ops.activated_linear(&normed, &layer.mlp_in, self.architecture.activation)?;
        if let Some(gated) = &layer.mlp_gated {
            inner = ops.multiply_linear(inner, &normed, gated)?;
        }
        // A back end may need its room for the branch.
        drop(normed);
        let norm = layer.post_norms.as_ref().map(|[_, after_mlp]| after_mlp);
        self.add_branch(ops, x, &inner, &layer.mlp_out, norm)
    }

    fn add_branch<O: Operations<Linear = L, Norm = N>>(
        &self,
        ops: &mut O,
        x: O::Rows,
        inner: &O::Rows,
        linear: &L,
        norm: Option<&N>,
    ) -> Result<O::Rows, O::Error> {
        match (norm, self.architecture.scales.branches) {
            (None, None) => ops.add_linear(x, inner, linear),
            (norm, scale) => ops.add_scaled_linear(x, inner, linear, norm, scale),
        }
    }
}
