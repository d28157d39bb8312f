//! Each device's thread, the channels into and out of it, and the trait for what it runs.

mod accepted;
mod active_set;
mod command;
mod executor;
mod handle;
mod inbox;
mod loads;
mod queue_budget;
pub mod reply;
#[cfg(test)]
pub mod simulation;
mod status;
#[cfg(test)]
mod tests;
mod thread_policy;
mod wakeup;
mod worker_loop;
mod workers;

pub use command::Trimmed;
pub use executor::{Context, Executor, ExecutorStatus, Fatal, Launch};
pub use handle::{ExecutorHandle, Worker};
pub use loads::{Loader, Loading};
pub use queue_budget::{Lease, Permit, QueueBudget};
pub use wakeup::Wakeup;
pub use worker_loop::WorkerSettings;
#[cfg(test)]
pub use worker_loop::{Turn, WorkerLoop};
pub use workers::Workers;
