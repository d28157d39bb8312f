//! Where `tracing` goes: standard error, as text or as one JSON object a line, and a collector of traces.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

use super::activity::describe_crash;
use super::traces::{Exporter, REQUEST_SPAN};
use crate::api::Result;
use crate::sys;

/// The target of the lines of `--access-log`, which no level hides.
pub const ACCESS: &str = "stepserve::access";

/// `level` is for stepserve itself. `RUST_LOG`, when set, replaces it and can reach the libraries too.
pub fn start(json: bool, level: LevelFilter) -> Result<Option<Exporter>> {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("{},stepserve={level}", level.min(LevelFilter::WARN))))
        .add_directive(format!("{ACCESS}=info").parse().expect("it is a directive"));
    let log = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let log = if json {
        log.json().flatten_event(true).with_span_list(false).boxed()
    } else {
        log.with_ansi(stderr().is_terminal()).boxed()
    };
    let exporter = Exporter::from_environment();
    let traces = exporter.iter().flatten().next().map(|exporter| {
        let layer = tracing_opentelemetry::layer().with_tracer(exporter.tracer());
        let requests =
            filter_fn(|site| site.name() == REQUEST_SPAN && site.target().starts_with("stepserve"));
        layer.with_location(false).with_threads(false).with_tracked_inactivity(false).with_filter(requests)
    });
    tracing_subscriber::registry().with(log.with_filter(filter)).with(traces).init();
    sys::report_crashes(move |signal, line| _ = describe_crash(json, signal, line));
    exporter
}
