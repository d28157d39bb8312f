//! Rotary positions, from either spelling of their configuration.

use std::f32::consts::TAU;

use super::ModelError;
use super::config::{Config, MAX_SIZE};

const PARTIAL: &str = "partial_rotary_factor";

#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per token for each pair of a head's elements. The arithmetic is in f32, as in transformers: an
    /// error in a frequency grows with the position.
    pub frequencies: Vec<f32>,
    /// Multiplies every sine and cosine.
    pub magnitude: f32,
    /// The least and most tokens of context, whatever `max_position_embeddings` says. Configs often leave out
    /// of it what YaRN adds.
    pub context_bounds: (usize, usize),
}

impl Rope {
    /// Rotates whole heads.
    pub fn read(config: &Config, head_dim: usize) -> Result<Self, ModelError> {
        Self::read_from(config, parameters(config)?.as_ref(), theta(config)?, head_dim)
    }

    /// Rotates whole heads, as the section `rope` of `config` says. Its own `rope_theta` overrides `theta`.
    pub fn read_from(
        config: &Config,
        rope: Option<&Config>,
        theta: f32,
        head_dim: usize,
    ) -> Result<Self, ModelError> {
        if !head_dim.is_multiple_of(2) {
            return Err(
                config.error("head_dim", format!("rotary positions need an even size, got {head_dim}"))
            );
        }
        [config].into_iter().chain(rope).try_for_each(|holder| holder.only(PARTIAL, 1.0))?;
        Self::of_width(config, rope, theta, head_dim)
    }

    /// Rotates the start of each head, or as much of it as `partial_rotary_factor` says.
    pub fn read_partial(config: &Config, head_dim: usize) -> Result<Self, ModelError> {
        let rope = parameters(config)?;
        let holder = rope.as_ref().filter(|rope| rope.keys().any(|key| key == PARTIAL)).unwrap_or(config);
        let share: f64 = holder.get(PARTIAL)?.unwrap_or(1.0);
        let width = (head_dim as f64 * share) as usize;
        if !(2..=head_dim).contains(&width) || !width.is_multiple_of(2) {
            let cause =
                format!("expected to leave an even number of a head's {head_dim} elements, got {share}");
            return Err(holder.error(PARTIAL, cause));
        }
        Self::of_width(config, rope.as_ref(), theta(config)?, width)
    }

    /// How many of a head's first elements are rotated.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Divides each pair's frequency by its own factor.
    pub fn divide_frequencies(&mut self, factors: &[f32]) -> Result<(), String> {
        let pairs = self.frequencies.len();
        if factors.len() != pairs {
            return Err(format!("expected {pairs} factors, got {}", factors.len()));
        }
        if let Some(factor) = factors.iter().find(|factor| !(factor.is_normal() && **factor > 0.0)) {
            return Err(format!("expected positive factors, got {factor}"));
        }
        self.frequencies.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
        Ok(())
    }

    fn of_width(
        config: &Config,
        rope: Option<&Config>,
        theta: f32,
        width: usize,
    ) -> Result<Self, ModelError> {
        config.only("rope_interleaved", false)?;
        let Some(rope) = rope else {
            return Ok(Self::plain(theta, width));
        };
        let theta = rope.number("rope_theta", Some(theta))?;
        let plain = Self::plain(theta, width);
        let type_key = if rope.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
        match rope.get::<String>(type_key)?.as_deref() {
            Some("default") => Ok(plain),
            None => match rope.keys().find(|key| !["rope_theta", PARTIAL].contains(key)) {
                Some(key) => Err(rope.error(key, "not supported without a `rope_type`")),
                None => Ok(plain),
            },
            Some("linear") => Ok(plain.slowed(rope.number("factor", None)?, |_, _| 0.0)),
            Some("llama3") => plain.llama3(rope, original_tokens(config, rope)?),
            Some("longrope") => plain.longrope(config, rope),
            // Its names in the first releases of Phi-3.
            Some("su" | "yarn") if rope.keys().any(|key| key == "short_factor") => {
                plain.longrope(config, rope)
            }
            Some("yarn") => plain.yarn(rope, original_tokens(config, rope)?, theta),
            Some(other) => {
                Err(rope.unsupported(type_key, other, "default, linear, llama3, longrope or yarn"))
            }
        }
    }

    fn plain(theta: f32, width: usize) -> Self {
        let frequency = |pair: usize| theta.powf((2 * pair) as f32 / width as f32).recip();
        Self {
            frequencies: (0..width / 2).map(frequency).collect(),
            magnitude: 1.0,
            context_bounds: (0, MAX_SIZE),
        }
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
            context_bounds: (stretched_tokens, MAX_SIZE),
            ..self.slowed(factor, |pair, _| 1.0 - ((pair as f32 - first) / span).clamp(0.0, 1.0))
        })
    }

    /// Has a factor for each pair. Past the original context it would switch to other factors, for the keys in
    /// the cache too, so the context ends there.
    fn longrope(mut self, config: &Config, rope: &Config) -> Result<Self, ModelError> {
        const KEY: &str = "short_factor";
        let factors: Vec<f32> = rope.require(KEY, rope.get(KEY)?)?;
        self.divide_frequencies(&factors).map_err(|cause| rope.error(KEY, cause))?;
        let original_tokens = original_tokens(config, rope)?;
        let stretch = config.size("max_position_embeddings", None)? as f32 / original_tokens;
        let factor = rope.number("factor", Some(stretch))?;
        let usual = if factor > 1.0 { (1.0 + factor.ln() / original_tokens.ln()).sqrt() } else { 1.0 };
        Ok(Self {
            magnitude: rope.number("attention_factor", Some(usual))?,
            context_bounds: (0, original_tokens as usize),
            ..self
        })
    }
}

fn parameters(config: &Config) -> Result<Option<Config>, ModelError> {
    Ok(config.section("rope_scaling")?.or(config.section("rope_parameters")?))
}

fn theta(config: &Config) -> Result<f32, ModelError> {
    config.number("rope_theta", Some(10_000.0))
}

/// The context before scaling, from the first of the places where transformers looks.
fn original_tokens(config: &Config, rope: &Config) -> Result<f32, ModelError> {
    const KEY: &str = "original_max_position_embeddings";
    let holder = [config, rope].into_iter().find(|holder| holder.keys().any(|key| key == KEY));
    let tokens =
        holder.map_or_else(|| config.size("max_position_embeddings", None), |holder| holder.size(KEY, None));
    Ok(tokens? as f32)
}
