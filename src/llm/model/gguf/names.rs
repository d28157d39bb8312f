//! The names and shapes under which GGUF stores transformers' tensors.

use crate::llm::model::weights::WeightLayout;

/// transformers' name for a module, and GGUF's.
const MODULES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("transformer.wte", "token_embd"),
    ("transformer.wpe", "position_embd"),
    ("transformer.ln_f", "output_norm"),
    ("lm_head", "output"),
];

/// The same, inside a layer.
const LAYER_MODULES: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

/// GGUF's name for a tensor. One that is already GGUF's stays.
pub fn stored_name(name: &str) -> String {
    translate(name).unwrap_or_else(|| name.to_owned())
}

fn translate(name: &str) -> Option<String> {
    let (module, parameter) = name.rsplit_once('.')?;
    let find =
        |table: &[(&str, &'static str)], module: &str| Some(table.iter().find(|(old, _)| *old == module)?.1);
    let Some(in_layer) = module.strip_prefix("model.layers.").or(module.strip_prefix("transformer.h."))
    else {
        return Some(format!("{}.{parameter}", find(MODULES, module)?));
    };
    let (layer, module) = in_layer.split_once('.')?;
    Some(format!("blk.{layer}.{}.{parameter}", find(LAYER_MODULES, module)?))
}

/// Where a name alone does not say what is stored.
pub fn adapt(layout: &mut WeightLayout) {
    for (index, layer) in layout.layers.iter_mut().enumerate() {
        // Gemma has Llama's name for another norm.
        if let Some([attention, _]) = &mut layer.post_norms {
            attention.weight.name = format!("blk.{index}.post_attention_norm.weight");
        }
        // The converter turns GPT-2's matrices the usual way round.
        for linear in [&mut layer.qkv, &mut layer.attention_out, &mut layer.mlp_in, &mut layer.mlp_out] {
            if std::mem::take(&mut linear.transposed) {
                linear.parts.iter_mut().for_each(|part| part.shape.reverse());
            }
        }
    }
}
