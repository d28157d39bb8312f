//! The rows of one batch: whose they are, what they give the program, and what they need from it.

use std::ops::Range;

use super::noise;
use super::rollout::Rollout;
use super::spec::{Input, Stage};
use super::version::Version;
use crate::api::DType;
use crate::torch::{Fault, RowGroup, RowSource, Rows};

/// Copying less than this takes about as long as avoiding it.
const LEAST_BORROWED_BYTES: usize = 128 << 10;

/// A rollout, and which of its live rows are in the batch.
pub type Member = (Box<Rollout>, Range<usize>);

/// Whose row stands at one index of the batch.
#[derive(Clone, Copy)]
pub struct RowOwner {
    pub member: usize,
    pub row: usize,
}

/// Where each row's value for one input is.
pub enum Values<'a> {
    Rows {
        dtype: DType,
        shape: &'a [usize],
        sources: Vec<RowSource<'a>>,
    },
    /// For an input with `fill`, the one integer of each row from which the device makes the value.
    Keys(Vec<u64>),
}

impl Values<'_> {
    pub fn dtype(&self) -> DType {
        if let Self::Rows { dtype, .. } = self { *dtype } else { DType::I64 }
    }

    pub fn shape(&self) -> &[usize] {
        if let Self::Rows { shape, .. } = self { shape } else { &[] }
    }

    pub fn row_bytes(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().size()
    }

    pub fn sources(&self) -> &[RowSource<'_>] {
        if let Self::Rows { sources, .. } = self { sources } else { &[] }
    }

    pub fn is_on_host(&self) -> bool {
        self.sources().iter().all(|source| matches!(source, RowSource::Host(_)))
    }

    /// Fills `bytes` with values that are all on the host. Spare rows repeat the first, which is known to be valid.
    pub fn write(&self, bytes: &mut [u8]) {
        for (index, target) in bytes.chunks_exact_mut(self.row_bytes().max(1)).enumerate() {
            match self {
                Self::Keys(keys) => {
                    target.copy_from_slice(&keys.get(index).unwrap_or(&keys[0]).to_le_bytes())
                }
                Self::Rows { sources, .. } => match sources.get(index).unwrap_or(&sources[0]) {
                    RowSource::Host(value) => target.copy_from_slice(value),
                    RowSource::Row(_) => unreachable!("the values are on the host"),
                },
            }
        }
    }

    /// A batch of `count` rows. It is the committed state itself, and so not exclusive, if the rows have kept together.
    pub fn gather(&self, version: &Version, count: usize) -> Result<Rows, Fault> {
        let (device, sources) = (version.run_settings.device, self.sources());
        if self.is_on_host() {
            return Rows::written(device, self.dtype(), count, self.shape(), |bytes| self.write(bytes));
        }
        if let Some((_, rows)) = RowGroup::of(sources, count) {
            return Ok(rows);
        }
        let padded: Vec<_> =
            sources.iter().copied().chain(std::iter::repeat(sources[0])).take(count).collect();
        Rows::gather(device, self.dtype(), self.shape(), &padded)
    }
}

/// The rows of one batch, which are at the same stage and have equal shapes.
pub struct BatchRows<'a> {
    pub version: &'a Version,
    pub stage: Stage,
    pub owners: Vec<RowOwner>,
    members: &'a [Member],
}

impl<'a> BatchRows<'a> {
    pub fn new(version: &'a Version, members: &'a [Member]) -> Self {
        let owners = members.iter().enumerate().flat_map(|(member, (rollout, rows))| {
            rollout.live[rows.clone()].iter().map(move |&row| RowOwner { member, row })
        });
        Self { version, stage: members[0].0.stage, owners: owners.collect(), members }
    }

    pub fn count(&self) -> usize {
        self.owners.len()
    }

    fn any(&self, holds: impl Fn(&Rollout) -> bool) -> bool {
        self.members.iter().any(|(rollout, _)| holds(rollout))
    }

    /// The coming step's values for each of its program's inputs.
    pub fn values(&self) -> Result<Vec<Values<'a>>, Fault> {
        let inputs = self.version.function(self.stage).1.inputs.iter().enumerate();
        inputs.map(|(index, input)| self.values_of(input, index)).collect()
    }

    fn values_of(&self, input: &Input, index: usize) -> Result<Values<'a>, Fault> {
        let members = self.members;
        let rows = self.owners.iter().map(|owner| (&*members[owner.member].0, owner.row));
        if let Some(fill) = input.fill {
            let keys = noise::Keys::new(fill, &input.signature);
            return Ok(Values::Keys(
                rows.map(|(of, row)| keys.of(of.rows[row].seed, of.position(row))).collect(),
            ));
        }
        if input.required && self.stage == Stage::Hold {
            // It may be missing, and is not kept.
            return Ok(Values::Keys(Vec::new()));
        }
        let (mut shape, mut sources) = (None, Vec::with_capacity(self.count()));
        for (rollout, row) in rows {
            let value = rollout.value(self.version, row, index).expect("a scheduled row has every value");
            // Classes are hashes, so this is not impossible. Splitting the batch cures it.
            if *shape.get_or_insert(value.shape) != value.shape {
                return Err(Fault::new("rows of different shapes met in a batch"));
            }
            sources.push(value.source);
        }
        Ok(Values::Rows { dtype: input.signature.dtype, shape: shape.unwrap_or_default(), sources })
    }

    /// A batch of `count` rows that is one request's own bytes, where the program can do with that.
    pub fn borrow(&self, index: usize, values: &Values<'_>, count: usize) -> Result<Option<Rows>, Fault> {
        let ([(rollout, _)], input) = (self.members, &self.version.function(self.stage).1.inputs[index])
        else {
            return Ok(None);
        };
        let may_borrow = count * values.row_bytes() >= LEAST_BORROWED_BYTES
            && count == self.count()
            && self.version.run_settings.device.is_cpu()
            && input.read_only
            && !self.version.may_keep_inputs
            && !self.keep(index, false);
        let given = rollout.given_now(index).filter(|_| may_borrow);
        let data =
            given.and_then(|given| given.adjacent(self.owners.iter().map(|owner| owner.row), rollout.step));
        data.map_or(Ok(None), |data| Rows::borrowing(data, values.dtype(), count, values.shape()))
    }

    /// Whether anything will read their state after this step.
    pub fn outlive_step(&self) -> bool {
        self.any(Rollout::outlives_step)
    }

    /// Whether the step's argument for an input is kept as state: because a later step needs what the request sent,
    /// or so that rows that had to be gathered are not gathered again.
    pub fn keep(&self, index: usize, was_gathered: bool) -> bool {
        let input = &self.version.function(self.stage).1.inputs[index];
        if self.stage == Stage::Start
            || input.fill.is_some()
            || self.stage == Stage::Step && input.feed.is_some()
        {
            return false;
        }
        let is_from_snapshot = |(rollout, rows): &Member| {
            let held = rollout.rows[rollout.live[rows.start]].state.get(index);
            held.is_some_and(|held| held.place.is_on_host()) && rollout.outlives_step()
        };
        if self.members.iter().any(is_from_snapshot) {
            return true;
        }
        // Members that share a value would each end up with a copy.
        let regathered = was_gathered && !self.any(|rollout| rollout.shares(self.version, index));
        self.any(|rollout| match rollout.given_now(index) {
            Some(given) => rollout.keeps(input, given),
            None => regathered && rollout.step + 1 < rollout.plan.steps,
        })
    }

    /// By output, and then by check of `finite`: whether the host reads it after this step, whatever `done` says.
    pub fn wanted_outputs(&self) -> Vec<bool> {
        if self.stage != Stage::Step {
            return Vec::new();
        }
        let manifest = &self.version.manifest;
        let mut wanted = vec![false; manifest.step.outputs.len()];
        let returning = self.members.iter().filter(|(rollout, _)| rollout.is_scheduled(rollout.step));
        for output in returning.flat_map(|(rollout, _)| rollout.answer.plain_outputs()).chain(manifest.done) {
            wanted[output] = true;
        }
        wanted.extend(manifest.finite.iter().map(|_| true));
        wanted
    }

    /// Whether any of their clients hears of this step.
    pub fn are_answered(&self) -> bool {
        self.any(|rollout| rollout.stage == Stage::Hold || rollout.step + 1 == rollout.plan.steps)
    }
}
