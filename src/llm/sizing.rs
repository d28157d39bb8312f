//! Which back end a language model gets, how large its steps are, and how much of `--memory` its cache takes.

use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::Duration;

use super::model::{BackendKind, Footprint, PAGE_TOKENS, StepLimits};
use crate::api::units::show_size;
use crate::api::{Error, Result, invalid};
use crate::kernels::Quantization;
use crate::schedule::TokenLimits;
use crate::torch::Device;

/// Larger steps gain a CPU only a few percent, and lengthen the pause that a prompt causes in a stream.
const CPU_STEP_TOKENS: usize = 256;
const GPU_STEP_TOKENS: usize = 2048;
const MAX_STEP_ROWS: usize = 256;
/// By default the cache is no larger than this many full contexts.
const MAX_CONTEXTS: usize = 32;
/// In a cache of the default size, cached prefixes may always keep this many tokens resident.
const IDLE_TOKENS: usize = 8192;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendChoice {
    Auto,
    Tuned,
    Portable,
}

impl FromStr for BackendChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "tuned" => Ok(Self::Tuned),
            "portable" => Ok(Self::Portable),
            _ => Err("expected auto, tuned or portable"),
        }
    }
}

/// What the flags say about every language model of a server.
#[derive(Debug, Clone, Copy)]
pub struct TextSettings {
    pub backend: BackendChoice,
    pub quantization: Option<Quantization>,
    pub step_tokens: Option<usize>,
    pub kv_tokens: Option<NonZeroUsize>,
    pub speculate: bool,
    pub cuda_graphs: bool,
    pub stall_timeout: Duration,
    pub max_message_bytes: usize,
}

/// The memory that a model finds when it loads.
#[derive(Debug, Clone, Copy)]
pub(super) struct AvailableMemory {
    pub free_bytes: usize,
    /// Held by sequences, which will end.
    pub state_bytes: usize,
    pub limit_bytes: usize,
    /// How many models will want some of the free bytes: this one, those yet to load, and step models.
    pub sharing_models: usize,
    /// As on a CPU: a page costs nothing until it is first used.
    pub pages_are_lazy: bool,
}

impl TextSettings {
    pub(super) fn backend_kind(&self, device: Device) -> Result<BackendKind> {
        match (self.backend, BackendKind::best(device.to_tch(), device.threads())) {
            (BackendChoice::Portable, _) => Ok(BackendKind::Portable(device.to_tch())),
            (BackendChoice::Tuned, BackendKind::Portable(_)) => {
                Err(invalid!("--backend tuned needs --device cpu, and a CPU with AVX2, FMA and F16C"))
            }
            (_, best) => Ok(best),
        }
    }

    /// Guesses would change the text on a back end whose logits depend on how a sequence is split into steps.
    pub(super) fn on_backend(self, kind: BackendKind) -> Self {
        Self { speculate: self.speculate && matches!(kind, BackendKind::Tuned { .. }), ..self }
    }

    pub(super) fn step_limits(&self, device: Device) -> StepLimits {
        let default = if device.is_cpu() { CPU_STEP_TOKENS } else { GPU_STEP_TOKENS };
        let tokens = self.step_tokens.unwrap_or(default);
        // However many sequences decode, prompts get half of a step.
        StepLimits { tokens, logit_rows: tokens.div_ceil(2).min(MAX_STEP_ROWS) }
    }

    pub(super) fn token_limits(
        &self,
        step: StepLimits,
        context_tokens: usize,
        Footprint { weight_bytes, scratch_bytes, page_bytes }: Footprint,
        AvailableMemory { free_bytes, limit_bytes, sharing_models, pages_are_lazy, .. }: AvailableMemory,
    ) -> Result<TokenLimits> {
        let pages_in = |bytes: usize| bytes.saturating_sub(weight_bytes + scratch_bytes) / page_bytes;
        let (room_pages, context_pages) = (pages_in(free_bytes), context_tokens.div_ceil(PAGE_TOKENS));
        let pages = match self.kv_tokens {
            Some(tokens) => tokens.get().div_ceil(PAGE_TOKENS),
            None => {
                let share = (room_pages * 3 / 4 / sharing_models).min(MAX_CONTEXTS * context_pages);
                share.max(context_pages.min(room_pages / 2)).max(1)
            }
        };
        if pages > room_pages {
            let message = format!(
                "it needs {} for weights, {} for a step and {} for a KV cache of {} tokens, \
                 and --memory has {} free; raise --memory, or lower --kv-tokens or --step-tokens",
                show_size(weight_bytes),
                show_size(scratch_bytes),
                show_size(pages.saturating_mul(page_bytes)),
                pages.saturating_mul(PAGE_TOKENS),
                show_size(free_bytes),
            );
            let fits_alone = pages <= pages_in(limit_bytes);
            return Err(if fits_alone { Error::Unavailable(message) } else { Error::TooLarge(message) });
        }
        Ok(TokenLimits {
            step_tokens: step.tokens,
            step_rows: step.logit_rows,
            page_tokens: PAGE_TOKENS,
            pages,
            idle_pages: if pages_are_lazy && self.kv_tokens.is_none() {
                IDLE_TOKENS / PAGE_TOKENS
            } else {
                pages
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a model of 1,000 bytes with a context of 10 pages, each of one byte. Others hold 100 bytes.
    fn pages(kv_tokens: usize, free_bytes: usize, sharing_models: usize) -> Result<usize> {
        let settings = TextSettings {
            backend: BackendChoice::Auto,
            quantization: None,
            step_tokens: None,
            kv_tokens: NonZeroUsize::new(kv_tokens),
            speculate: false,
            cuda_graphs: false,
            stall_timeout: Duration::ZERO,
            max_message_bytes: 0,
        };
        let footprint = Footprint { weight_bytes: 900, scratch_bytes: 100, page_bytes: 1 };
        let (step, limit_bytes) = (settings.step_limits(Device::PLAIN_CPU), free_bytes + 100);
        let available =
            AvailableMemory { free_bytes, state_bytes: 0, limit_bytes, sharing_models, pages_are_lazy: true };
        settings.token_limits(step, 10 * PAGE_TOKENS, footprint, available).map(|limits| limits.pages)
    }

    #[test]
    fn the_default_cache_is_a_share_between_one_context_and_many() {
        assert_eq!(pages(0, 1200, 1), Ok(150));
        assert_eq!(pages(0, 1200, 3), Ok(50));
        assert_eq!(pages(0, 1200, 100), Ok(10));
        assert_eq!(pages(0, 1 << 30, 1), Ok(10 * MAX_CONTEXTS));
    }

    #[test]
    fn a_cache_that_does_not_fit_is_refused_and_never_shrunk() {
        assert_eq!(pages(200 * PAGE_TOKENS, 1200, 5), Ok(200));
        for refused in [pages(200 * PAGE_TOKENS + 1, 1200, 1), pages(usize::MAX, 1200, 1), pages(0, 999, 1)] {
            assert!(refused.unwrap_err().to_string().contains("raise --memory"));
        }
    }

    #[test]
    fn a_refusal_is_final_only_if_the_model_would_not_fit_alone() {
        assert!(matches!(pages(300 * PAGE_TOKENS, 1200, 1), Err(Error::Unavailable(_))));
        assert!(matches!(pages(301 * PAGE_TOKENS, 1200, 1), Err(Error::TooLarge(_))));
    }
}
