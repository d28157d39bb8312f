//! Mistral: Llama with one sliding window for every layer.

use super::ModelSpec;
use super::llama::{Variant, sliding_window};
use crate::llm::model::ModelError;
use crate::llm::model::config::Config;

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    if config.keys().any(|key| key == "layer_types") {
        return Err(config.error("layer_types", "not supported for mistral"));
    }
    let windows = vec![sliding_window(config)?; config.layers("num_hidden_layers")?];
    Variant { windows, ..Variant::default() }.describe(config)
}
