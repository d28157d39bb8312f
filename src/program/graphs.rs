//! Which of a version's steps on a GPU are captured as CUDA graphs, and when.

use std::collections::HashMap;

use super::captured::{Captured, Uncapturable};
use super::members::{Members, Values};
use super::step::{Failure, Results};
use super::version::{Site, Version};
use crate::api::Shape;
use crate::api::units::show_size;
use crate::memory::{Account, Purpose};
use crate::torch::between_captures;

const MOST_GRAPHS: usize = 32;
/// Clients choose the shapes, so only so many are remembered.
const MOST_SHAPES: usize = 1024;
/// One version's graphs may hold this share of the device's budget.
const BUDGET_DIVISOR: usize = 8;
/// Past this size a spare row costs more than a graph of its own.
const LARGEST_PADDED_ROW_BYTES: usize = 256 << 10;
/// After the graphs have had to make room, steps that run uncaptured before any is captured again.
const STEPS_BEFORE_RECAPTURE: u32 = 1024;

#[derive(PartialEq, Eq, Hash)]
struct Key {
    count: usize,
    shapes: Vec<Shape>,
    /// By input: it is one that is fed back, but every row's request has sent a value in its place.
    sent: Vec<bool>,
}

enum Entry {
    /// A capture costs several steps, so it waits for a second batch like the first.
    SeenOnce,
    Captured(Box<Captured>),
    Uncaptured,
}

pub struct Graphs {
    is_on: bool,
    entries: HashMap<Key, Entry>,
    account: Account,
    steps_to_skip: u32,
}

impl Graphs {
    pub fn new(site: Site, model: &str) -> Self {
        Self {
            is_on: site.cuda_graphs && !site.device.is_cpu(),
            entries: HashMap::new(),
            account: site.device.ledger().account(model, Purpose::Graphs),
            steps_to_skip: 0,
        }
    }

    /// `None` when the step is to run uncaptured. `queued_steps` were launched since the last wait for the device.
    pub fn launch(
        &mut self,
        members: &Members<'_>,
        values: &[Values<'_>],
        queued_steps: usize,
    ) -> Result<Option<Results>, Failure> {
        if !self.is_on || self.steps_to_skip > 0 {
            self.steps_to_skip = self.steps_to_skip.saturating_sub(1);
            return Ok(None);
        }
        let row_bytes = values.iter().map(Values::row_bytes).sum();
        let count = padded_rows(members.version, members.count(), row_bytes);
        let inputs = members.version.manifest.step.inputs.iter().zip(values);
        let sent = inputs.map(|(input, values)| input.feed.is_some() && values.is_on_host()).collect();
        let key = Key { count, sent, shapes: values.iter().map(|values| values.shape().into()).collect() };
        match self.entries.get_mut(&key) {
            Some(Entry::Captured(captured)) => {
                return Ok(Some(captured.launch(members, values, queued_steps)?));
            }
            Some(Entry::Uncaptured) => return Ok(None),
            Some(Entry::SeenOnce) => {}
            None => {
                if self.entries.len() >= MOST_SHAPES {
                    self.entries.retain(|_, entry| matches!(entry, Entry::Captured(_)));
                }
                self.entries.insert(key, Entry::SeenOnce);
                return Ok(None);
            }
        }
        let entry = self.capture(members.version, values, &key)?;
        self.entries.insert(key, entry);
        self.launch(members, values, queued_steps)
    }

    pub fn turn_off(&mut self, model: &str, version: u64, cause: &str) {
        if std::mem::take(&mut self.is_on) {
            self.entries.clear();
            tracing::info!(model, version, cause, "running uncaptured");
        }
    }

    /// Frees every graph. Rows that are in their buffers move out.
    pub fn release(&mut self) {
        if self.captured().next().is_some() {
            self.entries.clear();
            self.steps_to_skip = STEPS_BEFORE_RECAPTURE;
        }
    }

    fn captured(&self) -> impl Iterator<Item = &Captured> {
        self.entries
            .values()
            .filter_map(|entry| if let Entry::Captured(captured) = entry { Some(&**captured) } else { None })
    }

    fn capture(&mut self, version: &Version, values: &[Values<'_>], key: &Key) -> Result<Entry, Failure> {
        let (model, device, rows) = (version.name.as_str(), version.site.device, key.count);
        let held_bytes: usize = self.captured().map(Captured::bytes).sum();
        let room_bytes = (device.ledger().limit_bytes() / BUDGET_DIVISOR).saturating_sub(held_bytes);
        let captured = if self.captured().count() < MOST_GRAPHS {
            Captured::new(version, values, &key.sent, rows, room_bytes, &self.account)?
        } else {
            Err(Uncapturable::Batch(format!("it has {MOST_GRAPHS} graphs already")))
        };
        let cause = match captured {
            Ok(captured) => {
                let memory = show_size(captured.bytes());
                tracing::info!(model, version = version.number, rows, memory, "captured");
                return Ok(Entry::Captured(Box::new(captured)));
            }
            Err(Uncapturable::Batch(cause)) => cause,
            Err(Uncapturable::Program(cause)) => {
                self.turn_off(model, version.number, &cause);
                return Ok(Entry::Uncaptured);
            }
        };
        // Any number of shapes may be refused for the same cause.
        if self.entries.values().any(|entry| matches!(entry, Entry::Uncaptured)) {
            tracing::debug!(model, version = version.number, rows, cause, "running uncaptured");
        } else {
            tracing::info!(model, version = version.number, rows, cause, "running uncaptured");
        }
        Ok(Entry::Uncaptured)
    }
}

impl Drop for Graphs {
    /// A version may be freed on any thread.
    fn drop(&mut self) {
        if self.captured().next().is_some() {
            between_captures(|| self.entries.clear());
        }
    }
}

/// Small rows are padded to the next of 1, 2, 3, 4, 6, 8, 12, 16 and so on, so that few graphs serve every batch.
fn padded_rows(version: &Version, rows: usize, row_bytes: usize) -> usize {
    let power = rows.next_power_of_two();
    let step = if rows <= power / 4 * 3 { power / 4 * 3 } else { power };
    let is_free = version.manifest.batch_sizes.is_empty() && row_bytes <= LARGEST_PADDED_ROW_BYTES;
    version.padded_rows(if is_free { step.min(version.manifest.max_batch) } else { rows })
}
