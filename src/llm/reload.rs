//! Sizes the caches of a model's new versions as if the versions that they replace were already gone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::model::{Footprint, PAGE_TOKENS, StepLimits};
use super::reserved_memory::CacheLimits;
use super::sizing::AvailableMemory;
use super::{LanguageModel, TextSettings};
use crate::api::Result;
use crate::schedule::TokenLimits;

/// One load of a model's folder, with all its versions. The default replaces nothing.
#[derive(Default)]
pub struct VersionLoader {
    old: Vec<Arc<CacheLimits>>,
    new: Vec<Arc<CacheLimits>>,
}

impl VersionLoader {
    pub fn replacing<'a>(old: impl Iterator<Item = &'a LanguageModel>) -> Self {
        Self { old: old.map(|model| model.limits.clone()).collect(), new: Vec::new() }
    }

    /// The next version's limits, and the pages that it begins with. `available` measures the device, and `trim`
    /// returns once its executors have released what they can.
    pub(super) fn size(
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
