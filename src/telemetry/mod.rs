//! Logs, traces, Prometheus metrics and the protocol's statistics.

mod families;
pub mod logging;
mod metrics;
mod statistics;
mod text;
pub mod traces;

pub use families::GaugeShare;
pub use metrics::{Metrics, ModelMetrics, RecordingMetrics, WaitingGuard};
pub use statistics::{Statistics, Timing};
pub use text::TextMetrics;
