//! Sizes, loads and warms the versions of a language model.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::model::{
    Backend, BackendKind, Capacity, Checkpoint, Footprint, GpuBackend, ModelError, PAGE_TOKENS, Segment,
    StepLimits,
};
use super::reserved_memory::{CacheLimits, ReservedMemory};
use super::sizing::AvailableMemory;
use super::{LanguageModel, TextExecutor, TextSettings, is_gguf};
use crate::api::units::show_size;
use crate::api::{Error, Result, invalid};
use crate::memory::Purpose;
use crate::schedule::TokenLimits;
use crate::sys;
use crate::telemetry::{Metrics, Statistics, note_batch};
use crate::text::Tokenizer;
use crate::torch::Device;

/// One load of a model, with all its versions. The default replaces nothing.
#[derive(Default)]
pub struct VersionLoader {
    old: Vec<Arc<CacheLimits>>,
    new: Vec<Arc<CacheLimits>>,
}

impl VersionLoader {
    pub fn replacing<'a>(old: impl Iterator<Item = &'a LanguageModel>) -> Self {
        Self { old: old.map(|model| model.limits.clone()).collect(), new: Vec::new() }
    }

    /// Runs steps on the calling thread. The cache leaves room for `sharing_models`, which counts this one. If memory
    /// is short it calls `trim`, which must return once the device's executors have released what they can.
    pub fn load(
        &mut self,
        (name, number): (&str, u64),
        path: &Path,
        (device, settings): (Device, TextSettings),
        sharing_models: usize,
        metrics: &Metrics,
        trim: impl Fn(),
    ) -> Result<(Arc<LanguageModel>, TextExecutor)> {
        device.attach().map_err(|fault| Error::Internal(fault.to_string()))?;
        let before = device.memory();
        let no_room = || {
            let limit = show_size(before.limit_bytes);
            Error::Unavailable(format!("it does not fit the {limit} of --memory; raise it"))
                .about(path.display())
        };
        let refuse = |error: ModelError| match error {
            ModelError::File { .. } => invalid!("{error}"),
            _ if device.memory().refusals > before.refusals => no_room(),
            _ => invalid!("{}: {error}", path.display()),
        };

        let (mut checkpoint, tokenizer) = if is_gguf(path) {
            let (checkpoint, header) = Checkpoint::open_gguf(path).map_err(refuse)?;
            (checkpoint, Tokenizer::from_gguf(&header, path)?)
        } else {
            (Checkpoint::open(path).map_err(refuse)?, Tokenizer::load(path)?)
        };
        // Building a tokenizer leaves as much freed memory as the tokenizer takes.
        sys::trim_rust_heap();
        settings.quantization.into_iter().for_each(|quantization| checkpoint.quantize(quantization));
        let (kind, step) = (settings.backend_kind(device)?, settings.step_limits(device));
        if settings.quantization.is_some() && matches!(kind, BackendKind::Portable(_)) {
            tracing::warn!(
                model = name,
                "--quantize only loses accuracy on the portable back end, which computes in floats"
            );
        }
        let footprint = checkpoint.footprint(kind, step).map_err(refuse)?;
        if graphs_are_in_the_way(device, settings, footprint) {
            trim();
        }
        let available = || AvailableMemory {
            free_bytes: device.memory().free_bytes(),
            state_bytes: device.ledger().total_bytes(Purpose::State),
            limit_bytes: before.limit_bytes,
            pages_are_lazy: device.is_cpu(),
            sharing_models,
        };
        let sized = self.size((settings, step), (checkpoint.context_tokens(), footprint), available, trim);
        let (limits, pages) = sized.map_err(|error| error.about(path.display()))?;

        let memory =
            ReservedMemory::new((name, number), device, kind, limits.clone(), pages).ok_or_else(no_room)?;
        let capacity = Capacity { pages, step };
        let mut backend: Box<dyn Backend> = if device.is_cpu() {
            checkpoint.load(kind, capacity).map_err(refuse)?
        } else {
            let loaded =
                GpuBackend::load(&checkpoint, (device, settings.cuda_graphs), (name, number), capacity);
            Box::new(loaded.map_err(refuse)?)
        };
        if let BackendKind::Portable(_) = kind {
            // The weights passed through blocks of libtorch's that no step will ask for.
            device.trim();
        }
        warm((name, number), &mut *backend, &limits.current(), checkpoint.context_tokens())
            .map_err(refuse)?;

        let model = Arc::new(LanguageModel {
            statistics: Statistics::default(),
            metrics: metrics.of_model(name),
            vocab_size: checkpoint.vocab_size(),
            name: name.to_owned(),
            fingerprint: LanguageModel::fingerprint_of(path, &checkpoint)?,
            context_tokens: checkpoint.context_tokens(),
            grammars: Default::default(),
            number,
            tokenizer: Arc::new(tokenizer),
            device,
            settings: settings.on_backend(kind),
            limits,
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

    /// The next version's limits, and the pages that it begins with. Its cache is sized as if the versions that it
    /// replaces were already gone. `available` measures the device.
    fn size(
        &mut self,
        (settings, step): (TextSettings, StepLimits),
        (context_tokens, footprint): (usize, Footprint),
        available: impl Fn() -> AvailableMemory,
        trim: impl FnOnce(),
    ) -> Result<(Arc<CacheLimits>, usize)> {
        let fit = |available| settings.token_limits(step, context_tokens, footprint, available);
        let (found, context_pages) = (available(), context_tokens.div_ceil(PAGE_TOKENS));
        // A version that an earlier reload replaced may still be finishing its requests.
        let replaced = self.old.iter().flat_map(|old| old.replaced.iter().chain([&old.held_bytes]));
        let replaced: Vec<_> = replaced.filter(|held_bytes| held_bytes.load(Relaxed) > 0).cloned().collect();

        let (mut first, is_fixed) = (fit(found), settings.kv_tokens.is_some());
        let mut full = first.clone();
        if !is_fixed && !replaced.is_empty() {
            let freed_bytes: usize = replaced.iter().map(|held_bytes| held_bytes.load(Relaxed)).sum();
            let promised_bytes: usize = self.new.iter().map(|new| new.bytes_to_grow()).sum();
            let free_bytes =
                (found.free_bytes + found.state_bytes + freed_bytes).saturating_sub(promised_bytes);
            let later = fit(AvailableMemory { free_bytes, ..found })?;
            let pages = later.pages.max(self.former_pages(footprint, found.sharing_models));
            let is_short = first.as_ref().map_or(true, |first| first.pages < context_pages.min(pages));
            if is_short && self.ask_old_to_shrink() {
                trim();
                first = fit(available());
            }
            full = Ok(TokenLimits { pages, ..later });
        }
        let (first, full) = (first?, full?);
        let least_pages = if is_fixed { full.pages } else { context_pages.min(full.pages) };
        let limits = Arc::new(CacheLimits::new(full, least_pages, footprint, found.sharing_models, replaced));
        self.new.push(limits.clone());
        Ok((limits, first.pages.min(full.pages)))
    }

    /// The old version's full size, if the new one has the same footprint and neighbours. Measuring free memory again
    /// could give less, because a step may be running.
    fn former_pages(&self, footprint: Footprint, sharing_models: usize) -> usize {
        match (&self.old[..], &self.new[..]) {
            ([old], []) if old.footprint == footprint && old.sharing_models == sharing_models => {
                old.full.pages
            }
            _ => 0,
        }
    }

    /// False when every old cache is as small as it can be.
    fn ask_old_to_shrink(&self) -> bool {
        let large: Vec<_> = self.old.iter().filter(|old| old.current().pages > old.least_pages).collect();
        large.iter().for_each(|old| old.asked_to_shrink.store(true, Relaxed));
        !large.is_empty()
    }
}

/// The temporaries of other models' graphs count as free memory, but no tensor can use them. A cache of the default
/// size leaves a quarter of its room free, so a few of them do no harm.
fn graphs_are_in_the_way(device: Device, settings: TextSettings, footprint: Footprint) -> bool {
    let fixed_pages = settings.kv_tokens.map_or(0, |tokens| tokens.get().div_ceil(PAGE_TOKENS));
    let room_bytes =
        (device.memory().free_bytes().saturating_sub(footprint.weight_bytes + footprint.scratch_bytes))
            .saturating_sub(fixed_pages.saturating_mul(footprint.page_bytes));
    device.ledger().total_bytes(Purpose::GraphScratch) > room_bytes / 8
}

/// A prompt as long as a step, and then a step of decoding.
fn warm(
    (name, number): (&str, u64),
    backend: &mut dyn Backend,
    limits: &TokenLimits,
    context_tokens: usize,
) -> Result<(), ModelError> {
    let tokens = vec![0; limits.step_tokens.min(limits.cache_tokens()).min(context_tokens)];
    let pages: Vec<u32> = (0..).take(tokens.len().div_ceil(limits.page_tokens)).collect();
    for start in [0, tokens.len() - 1] {
        note_batch(name, number, 1, [[tokens.len() - start]]);
        backend.forward(&[Segment { tokens: &tokens[start..], start, pages: &pages, logit_rows: 1 }])?;
    }
    Ok(())
}
