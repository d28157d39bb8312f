//! Qwen2 is Llama with biased queries, keys and values; Qwen3 normalises each head instead.

use super::ModelSpec;
use super::llama::{Variant, layer_windows, sliding_window};
use crate::llm::model::ModelError;
use crate::llm::model::config::Config;

pub fn describe_qwen2(config: &Config) -> Result<ModelSpec, ModelError> {
    Variant { qkv_bias: true, windows: windows(config)?, ..Variant::default() }.describe(config)
}

pub fn describe_qwen3(config: &Config) -> Result<ModelSpec, ModelError> {
    let plain = Variant::with_attention_bias(config)?;
    Variant { head_norms: true, head_dim: Some(128), windows: windows(config)?, ..plain }.describe(config)
}

fn windows(config: &Config) -> Result<Vec<Option<usize>>, ModelError> {
    let window = if config.flag("use_sliding_window", false)? { sliding_window(config)? } else { None };
    let first: usize = config.get("max_window_layers")?.unwrap_or(28);
    layer_windows(config, window, |layer| layer >= first)
}
