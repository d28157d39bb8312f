//! What comes of giving a batch to the device: results that can be committed, or a failure.

use std::sync::Arc;
use std::time::Instant;

use crate::api::Error;
use crate::torch::{Fault, HostRows, RowGroup, Rows};

pub enum StepFailure {
    Raised(Fault),
    /// The program's results disagree with this line of the manifest.
    Mismatch {
        line: usize,
        problem: String,
    },
    OutOfMemory {
        shortfall_bytes: usize,
    },
    /// The request at this index of the batch cannot have the step: its response could not be sent, or a guard failed.
    Refused {
        member: usize,
        error: Error,
    },
    /// The device is poisoned.
    Broken(Fault),
}

impl From<Fault> for StepFailure {
    fn from(fault: Fault) -> Self {
        Self::Raised(fault)
    }
}

/// New values of one input, for every row of the batch.
pub struct StateUpdate {
    pub input: usize,
    pub group: Arc<RowGroup>,
    /// The program made them. Otherwise they are what the step was given.
    pub is_fed: bool,
    /// What to check against the input's `range`.
    pub range_samples: Option<HostRows>,
}

/// All that a commit needs, already allocated or queued.
pub struct StepResults {
    pub updates: Vec<StateUpdate>,
    /// The program's, and then a check of each that must be finite.
    pub outputs: Vec<Rows>,
    /// Those of them that someone reads.
    pub downloads: Vec<Option<HostRows>>,
    /// With the padding.
    pub count: usize,
    /// When the program was called, and when it returned.
    pub ran: [Instant; 2],
}

impl StepResults {
    /// Whether the step has ended the row at this index of the batch. `done` is the output that says so.
    pub fn is_done(&self, done: Option<usize>, index: usize) -> bool {
        let flags = done.and_then(|done| self.downloads.get(done)?.as_ref());
        flags.is_some_and(|flags| flags.row(index).iter().any(|&flag| flag != 0))
    }
}
