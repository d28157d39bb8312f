//! The memory that one version of a language model holds, and how its KV cache changes size around a reload.
//!
//! A reload needs room for two versions at once. So a new cache of the default size may begin small, and grows once
//! the old version has gone. If that is not enough, the old cache first shrinks to one context. Every accepted request
//! can still finish, because it fits both the context and the cache as it was when the request came.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::model::{BackendKind, Footprint};
use crate::memory::{Purpose, Reservation};
use crate::schedule::TokenLimits;
use crate::torch::{Device, HostCharge};

/// The size of one version's cache. The executor changes it, and requests and later loads read it.
pub(super) struct CacheLimits {
    /// With the cache at its full size.
    pub full: TokenLimits,
    /// It never shrinks below this.
    pub least_pages: usize,
    pub footprint: Footprint,
    /// How many models it was sized to share the device with, itself included.
    pub sharing_models: usize,
    /// The `held_bytes` of each version that it replaces.
    pub replaced: Vec<Arc<AtomicUsize>>,
    /// What it takes from the device's budget. Zero once its executor has gone.
    pub held_bytes: Arc<AtomicUsize>,
    pub pages: AtomicUsize,
    pub asked_to_shrink: AtomicBool,
}

impl CacheLimits {
    pub fn new(
        full: TokenLimits,
        least_pages: usize,
        footprint: Footprint,
        sharing_models: usize,
        replaced: Vec<Arc<AtomicUsize>>,
    ) -> Self {
        let (held_bytes, pages, asked_to_shrink) = Default::default();
        Self { full, least_pages, footprint, sharing_models, replaced, held_bytes, pages, asked_to_shrink }
    }

    pub fn current(&self) -> TokenLimits {
        TokenLimits { pages: self.pages.load(Relaxed), ..self.full }
    }

    pub fn cache_tokens(&self) -> usize {
        self.current().cache_tokens()
    }

    /// Whether a version that it replaces still holds memory.
    pub fn has_predecessor(&self) -> bool {
        self.replaced.iter().any(|held_bytes| held_bytes.load(Relaxed) > 0)
    }

    pub fn bytes_to_grow(&self) -> usize {
        (self.full.pages - self.current().pages) * self.footprint.page_bytes
    }
}

/// One version's charges against the device's budget, and its entries in the ledger.
pub(super) struct ReservedMemory {
    limits: Arc<CacheLimits>,
    /// Only the tuned back end is charged here. libtorch's allocator counts the portable one's tensors itself.
    is_tuned: bool,
    /// Each charge, with the number of pages that are paid for up to it. The first is for weights and scratch.
    charges: Vec<(usize, HostCharge)>,
    cache: Reservation,
    _weights_and_scratch: [Reservation; 2],
}

impl ReservedMemory {
    /// With a cache of `pages`. `None` when the budget has no room.
    pub fn new(
        version: (&str, u64),
        device: Device,
        kind: BackendKind,
        limits: Arc<CacheLimits>,
        pages: usize,
    ) -> Option<Self> {
        let Footprint { weight_bytes, scratch_bytes, .. } = limits.footprint;
        let is_tuned = matches!(kind, BackendKind::Tuned { .. });
        let reserve = |purpose, bytes| device.ledger().account(version, purpose).reserve(bytes);
        let mut memory = Self {
            charges: vec![(0, HostCharge::new(if is_tuned { weight_bytes + scratch_bytes } else { 0 })?)],
            cache: reserve(Purpose::KvCache, 0),
            _weights_and_scratch: [
                reserve(Purpose::Weights, weight_bytes),
                reserve(if is_tuned { Purpose::Scratch } else { Purpose::Working }, scratch_bytes),
            ],
            is_tuned,
            limits,
        };
        if !memory.charge(pages) {
            return None;
        }
        memory.set_pages(pages);
        Some(memory)
    }

    /// Takes the budget for a cache of `pages`, or returns false if there is no room. Call [`Self::set_pages`] next.
    pub fn charge(&mut self, pages: usize) -> bool {
        let page_bytes = if self.is_tuned { self.limits.footprint.page_bytes } else { 0 };
        // In two parts, so that shrinking can give one back.
        for total in [pages.min(self.limits.least_pages), pages] {
            let added = total.saturating_sub(self.charges.last().map_or(0, |&(paid, _)| paid));
            if added > 0 {
                let Some(charge) = HostCharge::new(added * page_bytes) else { return false };
                self.charges.push((total, charge));
            }
        }
        true
    }

    /// Records the cache's size, and gives back whatever was charged beyond it.
    pub fn set_pages(&mut self, pages: usize) {
        let Footprint { weight_bytes, scratch_bytes, page_bytes } = self.limits.footprint;
        self.charges.retain(|&(paid, _)| paid <= pages);
        self.cache.resize(pages * page_bytes);
        self.limits.pages.store(pages, Relaxed);
        let held_bytes = weight_bytes + pages * page_bytes + if self.is_tuned { scratch_bytes } else { 0 };
        self.limits.held_bytes.store(held_bytes, Relaxed);
    }

    /// The size that the cache may grow to, when `spare_bytes` of the device are unclaimed.
    pub fn affordable_pages(&self, spare_bytes: usize) -> usize {
        let CacheLimits { full, footprint, .. } = &*self.limits;
        let pages = self.limits.current().pages;
        if self.limits.has_predecessor() {
            return pages;
        }
        let spare_bytes = spare_bytes.saturating_sub(if self.is_tuned { 0 } else { footprint.scratch_bytes });
        // The full size left a quarter of the memory free. Other models may have loaded since, so keep an eighth free.
        let room_pages = pages + spare_bytes / footprint.page_bytes;
        (room_pages - room_pages / 8).clamp(pages, full.pages)
    }
}

impl Drop for ReservedMemory {
    fn drop(&mut self) {
        self.charges.clear();
        self.limits.held_bytes.store(0, Relaxed);
    }
}
