//! Tells the worker when a model is loading, since a warm-up's memory looks like weights but comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts beginnings and ends. Loads take turns, so it is odd during one.
#[derive(Clone, Default)]
pub struct Loads(Arc<AtomicU64>);

#[derive(Clone, Copy)]
pub(super) struct Mark(u64);

/// A load lasts until this is dropped.
pub struct Loading(Loads);

impl Loads {
    pub fn begin(&self) -> Loading {
        self.0.fetch_add(1, Ordering::SeqCst);
        Loading(self.clone())
    }

    pub(super) fn mark(&self) -> Mark {
        Mark(self.0.load(Ordering::SeqCst))
    }

    pub(super) fn any_since(&self, Mark(count): Mark) -> bool {
        count % 2 == 1 || self.mark().0 != count
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Ordering::SeqCst);
    }
}
