//! Rotary positions, which GGUF describes partly in metadata and partly in tensors.

use super::metadata::Metadata;
use super::tensors::GgufTensors;
use crate::api::quoted;
use crate::llm::model::ModelError;
use crate::llm::model::architecture::Architecture;
use crate::llm::model::source::WeightSource;
use crate::llm::model::weights::TensorSpec;

/// Tensors with a divisor for each frequency: Llama 3's scaling worked out, and LongRoPE's two sets.
const FACTORS: &str = "rope_freqs.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";

pub fn translate(metadata: &mut Metadata, head_dim: usize) -> Result<(), String> {
    let width = metadata.get("rope.dimension_count")?.unwrap_or(head_dim);
    if metadata.architecture != "phi3" {
        metadata.only("rope.dimension_count", head_dim, "rotating a part of each head")?;
    } else if width != head_dim {
        // The extra half keeps the product with `head_dim` from being rounded down too far.
        let share = (width as f64 + 0.5) / head_dim as f64;
        metadata.derive("rope.dimension_count", "partial_rotary_factor", share);
    }
    metadata.copy("rope.freq_base", "rope_scaling.rope_theta", Some(10_000.0))?;
    metadata.copy_unless_zero::<usize>(
        "rope.scaling.original_context_length",
        "original_max_position_embeddings",
    )?;
    metadata.get::<bool>("rope.scaling.finetuned")?;
    // Early files have only `scale_linear`, and a factor without a type is linear too.
    let early_factor = metadata.get::<f64>("rope.scale_linear")?;
    let factor = metadata.get("rope.scaling.factor")?.or(early_factor).filter(|&factor| factor != 0.0);
    let rope_type = match (metadata.get("rope.scaling.type")?.unwrap_or("linear"), factor) {
        ("longrope", _) | (_, None) if metadata.has_tensor(SHORT_FACTORS) => "longrope",
        ("none", _) | ("linear" | "yarn", None) => "default",
        (name @ ("linear" | "yarn"), Some(_)) => name,
        (other, _) => {
            let supported = format!("none, linear, yarn, or longrope with the tensor `{SHORT_FACTORS}`");
            let cause = format!("{} is not supported; expected {supported}", quoted(other));
            return Err(metadata.error("rope.scaling.type", cause));
        }
    };
    metadata.derive("rope.scaling.type", "rope_scaling.rope_type", rope_type);
    metadata.derive("rope.scaling.factor", "rope_scaling.factor", factor);
    if rope_type == "longrope" {
        // `apply_factors` supplies the real ones.
        metadata.set("rope_scaling.short_factor", vec![1; width.min(head_dim) / 2]);
        return metadata
            .copy("rope.scaling.attn_factor", "rope_scaling.attention_factor", Some(1.0))
            .map(drop);
    }
    metadata.only("rope.scaling.attn_factor", 1.0, "scaling the rotation")?;
    if rope_type == "yarn" {
        metadata.only("rope.scaling.yarn_ext_factor", 1.0, "a partial blend")?;
        // It may be the magnitude or a multiple of the usual one, and llama.cpp ignores it too.
        metadata.get::<f64>("rope.scaling.yarn_attn_factor")?;
        metadata.copy_optional::<f64>("rope.scaling.yarn_beta_fast", "rope_scaling.beta_fast")?;
        metadata.copy_optional::<f64>("rope.scaling.yarn_beta_slow", "rope_scaling.beta_slow")?;
        metadata.copy_optional::<bool>("rope.scaling.yarn_truncate", "rope_scaling.truncate")?;
    }
    Ok(())
}

/// Returns the tensors that it accounts for. The context ends where the long factors would begin to apply.
pub fn apply_factors(
    architecture: &mut Architecture,
    tensors: &GgufTensors,
) -> Result<Vec<TensorSpec>, ModelError> {
    let [rope] = &mut architecture.ropes[..] else { return Ok(Vec::new()) };
    let names = if tensors.contains(SHORT_FACTORS) { &[SHORT_FACTORS, LONG_FACTORS][..] } else { &[FACTORS] };
    let spec = |name: &&str| TensorSpec { name: name.to_string(), shape: vec![rope.frequencies.len()] };
    let specs: Vec<_> = names.iter().filter(|name| tensors.contains(name)).map(spec).collect();
    if let Some(factors) = specs.first() {
        rope.divide_frequencies(&tensors.read_vector(factors)?)
            .map_err(|cause| tensors.error(&factors.name, cause))?;
    }
    Ok(specs)
}
