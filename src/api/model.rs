//! What a model tells clients about itself.

use std::time::Duration;

use super::DType;

#[derive(Debug, Clone)]
pub struct ModelInfo {
    pub platform: &'static str,
    /// 0 for a language model, whose tensors have no row axis and whose inputs are all optional.
    pub max_batch: usize,
    pub inputs: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
    /// A step model's inputs that have an `init`, and its outputs that are not sent by default.
    pub optional_inputs: Vec<TensorInfo>,
    pub optional_outputs: Vec<TensorInfo>,
    pub advertise: Advertise,
    pub max_wait: Duration,
    pub idle_timeout: Duration,
}

#[derive(Debug, Clone)]
pub struct TensorInfo {
    pub name: String,
    pub dtype: DType,
    /// Without the row axis. A free dimension is -1.
    pub dims: Vec<i64>,
}

/// What the model's configuration claims, for tools that choose their requests by it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Advertise {
    #[default]
    Plain,
    Sequence,
    Decoupled,
}
