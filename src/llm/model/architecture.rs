//! The sizes and options in which one family's decoder differs from another's.

use super::ModelError;
use super::config::Config;
use super::rope::Rope;

#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocab_size: usize,
    pub context_tokens: usize,
    pub hidden_width: usize,
    pub mlp_width: usize,
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub head_dim: usize,
    pub norm_epsilon: f32,
    /// Added to the stored weights of every norm.
    pub norm_offset: f32,
    pub activation: Activation,
    /// The kinds of rotary positions. There are none where positions are learned.
    pub ropes: Vec<Rope>,
    /// Which of `ropes` each layer applies, if any.
    pub layer_ropes: Vec<Option<usize>>,
    /// Each layer's sliding window, if it has one: how many tokens a token sees, itself included.
    pub windows: Vec<Option<usize>>,
    pub scales: Scales,
}

/// The constants by which some families multiply or limit their activations. Most have none.
///
/// A soft cap turns `x` into `cap * tanh(x / cap)`, after any scaling.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scales {
    pub embedding: Option<f32>,
    /// For attention's scores, in place of `1 / sqrt(head_dim)`.
    pub scores: Option<f32>,
    pub score_cap: Option<f32>,
    /// For what attention and the MLP add to the residual stream.
    pub branches: Option<f32>,
    pub logits: Option<f32>,
    pub logit_cap: Option<f32>,
}

impl Architecture {
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// A token's queries, keys and values, side by side.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

impl Activation {
    pub fn read(config: &Config, key: &str, default: Self) -> Result<Self, ModelError> {
        match config.get::<String>(key)?.as_deref() {
            None => Ok(default),
            Some("silu" | "swish") => Ok(Self::Silu),
            Some("gelu") => Ok(Self::Gelu),
            Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Ok(Self::GeluTanh),
            Some(other) => {
                Err(config.unsupported(key, other, "silu, gelu, gelu_new, gelu_fast or gelu_pytorch_tanh"))
            }
        }
    }
}
