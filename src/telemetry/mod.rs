//! Logs, traces, Prometheus metrics and the protocol's statistics.

mod activity;
mod families;
pub mod logging;
mod metrics;
mod statistics;
mod text;
pub mod traces;
mod versions;

pub use activity::{Activity, note_batch, note_progress};
pub use families::GaugeShare;
pub use metrics::{Metrics, ModelMetrics, RecordingMetrics, WaitingGuard};
pub use statistics::{Statistics, Timing};
pub use text::TextMetrics;
