//! Logs, traces, Prometheus metrics and the protocol's statistics.

mod families;
pub mod logging;
mod metrics;
mod statistics;
mod text;
pub mod traces;

pub use families::Share;
pub use metrics::{Metrics, ModelMetrics, RecordingMetrics, Waiting};
pub use statistics::{Statistics, Timing};
pub use text::TextMetrics;
