//! How a request ended, on its way to the client and the metrics.

use std::sync::Arc;
use std::time::Instant;

use super::version::Version;
use crate::api::{Error, Message, Result, SequenceId};
use crate::telemetry::{ModelMetrics, Timing};
use crate::worker::reply::ReplySender;

pub struct Reply {
    pub replier: ReplySender,
    pub outcome: Result<Message>,
    pub version: Arc<Version>,
    /// Its sequence, and where that stands.
    pub sequence: Option<(SequenceId, Option<u64>)>,
    pub arrived: Instant,
    pub rows: usize,
    pub timing: Timing,
    pub streams: bool,
    /// It has succeeded so far, and fails unless its sequence is stored.
    pub needs_store: bool,
}

impl Reply {
    /// After the write that it has waited for.
    pub fn stored(self, written: Result<()>) -> Self {
        match written {
            Err(error) if self.needs_store => {
                self.fail(Error::Aborted(format!("its steps are committed, but are not stored: {error}")))
            }
            _ => self,
        }
    }

    /// Fails one that had succeeded. A stream still gets its last steps.
    pub fn fail(mut self, error: Error) -> Self {
        if let Ok(message) = self.outcome {
            if self.streams && !message.outputs.is_empty() {
                self.replier.send(Ok(Message { last: false, sequence_status: None, ..message }));
            }
            self.outcome = Err(error);
        }
        self
    }

    /// Memory and metrics are settled before the client hears, so it never sees them stale.
    pub fn send(self, metrics: &ModelMetrics, now: Instant) {
        let Self { replier, outcome, version, sequence, arrived, rows, timing, .. } = self;
        let counted = outcome.as_ref().map(|_| (rows, timing));
        metrics.count_request(&version.statistics, counted, now.saturating_duration_since(arrived));
        let outcome = outcome.map_err(|error| match sequence {
            Some((id, Some(position))) => error.about(format_args!("{id} at position {position}")),
            Some((id, None)) => error.about(id),
            None => error,
        });
        let stall_timeout = version.manifest.stall_timeout;
        drop(version);
        replier.finish(outcome, now, stall_timeout);
    }
}
