//! Phi-3 and Phi-4: Llama with fused matrices, and rotary positions that may cover only part of a head.

use serde_json::json;

use super::ModelSpec;
use super::llama::{Variant, layer_module, sliding_window};
use crate::llm::model::ModelError;
use crate::llm::model::config::Config;
use crate::llm::model::rope::Rope;
use crate::llm::model::weights::LinearSpec;

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "sliding_window": null,
    }));
    ["attention_bias", "mlp_bias", "lm_head_bias"].into_iter().try_for_each(|key| config.only(key, false))?;
    let variant = Variant {
        windows: vec![sliding_window(config)?; config.layers("num_hidden_layers")?],
        read_ropes: Some(|config, head_dim| Ok(vec![Rope::read_partial(config, head_dim)?])),
        ..Variant::default()
    };
    let (architecture, mut layout) = variant.describe(config)?;
    let (hidden, mlp) = (architecture.hidden_width, architecture.mlp_width);
    for (index, layer) in layout.layers.iter_mut().enumerate() {
        let fused = |name, outputs| LinearSpec::new(&layer_module(index, name), hidden, outputs, false);
        layer.qkv = fused("self_attn.qkv_proj", architecture.qkv_width());
        layer.mlp_in = fused("mlp.gate_up_proj", 2 * mlp).outputs_in(0..mlp);
        layer.mlp_gated = Some(fused("mlp.gate_up_proj", 2 * mlp).outputs_in(mlp..2 * mlp));
    }
    Ok((architecture, layout))
}
