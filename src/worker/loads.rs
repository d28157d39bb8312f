//! How a load and a worker share a device: the load's memory may come back, and what it keeps must leave the running
//! rollouts room to finish.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_channel::Sender;

use super::inbox::InboxItem;
use crate::torch::Device;

pub struct Loads {
    /// How often a load has begun or ended. Loads take turns, so it is odd during one.
    count: AtomicU64,
    claimed_bytes: AtomicUsize,
    /// What models held when the worker last measured its room.
    known_bytes: AtomicUsize,
    /// How much more they may hold, as of the worker's last turn.
    loadable_bytes: AtomicUsize,
}

impl Default for Loads {
    fn default() -> Self {
        let (count, claimed_bytes, known_bytes) = Default::default();
        Self { count, claimed_bytes, known_bytes, loadable_bytes: usize::MAX.into() }
    }
}

/// A moment, for asking later whether any load has run since.
#[derive(Clone, Copy)]
pub(super) struct LoadEpoch(u64);

impl Loads {
    pub(super) fn loader(self: &Arc<Self>, device: Device, inbox: Sender<InboxItem>) -> Loader {
        Loader { loads: self.clone(), device, inbox }
    }

    pub(super) fn epoch(&self) -> LoadEpoch {
        LoadEpoch(self.count.load(SeqCst))
    }

    pub(super) fn any_since(&self, LoadEpoch(count): LoadEpoch) -> bool {
        count % 2 == 1 || self.epoch().0 != count
    }

    pub(super) fn claimed_bytes(&self) -> usize {
        self.claimed_bytes.load(SeqCst)
    }

    pub(super) fn set_known_bytes(&self, bytes: usize) {
        self.known_bytes.store(bytes, SeqCst);
    }

    pub(super) fn set_loadable_bytes(&self, bytes: usize) {
        self.loadable_bytes.store(bytes, SeqCst);
    }
}

/// One model's attempts to load on one device. Its claim lasts until it is dropped.
pub struct Loader {
    loads: Arc<Loads>,
    device: Device,
    inbox: Sender<InboxItem>,
}

/// An attempt lasts until this is dropped.
pub struct Loading<'a>(&'a Loader);

impl Loader {
    pub fn device(&self) -> Device {
        self.device
    }

    pub fn begin(&self) -> Loading<'_> {
        self.loads.count.fetch_add(1, SeqCst);
        Loading(self)
    }

    /// Keeps new state out of the bytes that this attempt holds, even once it has let go of them.
    pub fn claim(&self) {
        let bytes = self.device.ledger().loaded_bytes().saturating_sub(self.loads.known_bytes.load(SeqCst));
        self.loads.claimed_bytes.store(bytes, SeqCst);
    }

    /// Whether every running rollout can finish without the claimed bytes, given that the load frees `freed_bytes`.
    pub fn has_room(&self, freed_bytes: usize) -> bool {
        // An idle worker would not notice memory that has been freed.
        self.wake();
        self.loads.claimed_bytes().saturating_sub(freed_bytes) <= self.loads.loadable_bytes.load(SeqCst)
    }

    fn wake(&self) {
        // A worker with a full inbox is awake.
        _ = self.inbox.try_send(InboxItem::Wake);
    }
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.0.loads.count.fetch_add(1, SeqCst);
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.loads.claimed_bytes.store(0, SeqCst);
        // Requests may be waiting for those bytes.
        self.wake();
    }
}
