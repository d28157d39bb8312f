//! A version's decoding steps as CUDA graphs: which buckets are captured, when, and with what memory.
//!
//! One graph runs at a time, so all share their temporaries, and write their logits to the same few buffers.

use std::collections::HashMap;

use super::work::{Outputs, Work};
use crate::api::DType;
use crate::api::units::show_size;
use crate::llm::model::portable::Portable;
use crate::memory::{Account, Purpose, Reservation};
use crate::torch::{Device, Fault, Graph, MemoryMeter, Rows, STEPS_BEFORE_RECAPTURE, scalar};

const MOST_GRAPHS: usize = 64;
/// A capture costs several steps, so it waits for a bucket's second.
const STEPS_BEFORE_CAPTURE: u32 = 2;
/// With no room for another graph, a bucket must have run this often to take the place of the one least recently used.
const STEPS_BEFORE_REPLACING: u32 = 256;

struct LogitsBuffer {
    rows: Rows,
    _reservation: Reservation,
}

struct Captured {
    graph: Graph,
    inputs: Rows,
    outputs: Outputs,
    last_step: u64,
    _reservation: Reservation,
}

enum Uncaptured {
    /// So many times.
    Seen(u32),
    Refused,
}

/// With the cause.
enum Refusal {
    Bucket(String),
    Model(String),
}

pub struct Graphs {
    is_on: bool,
    device: Device,
    captured: HashMap<Work, Captured>,
    /// There are only so many buckets, so this is bounded.
    uncaptured: HashMap<Work, Uncaptured>,
    /// Each holds a power of two of rows, and more than the one before.
    logits: Vec<LogitsBuffer>,
    buffers: Account,
    temporaries: Reservation,
    steps: u64,
    /// The first step that may be captured, since the graphs were last freed for lack of memory.
    resume_at: u64,
    /// For the log.
    version: (String, u64),
}

impl Graphs {
    pub fn new(device: Device, version: (&str, u64), is_on: bool) -> Self {
        Self {
            is_on,
            device,
            captured: HashMap::new(),
            uncaptured: HashMap::new(),
            logits: Vec::new(),
            buffers: device.ledger().account(version, Purpose::Graphs),
            temporaries: device.ledger().account(version, Purpose::GraphScratch).reserve(0),
            steps: 0,
            resume_at: 0,
            version: (version.0.to_owned(), version.1),
        }
    }

    /// Counts a step, and says whether memory has lately been short.
    pub fn begin_step(&mut self) -> bool {
        self.steps += 1;
        self.steps < self.resume_at
    }

    /// Frees every graph, as must happen before the cache moves. Returns whether there was one.
    pub fn clear(&mut self) -> bool {
        let had_any = !self.captured.is_empty();
        self.free_graphs();
        self.uncaptured.clear();
        had_any
    }

    fn free_graphs(&mut self) {
        self.captured.clear();
        self.logits.clear();
        self.temporaries.resize(0);
    }

    /// As `clear`, and for a while captures nothing.
    pub fn release(&mut self) -> bool {
        self.resume_at = self.steps + u64::from(STEPS_BEFORE_RECAPTURE);
        self.clear()
    }

    /// Queues a bucketed step, whose inputs are `pinned`.
    pub fn run(&mut self, model: &Portable, work: Work, pinned: &Rows) -> Result<Outputs, Fault> {
        if let Some(captured) = self.captured.get_mut(&work) {
            captured.last_step = self.steps;
            captured.inputs.copy_from(pinned)?;
            captured.graph.replay()?;
            return Ok(captured.outputs.share());
        }
        let meter = self.is_due(&work).then(|| MemoryMeter::start(self.device));
        let inputs = pinned.upload(self.device)?;
        let outputs = work.run(model, &inputs)?;
        if let Some(meter) = meter {
            let outcome = self.capture(model, &work, inputs, &outputs, &meter);
            // A capture that failed because the device has is no reason to go on without graphs.
            self.device.synchronize()?;
            self.insert(work, outcome);
        }
        Ok(outputs)
    }

    fn is_due(&mut self, work: &Work) -> bool {
        if !self.is_on || self.steps < self.resume_at {
            return false;
        }
        let Uncaptured::Seen(count) = self.uncaptured.entry(work.clone()).or_insert(Uncaptured::Seen(0))
        else {
            return false;
        };
        *count += 1;
        *count
            >= if self.captured.len() < MOST_GRAPHS { STEPS_BEFORE_CAPTURE } else { STEPS_BEFORE_REPLACING }
    }

    fn held_bytes(&self) -> usize {
        let shared = self.logits.iter().map(|buffer| buffer.rows.bytes());
        let own = self.captured.values().map(|one| one.inputs.bytes() + one.outputs.tokens.bytes());
        shared.chain(own).sum::<usize>() + self.temporaries.bytes()
    }

    fn check_budget(&self, bytes: usize) -> Result<(), Refusal> {
        let budget_bytes = self.device.graph_budget_bytes();
        if bytes <= budget_bytes {
            return Ok(());
        }
        let (needed, room) = (show_size(bytes), show_size(budget_bytes));
        Err(Refusal::Bucket(format!("its graphs would hold {needed}, and may hold {room}")))
    }

    /// Captures the step that has just given `expected`, and compares a replay with that. Running a step again only
    /// writes the same slots again.
    fn capture(
        &mut self,
        model: &Portable,
        work: &Work,
        inputs: Rows,
        expected: &Outputs,
        meter: &MemoryMeter,
    ) -> Result<Captured, Refusal> {
        let (rows, shape) = (expected.logits.count(), expected.logits.shape());
        let has_buffer = self.logits.last().is_some_and(|buffer| buffer.rows.count() >= rows);
        let new_bytes =
            if has_buffer { 0 } else { expected.logits.bytes() / rows * rows.next_power_of_two() };
        let (held_bytes, mut added_bytes) = (self.held_bytes() + new_bytes, 0);
        self.check_budget(held_bytes + meter.peak_bytes().saturating_sub(self.temporaries.bytes()))?;

        let record = || -> Result<_, Fault> {
            if !has_buffer {
                let rows = Rows::empty(self.device, DType::F32, rows.next_power_of_two(), shape)?;
                self.logits.push(LogitsBuffer { rows, _reservation: self.buffers.reserve(new_bytes) });
            }
            let logits = self.logits.last().expect("there is a buffer by now").rows.range(0..rows)?;
            // So that a replay which does nothing shows.
            _ = logits.tensor().shallow_clone().f_fill_tensor_(&scalar(f32::NAN)?)?;
            let mut outputs = Outputs { logits, tokens: expected.tokens.sibling(DType::I64, &[])? };
            let other = self.captured.values().next().map(|other| &other.graph);
            let (device, mut before) = (self.device, usize::MAX);
            let graph = Graph::capture_beside(other, || {
                // Only now has the allocator's cache been emptied.
                before = device.memory().reserved_bytes;
                outputs.copy_from(&work.run(model, &inputs)?)
            });
            // Even a capture that fails may have added to the shared temporaries.
            added_bytes = device.memory().reserved_bytes.saturating_sub(before);
            let mut graph = graph?;
            graph.replay()?;
            let agrees = work.agrees(model, &inputs, &outputs, &expected.logits)?;
            let _reservation = self.buffers.reserve(inputs.bytes() + outputs.tokens.bytes());
            Ok(agrees.then_some(Captured { graph, inputs, outputs, last_step: self.steps, _reservation }))
        };
        let recorded = record();
        self.temporaries.resize(self.temporaries.bytes() + added_bytes);
        // Only freeing every graph gives their temporaries back.
        self.check_budget(held_bytes + added_bytes).inspect_err(|_| self.free_graphs())?;
        match recorded {
            Ok(Some(captured)) => Ok(captured),
            Ok(None) => Err(Refusal::Bucket("a replay differs from an uncaptured step".into())),
            Err(_) if meter.shortfall_bytes(None).is_some() => Err(Refusal::Bucket("out of memory".into())),
            Err(fault) => Err(Refusal::Model(format!("it cannot be captured: {fault}"))),
        }
    }

    fn insert(&mut self, work: Work, outcome: Result<Captured, Refusal>) {
        let (model, version) = self.version.clone();
        let (rows, sampling) = (work.shape.logit_rows, work.method.name());
        let tokens: usize = work.shape.groups.iter().map(|group| group.gathered_tokens()).sum();
        match outcome {
            Ok(captured) => {
                if self.captured.len() >= MOST_GRAPHS {
                    let oldest = self.captured.values().map(|one| one.last_step).min();
                    self.captured.retain(|_, one| Some(one.last_step) != oldest);
                }
                self.uncaptured.remove(&work);
                self.captured.insert(work, captured);
                let memory = show_size(self.held_bytes());
                tracing::info!(model, version, rows, tokens, sampling, memory, "captured");
            }
            Err(Refusal::Bucket(cause)) => {
                // Any number of buckets may be refused for the same cause.
                if self.uncaptured.values().any(|other| matches!(other, Uncaptured::Refused)) {
                    tracing::debug!(model, version, rows, tokens, sampling, cause, "running uncaptured");
                } else {
                    tracing::info!(model, version, rows, tokens, sampling, cause, "running uncaptured");
                }
                self.uncaptured.insert(work, Uncaptured::Refused);
                if self.captured.is_empty() {
                    self.free_graphs();
                }
            }
            Err(Refusal::Model(cause)) => {
                tracing::info!(model, version, cause, "running uncaptured");
                self.is_on = false;
                self.clear();
            }
        }
    }
}
