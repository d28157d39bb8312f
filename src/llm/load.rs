//! Loads and warms one version of a language model.

use std::path::Path;
use std::sync::Arc;

use super::model::{Backend, BackendKind, Capacity, Checkpoint, ModelError, Segment};
use super::reserved_memory::ReservedMemory;
use super::sizing::AvailableMemory;
use super::{LanguageModel, TextExecutor, TextSettings, VersionLoader};
use crate::api::units::show_size;
use crate::api::{Error, Result, invalid};
use crate::memory::Purpose;
use crate::schedule::TokenLimits;
use crate::telemetry::{Metrics, Statistics};
use crate::text::{self, Tokenizer};
use crate::torch::Device;

impl VersionLoader {
    /// Runs steps on the calling thread. The cache leaves room for `sharing_models`, which counts this one. If memory
    /// is short it calls `trim`, which must return once the device's executors have released what they can.
    pub fn load(
        &mut self,
        (name, number): (&str, u64),
        folder: &Path,
        (device, settings): (Device, TextSettings),
        sharing_models: usize,
        metrics: &Metrics,
        trim: impl FnOnce(),
    ) -> Result<(Arc<LanguageModel>, TextExecutor)> {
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

        let checkpoint = Checkpoint::open(folder).map_err(refuse)?;
        let (tokenizer, eos_ids) = (Arc::new(Tokenizer::load(folder)?), text::eos_ids(folder)?);
        let (kind, step) = (settings.backend_kind(device)?, settings.step_limits(device));
        let footprint = checkpoint.footprint(kind, step).map_err(refuse)?;
        let available = || AvailableMemory {
            free_bytes: device.memory().free_bytes(),
            state_bytes: device.ledger().total_bytes(Purpose::State),
            limit_bytes: before.limit_bytes,
            pages_are_lazy: device.is_cpu(),
            sharing_models,
        };
        let sized = self.size((settings, step), (checkpoint.context_tokens(), footprint), available, trim);
        let (limits, pages) = sized.map_err(|error| error.about(folder.display()))?;

        let memory = ReservedMemory::new(name, device, kind, limits.clone(), pages).ok_or_else(no_room)?;
        let mut backend = checkpoint.load(kind, Capacity { pages, step }).map_err(refuse)?;
        if let BackendKind::Portable(_) = kind {
            // The weights passed through blocks of libtorch's that no step will ask for.
            device.trim();
        }
        warm(&mut *backend, &limits.current(), checkpoint.context_tokens()).map_err(refuse)?;

        let model = Arc::new(LanguageModel {
            statistics: Statistics::default(),
            metrics: metrics.of_model(name),
            vocab_size: checkpoint.vocab_size(),
            name: name.to_owned(),
            context_tokens: checkpoint.context_tokens(),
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
            backend = if matches!(kind, BackendKind::Tuned { .. }) { "tuned" } else { "portable" },
            weights = show_size(footprint.weight_bytes),
            context_tokens = model.context_tokens,
            kv_tokens = model.limits.full.cache_tokens(),
            kv_cache = show_size(model.limits.full.pages * footprint.page_bytes),
            step_tokens = step.tokens,
            "loaded"
        );
        Ok((model.clone(), TextExecutor::new(model, backend, memory, metrics.of_language_model(name))))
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
