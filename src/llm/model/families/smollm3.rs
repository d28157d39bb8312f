//! SmolLM3: Llama with no rotary positions in some layers.

use serde_json::json;

use super::ModelSpec;
use super::llama::{Variant, layer_windows, sliding_window};
use crate::llm::model::ModelError;
use crate::llm::model::config::Config;

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6, "sliding_window": null,
        "tie_word_embeddings": true,
    }));
    let rotates = rotating_layers(config)?;
    let window = if config.flag("use_sliding_window", false)? { sliding_window(config)? } else { None };
    let windows = layer_windows(config, window, |layer| !rotates[layer])?;
    let (mut architecture, layout) = Variant { windows, ..Variant::with_biases(config)? }.describe(config)?;
    architecture.layer_ropes = rotates.iter().map(|rotates| rotates.then_some(0)).collect();
    Ok((architecture, layout))
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
fn rotating_layers(config: &Config) -> Result<Vec<bool>, ModelError> {
    const KEY: &str = "no_rope_layers";
    let layers = config.layers("num_hidden_layers")?;
    match config.get::<Vec<u8>>(KEY)? {
        Some(flags) if flags.len() < layers => {
            Err(config.error(KEY, format!("expected {layers} entries, got {}", flags.len())))
        }
        Some(flags) => Ok(flags[..layers].iter().map(|&flag| flag != 0).collect()),
        None => {
            let period = config.size("no_rope_layer_interval", Some(4))?;
            Ok((1..=layers).map(|number| !number.is_multiple_of(period)).collect())
        }
    }
}
