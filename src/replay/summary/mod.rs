//! Measures a replay in bounded memory, and sums it up as text, JSON or a page of plots.

mod chart;
mod distribution;
mod format;
mod measurements;
mod page;
mod plain;
mod plots;
mod results;
mod samples;
mod tally;
#[cfg(test)]
mod tests;
mod timeline;

pub use measurements::{Measurements, Mismatch};
pub use results::RunInfo;
pub use samples::{RequestOutcome, ServerSample};
