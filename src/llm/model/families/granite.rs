//! Granite: Llama with four constant factors.

use serde_json::json;

use super::ModelSpec;
use super::llama::{self, optional_number};
use crate::llm::model::ModelError;
use crate::llm::model::architecture::Scales;
use crate::llm::model::config::Config;

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    let config = &config.with_defaults(json!({"max_position_embeddings": 2048}));
    let (mut architecture, layout) = llama::describe(config)?;
    architecture.scales = Scales {
        embedding: optional_number(config, "embedding_multiplier")?,
        scores: Some(config.number("attention_multiplier", Some(1.0))?),
        branches: optional_number(config, "residual_multiplier")?,
        logits: optional_number(config, "logits_scaling")?.map(f32::recip),
        ..Scales::default()
    };
    Ok((architecture, layout))
}
