//! The tensors of Triton's text convention. They have no row axis.

use std::time::Duration;

use crate::api::{Advertise, DType, ModelInfo, TensorInfo};

pub const PLATFORM: &str = "huggingface_safetensors";

/// A tensor's name, type and one dimension.
type Spec = (&'static str, DType, i64);

pub const INPUTS: [Spec; 10] = [
    ("text_input", DType::Bytes, 1),
    ("input_ids", DType::I32, -1),
    ("stream", DType::Bool, 1),
    ("sampling_parameters", DType::Bytes, 1),
    ("exclude_input_in_output", DType::Bool, 1),
    ("return_finish_reason", DType::Bool, 1),
    ("return_num_input_tokens", DType::Bool, 1),
    ("return_num_output_tokens", DType::Bool, 1),
    ("return_cumulative_logprob", DType::Bool, 1),
    ("return_logprobs", DType::Bool, 1),
];

pub const OUTPUTS: [Spec; 7] = [
    ("text_output", DType::Bytes, -1),
    ("token_ids", DType::I32, -1),
    ("finish_reason", DType::Bytes, -1),
    ("num_input_tokens", DType::U32, 1),
    ("num_output_tokens", DType::U32, -1),
    ("cumulative_logprob", DType::F32, -1),
    ("logprobs", DType::Bytes, -1),
];

pub fn info() -> ModelInfo {
    let tensor = |(name, dtype, size): Spec| TensorInfo { name: name.into(), dtype, dims: vec![size] };
    ModelInfo {
        platform: PLATFORM,
        max_batch: 0,
        inputs: INPUTS.map(tensor).into(),
        outputs: OUTPUTS.map(tensor).into(),
        optional_inputs: Vec::new(),
        optional_outputs: Vec::new(),
        advertise: Advertise::Decoupled,
        max_wait: Duration::ZERO,
        idle_timeout: Duration::ZERO,
    }
}
