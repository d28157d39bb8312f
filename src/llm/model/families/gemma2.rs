//! Gemma 2: Llama with a norm after each branch too, soft caps, and a sliding window in every other layer.

use serde_json::json;

use super::ModelSpec;
use super::llama::{Variant, layer_module, layer_windows, optional_number};
use crate::llm::model::ModelError;
use crate::llm::model::architecture::{Activation, Scales};
use crate::llm::model::config::Config;
use crate::llm::model::weights::NormSpec;

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    describe_gemma(config, 2, Variant::with_attention_bias(config)?)
}

/// What Gemma 2 and 3 have in common. Of every `period` layers, all but the last slide.
pub fn describe_gemma(config: &Config, period: usize, variant: Variant) -> Result<ModelSpec, ModelError> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "tie_word_embeddings": true,
    }));
    config.only("use_bidirectional_attention", false)?;
    let window = config.size("sliding_window", None)?;
    let variant = Variant {
        windows: layer_windows(config, Some(window), |layer| !(layer + 1).is_multiple_of(period))?,
        activation: Some(Activation::read(config, "hidden_activation", Activation::GeluTanh)?),
        ..variant
    };
    let (mut architecture, mut layout) = variant.describe(config)?;
    let hidden = architecture.hidden_width;
    architecture.norm_offset = 1.0;
    architecture.scales = Scales {
        embedding: Some((hidden as f32).sqrt()),
        scores: Some(config.number("query_pre_attn_scalar", Some(256.0))?.sqrt().recip()),
        score_cap: optional_number(config, "attn_logit_softcapping")?,
        logit_cap: optional_number(config, "final_logit_softcapping")?,
        ..Scales::default()
    };
    for (index, layer) in layout.layers.iter_mut().enumerate() {
        let norm = |name| NormSpec::rms(&layer_module(index, name), hidden);
        layer.mlp_norm = norm("pre_feedforward_layernorm");
        layer.post_norms = Some([norm("post_attention_layernorm"), norm("post_feedforward_layernorm")]);
    }
    Ok((architecture, layout))
}
