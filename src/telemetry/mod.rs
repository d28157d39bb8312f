//! Logs, traces, Prometheus metrics and the protocol's statistics.

pub mod logging;
mod metrics;
mod statistics;
mod text;
pub mod traces;

pub use metrics::{Metrics, ModelMetrics, RecordingMetrics, Share, Waiting};
pub use statistics::{Statistics, Tally, Timing};
pub use text::TextMetrics;
