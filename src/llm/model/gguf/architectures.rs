//! What each of llama.cpp's architectures stores in its metadata, and what it leaves implicit.

use super::metadata::Metadata;
use super::rope;
use crate::api::quoted;
use crate::gguf::Header;
use crate::llm::model::config::MAX_LAYERS;

/// Far above any real model's. A table of this size is made before any tensor can contradict it.
const MAX_HEAD_DIM: usize = 1 << 12;

pub struct GgufArchitecture {
    pub name: &'static str,
    model_type: &'static str,
    /// In each head of the queries and keys, the converter alternates the rows of the two halves.
    pub interleaves_heads: bool,
    translate: fn(&mut Metadata) -> Result<(), String>,
}

const ARCHITECTURES: [GgufArchitecture; 9] = [
    GgufArchitecture { name: "gemma2", model_type: "gemma2", interleaves_heads: false, translate: gemma2 },
    GgufArchitecture {
        name: "gemma3",
        model_type: "gemma3_text",
        interleaves_heads: false,
        translate: gemma3,
    },
    GgufArchitecture { name: "gpt2", model_type: "gpt2", interleaves_heads: false, translate: gpt2 },
    GgufArchitecture { name: "granite", model_type: "granite", interleaves_heads: true, translate: granite },
    GgufArchitecture { name: "llama", model_type: "llama", interleaves_heads: true, translate: llama },
    GgufArchitecture { name: "phi3", model_type: "phi3", interleaves_heads: false, translate: phi3 },
    GgufArchitecture { name: "qwen2", model_type: "qwen2", interleaves_heads: false, translate: llama },
    GgufArchitecture { name: "qwen3", model_type: "qwen3", interleaves_heads: false, translate: llama },
    GgufArchitecture { name: "smollm3", model_type: "smollm3", interleaves_heads: true, translate: smollm3 },
];

impl GgufArchitecture {
    pub fn of(header: &Header) -> Result<&'static Self, String> {
        let name: &str = header.require("general.architecture")?;
        let experts = format!("{name}.expert_count");
        if let Some(count @ 1..) = header.get::<usize>(&experts)? {
            return Err(format!(
                "{}: a mixture of experts is not supported; expected 0, got {count}",
                quoted(&experts)
            ));
        }
        ARCHITECTURES.iter().find(|architecture| architecture.name == name).ok_or_else(|| {
            let supported = ARCHITECTURES.map(|architecture| architecture.name).join(", ");
            format!("`general.architecture`: {} is not supported; expected {supported}", quoted(name))
        })
    }

    pub fn translate(&self, metadata: &mut Metadata) -> Result<(), String> {
        for key in ["expert_count", "expert_used_count"] {
            metadata.only(key, 0_usize, "a mixture of experts")?;
        }
        metadata.only("pooling_type", 0_usize, "a model for embeddings or ranking")?;
        metadata.only("attention.causal", true, "attention that looks ahead")?;
        metadata.set("model_type", self.model_type);
        metadata.set("tie_word_embeddings", !metadata.has_tensor("output.weight"));
        // Most architectures leave the key out.
        let embedding = metadata.header.tensors.get("token_embd.weight");
        let rows = embedding.and_then(|tensor| tensor.shape.first().copied());
        metadata.copy(
            "vocab_size",
            "vocab_size",
            Some(rows.ok_or("tensor `token_embd.weight` is missing")?),
        )?;
        (self.translate)(metadata)
    }
}

fn copy_sizes<const N: usize>(metadata: &mut Metadata, sizes: [(&str, &str); N]) -> Result<(), String> {
    sizes.into_iter().try_for_each(|(key, setting)| metadata.copy_size(key, setting, None).map(drop))
}

fn gpt2(metadata: &mut Metadata) -> Result<(), String> {
    let sizes = [
        ("context_length", "n_positions"),
        ("embedding_length", "n_embd"),
        ("feed_forward_length", "n_inner"),
        ("block_count", "n_layer"),
        ("attention.head_count", "n_head"),
    ];
    copy_sizes(metadata, sizes)?;
    metadata.copy::<f64>("attention.layer_norm_epsilon", "layer_norm_epsilon", None).map(drop)
}

struct Sizes {
    layers: usize,
    hidden: usize,
    heads: usize,
    head_dim: usize,
}

/// What Llama and its relatives share.
fn llama_like(metadata: &mut Metadata) -> Result<Sizes, String> {
    copy_sizes(
        metadata,
        [("context_length", "max_position_embeddings"), ("feed_forward_length", "intermediate_size")],
    )?;
    let layers = metadata.copy_size("block_count", "num_hidden_layers", None)?;
    let hidden = metadata.copy_size("embedding_length", "hidden_size", None)?;
    let heads = metadata.copy_size("attention.head_count", "num_attention_heads", None)?;
    metadata.copy_size("attention.head_count_kv", "num_key_value_heads", Some(heads))?;
    let head_dim = metadata.copy("attention.key_length", "head_dim", Some(hidden / heads.max(1)))?;
    if head_dim > MAX_HEAD_DIM {
        return Err(metadata
            .error("attention.key_length", format!("expected at most {MAX_HEAD_DIM}, got {head_dim}")));
    }
    metadata.only("attention.value_length", head_dim, "a size that differs from the keys'")?;
    metadata.copy::<f64>("attention.layer_norm_rms_epsilon", "rms_norm_eps", None)?;
    metadata.set("attention_bias", metadata.has_tensor("blk.0.attn_output.bias"));
    metadata.set("mlp_bias", metadata.has_tensor("blk.0.ffn_down.bias"));
    rope::translate(metadata, head_dim)?;
    Ok(Sizes { layers, hidden, heads, head_dim })
}

/// Mistral is stored as a Llama, without its sliding window.
fn llama(metadata: &mut Metadata) -> Result<(), String> {
    llama_like(metadata).map(drop)
}

fn gemma2(metadata: &mut Metadata) -> Result<(), String> {
    gemma(metadata, 46)?;
    metadata.copy::<usize>("attention.sliding_window", "sliding_window", Some(4096))?;
    metadata.copy("attn_logit_softcapping", "attn_logit_softcapping", Some(50.0))?;
    metadata.copy("final_logit_softcapping", "final_logit_softcapping", Some(30.0)).map(drop)
}

fn gemma3(metadata: &mut Metadata) -> Result<(), String> {
    gemma(metadata, 62)?;
    match metadata.get::<usize>("attention.sliding_window")? {
        None | Some(0) => metadata.set("sliding_window_pattern", 1),
        Some(window) => metadata.derive("attention.sliding_window", "sliding_window", window),
    }
    metadata.copy("rope.freq_base_swa", "rope_local_base_freq", Some(10_000.0))?;
    metadata.copy_unless_zero::<f64>("final_logit_softcapping", "final_logit_softcapping")
}

/// The scale of attention is not stored. Only the 27B models' is unusual, and llama.cpp too knows them by their depth.
fn gemma(metadata: &mut Metadata, layers_of_27b: usize) -> Result<(), String> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let Sizes { layers, hidden, heads, head_dim } = llama_like(metadata)?;
    metadata
        .set("query_pre_attn_scalar", if layers == layers_of_27b { hidden / heads.max(1) } else { head_dim });
    // The pattern is either a flag for each layer, or the period of those that don't slide.
    let slides: Option<Vec<bool>> = match metadata.get::<&[bool]>(PATTERN) {
        Ok(flags) => flags.map(|flags| flags.iter().copied().take(MAX_LAYERS).collect()),
        Err(_) => metadata.get::<usize>(PATTERN)?.map(|period| {
            (1..=layers.min(MAX_LAYERS)).map(|number| !number.is_multiple_of(period)).collect()
        }),
    };
    let layer_type = |slides| if slides { "sliding_attention" } else { "full_attention" };
    let types: Option<Vec<_>> = slides.map(|slides| slides.into_iter().map(layer_type).collect());
    metadata.derive(PATTERN, "layer_types", types);
    Ok(())
}

fn granite(metadata: &mut Metadata) -> Result<(), String> {
    let head_dim = llama_like(metadata)?.head_dim;
    metadata.only("rope.scaling.finetuned", true, "Granite without rotary positions")?;
    let scale = metadata.get::<f64>("attention.scale")?.filter(|&scale| scale != 0.0);
    metadata.derive(
        "attention.scale",
        "attention_multiplier",
        scale.unwrap_or((head_dim as f64).sqrt().recip()),
    );
    metadata.copy_unless_zero::<f64>("embedding_scale", "embedding_multiplier")?;
    metadata.copy_unless_zero::<f64>("residual_scale", "residual_multiplier")?;
    metadata.copy::<f64>("logit_scale", "logits_scaling", None).map(drop)
}

/// llama.cpp ignores the window, but the model was trained with it.
fn phi3(metadata: &mut Metadata) -> Result<(), String> {
    llama_like(metadata)?;
    metadata.copy_unless_zero::<usize>("attention.sliding_window", "sliding_window")
}

/// Without a pattern, every fourth layer has no rotary positions.
fn smollm3(metadata: &mut Metadata) -> Result<(), String> {
    llama_like(metadata)?;
    let rotates = metadata.get::<&[bool]>("attention.rope_pattern")?;
    let flags: Option<Vec<u8>> =
        rotates.map(|flags| flags.iter().take(MAX_LAYERS).map(|&flag| flag.into()).collect());
    metadata.derive("attention.rope_pattern", "no_rope_layers", flags);
    Ok(())
}
