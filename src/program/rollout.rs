//! A request in progress: its rows' state, and how far they have got.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use super::answer::Answer;
use super::plan::{Plan, SentInput};
use super::spec::{Dim, Fill, Input, Stage};
use super::version::Version;
use crate::api::{Error, Number, Result, invalid};
use crate::schedule::{BatchClass, Demand, NextStep};
use crate::telemetry::Timing;
use crate::torch::{Row, RowSource};

/// One input's value for one sequence.
pub struct StateValue {
    pub row: Row,
    /// An element outside the input's range. It fails the next step, unless the client replaces the value.
    pub stray: Option<Number>,
}

/// Indexed by input. Where there is nothing, the input's `init` value applies.
#[derive(Default)]
pub struct RowState(Vec<Option<StateValue>>);

impl RowState {
    pub fn get(&self, input: usize) -> Option<&StateValue> {
        self.0.get(input)?.as_ref()
    }

    pub fn slot(&mut self, input: usize) -> &mut Option<StateValue> {
        if self.0.len() <= input {
            self.0.resize_with(input + 1, || None);
        }
        &mut self.0[input]
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().flatten().map(|held| held.row.bytes()).sum()
    }

    /// It may not step for a while.
    pub fn rest(&self) {
        self.0.iter().flatten().for_each(|held| held.row.rest());
    }

    pub fn footprint(&self) -> usize {
        self.0.iter().flatten().map(|held| Row::footprint(held.row.bytes())).sum()
    }
}

#[derive(Default)]
pub struct RowProgress {
    pub state: RowState,
    pub steps_run: u64,
    pub done: bool,
}

/// Where a row's value for an input is.
pub struct Value<'a> {
    pub source: RowSource<'a>,
    pub shape: &'a [usize],
    stray: Option<Number>,
}

pub struct Demands {
    /// With the least working memory that a step of the model has been seen to take.
    pub least: Demand,
    /// With what the latest steps of this size took.
    pub expected: Demand,
    /// One row's state.
    row_bytes: usize,
}

pub struct Rollout {
    pub plan: Plan,
    pub rows: Vec<RowProgress>,
    /// The rows that are not done. The scheduler's row numbers index this.
    pub live: Vec<usize>,
    pub stage: Stage,
    /// Steps that all live rows have run.
    pub step: u64,
    /// Where its rows stood when it began.
    pub origin: u64,
    pub seed: u64,
    /// It has changed its sequence, or run a step.
    pub committed: bool,
    /// The most rows that its batches may have, if that is fewer than the manifest allows.
    pub max_batch: usize,
    pub answer: Answer,
    pub timing: Timing,
}

impl Rollout {
    pub fn new(plan: Plan, origin: u64, seed: u64) -> Self {
        let first = if plan.steps == 0 { Stage::Hold } else { Stage::Step };
        Self {
            rows: (0..plan.rows).map(|_| RowProgress::default()).collect(),
            live: (0..plan.rows).collect(),
            stage: if plan.start_given.is_some() { Stage::Start } else { first },
            step: 0,
            origin,
            seed,
            committed: false,
            max_batch: usize::MAX,
            answer: Answer::new(&plan),
            timing: Timing::default(),
            plan,
        }
    }

    pub fn position(&self, row: usize) -> u64 {
        self.origin + self.rows[row].steps_run
    }

    pub fn seed_of(&self, row: usize) -> u64 {
        self.seed.wrapping_add(row as u64)
    }

    /// The request's own value for an input, if the coming step is to use it.
    pub fn given_now(&self, input: usize) -> Option<&SentInput> {
        self.plan.given(self.stage, input).filter(|given| self.step == 0 || given.per_step)
    }

    /// What the coming step gets for an input that has no `fill`.
    pub fn value<'a>(&'a self, version: &'a Version, row: usize, input: usize) -> Option<Value<'a>> {
        match self.given_now(input) {
            Some(given) => Some(Value {
                source: RowSource::Host(given.row(row, self.step)),
                shape: given.shape(),
                stray: None,
            }),
            None => self.held(version, row, input),
        }
    }

    /// What the row has committed for an input, or else its `init`.
    pub fn held<'a>(&'a self, version: &'a Version, row: usize, input: usize) -> Option<Value<'a>> {
        let held = self.rows[row].state.get(input);
        let value = held.map(|held| &held.row).or(version.initial[input].as_ref())?;
        Some(Value {
            source: RowSource::Row(value),
            shape: value.shape(),
            stray: held.and_then(|held| held.stray),
        })
    }

    /// Whether anything will read its rows' state after the coming step.
    pub fn outlives_step(&self) -> bool {
        self.stage != Stage::Step || self.step + 1 < self.plan.steps || self.plan.keeps_state()
    }

    pub fn ends_sequence(&self, succeeded: bool) -> bool {
        self.rows[0].done || succeeded && self.plan.options.sequence_end
    }

    /// The room that it needs. A value that does not exist yet counts at its smallest.
    pub fn needs(&self, version: &Version) -> Demands {
        let step = &version.manifest.step;
        let (mut row_bytes, mut footprint_bytes, mut tensor_bytes) = (0usize, 0usize, 0usize);
        for (index, input) in step.inputs.iter().enumerate() {
            let known = self.plan.given[index]
                .as_ref()
                .map(SentInput::shape)
                .or_else(|| Some(self.held(version, 0, index)?.shape));
            let signature = &input.signature;
            let bytes = known.map_or_else(|| signature.least_bytes(), |shape| signature.bytes_of(shape));
            tensor_bytes += bytes;
            if input.fill.is_none() {
                row_bytes += bytes;
                footprint_bytes += Row::footprint(bytes);
            }
        }
        tensor_bytes += step.outputs.iter().map(|output| output.signature.least_bytes()).sum::<usize>();
        let (rows, usage) = (if self.outlives_step() { self.plan.rows } else { 0 }, version.usage.lock());
        let least = Demand {
            rows,
            state_bytes: footprint_bytes.saturating_mul(rows),
            step_bytes: tensor_bytes.max(usage.least_working_bytes()),
            max_sequences: version.manifest.max_sequences,
        };
        let step_bytes = least.step_bytes.max(usage.working_bytes(row_bytes, self.stage == Stage::Start));
        Demands { least, expected: Demand { step_bytes, ..least }, row_bytes }
    }

    /// Its state's size now, if that can differ from what [`Self::needs`] said at first.
    pub fn grown_state_bytes(&self, version: &Version) -> Option<usize> {
        let is_fixed = version.manifest.step.inputs.iter().all(|input| input.signature.is_fixed());
        (!is_fixed).then(|| self.rows.iter().map(|row| row.state.footprint()).sum())
    }

    /// Rows that step together share a buffer, so copying them out must fit in the room that state leaves free.
    pub fn limit_batches(&mut self, version: &Version, needs: &Demands, capacity_bytes: usize) {
        let free_bytes = (capacity_bytes / 4).min(capacity_bytes.saturating_sub(needs.least.state_bytes));
        let rows = (free_bytes / needs.row_bytes.max(1)).max(1);
        if rows < version.manifest.max_batch {
            // Only requests with the same limit share a batch, so it must not follow every change in the room.
            self.max_batch = 1 << rows.ilog2();
        }
    }

    /// The coming step, or why the program must not be given it.
    pub fn work(&self, version: &Version) -> Result<NextStep> {
        let mut shapes = FxHasher::default();
        (version.serial, self.stage).hash(&mut shapes);
        let mut named = Vec::new();
        for (index, input) in version.function(self.stage).1.inputs.iter().enumerate() {
            let checked = match input.fill {
                Some(Fill::Step) if self.stage == Stage::Step => self.check_position(input),
                Some(_) => Ok(()),
                None => {
                    self.check_value(version, input, index, &mut named).map(|shape| shape.hash(&mut shapes))
                }
            };
            checked.map_err(|error| error.about(format_args!("input `{}`", input.signature.name)))?;
        }
        let manifest = &version.manifest;
        let max_wait = if self.stage == Stage::Hold { Default::default() } else { manifest.max_wait };
        Ok(NextStep {
            class: BatchClass {
                id: shapes.finish(),
                max_batch: manifest.max_batch.min(self.max_batch),
                max_wait,
            },
            rows: self.live.len(),
        })
    }

    /// Moves on once every live row has been through the current stage. True when the request is complete.
    pub fn finish_stage(&mut self) -> bool {
        match self.stage {
            Stage::Start => self.stage = if self.plan.steps == 0 { Stage::Hold } else { Stage::Step },
            Stage::Hold => return true,
            Stage::Step => {
                self.step += 1;
                if self.is_scheduled(self.step - 1) || self.live.iter().all(|&row| self.rows[row].done) {
                    self.answer.close_step(self.step - 1);
                }
                self.live.retain(|&row| !self.rows[row].done);
                return self.live.is_empty() || self.step == self.plan.steps;
            }
        }
        false
    }

    /// Whether a step is returned whatever `done` says.
    pub fn is_scheduled(&self, step: u64) -> bool {
        (step + 1).is_multiple_of(self.plan.every) || step + 1 == self.plan.steps
    }

    fn check_position(&self, input: &Input) -> Result<()> {
        let position = Number::Int((self.origin + self.step).into());
        let dtype = input.signature.dtype;
        let element =
            dtype.encode(position).ok_or_else(|| invalid!("the position {position} does not fit {dtype}"))?;
        input
            .first_out_of_range(&element)
            .map_or(Ok(()), |stray| Err(input.out_of_range(stray).about("the position")))
    }

    /// Returns the shape that all live rows have. `named` collects the sizes of named dimensions.
    fn check_value<'a>(
        &'a self,
        version: &'a Version,
        input: &'a Input,
        index: usize,
        named: &mut Vec<(&'a str, usize, &'a str)>,
    ) -> Result<&'a [usize]> {
        let value =
            |row| self.value(version, row, index).ok_or_else(|| Error::Internal("it has no value".into()));
        let (signature, shape) = (&input.signature, value(self.live[0])?.shape);
        if !signature.accepts(shape) {
            return Err(invalid!(
                "expected the shape {}, but the program fed it {shape:?}",
                signature.describe(&[])
            ));
        }
        // What a request gives was checked on arrival, and has one shape.
        let needs_check = self.given_now(index).is_none() && (input.range.is_some() || !signature.is_fixed());
        for &row in self.live.iter().filter(|_| needs_check) {
            let value = value(row)?;
            if let Some(stray) = value.stray.filter(|_| self.stage == Stage::Step) {
                return Err(input.out_of_range(stray).about(format_args!("fed back to row {row}")));
            }
            if value.shape != shape {
                return Err(invalid!(
                    "the rows have grown apart, to {shape:?} and {:?}; send them in separate requests",
                    value.shape
                ));
            }
        }
        for (dim, &size) in signature.dims.iter().zip(shape) {
            let Dim::Free { name: Some(name), .. } = dim else { continue };
            match named.iter().find(|(known, ..)| known == name) {
                Some((_, expected, owner)) if *expected != size => {
                    return Err(invalid!("expected {expected} along `{name}`, as `{owner}` has, got {size}"));
                }
                Some(_) => {}
                None => named.push((name, size, &signature.name)),
            }
        }
        Ok(shape)
    }
}
