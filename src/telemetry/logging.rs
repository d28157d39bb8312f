//! Where `tracing` goes: standard error, as text or as one JSON object a line.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

/// `level` is for stepserve itself. `RUST_LOG`, when set, replaces it and can reach the libraries too.
pub fn start(json: bool, level: LevelFilter) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("{},stepserve={level}", level.min(LevelFilter::WARN))));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr).with_target(false);
    if json {
        logger.json().flatten_event(true).with_span_list(false).init();
    } else {
        logger.with_ansi(stderr().is_terminal()).init();
    }
}
