//! GPT-2: learned positions, LayerNorm, biases everywhere, and matrices stored transposed.

use super::ModelSpec;
use crate::llm::model::ModelError;
use crate::llm::model::architecture::{Activation, Architecture, Scales};
use crate::llm::model::config::Config;
use crate::llm::model::weights::{Layer, LinearSpec, NormSpec, WeightLayout};

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    config.only("scale_attn_weights", true)?;
    config.only("scale_attn_by_inverse_layer_idx", false)?;
    config.only("add_cross_attention", false)?;
    let (hidden, heads) = (config.size("n_embd", None)?, config.size("n_head", None)?);
    if !hidden.is_multiple_of(heads) {
        return Err(config.error("n_head", format!("expected a divisor of `n_embd`, {hidden}, got {heads}")));
    }
    let layers = config.layers("n_layer")?;
    let architecture = Architecture {
        vocab_size: config.size("vocab_size", None)?,
        context_tokens: config.size("n_positions", Some(1024))?,
        hidden_width: hidden,
        mlp_width: config.size("n_inner", Some(4 * hidden))?,
        heads,
        kv_heads: heads,
        head_dim: hidden / heads,
        norm_epsilon: config.number("layer_norm_epsilon", Some(1e-5))?,
        norm_offset: 0.0,
        activation: Activation::read(config, "activation_function", Activation::GeluTanh)?,
        ropes: Vec::new(),
        layer_ropes: vec![None; layers],
        windows: vec![None; layers],
        scales: Scales::default(),
    };

    let layer = |index| {
        let module = |name| format!("transformer.h.{index}.{name}");
        let linear =
            |name, inputs, outputs| LinearSpec::new(&module(name), inputs, outputs, true).transposed();
        Layer {
            attention_norm: NormSpec::layer(&module("ln_1"), hidden),
            qkv: linear("attn.c_attn", hidden, 3 * hidden),
            head_norms: None,
            attention_out: linear("attn.c_proj", hidden, hidden),
            mlp_norm: NormSpec::layer(&module("ln_2"), hidden),
            mlp_in: linear("mlp.c_fc", hidden, architecture.mlp_width),
            mlp_gated: None,
            mlp_out: linear("mlp.c_proj", architecture.mlp_width, hidden),
            post_norms: None,
        }
    };
    let table = |module, rows| LinearSpec::new(module, hidden, rows, false);
    let tied = config.flag("tie_word_embeddings", true)?;
    let layout = WeightLayout {
        embedding: table("transformer.wte", architecture.vocab_size),
        positions: Some(table("transformer.wpe", architecture.context_tokens)),
        layers: (0..architecture.layers()).map(layer).collect(),
        final_norm: NormSpec::layer("transformer.ln_f", hidden),
        head: (!tied).then(|| table("lm_head", architecture.vocab_size)),
    };
    Ok((architecture, layout))
}
