//! Gemma 3's text model: Gemma 2 with a norm for each head, and other rotary positions in the layers that slide.

use serde_json::json;

use super::ModelSpec;
use super::gemma2::describe_gemma;
use super::llama::Variant;
use crate::llm::model::ModelError;
use crate::llm::model::config::Config;
use crate::llm::model::rope::Rope;

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    let config = &config.with_defaults(json!({"max_position_embeddings": 131_072}));
    // transformers reads this cap but never applies it, so there is no telling which the model wants.
    if let Some(cap) = config.get::<f32>("attn_logit_softcapping")? {
        return Err(config.unsupported("attn_logit_softcapping", cap, "null"));
    }
    let variant =
        Variant { head_norms: true, read_ropes: Some(ropes), ..Variant::with_attention_bias(config)? };
    let period = config.size("sliding_window_pattern", Some(6))?;
    let (mut architecture, layout) = describe_gemma(config, period, variant)?;
    architecture.layer_ropes =
        architecture.windows.iter().map(|window| Some(window.is_some().into())).collect();
    Ok((architecture, layout))
}

/// For the layers that see everything, and then for those that slide.
fn ropes(config: &Config, head_dim: usize) -> Result<Vec<Rope>, ModelError> {
    const KINDS: [&str; 2] = ["full_attention", "sliding_attention"];
    let (mut global, mut local) = (config.section("rope_scaling")?, None);
    if let Some(by_kind) = config.section("rope_parameters")? {
        if global.is_some() {
            return Err(config.error("rope_scaling", "not supported together with `rope_parameters`"));
        }
        if let Some(key) = by_kind.keys().find(|key| !KINDS.contains(key)) {
            return Err(config.unsupported("rope_parameters", key, KINDS.join(" or ")));
        }
        (global, local) = (by_kind.section(KINDS[0])?, by_kind.section(KINDS[1])?);
    }
    let read = |rope: Option<Config>, theta_key, theta| {
        Rope::read_from(config, rope.as_ref(), config.number(theta_key, Some(theta))?, head_dim)
    };
    Ok(vec![read(global, "rope_theta", 1e6)?, read(local, "rope_local_base_freq", 1e4)?])
}
