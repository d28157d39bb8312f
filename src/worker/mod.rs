//! The device's thread, the channels into and out of it, and the trait for what it runs.

mod executor;
mod handle;
mod heft;
mod intake;
mod loads;
pub mod reply;
#[cfg(test)]
mod tests;
mod thread;

pub use executor::{Context, Executor, Fatal, Launch, Outlook};
pub use handle::{Port, Settings, Trimmed, Worker};
pub use intake::{Intake, Permit};
