//! Which of a version's steps on a GPU are captured as CUDA graphs, and when.

use std::collections::HashMap;

use super::graph_buffers::CapturedStep;
use crate::api::Shape;
use crate::api::units::show_size;
use crate::memory::{Account, Purpose};
use crate::torch::{Device, STEPS_BEFORE_RECAPTURE, between_captures};

const MOST_GRAPHS: usize = 32;
/// Clients choose the shapes, so only so many are remembered.
const MOST_SHAPES: usize = 1024;

#[derive(PartialEq, Eq, Hash)]
pub struct BatchKey {
    pub count: usize,
    pub shapes: Vec<Shape>,
    /// By input: it is one that is fed back, but every row's request has sent a value in its place.
    pub sent: Vec<bool>,
}

/// With the cause.
pub enum Uncapturable {
    /// Batches of another size or shape may do.
    Batch(String),
    Program(String),
}

pub enum Entry {
    /// A capture costs several steps, so it waits for a second batch like the first.
    SeenOnce,
    Captured(Box<CapturedStep>),
    Uncaptured,
}

pub struct GraphCache {
    is_on: bool,
    entries: HashMap<BatchKey, Entry>,
    pub account: Account,
    budget_bytes: usize,
    /// For the log.
    model: String,
    version: u64,
    steps_to_skip: u32,
}

impl GraphCache {
    pub fn new(device: Device, is_allowed: bool, model: &str, version: u64) -> Self {
        Self {
            is_on: is_allowed && !device.is_cpu(),
            entries: HashMap::new(),
            account: device.ledger().account((model, version), Purpose::Graphs),
            budget_bytes: device.graph_budget_bytes(),
            model: model.to_owned(),
            version,
            steps_to_skip: 0,
        }
    }

    /// Counts a step, and says whether it must run uncaptured whatever its batch.
    pub fn skip_step(&mut self) -> bool {
        let skips = !self.is_on || self.steps_to_skip > 0;
        self.steps_to_skip = self.steps_to_skip.saturating_sub(1);
        skips
    }

    pub fn get_mut(&mut self, key: &BatchKey) -> Option<&mut Entry> {
        self.entries.get_mut(key)
    }

    pub fn note_first_sight(&mut self, key: BatchKey) {
        if self.entries.len() >= MOST_SHAPES {
            self.entries.retain(|_, entry| matches!(entry, Entry::Captured(_)));
        }
        self.entries.insert(key, Entry::SeenOnce);
    }

    /// The bytes that another graph may hold.
    pub fn spare_bytes(&self) -> Result<usize, Uncapturable> {
        if self.captured().count() >= MOST_GRAPHS {
            return Err(Uncapturable::Batch(format!("it has {MOST_GRAPHS} graphs already")));
        }
        Ok(self.budget_bytes.saturating_sub(self.captured().map(|captured| captured.bytes).sum()))
    }

    pub fn turn_off(&mut self, cause: &str) {
        if std::mem::take(&mut self.is_on) {
            self.entries.clear();
            tracing::info!(model = self.model, version = self.version, cause, "running uncaptured");
        }
    }

    /// Frees every graph. Rows that are in their buffers move out.
    pub fn release(&mut self) {
        if self.captured().next().is_some() {
            self.entries.clear();
            self.steps_to_skip = STEPS_BEFORE_RECAPTURE;
        }
    }

    fn captured(&self) -> impl Iterator<Item = &CapturedStep> {
        self.entries
            .values()
            .filter_map(|entry| if let Entry::Captured(captured) = entry { Some(&**captured) } else { None })
    }

    pub fn insert(&mut self, key: BatchKey, captured: Result<CapturedStep, Uncapturable>) {
        let (model, version, rows) = (&self.model, self.version, key.count);
        let entry = match captured {
            Ok(captured) => {
                tracing::info!(model, version, rows, memory = show_size(captured.bytes), "captured");
                Entry::Captured(Box::new(captured))
            }
            Err(Uncapturable::Program(cause)) => return self.turn_off(&cause),
            Err(Uncapturable::Batch(cause)) => {
                // Any number of shapes may be refused for the same cause.
                if self.entries.values().any(|entry| matches!(entry, Entry::Uncaptured)) {
                    tracing::debug!(model, version, rows, cause, "running uncaptured");
                } else {
                    tracing::info!(model, version, rows, cause, "running uncaptured");
                }
                Entry::Uncaptured
            }
        };
        self.entries.insert(key, entry);
    }
}

impl Drop for GraphCache {
    /// A version may be freed on any thread.
    fn drop(&mut self) {
        if self.captured().next().is_some() {
            between_captures(|| self.entries.clear());
        }
    }
}
