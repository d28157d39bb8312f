//! Batch sizes learned from running out of memory: halved at once, and raised slowly.

use std::collections::BTreeMap;

use super::BatchClass;

/// Full batches that must succeed before a lowered limit rises. Each failed try wastes a step.
pub(super) const RAISE_AFTER_BATCHES: u32 = 16;

/// Clients choose the shapes, so only so many are remembered. A forgotten limit is learned again.
const MAX_REMEMBERED: usize = 1024;

#[derive(Default)]
pub(super) struct BatchLimits {
    lowered: BTreeMap<BatchClass, Lowered>,
}

struct Lowered {
    rows: usize,
    successes: u32,
}

impl BatchLimits {
    pub fn of(&self, class: &BatchClass) -> usize {
        self.lowered.get(class).map_or(class.max_batch, |lowered| lowered.rows)
    }

    pub fn ran_out(&mut self, class: BatchClass, rows: usize) {
        if self.lowered.len() >= MAX_REMEMBERED {
            self.lowered.pop_first();
        }
        self.lowered.insert(class, Lowered { rows: (rows / 2).max(1), successes: 0 });
    }

    pub fn succeeded(&mut self, class: &BatchClass, rows: usize) {
        let Some(lowered) = self.lowered.get_mut(class).filter(|lowered| rows >= lowered.rows) else {
            return;
        };
        lowered.successes += 1;
        if lowered.successes >= RAISE_AFTER_BATCHES {
            *lowered = Lowered { rows: lowered.rows + lowered.rows.div_ceil(8), successes: 0 };
            if lowered.rows >= class.max_batch {
                self.lowered.remove(class);
            }
        }
    }
}
