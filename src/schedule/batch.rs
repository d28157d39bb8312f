//! A batch, and the steps of requests that it is made from.

use std::ops::Range;
use std::time::Duration;

use super::RequestKey;

/// Rows may share a batch when their classes are equal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchClass {
    /// Stands for the program and the shapes.
    pub id: u64,
    pub max_batch: usize,
    pub max_wait: Duration,
}

/// The next step of one request. Its rows move in lockstep, over several batches if need be.
#[derive(Debug, Clone, Copy)]
pub struct NextStep {
    pub class: BatchClass,
    pub rows: usize,
}

/// Some of the rows of one request's [`NextStep`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BatchPart {
    pub key: RequestKey,
    pub rows: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct Batch {
    pub class: BatchClass,
    pub parts: Vec<BatchPart>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows.len()).sum()
    }

    /// Keeps the first `rows` rows and returns the rest.
    pub(super) fn split_off(&mut self, mut rows: usize) -> Self {
        let mut rest = Vec::new();
        self.parts.retain_mut(|part| {
            let cut = part.rows.start + rows.min(part.rows.len());
            if cut < part.rows.end {
                rest.push(BatchPart { key: part.key, rows: cut..part.rows.end });
            }
            part.rows.end = cut;
            rows -= part.rows.len();
            !part.rows.is_empty()
        });
        Self { class: self.class, parts: rest }
    }
}
