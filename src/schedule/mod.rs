//! Who steps next. No tensors, threads, channels or clock: time is an argument.
//!
//! A request passes three gates. It waits for the earlier requests of its sequence (`sequences`),
//! then for room (`room`): first rows in its model's `line`, then bytes in the device's. Last it waits for a place
//! in a batch (`queue`), where it lines up again after every step, or after a deferral if its step lacked memory.
//! `Scheduler` joins the three for one model, and `Turns` shares a device
//! among models. Language models are batched by the token instead, in `tokens`.

mod limits;
mod line;
mod queue;
mod room;
mod scheduler;
mod sequences;
#[cfg(test)]
mod simulator;
#[cfg(test)]
mod tests;
mod tokens;
mod turns;

use std::num::NonZeroU64;

pub use queue::{Batch, Class, Work};
pub use room::{Demand, Room};
pub use scheduler::{Arrival, Due, Parked, Refusal, Scheduler};
pub use tokens::{Chunk, Overdue, TokenCounts, TokenLimits, TokenScheduler, Usage};
pub use turns::{Account, Turns};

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
