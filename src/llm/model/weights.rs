//! The decoder's weights as a tree. In a layout the leaves name stored tensors, and once loaded they hold them.

use std::ops::Range;

use super::ModelError;
use crate::kernels::Quantization;

/// `L` is a linear layer or an embedding table, and `N` a norm.
pub struct Weights<L, N> {
    pub embedding: L,
    /// Learned positions, for models without rotary ones.
    pub positions: Option<L>,
    pub layers: Vec<Layer<L, N>>,
    pub final_norm: N,
    /// Absent when tied to `embedding`.
    pub head: Option<L>,
}

pub struct Layer<L, N> {
    pub attention_norm: N,
    pub qkv: L,
    /// For each query head and each key head, before they are rotated.
    pub head_norms: Option<[N; 2]>,
    pub attention_out: L,
    pub mlp_norm: N,
    /// Goes through the activation.
    pub mlp_in: L,
    /// In a gated MLP, multiplies what the activation gave.
    pub mlp_gated: Option<L>,
    pub mlp_out: L,
    /// For what attention and the MLP give, before it is added to the residual stream.
    pub post_norms: Option<[N; 2]>,
}

impl<L, N> Weights<L, N> {
    pub fn head(&self) -> &L {
        self.head.as_ref().unwrap_or(&self.embedding)
    }

    /// Converts every leaf, in the order of their use.
    pub fn try_map<L2, N2>(
        &self,
        mut linear: impl FnMut(&L) -> Result<L2, ModelError>,
        mut norm: impl FnMut(&N) -> Result<N2, ModelError>,
    ) -> Result<Weights<L2, N2>, ModelError> {
        let embedding = linear(&self.embedding)?;
        let positions = self.positions.as_ref().map(&mut linear).transpose()?;
        let mut layers = Vec::new();
        for layer in &self.layers {
            layers.push(Layer {
                attention_norm: norm(&layer.attention_norm)?,
                qkv: linear(&layer.qkv)?,
                head_norms: try_map_pair(&layer.head_norms, &mut norm)?,
                attention_out: linear(&layer.attention_out)?,
                mlp_norm: norm(&layer.mlp_norm)?,
                mlp_in: linear(&layer.mlp_in)?,
                mlp_gated: layer.mlp_gated.as_ref().map(&mut linear).transpose()?,
                mlp_out: linear(&layer.mlp_out)?,
                post_norms: try_map_pair(&layer.post_norms, &mut norm)?,
            });
        }
        let final_norm = norm(&self.final_norm)?;
        Ok(Weights {
            embedding,
            positions,
            layers,
            final_norm,
            head: self.head.as_ref().map(linear).transpose()?,
        })
    }
}

fn try_map_pair<N, N2>(
    pair: &Option<[N; 2]>,
    mut convert: impl FnMut(&N) -> Result<N2, ModelError>,
) -> Result<Option<[N2; 2]>, ModelError> {
    pair.as_ref().map(|[first, second]| Ok([convert(first)?, convert(second)?])).transpose()
}

/// The names and shapes of a family's weights.
pub type WeightLayout = Weights<LinearSpec, NormSpec>;

impl WeightLayout {
    pub fn linears(&self) -> impl Iterator<Item = &LinearSpec> {
        let layers = self.layers.iter().flat_map(|layer| {
            [&layer.qkv, &layer.attention_out, &layer.mlp_in, &layer.mlp_out]
                .into_iter()
                .chain(&layer.mlp_gated)
        });
        layers.chain([&self.embedding]).chain(&self.positions).chain(&self.head)
    }

    /// The embedding and the head keep 8 bits, since rounding them further costs much accuracy for little memory.
    pub fn quantize(&mut self, quantization: Quantization) {
        for table in [&mut self.embedding].into_iter().chain(&mut self.head) {
            table.quantization = Some(Quantization::Q8_0);
        }
        for layer in &mut self.layers {
            let linears = [&mut layer.qkv, &mut layer.attention_out, &mut layer.mlp_in, &mut layer.mlp_out];
            linears
                .into_iter()
                .chain(&mut layer.mlp_gated)
                .for_each(|linear| linear.quantization = Some(quantization));
        }
    }

    /// The norms' weights and every bias.
    pub fn vectors(&self) -> impl Iterator<Item = &TensorSpec> {
        let norms = self.layers.iter().flat_map(|layer| {
            let pairs = layer.head_norms.iter().chain(&layer.post_norms).flatten();
            [&layer.attention_norm, &layer.mlp_norm].into_iter().chain(pairs)
        });
        let norms =
            norms.chain([&self.final_norm]).flat_map(|norm| [&norm.weight].into_iter().chain(&norm.bias));
        norms.chain(self.linears().flat_map(|linear| &linear.biases))
    }

    pub fn tensors(&self) -> impl Iterator<Item = &TensorSpec> {
        self.linears().flat_map(|linear| &linear.parts).chain(self.vectors())
    }
}

/// A tensor that a model needs.
pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<usize>,
}

impl TensorSpec {
    pub fn new(module: &str, parameter: &str, shape: &[usize]) -> Self {
        Self { name: format!("{module}.{parameter}"), shape: shape.to_vec() }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// One or more stored matrices whose outputs are laid side by side.
pub struct LinearSpec {
    pub parts: Vec<TensorSpec>,
    /// One for each part, or none.
    pub biases: Vec<TensorSpec>,
    /// Parts are stored as `[inputs, outputs]`, not `[outputs, inputs]`.
    pub transposed: bool,
    pub inputs: usize,
    pub outputs: usize,
    /// So many of the stored outputs are skipped.
    pub first_output: usize,
    /// What floats become as they are read, if the inputs are whole blocks.
    pub quantization: Option<Quantization>,
}

impl LinearSpec {
    /// A `torch.nn.Linear` or `Embedding`.
    pub fn new(module: &str, inputs: usize, outputs: usize, biased: bool) -> Self {
        let parts = vec![TensorSpec::new(module, "weight", &[outputs, inputs])];
        let biases = biased.then(|| TensorSpec::new(module, "bias", &[outputs])).into_iter().collect();
        Self { parts, biases, transposed: false, inputs, outputs, first_output: 0, quantization: None }
    }

    /// Takes only some outputs of a single stored matrix.
    pub fn outputs_in(self, range: Range<usize>) -> Self {
        assert!(self.parts.len() == 1 && range.end <= self.outputs);
        Self { first_output: range.start, outputs: range.len(), ..self }
    }

    pub fn transposed(mut self) -> Self {
        self.parts.iter_mut().for_each(|part| part.shape.reverse());
        Self { transposed: true, ..self }
    }

    /// Joins two layers that read the same input, so that one product serves both.
    pub fn beside(mut self, other: Self) -> Self {
        self.parts.extend(other.parts);
        self.biases.extend(other.biases);
        Self { outputs: self.outputs + other.outputs, ..self }
    }
}

/// RMSNorm, or LayerNorm when it has a bias.
pub struct NormSpec {
    pub weight: TensorSpec,
    pub bias: Option<TensorSpec>,
}

impl NormSpec {
    pub fn rms(module: &str, width: usize) -> Self {
        Self { weight: TensorSpec::new(module, "weight", &[width]), bias: None }
    }

    pub fn layer(module: &str, width: usize) -> Self {
        Self { bias: Some(TensorSpec::new(module, "bias", &[width])), ..Self::rms(module, width) }
    }
}
