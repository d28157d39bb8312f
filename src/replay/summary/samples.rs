//! What a replay observes: the outcome of each request, and readings of the server.

use std::time::Duration;

/// One finished request. Times count from the start of the replay.
#[derive(Debug, Clone, Default)]
pub struct RequestOutcome {
    pub scheduled: Duration,
    pub sent: Duration,
    /// When its first step arrived.
    pub first: Option<Duration>,
    pub ended: Duration,
    pub steps: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The error message. Messages that differ only in their numbers are counted together.
    pub failure: Option<String>,
    /// If it mismatched. Infinite unless only numbers differ.
    pub largest_difference: Option<f64>,
}

impl RequestOutcome {
    pub fn is_fault(&self) -> bool {
        self.failure.is_some() || self.largest_difference.is_some()
    }
}

/// A reading of the server. `steps` (batches run) and `rows` (in those batches) are running totals.
#[derive(Debug, Clone, Copy, Default)]
pub struct ServerSample {
    pub steps: u64,
    pub rows: u64,
    pub active_bytes: u64,
    pub reserved_bytes: u64,
}

impl ServerSample {
    pub(super) fn batch_size(self) -> Option<f64> {
        (self.steps > 0).then(|| self.rows as f64 / self.steps as f64)
    }
}
