//! The bounded channel by which requests reach a worker. It is the only one that the worker sleeps on.

use std::any::Any;

/// Jobs that can arrive during one step. Their bytes are bounded by the `QueueBudget`.
pub(super) const INBOX_JOBS: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ExecutorId(pub u64);

/// A job for any kind of executor.
pub(super) type AnyJob = Box<dyn Any + Send>;

pub(super) enum InboxItem {
    Job(ExecutorId, AnyJob),
    /// There is a command, or the memory that a load holds has changed.
    Wake,
}
