//! Llama 2 and 3 and SmolLM: rotary positions, RMSNorm and a gated MLP. Its relatives are variants of it.

use super::ModelSpec;
use crate::llm::model::ModelError;
use crate::llm::model::architecture::{Activation, Architecture, Scales};
use crate::llm::model::config::Config;
use crate::llm::model::rope::Rope;
use crate::llm::model::weights::{Layer, LinearSpec, NormSpec, WeightLayout};

/// How a relative differs from the plainest Llama.
#[derive(Default)]
pub struct Variant {
    pub qkv_bias: bool,
    pub attention_out_bias: bool,
    pub mlp_bias: bool,
    pub head_norms: bool,
    /// The default size of a head, if not its share of the hidden width.
    pub head_dim: Option<usize>,
    /// Each layer's window, or none at all.
    pub windows: Vec<Option<usize>>,
    /// If not the one that `hidden_act` names.
    pub activation: Option<Activation>,
    /// If not [`Rope::read`]. Every layer applies the first, unless the relative then says otherwise.
    pub read_ropes: Option<ReadRopes>,
}

/// Reads the rotary positions for heads of a given size.
type ReadRopes = fn(&Config, usize) -> Result<Vec<Rope>, ModelError>;

pub fn describe(config: &Config) -> Result<ModelSpec, ModelError> {
    // transformers would slide its cache but not its mask, so its results depend on how the prompt is fed.
    if config
        .get::<usize>("sliding_window")?
        .is_some_and(|window| window < config.size("max_position_embeddings", None).unwrap_or(0))
    {
        return Err(
            config.error("sliding_window", "not supported for this `model_type`; remove it, or use mistral")
        );
    }
    Variant::with_biases(config)?.describe(config)
}

impl Variant {
    /// For the relatives that have all of Llama's optional biases.
    pub fn with_biases(config: &Config) -> Result<Self, ModelError> {
        Ok(Self { mlp_bias: config.flag("mlp_bias", false)?, ..Self::with_attention_bias(config)? })
    }

    pub fn with_attention_bias(config: &Config) -> Result<Self, ModelError> {
        let bias = config.flag("attention_bias", false)?;
        Ok(Self { qkv_bias: bias, attention_out_bias: bias, ..Self::default() })
    }

    pub fn describe(&self, config: &Config) -> Result<ModelSpec, ModelError> {
        let architecture = self.architecture(config)?;
        let (hidden, vocab) = (architecture.hidden_width, architecture.vocab_size);
        let tied = config.flag("tie_word_embeddings", false)?;
        let layout = WeightLayout {
            embedding: LinearSpec::new("model.embed_tokens", hidden, vocab, false),
            positions: None,
            layers: (0..architecture.layers()).map(|index| self.layer(&architecture, index)).collect(),
            final_norm: NormSpec::rms("model.norm", hidden),
            head: (!tied).then(|| LinearSpec::new("lm_head", hidden, vocab, false)),
        };
        Ok((architecture, layout))
    }

    fn architecture(&self, config: &Config) -> Result<Architecture, ModelError> {
        let (hidden, heads) = (config.size("hidden_size", None)?, config.size("num_attention_heads", None)?);
        let kv_heads = config.size("num_key_value_heads", Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            let cause = format!("expected a divisor of `num_attention_heads`, {heads}, got {kv_heads}");
            return Err(config.error("num_key_value_heads", cause));
        }
        let head_dim = config.size("head_dim", self.head_dim.or(Some(hidden / heads)))?;
        let mut windows = self.windows.clone();
        windows.resize(config.layers("num_hidden_layers")?, None);
        let ropes = match self.read_ropes {
            Some(read) => read(config, head_dim)?,
            None => vec![Rope::read(config, head_dim)?],
        };
        let bounded = |tokens: usize, rope: &Rope| tokens.clamp(rope.context_bounds.0, rope.context_bounds.1);
        Ok(Architecture {
            vocab_size: config.size("vocab_size", None)?,
            context_tokens: ropes.iter().fold(config.size("max_position_embeddings", None)?, bounded),
            hidden_width: hidden,
            mlp_width: config.size("intermediate_size", None)?,
            heads,
            kv_heads,
            head_dim,
            norm_epsilon: config.number("rms_norm_eps", Some(1e-6))?,
            norm_offset: 0.0,
            activation: self
                .activation
                .map_or_else(|| Activation::read(config, "hidden_act", Activation::Silu), Ok)?,
            ropes,
            layer_ropes: vec![Some(0); windows.len()],
            windows,
            scales: Scales::default(),
        })
    }

    fn layer(&self, architecture: &Architecture, index: usize) -> Layer<LinearSpec, NormSpec> {
        let (hidden, mlp) = (architecture.hidden_width, architecture.mlp_width);
        let (queries, keys) = (architecture.query_width(), architecture.kv_width());
        let module = |name| layer_module(index, name);
        let linear = |name, inputs, outputs, biased| LinearSpec::new(&module(name), inputs, outputs, biased);
        let head_norm = |name| NormSpec::rms(&module(name), architecture.head_dim);
        Layer {
            attention_norm: NormSpec::rms(&module("input_layernorm"), hidden),
            qkv: linear("self_attn.q_proj", hidden, queries, self.qkv_bias)
                .beside(linear("self_attn.k_proj", hidden, keys, self.qkv_bias))
                .beside(linear("self_attn.v_proj", hidden, keys, self.qkv_bias)),
            head_norms: self.head_norms.then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(head_norm)),
            attention_out: linear("self_attn.o_proj", queries, hidden, self.attention_out_bias),
            mlp_norm: NormSpec::rms(&module("post_attention_layernorm"), hidden),
            mlp_in: linear("mlp.gate_proj", hidden, mlp, self.mlp_bias),
            mlp_gated: Some(linear("mlp.up_proj", hidden, mlp, self.mlp_bias)),
            mlp_out: linear("mlp.down_proj", mlp, hidden, self.mlp_bias),
            post_norms: None,
        }
    }
}

pub fn layer_module(index: usize, name: &str) -> String {
    format!("model.layers.{index}.{name}")
}

/// The relatives' `sliding_window`: `null` turns it off, but leaving it out doesn't.
pub fn sliding_window(config: &Config) -> Result<Option<usize>, ModelError> {
    (!config.is_null("sliding_window")).then(|| config.size("sliding_window", Some(4096))).transpose()
}

/// Each layer's window. The layers that slide are listed in `layer_types`, or else are those that `slides` picks.
pub fn layer_windows(
    config: &Config,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>, ModelError> {
    const KEY: &str = "layer_types";
    let layers = config.layers("num_hidden_layers")?;
    let Some(types) = config.get::<Vec<String>>(KEY)? else {
        return Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect());
    };
    if types.len() != layers {
        return Err(config.error(KEY, format!("expected {layers} entries, got {}", types.len())));
    }
    let window_of = |layer_type: &String| match layer_type.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => {
            Err(config.error(KEY, "sliding layers need `use_sliding_window` and a window"))
        }
        other => Err(config.unsupported(KEY, other, "full_attention or sliding_attention")),
    };
    types.iter().map(window_of).collect()
}

/// A positive number, unless it is absent or `null`.
pub fn optional_number(config: &Config, key: &str) -> Result<Option<f32>, ModelError> {
    config.get::<f32>(key)?.map(|_| config.number(key, None)).transpose()
}
