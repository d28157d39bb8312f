//! Collects a rollout's returned steps until they fill a message.
//!
//! Each returned step has a slot. A row that ends between two of them leaves its last output in the next slot.

use std::ops::Range;

use super::plan::Plan;
use super::requested::Source;
use super::spec::Manifest;
use super::summary::Cells;
use crate::api::{DType, Result, Shape, Tensor, invalid, quoted};
use crate::torch::{HostRows, Rows};

/// One output, laid out as `[rows, capacity, ...]` and zero wherever nothing was written. Where cells come in
/// order, `data` only has room for those to come, so that they are not zeroed first.
struct Column {
    /// Its index among the requested outputs, and among the program's.
    wanted: usize,
    output: usize,
    /// It is the program's output as it stands. Otherwise a summary makes it.
    is_plain: bool,
    is_fixed: bool,
    dtype: DType,
    rows: usize,
    /// Of one row at one step. `None` until it is known for this message.
    shape: Option<Shape>,
    cell_bytes: usize,
    data: Vec<u8>,
    /// The last outputs of rows that ended before a returned step had set the shape, and their total size.
    waiting: Vec<(usize, Tensor)>,
    waiting_bytes: usize,
    /// In earlier messages.
    sent_bytes: usize,
}

impl Column {
    /// The waiting outputs go in the first slot, since the message has no step yet.
    fn lay_out(&mut self, shape: Shape, cell_bytes: usize, capacity: usize) {
        (self.shape, self.cell_bytes, self.waiting_bytes) = (Some(shape), cell_bytes, 0);
        let (bytes, comes_in_order) = (cell_bytes * self.rows * capacity, self.rows == 1 || capacity == 1);
        self.data = if comes_in_order { Vec::with_capacity(bytes) } else { vec![0; bytes] };
        for (row, value) in std::mem::take(&mut self.waiting) {
            self.write_padded(row * capacity, &value);
        }
    }

    /// Takes one of `values` for a step that `is_returned`, or is the row's last.
    fn record(
        &mut self,
        (row, slot): (usize, usize),
        capacity: usize,
        (values, index): (&HostRows, usize),
        is_returned: bool,
    ) {
        let (cell, shape, bytes) = (row * capacity + slot, values.shape(), values.row(index));
        if self.shape.is_none() && (is_returned || self.is_fixed) {
            self.lay_out(shape.into(), bytes.len(), capacity);
        }
        // Only its elements' size matters here, and a program's bools are not checked until they are sent.
        let dtype = if self.dtype == DType::Bool { DType::U8 } else { self.dtype };
        let copy = || Tensor::new(dtype, shape.into(), bytes.to_vec().into()).expect("it is one whole row");
        match &self.shape {
            Some(slot) if slot[..] == *shape => self.write(cell, bytes),
            Some(_) => self.write_padded(cell, &copy()),
            None => {
                self.waiting_bytes += size_of::<(usize, Tensor)>() + bytes.len();
                self.waiting.push((row, copy()));
            }
        }
    }

    fn write(&mut self, cell: usize, bytes: &[u8]) {
        let start = cell * self.cell_bytes;
        if start < self.data.len() {
            return self.data[start..][..self.cell_bytes].copy_from_slice(bytes);
        }
        self.data.resize(start, 0);
        self.data.extend_from_slice(bytes);
    }

    fn write_padded(&mut self, cell: usize, value: &Tensor) {
        let shape = self.shape.clone().expect("it has been laid out");
        self.write(cell, value.padded(shape, &vec![0; value.dtype().size()], false).data());
    }
}

/// The message being filled.
pub struct Answer {
    columns: Vec<Column>,
    capacity: usize,
    filled: usize,
    /// The indexes, within the request, of the first and last step that it holds.
    first_step: u64,
    last_step: u64,
}

impl Answer {
    pub fn new(plan: &Plan, manifest: &Manifest) -> Self {
        let columns = plan.wanted.iter().enumerate().filter_map(|(index, wanted)| {
            let Source::Output(output) = wanted.source else { return None };
            Some(Column {
                wanted: index,
                output,
                is_plain: wanted.expression.is_plain(),
                is_fixed: wanted.is_fixed(manifest),
                dtype: wanted.dtype(manifest),
                rows: wanted.extent(plan.extent).count(),
                shape: None,
                cell_bytes: 0,
                data: Vec::new(),
                waiting: Vec::new(),
                waiting_bytes: 0,
                sent_bytes: 0,
            })
        });
        Self {
            columns: columns.collect(),
            capacity: plan.steps_per_message as usize,
            filled: 0,
            first_step: 0,
            last_step: 0,
        }
    }

    /// The program's outputs that it takes as they stand.
    pub fn plain_outputs(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().filter(|column| column.is_plain).map(|column| column.output)
    }

    pub fn allocated_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.data.capacity() + column.waiting_bytes).sum()
    }

    /// The most that it holds while it takes in a step of these outputs.
    pub fn bytes_with(&self, plan: &Plan, manifest: &Manifest, outputs: &[Rows]) -> usize {
        let step_bytes = |column: &Column| {
            plan.wanted[column.wanted].bytes(manifest, plan.extent, outputs[column.output].shape())
        };
        let laid_out =
            self.columns.iter().map(step_bytes).fold(0, usize::saturating_add).saturating_mul(self.capacity);
        laid_out.saturating_add(self.columns.iter().map(|column| column.waiting_bytes).sum())
    }

    pub fn filled_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.cell_bytes * column.rows * self.filled).sum()
    }

    /// What earlier messages have held of a requested output, if the program makes it.
    pub fn sent_bytes(&self, wanted: usize) -> usize {
        self.columns.iter().find(|column| column.wanted == wanted).map_or(0, |column| column.sent_bytes)
    }

    pub fn is_full(&self) -> bool {
        self.filled > 0 && self.filled == self.capacity
    }

    pub fn steps(&self) -> usize {
        self.filled
    }

    /// Whether a step's outputs can share a tensor with those that it has. One that is not `returned` only ends rows.
    pub fn check_shapes(
        &self,
        plan: &Plan,
        manifest: &Manifest,
        outputs: &[Rows],
        returned: bool,
    ) -> Result<()> {
        for column in &self.columns {
            let wanted = &plan.wanted[column.wanted];
            if !returned && wanted.expression.over_members.is_some() {
                continue;
            }
            let shape = &wanted.expression.shape(outputs[column.output].shape())[..];
            let name = || quoted(wanted.name(manifest));
            let check_fit = |last: &[usize], slot: &[usize]| {
                if last.iter().zip(slot).all(|(size, room)| size <= room) {
                    return Ok(());
                }
                Err(invalid!(
                    "output {}: a row ended with the shape {last:?}, and the next step that `every` returns \
                     has room for {slot:?}; send the rows in separate requests, or stream them without `every`",
                    name()
                ))
            };
            match &column.shape {
                Some(slot) if !returned => check_fit(shape, slot)?,
                Some(earlier) if earlier[..] != *shape => {
                    return Err(invalid!(
                        "output {} changed its shape from {earlier:?} to {shape:?}, so one response cannot hold it; stream it without `chunk`",
                        name()
                    ));
                }
                None if returned => {
                    column.waiting.iter().try_for_each(|(_, last)| check_fit(last.shape(), shape))?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes one row's plain outputs from row `batch_row` of a batch, for a step that is `scheduled` or is the row's
    /// last. They must have passed [`Self::check_shapes`].
    pub fn record(&mut self, row: usize, (batch, batch_row): (&[Option<HostRows>], usize), scheduled: bool) {
        for column in self.columns.iter_mut().filter(|column| column.is_plain) {
            let values = batch[column.output].as_ref().expect("a returned output is downloaded");
            column.record((row, self.filled), self.capacity, (values, batch_row), scheduled);
        }
    }

    /// Likewise for an expression.
    pub fn record_cells(&mut self, cells: &Cells) {
        let (slot, capacity, column) = (self.filled, self.capacity, self.column(cells.wanted));
        for &(row, index) in &cells.places {
            column.record((row, slot), capacity, (&cells.values, index), cells.is_returned);
        }
    }

    /// Closes the slot of a step that is returned.
    pub fn close_step(&mut self, step: u64) {
        for column in &mut self.columns {
            // It was not scheduled, and is returned because the last rows ended in it.
            if let Some((_, last)) = column.waiting.last() {
                column.lay_out(last.shape().into(), last.data().len(), self.capacity);
            }
        }
        self.first_step = if self.filled == 0 { step } else { self.first_step };
        self.last_step = step;
        self.filled += 1;
    }

    /// Begins the next message, once the columns have been taken. Returns the steps that this one spanned.
    pub fn reset(&mut self) -> Range<u64> {
        self.first_step..if std::mem::take(&mut self.filled) > 0 { self.last_step + 1 } else { 0 }
    }

    /// Empties a column into a tensor, closing the gaps of a message that is not full.
    pub fn take(&mut self, plan: &Plan, wanted: usize) -> Result<Tensor> {
        let (filled, capacity, column) = (self.filled, self.capacity, self.column(wanted));
        let (mut data, cell_shape) =
            (std::mem::take(&mut column.data), column.shape.take().unwrap_or_default());
        let (stride, used) = (capacity * column.cell_bytes, filled * column.cell_bytes);
        data.resize(column.rows.saturating_sub(1) * stride + used, 0);
        for row in (1..column.rows).filter(|_| used < stride) {
            data.copy_within(row * stride..row * stride + used, row * used);
        }
        data.truncate(column.rows * used);
        data.shrink_to_fit();
        column.sent_bytes += data.len();
        let leading = plan.wanted[wanted].extent(plan.extent).axes().chain(plan.step_axis.then_some(filled));
        Tensor::new(column.dtype, leading.chain(cell_shape).collect(), data.into())
    }

    fn column(&mut self, wanted: usize) -> &mut Column {
        self.columns
            .iter_mut()
            .find(|column| column.wanted == wanted)
            .expect("each wanted output has a column")
    }
}
