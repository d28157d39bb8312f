//! The memory that one version of a language model holds, and how its KV cache changes size around a reload.
//!
//! A reload needs room for two versions at once. So a new cache of the default size may begin small, and grows once
//! the old version has gone. If that is not enough, the old cache first shrinks to one context. Neither change
//! strands a request: it was checked against the context, and against the cache's size when it came.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::model::{BackendKind, Footprint};
use crate::memory::{Purpose, Reservation};
use crate::schedule::TokenLimits;
use crate::torch::{Charge, Device};

/// What requests, later loads and the executor all know of one version's memory.
pub(super) struct CacheLimits {
    /// With the cache at its full size.
    pub full: TokenLimits,
    /// It never shrinks below this.
    pub least_pages: usize,
    pub footprint: Footprint,
    /// How many models it left room for.
    pub sharers: usize,
    /// The `held_bytes` of each version that it replaces.
    pub replaced: Vec<Arc<AtomicUsize>>,
    /// What it takes from the device's budget. Zero once its executor has gone.
    pub held_bytes: Arc<AtomicUsize>,
    pub pages: AtomicUsize,
    pub asked_to_shrink: AtomicBool,
}

impl CacheLimits {
    pub fn now(&self) -> TokenLimits {
        TokenLimits { pages: self.pages.load(Relaxed), ..self.full }
    }

    pub fn cache_tokens(&self) -> usize {
        self.now().cache_tokens()
    }

    /// Whether a version that it replaces still holds memory.
    pub fn has_predecessor(&self) -> bool {
        self.replaced.iter().any(|held_bytes| held_bytes.load(Relaxed) > 0)
    }

    pub fn missing_bytes(&self) -> usize {
        (self.full.pages - self.now().pages) * self.footprint.page_bytes
    }
}

/// One version's entries in the device's books.
pub(super) struct Holding {
    pub limits: Arc<CacheLimits>,
    /// libtorch's allocator sees the portable back end's memory for itself, and its scratch only during a step.
    is_tuned: bool,
    /// Each part of the cache, after the number of pages that it reaches. Weights and scratch come first, with none.
    charges: Vec<(usize, Charge)>,
    cache: Reservation,
    _weights_and_scratch: [Reservation; 2],
}

impl Holding {
    /// With no cache yet. `None` when the budget has no room.
    pub fn new(name: &str, device: Device, kind: BackendKind, limits: Arc<CacheLimits>) -> Option<Self> {
        let Footprint { weight_bytes, scratch_bytes, .. } = limits.footprint;
        let is_tuned = matches!(kind, BackendKind::Tuned { .. });
        let reserve = |purpose, bytes| device.ledger().account(name, purpose).reserve(bytes);
        Some(Self {
            charges: vec![(0, Charge::new(if is_tuned { weight_bytes + scratch_bytes } else { 0 })?)],
            cache: reserve(Purpose::KvCache, 0),
            _weights_and_scratch: [
                reserve(Purpose::Weights, weight_bytes),
                reserve(if is_tuned { Purpose::Scratch } else { Purpose::Working }, scratch_bytes),
            ],
            is_tuned,
            limits,
        })
    }

    /// Takes the budget for a cache of `pages`, for the caller to [`Self::settle`]. False when there is no room.
    pub fn charge(&mut self, pages: usize) -> bool {
        let page_bytes = if self.is_tuned { self.limits.footprint.page_bytes } else { 0 };
        // In two parts, so that shrinking can give one back.
        for reach in [pages.min(self.limits.least_pages), pages] {
            let added = reach.saturating_sub(self.charges.last().map_or(0, |&(reached, _)| reached));
            if added > 0 {
                let Some(charge) = Charge::new(added * page_bytes) else { return false };
                self.charges.push((reach, charge));
            }
        }
        true
    }

    /// Records the cache's size, and gives back whatever was charged beyond it.
    pub fn settle(&mut self, pages: usize) {
        let Footprint { weight_bytes, scratch_bytes, page_bytes } = self.limits.footprint;
        self.charges.retain(|&(reach, _)| reach <= pages);
        self.cache.resize(pages * page_bytes);
        self.limits.pages.store(pages, Relaxed);
        let held_bytes = weight_bytes + pages * page_bytes + if self.is_tuned { scratch_bytes } else { 0 };
        self.limits.held_bytes.store(held_bytes, Relaxed);
    }

    /// The size that the cache may grow to, when no state or step has a claim on `spare_bytes`.
    pub fn pages_within(&self, spare_bytes: usize) -> usize {
        let CacheLimits { full, footprint, .. } = &*self.limits;
        let pages = self.limits.now().pages;
        if self.limits.has_predecessor() {
            return pages;
        }
        let spare_bytes = spare_bytes.saturating_sub(if self.is_tuned { 0 } else { footprint.scratch_bytes });
        // The full size was meant to leave a quarter. Models that have loaded since then still get an eighth.
        let room_pages = pages + spare_bytes / footprint.page_bytes;
        (room_pages - room_pages / 8).clamp(pages, full.pages)
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.charges.clear();
        self.limits.held_bytes.store(0, Relaxed);
    }
}
