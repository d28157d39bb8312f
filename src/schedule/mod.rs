//! Who steps next. No tensors, threads, channels or clock: time is an argument.
//!
//! A request waits for three things in turn:
//! 1. the earlier requests of its sequence (`sequences`);
//! 2. rows within its model's limit, and then bytes within the device's (`budget`), each on a `wait_list`;
//! 3. a place in a batch (`queue`), for which it queues again after every step.
//!
//! `Scheduler` does this for one model, and `FairShare` divides a device among models. Language models are batched
//! by the token instead, in `tokens`.

mod batch;
mod budget;
mod fair_share;
mod limits;
mod queue;
mod request;
mod scheduler;
mod sequences;
#[cfg(test)]
mod tests;
mod tokens;
mod wait_list;

pub use batch::{Batch, BatchClass, BatchPart, NextStep};
#[cfg(test)]
pub use budget::Recount;
pub use budget::{Demand, Refusal, Room, StateBudget};
pub use fair_share::{DeviceTime, FairShare};
pub use request::{Rank, RequestKey};
pub use scheduler::{Action, Arrival, IdleState, Scheduler};
pub use tokens::{AnswerKey, CacheUsage, Chunk, Overdue, TokenCounts, TokenLimits, TokenScheduler};
