//! One version of a language model: loaded, warmed, and from then on never changed but for its cache's size.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::TextSettings;
use super::model::Checkpoint;
use super::reserved_memory::CacheLimits;
use crate::api::{Fingerprint, Result, invalid};
use crate::telemetry::{ModelMetrics, Statistics};
use crate::text::{GrammarCompiler, TOOL_TEMPLATE_FILE, Tokenizer};
use crate::torch::Device;

/// With the weights, these decide a model's answers.
const CONFIG_FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE_FILE,
];

/// All of a model but its weights and cache, which its executor owns.
pub struct LanguageModel {
    pub number: u64,
    pub fingerprint: String,
    pub statistics: Statistics,
    pub metrics: Arc<ModelMetrics>,
    pub tokenizer: Arc<Tokenizer>,
    pub vocab_size: usize,
    pub name: String,
    pub device: Device,
    /// Built for the first request that has a constraint.
    pub(super) grammars: OnceLock<Result<GrammarCompiler>>,
    pub(super) settings: TextSettings,
    pub(super) limits: Arc<CacheLimits>,
    pub context_tokens: usize,
}

/// Other tools write a `config.json` too, but only transformers' has the key `model_type`.
pub fn is_language_model(folder: &Path) -> bool {
    fs::read_to_string(folder.join("config.json")).is_ok_and(|config| config.contains("\"model_type\""))
}

pub fn has_gguf_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// True even if there is no such file, so that its load says so.
pub fn is_gguf(path: &Path) -> bool {
    has_gguf_extension(path) && !path.is_dir()
}

impl LanguageModel {
    /// A GGUF file has no files inside it. Its checkpoint's fingerprint covers its header.
    pub(super) fn fingerprint_of(path: &Path, checkpoint: &Checkpoint) -> Result<String> {
        let mut fingerprint = Fingerprint::default();
        let configs = CONFIG_FILES.map(|name| path.join(name));
        configs.iter().filter(|path| path.is_file()).try_for_each(|path| fingerprint.add_file(path))?;
        fingerprint.add(checkpoint.fingerprint().as_bytes());
        Ok(fingerprint.finish())
    }

    /// Refuses an architecture or option that isn't supported, before its weights are downloaded.
    pub fn check_config(folder: &Path) -> Result<()> {
        Checkpoint::check_config(folder).map_err(|error| invalid!("{error}"))
    }

    /// What it holds of the device's budget.
    pub fn loaded_bytes(&self) -> usize {
        self.limits.held_bytes.load(Relaxed)
    }
}
