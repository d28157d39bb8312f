//! Each family turns its `config.json` into an architecture and the names of its weights.

mod gemma2;
mod gemma3;
mod gpt2;
mod granite;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod smollm3;

use std::path::Path;

use super::ModelError;
use super::architecture::Architecture;
use super::config::Config;
use super::weights::WeightLayout;

pub type ModelSpec = (Architecture, WeightLayout);

struct Family {
    model_type: &'static str,
    /// The transformers class that generates text.
    class: &'static str,
    describe: fn(&Config) -> Result<ModelSpec, ModelError>,
}

const FAMILIES: [Family; 10] = [
    Family { model_type: "gemma2", class: "Gemma2ForCausalLM", describe: gemma2::describe },
    Family { model_type: "gemma3_text", class: "Gemma3ForCausalLM", describe: gemma3::describe },
    Family { model_type: "gpt2", class: "GPT2LMHeadModel", describe: gpt2::describe },
    Family { model_type: "granite", class: "GraniteForCausalLM", describe: granite::describe },
    Family { model_type: "llama", class: "LlamaForCausalLM", describe: llama::describe },
    Family { model_type: "mistral", class: "MistralForCausalLM", describe: mistral::describe },
    Family { model_type: "phi3", class: "Phi3ForCausalLM", describe: phi3::describe },
    Family { model_type: "qwen2", class: "Qwen2ForCausalLM", describe: qwen::describe_qwen2 },
    Family { model_type: "qwen3", class: "Qwen3ForCausalLM", describe: qwen::describe_qwen3 },
    Family { model_type: "smollm3", class: "SmolLM3ForCausalLM", describe: smollm3::describe },
];

pub fn describe(folder: &Path) -> Result<ModelSpec, ModelError> {
    describe_config(&Config::read(&folder.join("config.json"))?)
}

pub fn describe_config(config: &Config) -> Result<ModelSpec, ModelError> {
    let model_type: String = config.require("model_type", config.get("model_type")?)?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        return Err(config.unsupported("model_type", model_type, FAMILIES.map(|f| f.model_type).join(", ")));
    };
    // Early Llama conversions spell their class `LLaMAForCausalLM`.
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    if !classes.is_empty() && !classes.iter().any(|class| class.eq_ignore_ascii_case(family.class)) {
        return Err(config.unsupported("architectures", classes.join(", "), family.class));
    }
    if let Some(key) = config.keys().find(|key| ["quantization_config", "quantization"].contains(key)) {
        return Err(config.error(
            key,
            "this kind of quantisation is not supported; use a GGUF file, or an f32, f16 or bf16 checkpoint",
        ));
    }
    config.only("is_causal", true)?;
    (family.describe)(config)
}
