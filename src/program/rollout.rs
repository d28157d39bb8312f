//! A request in progress: its rows' state, and how far they have got.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHasher;

use super::answer::Answer;
use super::plan::{Plan, SentInput};
use super::spec::{Dim, Fill, Input, Stage};
use super::state::{self, RowProgress, UnpaddedShapes};
use super::summary::Summary;
use super::version::Version;
use crate::api::{Error, Number, Result, invalid};
use crate::schedule::{BatchClass, Demand, NextStep};
use crate::telemetry::Timing;
use crate::torch::RowSource;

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
    /// The part of the state that is its rows', and not its summaries'.
    pub rows_bytes: usize,
    /// What a snapshot would copy to the host.
    pub snapshot_bytes: usize,
    /// One row's state.
    row_bytes: usize,
}

pub struct Rollout {
    pub plan: Plan,
    /// One for each member of each row.
    pub rows: Vec<RowProgress>,
    /// A sequence's rows as they were before this step, while only some of its batches have committed.
    pub undo: Option<Vec<RowProgress>>,
    /// What its rows have once they commit.
    pub unpadded: UnpaddedShapes,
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
    pub summaries: Vec<Summary>,
    pub answer: Answer,
    pub timing: Timing,
}

impl Rollout {
    pub fn new(plan: Plan, version: &Version, rows: Vec<RowProgress>, origin: u64, seed: u64) -> Self {
        let first = if plan.steps == 0 { Stage::Hold } else { Stage::Step };
        // The start program runs for each row's first member alone.
        let stride = if plan.start_given.is_some() { plan.extent.width() } else { 1 };
        Self {
            live: (0..rows.len()).step_by(stride).filter(|&row| !rows[row].done).collect(),
            unpadded: unpadded_shapes(&plan, version, &rows),
            rows,
            undo: None,
            stage: if plan.start_given.is_some() { Stage::Start } else { first },
            step: 0,
            origin,
            seed,
            committed: false,
            max_batch: usize::MAX,
            summaries: Summary::for_outputs(&plan.wanted),
            answer: Answer::new(&plan, &version.manifest),
            timing: Timing::default(),
            plan,
        }
    }

    pub fn position(&self, row: usize) -> u64 {
        self.origin + self.rows[row].steps_run
    }

    /// The request's own value for an input, if the coming step is to use it.
    pub fn given_now(&self, input: usize) -> Option<&SentInput> {
        self.plan.given(self.stage, input).filter(|given| given.applies_at(self.step))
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
        Some(match self.rows[row].state.get(input) {
            Some(held) => Value { source: held.place.source(), shape: held.place.shape(), stray: held.stray },
            None => {
                let initial = version.initial[input].as_ref()?;
                Value { source: RowSource::Row(initial), shape: initial.shape(), stray: None }
            }
        })
    }

    /// Whether a row's members have one copy between them of what the coming step gets for an input.
    pub fn shares(&self, version: &Version, input: usize) -> bool {
        self.plan.extent.members.is_some()
            && version.manifest.step.inputs[input].feed.is_none()
            && match &self.plan.given[input] {
                Some(given) => !given.per_member,
                None => self.rows[self.first_live()].state.get(input).is_none_or(|held| held.is_shared),
            }
    }

    /// The live member of the same row that steps just before this one.
    pub fn earlier_member(&self, row: usize) -> Option<usize> {
        let members = self.plan.extent.members?;
        let earlier = self.live[..self.live.partition_point(|&live| live < row)].last();
        earlier.copied().filter(|earlier| earlier / members == row / members)
    }

    /// Whether no row is left once a batch of these live `rows` commits, in which so many are `done`.
    pub fn ends_with(&self, rows: Range<usize>, done: usize) -> bool {
        done == rows.len()
            && rows.end == self.live.len()
            && self.live[..rows.start].iter().all(|&row| self.rows[row].done)
    }

    fn first_live(&self) -> usize {
        self.live.first().copied().unwrap_or(0)
    }

    /// Whether anything will read its rows' state after the coming step.
    pub fn outlives_step(&self) -> bool {
        self.stage != Stage::Step || self.step + 1 < self.plan.steps || self.plan.keeps_state()
    }

    /// Whether anything will read an input that the request has sent after the coming step.
    pub fn keeps(&self, input: &Input, given: &SentInput) -> bool {
        if input.required {
            !given.per_step && self.step + 1 < self.plan.steps
        } else if given.per_step {
            self.plan.keeps_state()
        } else {
            self.outlives_step()
        }
    }

    pub fn ends_sequence(&self, succeeded: bool) -> bool {
        self.rows.iter().all(|row| row.done) || succeeded && self.plan.options.sequence_end
    }

    /// The room that it needs. A value that does not exist yet counts at its smallest.
    pub fn needs(&self, version: &Version) -> Demands {
        let (step, extent) = (&version.manifest.step, self.plan.extent);
        let (mut row_bytes, mut footprint_bytes, mut tensor_bytes) = (0usize, 0usize, 0usize);
        let mut snapshot_bytes = 0usize;
        for (index, input) in step.inputs.iter().enumerate() {
            let known = self.plan.given[index]
                .as_ref()
                .map(SentInput::shape)
                .or_else(|| Some(self.held(version, self.first_live(), index)?.shape));
            let signature = &input.signature;
            let bytes = known.map_or_else(|| signature.least_bytes(), |shape| signature.bytes_of(shape));
            tensor_bytes += bytes;
            if input.fill.is_none() {
                row_bytes += bytes;
                footprint_bytes += state::footprint(bytes, self.shares(version, index), extent);
            }
            if input.is_state() {
                let values = if self.shares(version, index) { extent.rows } else { extent.count() };
                snapshot_bytes = snapshot_bytes.saturating_add(bytes.saturating_mul(values));
            }
        }
        tensor_bytes += step.outputs.iter().map(|output| output.signature.least_bytes()).sum::<usize>();
        let holds_state = self.outlives_step() || self.plan.options.from_sequence.is_some();
        let (rows, usage) = (if holds_state { extent.count() } else { 0 }, version.usage.lock());
        let rows_bytes = footprint_bytes.saturating_mul(rows * self.copies());
        let least = Demand {
            rows,
            state_bytes: rows_bytes.saturating_add(self.summary_bytes(version)),
            step_bytes: tensor_bytes.max(usage.least_working_bytes()),
            max_sequences: version.manifest.max_sequences,
        };
        let step_bytes = least.step_bytes.max(usage.working_bytes(row_bytes, self.stage == Stage::Start));
        Demands { least, expected: Demand { step_bytes, ..least }, rows_bytes, snapshot_bytes, row_bytes }
    }

    /// A sequence of several rows keeps its old state until the last batch of a step.
    fn copies(&self) -> usize {
        if self.plan.in_sequence && self.rows.len() > 1 { 2 } else { 1 }
    }

    fn summary_bytes(&self, version: &Version) -> usize {
        let summaries =
            self.summaries.iter().map(|summary| summary.footprint(&version.manifest, self.plan.extent));
        summaries.fold(0, usize::saturating_add)
    }

    /// The room that its rows need for the state that they have now.
    pub fn rows_footprint(&self) -> usize {
        self.copies() * self.rows.iter().map(|row| row.state.footprint(self.plan.extent)).sum::<usize>()
    }

    /// Its state's size now, if that can differ from what [`Self::needs`] said at first.
    pub fn grown_state_bytes(&self, version: &Version) -> Option<usize> {
        let step = &version.manifest.step;
        let is_fixed = step.inputs.iter().all(|input| input.signature.is_fixed())
            && self.summaries.iter().all(|summary| step.outputs[summary.output].signature.is_fixed());
        (!is_fixed).then(|| self.rows_footprint() + self.summary_bytes(version))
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
        let (mut named, mut named_unpadded) = (Vec::new(), Vec::new());
        for (index, input) in version.function(self.stage).1.inputs.iter().enumerate() {
            let checked = match input.fill {
                Some(Fill::Step) if self.stage == Stage::Step => self.check_position(input),
                Some(_) => Ok(()),
                None if input.required && self.stage == Stage::Hold => Ok(()),
                None => self.check_value(version, input, index).and_then(|shape| {
                    shape.hash(&mut shapes);
                    if let Some(unpadded) = self.unpadded_shape(index) {
                        check_named_dims(input, unpadded, &mut named_unpadded)?;
                    }
                    check_named_dims(input, shape, &mut named)
                }),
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
    pub fn finish_stage(&mut self, version: &Version) -> bool {
        self.undo = None;
        match self.stage {
            Stage::Start => {
                if let Some(members) = self.plan.extent.members {
                    for row in self.rows.chunks_mut(members) {
                        let state = row[0].state.for_member(|input| version.manifest.is_fed(input));
                        row.iter_mut().for_each(|member| member.state = state.clone());
                    }
                    self.live = (0..self.rows.len()).collect();
                }
                self.stage = if self.plan.steps == 0 { Stage::Hold } else { Stage::Step };
            }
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

    /// Of the coming step's value for an input, where it is known. What a program feeds back is padded already.
    fn unpadded_shape(&self, input: usize) -> Option<&[usize]> {
        match self.given_now(input) {
            Some(given) => given.unpadded.as_deref(),
            None => self.unpadded.as_ref()?.get(input)?.as_deref(),
        }
    }

    /// Returns the shape that all live rows have.
    fn check_value<'a>(
        &'a self,
        version: &'a Version,
        input: &'a Input,
        index: usize,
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
                return Err(input
                    .out_of_range(stray)
                    .about(format_args!("fed back to {}", self.plan.extent.describe(row))));
            }
            if value.shape != shape {
                return Err(invalid!(
                    "the rows have grown apart, to {shape:?} and {:?}; send them in separate requests",
                    value.shape
                ));
            }
        }
        Ok(shape)
    }
}

/// Those that the rows hold, with the request's own in their place.
fn unpadded_shapes(plan: &Plan, version: &Version, rows: &[RowProgress]) -> UnpaddedShapes {
    let inputs = &version.manifest.step.inputs;
    if !inputs.iter().any(Input::pads_named_dim) {
        return None;
    }
    let held = rows.iter().find(|row| !row.done).and_then(|row| row.state.unpadded.as_ref());
    let shapes = plan.given.iter().enumerate().map(|(input, given)| match given {
        _ if version.manifest.is_fed(input) => None,
        Some(given) => given.unpadded.clone(),
        None => held?[input].clone(),
    });
    Some(Arc::new(shapes.collect()))
}

/// `named` collects each name's size, and the first input that has it.
fn check_named_dims<'a>(
    input: &'a Input,
    shape: &[usize],
    named: &mut Vec<(&'a str, usize, &'a str)>,
) -> Result<()> {
    for (dim, &size) in input.signature.dims.iter().zip(shape) {
        let Dim::Free { name: Some(name), .. } = dim else { continue };
        match named.iter().find(|(known, ..)| known == name) {
            Some((_, expected, owner)) if *expected != size => {
                return Err(invalid!("expected {expected} along `{name}`, as `{owner}` has, got {size}"));
            }
            Some(_) => {}
            None => named.push((name, size, &input.signature.name)),
        }
    }
    Ok(())
}
