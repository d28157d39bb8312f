//! The model that a GGUF file describes.

use fastrand::Rng;

use super::{Target, assert_one_line, edgy, pick};
use crate::api::{Error, Result};
use crate::gguf::Value;
use crate::gguf::testing::{entry, file, tensor};
use crate::llm::model::{BackendKind, Capacity, Checkpoint, Segment, StepLimits};

pub const GGUF_MODEL: Target = Target { check, sample };

fn check(bytes: &[u8]) -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let opened = Checkpoint::open_gguf(file.path()).map_err(|error| Error::Invalid(error.to_string()));
    let (checkpoint, _) = opened.inspect_err(assert_one_line)?;

    let (kind, step) = (BackendKind::Tuned { threads: 1 }, StepLimits { tokens: 1, logit_rows: 1 });
    // A matrix of one output is padded to a panel.
    assert!(checkpoint.footprint(kind, step).unwrap().weight_bytes <= 32 * bytes.len());
    let mut backend = checkpoint.load(kind, Capacity { pages: 1, step }).unwrap();
    let logits = backend.forward(&[Segment { tokens: &[0], start: 0, pages: &[0], logit_rows: 1 }]).unwrap();
    assert_eq!(logits.len(), checkpoint.vocab_size());
    Ok(())
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let architecture =
        pick(rng, &["llama", "granite", "smollm3", "gemma2", "gemma3", "qwen3", "phi3", "gpt2"]);
    let (integer, float) = (Value::Integer, Value::Float);
    let mut keys = vec![
        ("context_length", integer(8)),
        ("embedding_length", integer(2)),
        ("feed_forward_length", integer(2)),
        ("block_count", integer(1)),
        ("attention.head_count", integer(1)),
        ("attention.layer_norm_rms_epsilon", float(1e-5)),
        ("attention.layer_norm_epsilon", float(1e-5)),
        ("logit_scale", float(1.0)),
        ("rope.scaling.type", Value::String(pick(rng, &["none", "linear", "yarn"]).into())),
    ];
    for _ in 0..rng.u8(..3) {
        let (key, value) = if rng.bool() {
            let sizes = [
                "context_length",
                "embedding_length",
                "block_count",
                "attention.head_count",
                "attention.head_count_kv",
                "attention.key_length",
                "attention.sliding_window",
                "attention.sliding_window_pattern",
                "rope.dimension_count",
                "rope.scaling.original_context_length",
            ];
            (pick(rng, &sizes), integer(edgy(rng).into()))
        } else {
            let numbers =
                ["rope.freq_base", "rope.scaling.factor", "attention.scale", "final_logit_softcapping"];
            (pick(rng, &numbers), float(pick(rng, &[0.0, -1.0, 4.0, 1e300, 1e-300, f64::NAN])))
        };
        keys.retain(|(other, _)| *other != key);
        keys.push((key, value));
    }
    let mut entries = vec![entry("general.architecture", &Value::String(architecture.into()))];
    entries.extend(keys.iter().map(|(key, value)| entry(&format!("{architecture}.{key}"), value)));

    let mut names = vec!["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    names.extend(["attn_norm", "ffn_norm"]);
    if architecture.starts_with("gemma") {
        names.extend(["post_attention_norm", "post_ffw_norm"]);
    }
    if matches!(architecture, "gemma3" | "qwen3") {
        names.extend(["attn_q_norm", "attn_k_norm"]);
    }
    let names = names
        .iter()
        .map(|name| format!("blk.0.{name}"))
        .chain(["token_embd", "output_norm"].map(String::from));
    let shape = |name: &str| if name.ends_with("norm") { &[2][..] } else { &[2, 2] };
    let tensors: Vec<_> = (0..)
        .zip(names)
        .map(|(index, name)| tensor(&format!("{name}.weight"), shape(&name), 0, index * 32))
        .collect();
    file(&entries, &tensors, 32 * tensors.len())
}
