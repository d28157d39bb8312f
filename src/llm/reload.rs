//! Sizes the caches of a model's new versions as if the versions that they replace were already gone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::holding::CacheLimits;
use super::model::{Footprint, PAGE_TOKENS, StepLimits};
use super::sizing::Vacancy;
use super::{LanguageModel, TextSettings};
use crate::api::Result;
use crate::schedule::TokenLimits;

/// One load of a model's folder, with all its versions. The default replaces nothing.
#[derive(Default)]
pub struct Reload {
    old: Vec<Arc<CacheLimits>>,
    new: Vec<Arc<CacheLimits>>,
}

impl Reload {
    pub fn replacing<'a>(old: impl Iterator<Item = &'a LanguageModel>) -> Self {
        Self { old: old.map(|model| model.limits.clone()).collect(), new: Vec::new() }
    }

    /// The next version's limits, and the pages that it begins with. `vacancy` measures the device, and `trim`
    /// returns once its executors have released what they can.
    pub(super) fn size(
        &mut self,
        (settings, step): (TextSettings, StepLimits),
        (context_tokens, footprint): (usize, Footprint),
        vacancy: impl Fn() -> Vacancy,
        trim: impl FnOnce(),
    ) -> Result<(Arc<CacheLimits>, usize)> {
        let fit = |vacancy| settings.token_limits(step, context_tokens, footprint, vacancy);
        let (found, context_pages) = (vacancy(), context_tokens.div_ceil(PAGE_TOKENS));
        // A version that an earlier reload replaced may still be finishing its requests.
        let replaced = self.old.iter().flat_map(|old| old.replaced.iter().chain([&old.held_bytes]));
        let replaced: Vec<_> = replaced.filter(|held_bytes| held_bytes.load(Relaxed) > 0).cloned().collect();

        let (mut first, is_fixed) = (fit(found), settings.kv_tokens.is_some());
        let mut full = first.clone();
        if !is_fixed && !replaced.is_empty() {
            let freed_bytes: usize = replaced.iter().map(|held_bytes| held_bytes.load(Relaxed)).sum();
            let promised_bytes: usize = self.new.iter().map(|new| new.missing_bytes()).sum();
            let free_bytes =
                (found.free_bytes + found.state_bytes + freed_bytes).saturating_sub(promised_bytes);
            let later = fit(Vacancy { free_bytes, ..found })?;
            let pages = later.pages.max(self.former_pages(footprint, found.sharers));
            let is_short = first.as_ref().map_or(true, |first| first.pages < context_pages.min(pages));
            if is_short && self.ask_old_to_shrink() {
                trim();
                first = fit(vacancy());
            }
            full = Ok(TokenLimits { pages, ..later });
        }
        let (first, full) = (first?, full?);
        let limits = Arc::new(CacheLimits {
            least_pages: if is_fixed { full.pages } else { context_pages.min(full.pages) },
            sharers: found.sharers,
            held_bytes: Arc::default(),
            pages: 0.into(),
            asked_to_shrink: false.into(),
            full,
            footprint,
            replaced,
        });
        self.new.push(limits.clone());
        Ok((limits, first.pages.min(full.pages)))
    }

    /// What a model of the same sizes had in the same place. The memory that is free now may be less, because
    /// a step is running.
    fn former_pages(&self, footprint: Footprint, sharers: usize) -> usize {
        match (&self.old[..], &self.new[..]) {
            ([old], []) if old.footprint == footprint && old.sharers == sharers => old.full.pages,
            _ => 0,
        }
    }

    /// False when none has anything to give.
    fn ask_old_to_shrink(&self) -> bool {
        let large: Vec<_> = self.old.iter().filter(|old| old.now().pages > old.least_pages).collect();
        large.iter().for_each(|old| old.asked_to_shrink.store(true, Relaxed));
        !large.is_empty()
    }
}
