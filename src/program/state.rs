//! What a row carries from one step to the next. A clone shares the memory, since a committed value never changes.

use std::sync::Arc;

use super::extent::Extent;
use crate::api::{DType, Number, Result, Shape, Tensor};
use crate::torch::{Row, RowSource};

/// The bookkeeping of a member for a value that it shares.
const SHARING_OVERHEAD_BYTES: usize = 128;

#[derive(Clone)]
pub enum Place {
    Device(Row),
    /// In a snapshot that has been loaded, until a step takes it to the device.
    Host(Arc<Tensor>),
}

impl Place {
    pub fn source(&self) -> RowSource<'_> {
        match self {
            Self::Device(row) => RowSource::Row(row),
            Self::Host(value) => RowSource::Host(value.data()),
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Device(row) => row.shape(),
            Self::Host(value) => value.shape(),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Device(row) => row.bytes(),
            Self::Host(value) => value.data().len(),
        }
    }

    pub fn is_on_host(&self) -> bool {
        matches!(self, Self::Host(_))
    }
}

/// One input's value for one row.
#[derive(Clone)]
pub struct StateValue {
    pub place: Place,
    /// An element outside the input's range. It fails the next step, unless the client replaces the value.
    pub stray: Option<Number>,
    /// It is not fed back, and its row's members have one copy between them.
    pub is_shared: bool,
}

/// What a value of `bytes` costs one of the rows that step.
pub fn footprint(bytes: usize, is_shared: bool, extent: Extent) -> usize {
    if is_shared {
        Row::footprint(bytes).div_ceil(extent.width()) + SHARING_OVERHEAD_BYTES
    } else {
        Row::footprint(bytes)
    }
}

/// By input: the shape that a value which is not fed back was sent in, if other inputs must agree with that.
/// All rows share it. A snapshot leaves it out.
pub type UnpaddedShapes = Option<Arc<Vec<Option<Shape>>>>;

#[derive(Clone, Default)]
pub struct RowState {
    /// Indexed by input. Where there is nothing, the input's `init` value applies.
    values: Vec<Option<StateValue>>,
    pub unpadded: UnpaddedShapes,
}

impl RowState {
    pub fn get(&self, input: usize) -> Option<&StateValue> {
        self.values.get(input)?.as_ref()
    }

    pub fn slot(&mut self, input: usize) -> &mut Option<StateValue> {
        if self.values.len() <= input {
            self.values.resize_with(input + 1, || None);
        }
        &mut self.values[input]
    }

    /// A value that members share counts in equal parts.
    pub fn bytes(&self, extent: Extent) -> usize {
        let share = |held: &StateValue| held.place.bytes() / if held.is_shared { extent.width() } else { 1 };
        self.values.iter().flatten().map(share).sum()
    }

    /// It may not step for a while.
    pub fn rest(&self) {
        for held in self.values.iter().flatten() {
            if let Place::Device(row) = &held.place {
                row.rest();
            }
        }
    }

    /// On the device.
    pub fn footprint(&self, extent: Extent) -> usize {
        self.values
            .iter()
            .flatten()
            .filter(|held| !held.place.is_on_host())
            .map(|held| footprint(held.place.bytes(), held.is_shared, extent))
            .sum()
    }

    /// A copy for one of its row's members, which go on sharing each input that is not fed back.
    pub fn for_member(&self, is_fed: impl Fn(usize) -> bool) -> Self {
        let values = self.values.iter().cloned().enumerate();
        let values = values.map(|(input, held)| Some(StateValue { is_shared: !is_fed(input), ..held? }));
        Self { values: values.collect(), unpadded: self.unpadded.clone() }
    }
}

#[derive(Clone, Default)]
pub struct RowProgress {
    pub state: RowState,
    pub seed: u64,
    /// In the current request.
    pub steps_run: u64,
    pub done: bool,
}

/// Rows that have not stepped.
pub fn new_rows(extent: Extent, seed: u64) -> Vec<RowProgress> {
    (0..extent.count())
        .map(|index| RowProgress { seed: extent.seed_of(seed, index), ..Default::default() })
        .collect()
}

/// One number for each of the rows that step.
pub fn numbers(
    dtype: DType,
    extent: Extent,
    rows: &[RowProgress],
    of: impl Fn(&RowProgress) -> u64,
) -> Result<Tensor> {
    Tensor::from_numbers(dtype, extent.axes().collect(), rows.iter().map(|row| Number::Int(of(row).into())))
}
