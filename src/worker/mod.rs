//! Each device's thread, the channels into and out of it, and the trait for what it runs.

mod callers;
mod executor;
mod handle;
mod intake;
mod loads;
pub mod reply;
mod roster;
#[cfg(test)]
mod tests;
mod thread;
mod thread_policy;
mod workers;

pub use executor::{Context, Executor, Fatal, Launch, Outlook};
pub use handle::{Port, Settings, Trimmed, Worker};
pub use intake::{Intake, Permit};
pub use loads::{Loader, Loading};
pub use workers::Workers;
