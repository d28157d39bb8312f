//! What both schedulers know a request by.

use std::num::NonZeroU64;

slotmap::new_key_type! {
    /// Carries a generation, so a key that outlives its request finds nothing.
    pub struct RequestKey;
}

/// Orders priorities: smaller goes first, and no priority goes last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(u64);

impl From<Option<NonZeroU64>> for Rank {
    fn from(priority: Option<NonZeroU64>) -> Self {
        Self(priority.map_or(u64::MAX, |priority| priority.get() - 1))
    }
}
