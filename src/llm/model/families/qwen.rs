//! Qwen2 is Llama with biased queries, keys and values; Qwen3 normalises each head instead.

use super::ModelSpec;
use super::llama::{Variant, sliding_window};
use crate::llm::model::ModelError;
use crate::llm::model::config::Config;

pub fn describe_qwen2(config: &Config) -> Result<ModelSpec, ModelError> {
    Variant { qkv_bias: true, windows: windows(config)?, ..Variant::default() }.describe(config)
}

pub fn describe_qwen3(config: &Config) -> Result<ModelSpec, ModelError> {
    let bias = config.flag("attention_bias", false)?;
    let variant = Variant {
        qkv_bias: bias,
        attention_out_bias: bias,
        mlp_bias: false,
        head_norms: true,
        head_dim: Some(128),
        windows: windows(config)?,
    };
    variant.describe(config)
}

/// The layers that slide are listed in `layer_types`, or else are those from `max_window_layers` on.
fn windows(config: &Config) -> Result<Vec<Option<usize>>, ModelError> {
    const KEY: &str = "layer_types";
    let layers = config.layers("num_hidden_layers")?;
    let window = if config.flag("use_sliding_window", false)? { sliding_window(config)? } else { None };
    let Some(types) = config.get::<Vec<String>>(KEY)? else {
        let first: usize = config.get("max_window_layers")?.unwrap_or(28);
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    if types.len() != layers {
        return Err(config.error(KEY, format!("expected {layers} entries, got {}", types.len())));
    }
    let window_of = |layer_type: &String| match layer_type.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => {
            Err(config.error(KEY, "sliding layers need `use_sliding_window` and a window"))
        }
        other => Err(config.unsupported(KEY, other, "full_attention or sliding_attention")),
    };
    types.iter().map(window_of).collect()
}
