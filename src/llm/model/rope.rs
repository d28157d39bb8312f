//! Rotary positions, from either spelling of their configuration.

use std::f32::consts::TAU;

use super::ModelError;
use super::config::{Config, MAX_SIZE};

#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per token for each pair of a head's elements. The arithmetic is in f32, as in transformers: an
    /// error in a frequency grows with the position.
    pub frequencies: Vec<f32>,
    /// Multiplies every sine and cosine.
    pub magnitude: f32,
    /// The context that YaRN gives, which configs often leave out of `max_position_embeddings`. Otherwise 0.
    pub stretched_tokens: usize,
}

impl Rope {
    pub fn read(config: &Config, head_dim: usize) -> Result<Self, ModelError> {
        if !head_dim.is_multiple_of(2) {
            return Err(
                config.error("head_dim", format!("rotary positions need an even size, got {head_dim}"))
            );
        }
        config.only("rope_interleaved", false)?;
        config.only("partial_rotary_factor", 1.0)?;
        let theta = config.number("rope_theta", Some(10_000.0))?;
        let Some(rope) = config.section("rope_scaling")?.or(config.section("rope_parameters")?) else {
            return Ok(Self::plain(theta, head_dim));
        };
        rope.only("partial_rotary_factor", 1.0)?;
        let theta = rope.number("rope_theta", Some(theta))?;
        let plain = Self::plain(theta, head_dim);
        let type_key = if rope.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
        match rope.get::<String>(type_key)?.as_deref() {
            Some("default") => Ok(plain),
            None => match rope.keys().find(|key| !["rope_theta", "partial_rotary_factor"].contains(key)) {
                Some(key) => Err(rope.error(key, "not supported without a `rope_type`")),
                None => Ok(plain),
            },
            Some("linear") => Ok(plain.slowed(rope.number("factor", None)?, |_, _| 0.0)),
            Some("llama3") => plain.llama3(&rope, original_tokens(config, &rope)?),
            Some("yarn") => plain.yarn(&rope, original_tokens(config, &rope)?, theta),
            Some(other) => Err(rope.unsupported(type_key, other, "default, linear, llama3 or yarn")),
        }
    }

    fn plain(theta: f32, head_dim: usize) -> Self {
        let frequency = |pair: usize| theta.powf((2 * pair) as f32 / head_dim as f32).recip();
        Self { frequencies: (0..head_dim / 2).map(frequency).collect(), magnitude: 1.0, stretched_tokens: 0 }
    }

    /// Divides each frequency by `factor`, all but the share that `kept` gives for its pair and its value.
    fn slowed(mut self, factor: f32, kept: impl Fn(usize, f32) -> f32) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = kept(pair, *frequency);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
        self
    }

    /// Slows the pairs that turned few times over the original context, keeps those that turned often, and
    /// blends the ones between by their turns.
    fn llama3(self, rope: &Config, original_tokens: f32) -> Result<Self, ModelError> {
        let (few, often) = (rope.number("low_freq_factor", None)?, rope.number("high_freq_factor", None)?);
        if often < few {
            return Err(rope.error("high_freq_factor", format!("expected at least {few}, got {often}")));
        }
        Ok(self.slowed(rope.number("factor", None)?, |_, frequency| {
            let turns = original_tokens / (TAU / frequency);
            if turns >= often { 1.0 } else { ((turns - few) / (often - few)).max(0.0) }
        }))
    }

    /// Like [`Self::llama3`], but it blends by a pair's index, and sharpens attention to suit the longer context.
    fn yarn(self, rope: &Config, original_tokens: f32, theta: f32) -> Result<Self, ModelError> {
        let factor = rope.number("factor", None)?;
        let stretched_tokens = (f64::from(original_tokens) * f64::from(factor)) as usize;
        if factor < 1.0 || stretched_tokens > MAX_SIZE {
            let most = MAX_SIZE as f32 / original_tokens;
            return Err(rope.error("factor", format!("expected 1 to {most}, got {factor}")));
        }
        let pairs = self.frequencies.len() as f32;
        let pair_that_turns = |turns: f32| pairs * (original_tokens / (turns * TAU)).ln() / theta.ln();
        let mut first = pair_that_turns(rope.number("beta_fast", Some(32.0))?);
        let mut last = pair_that_turns(rope.number("beta_slow", Some(1.0))?);
        if rope.flag("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let span = if first == last { 0.001 } else { last - first };

        let sharpened = |weight: f32| 1.0 + 0.1 * weight * factor.ln();
        let usual = match (rope.get("mscale")?, rope.get("mscale_all_dim")?) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => sharpened(own) / sharpened(all),
            _ => sharpened(1.0),
        };
        Ok(Self {
            magnitude: rope.number("attention_factor", Some(usual))?,
            stretched_tokens,
            ..self.slowed(factor, |pair, _| 1.0 - ((pair as f32 - first) / span).clamp(0.0, 1.0))
        })
    }
}

/// The context before scaling, from the first of the places where transformers looks.
fn original_tokens(config: &Config, rope: &Config) -> Result<f32, ModelError> {
    const KEY: &str = "original_max_position_embeddings";
    let holder = [config, rope].into_iter().find(|holder| holder.keys().any(|key| key == KEY));
    let tokens =
        holder.map_or_else(|| config.size("max_position_embeddings", None), |holder| holder.size(KEY, None));
    Ok(tokens? as f32)
}
