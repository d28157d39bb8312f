//! One version of a language model: loaded, warmed, and from then on never changed.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::model::{Backend, Capacity, Engine, Model, ModelError, Segment};
use super::sizing::Vacancy;
use super::{TextExecutor, TextSettings};
use crate::api::units::show_size;
use crate::api::{Error, Result, invalid};
use crate::schedule::TokenLimits;
use crate::telemetry::{Metrics, ModelMetrics, Statistics};
use crate::text::{self, Tokenizer};
use crate::torch::{Charge, Device};

/// All of a model but its weights and cache, which its executor owns.
pub struct LanguageModel {
    pub number: u64,
    pub statistics: Statistics,
    pub metrics: Arc<ModelMetrics>,
    pub tokenizer: Arc<Tokenizer>,
    pub vocab_size: usize,
    pub(super) name: String,
    pub(super) device: Device,
    pub(super) settings: TextSettings,
    pub(super) limits: TokenLimits,
    pub(super) context_tokens: usize,
    pub(super) eos_ids: Vec<u32>,
}

/// Other tools leave a `config.json` about too, but only transformers' has this key.
pub fn is_language_model(folder: &Path) -> bool {
    fs::read_to_string(folder.join("config.json")).is_ok_and(|config| config.contains("\"model_type\""))
}

impl LanguageModel {
    /// Refuses an architecture or option that isn't supported, before its weights are downloaded.
    pub fn check_config(folder: &Path) -> Result<()> {
        Model::check_config(folder).map_err(|error| invalid!("{error}"))
    }

    /// Runs steps on the calling thread. Its cache leaves room for `sharers` models, itself among them.
    pub fn load(
        (name, number): (&str, u64),
        folder: &Path,
        device: Device,
        settings: TextSettings,
        sharers: usize,
        metrics: &Metrics,
    ) -> Result<(Arc<Self>, TextExecutor)> {
        device.attach().map_err(|fault| Error::Internal(fault.to_string()))?;
        let before = device.memory();
        let no_room = || {
            let limit = show_size(before.limit_bytes);
            Error::Unavailable(format!("it does not fit the {limit} of --memory; raise it"))
                .about(folder.display())
        };
        let refuse = |error: ModelError| match error {
            ModelError::File { .. } => invalid!("{error}"),
            _ if device.memory().refusals > before.refusals => no_room(),
            _ => invalid!("{}: {error}", folder.display()),
        };

        let source = Model::open(folder).map_err(refuse)?;
        let (tokenizer, eos_ids) = (Arc::new(Tokenizer::load(folder)?), text::eos_ids(folder)?);
        let (engine, step) = (settings.engine(device)?, settings.step_limits(device));
        let footprint = source.footprint(engine, step).map_err(refuse)?;
        let free_bytes = before.free_bytes();
        let vacancy = Vacancy { free_bytes, limit_bytes: before.limit_bytes, sharers, lazy: device.is_cpu() };
        let limits = settings.token_limits(step, source.context_tokens(), footprint, vacancy);
        let limits = limits.map_err(|error| error.about(folder.display()))?;

        let cache_bytes = limits.pages * footprint.page_bytes;
        // libtorch's allocator sees the portable engine's memory for itself.
        let (backend_name, unseen_bytes) = match engine {
            Engine::Tuned { .. } => ("tuned", footprint.weight_bytes + footprint.scratch_bytes + cache_bytes),
            Engine::Portable(_) => ("portable", 0),
        };
        let charge = Charge::new(unseen_bytes).ok_or_else(no_room)?;
        let mut backend = source.load(engine, Capacity { pages: limits.pages, step }).map_err(refuse)?;
        if let Engine::Portable(_) = engine {
            // The weights passed through blocks of libtorch's that no step will ask for.
            device.trim();
        }
        warm(&mut *backend, &limits, source.context_tokens()).map_err(refuse)?;

        let model = Arc::new(Self {
            statistics: Statistics::default(),
            metrics: metrics.of_model(name),
            vocab_size: source.vocab_size(),
            name: name.to_owned(),
            context_tokens: source.context_tokens(),
            number,
            tokenizer,
            device,
            settings,
            limits,
            eos_ids,
        });
        tracing::info!(
            model = name,
            version = number,
            backend = backend_name,
            weights = show_size(footprint.weight_bytes),
            context_tokens = model.context_tokens,
            kv_tokens = limits.cache_tokens(),
            kv_cache = show_size(cache_bytes),
            step_tokens = limits.step_tokens,
            "loaded"
        );
        Ok((model.clone(), TextExecutor::new(model, backend, charge, metrics.of_language_model(name))))
    }

    /// Counts a request that failed after `total`, on the worker or on its way there.
    pub fn count_failure(&self, error: &Error, total: Duration) {
        self.statistics.failed(total);
        self.metrics.failed(error);
    }
}

/// A prompt as long as a step, and then a step of decoding.
fn warm(backend: &mut dyn Backend, limits: &TokenLimits, context_tokens: usize) -> Result<(), ModelError> {
    let tokens = vec![0; limits.step_tokens.min(limits.cache_tokens()).min(context_tokens)];
    let pages: Vec<u32> = (0..).take(tokens.len().div_ceil(limits.page_tokens)).collect();
    for start in [0, tokens.len() - 1] {
        backend.forward(&[Segment { tokens: &tokens[start..], start, pages: &pages, wants_logits: true }])?;
    }
    Ok(())
}
