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
    /// The response of the batch's member at this index could not be sent.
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
    pub outputs: Vec<Rows>,
    /// By output: those that someone reads.
    pub downloads: Vec<Option<HostRows>>,
    /// With the padding.
    pub count: usize,
    /// When the program was called, and when it returned.
    pub ran: [Instant; 2],
}
