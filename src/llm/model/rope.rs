//! The frequencies of rotary positions, from either spelling of their configuration.

use std::f32::consts::TAU;

use super::ModelError;
use super::config::Config;

/// Radians per token for each pair of a head's elements. The arithmetic is in f32, as in transformers: an
/// error in a frequency grows with the position.
pub fn frequencies(config: &Config, head_dim: usize) -> Result<Vec<f32>, ModelError> {
    if !head_dim.is_multiple_of(2) {
        return Err(config.error("head_dim", format!("rotary positions need an even size, got {head_dim}")));
    }
    config.only("rope_interleaved", false)?;
    config.only("partial_rotary_factor", 1.0)?;
    let theta = config.number("rope_theta", Some(10_000.0))?;
    let unscaled = |theta: f32| {
        (0..head_dim / 2).map(move |pair| theta.powf((2 * pair) as f32 / head_dim as f32).recip())
    };

    let Some(rope) = config.section("rope_scaling")?.or(config.section("rope_parameters")?) else {
        return Ok(unscaled(theta).collect());
    };
    rope.only("partial_rotary_factor", 1.0)?;
    let unscaled = unscaled(rope.number("rope_theta", Some(theta))?);
    let type_key = if rope.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
    match rope.get::<String>(type_key)?.as_deref() {
        Some("default") => Ok(unscaled.collect()),
        None => match rope.keys().find(|key| !["rope_theta", "partial_rotary_factor"].contains(key)) {
            Some(key) => Err(rope.error(key, "not supported without a `rope_type`")),
            None => Ok(unscaled.collect()),
        },
        Some("linear") => {
            let factor = rope.number("factor", None)?;
            Ok(unscaled.map(|frequency| frequency / factor).collect())
        }
        Some("llama3") => Ok(unscaled.map(llama3_scaling(&rope)?).collect()),
        Some(other) => Err(rope.unsupported(type_key, other, "default, linear or llama3")),
    }
}

/// Slows the pairs that turned few times over the original context, keeps those that turned often, and blends
/// the ones between.
fn llama3_scaling(rope: &Config) -> Result<impl Fn(f32) -> f32, ModelError> {
    let factor = rope.number("factor", None)?;
    let (few, often) = (rope.number("low_freq_factor", None)?, rope.number("high_freq_factor", None)?);
    let original_tokens = rope.size("original_max_position_embeddings", None)? as f32;
    if often < few {
        return Err(rope.error("high_freq_factor", format!("expected at least {few}, got {often}")));
    }
    Ok(move |frequency: f32| {
        let turns = original_tokens / (TAU / frequency);
        let kept = if turns >= often { 1.0 } else { ((turns - few) / (often - few)).max(0.0) };
        (1.0 - kept) * frequency / factor + kept * frequency
    })
}
