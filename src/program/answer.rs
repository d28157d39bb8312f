//! Collects a rollout's returned steps until they fill a message.
//!
//! Each returned step has a slot. A row that ends between two of them leaves its last output in the next slot.

use std::ops::Range;

use super::plan::{Plan, RequestedOutput};
use super::spec::Signature;
use super::version::Version;
use crate::api::{DType, Result, Shape, Tensor, invalid};
use crate::torch::{HostRows, Rows};

/// One output, laid out as `[rows, capacity, ...]` and zero wherever nothing was written.
#[derive(Default)]
struct Column {
    output: usize,
    /// Of one row at one step. `None` until it is known for this message.
    shape: Option<Shape>,
    cell_bytes: usize,
    data: Vec<u8>,
    /// The last outputs of rows that ended before a returned step had set the shape, and their total size.
    waiting: Vec<(usize, Tensor)>,
    waiting_bytes: usize,
}

impl Column {
    /// The waiting outputs go in the first slot, since the message has no step yet.
    fn lay_out(&mut self, shape: Shape, cell_bytes: usize, rows: usize, capacity: usize) {
        (self.shape, self.cell_bytes, self.waiting_bytes) = (Some(shape), cell_bytes, 0);
        self.data = vec![0; cell_bytes * rows * capacity];
        for (row, value) in std::mem::take(&mut self.waiting) {
            self.write_padded(row * capacity, &value);
        }
    }

    fn write(&mut self, cell: usize, bytes: &[u8]) {
        self.data[cell * self.cell_bytes..][..self.cell_bytes].copy_from_slice(bytes);
    }

    fn write_padded(&mut self, cell: usize, value: &Tensor) {
        let shape = self.shape.clone().expect("it has been laid out");
        self.write(cell, value.padded(shape, &vec![0; value.dtype().size()], false).data());
    }
}

/// The message being filled.
pub struct Answer {
    columns: Vec<Column>,
    rows: usize,
    capacity: usize,
    filled: usize,
    /// The indexes, within the request, of the first and last step that it holds.
    first_step: u64,
    last_step: u64,
}

impl Answer {
    pub fn new(plan: &Plan) -> Self {
        let outputs = plan.wanted.iter().filter_map(|wanted| {
            if let RequestedOutput::Output(output) = wanted { Some(*output) } else { None }
        });
        Self {
            columns: outputs.map(|output| Column { output, ..Column::default() }).collect(),
            rows: plan.rows,
            capacity: plan.steps_per_message as usize,
            filled: 0,
            first_step: 0,
            last_step: 0,
        }
    }

    pub fn outputs(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().map(|column| column.output)
    }

    pub fn allocated_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.data.len() + column.waiting_bytes).sum()
    }

    /// The most that it holds while it takes in a step of these outputs.
    pub fn bytes_with(&self, outputs: &[Rows]) -> usize {
        let cell_bytes = self.outputs().map(|output| outputs[output].bytes() / outputs[output].count());
        let laid_out = cell_bytes.sum::<usize>().saturating_mul(self.rows).saturating_mul(self.capacity);
        laid_out.saturating_add(self.columns.iter().map(|column| column.waiting_bytes).sum())
    }

    pub fn filled_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.cell_bytes * self.rows * self.filled).sum()
    }

    pub fn is_full(&self) -> bool {
        self.filled > 0 && self.filled == self.capacity
    }

    pub fn steps(&self) -> usize {
        self.filled
    }

    /// Whether a step's outputs can share a tensor with those that it has. One that is not `returned` only ends rows.
    pub fn check_shapes(&self, version: &Version, outputs: &[Rows], returned: bool) -> Result<()> {
        for column in &self.columns {
            let (name, shape) = (&signature(version, column).name, outputs[column.output].shape());
            let check_fit = |last: &[usize], slot: &[usize]| {
                if last.iter().zip(slot).all(|(size, room)| size <= room) {
                    return Ok(());
                }
                Err(invalid!(
                    "output `{name}`: a row ended with the shape {last:?}, and the next step that `every` returns \
                     has room for {slot:?}; send the rows in separate requests, or stream them without `every`"
                ))
            };
            match &column.shape {
                Some(slot) if !returned => check_fit(shape, slot)?,
                Some(earlier) if earlier[..] != *shape => {
                    return Err(invalid!(
                        "output `{name}` changed its shape from {earlier:?} to {shape:?}, so one response cannot hold it; stream it without `chunk`"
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

    /// Takes one row's outputs from row `batch_row` of a batch, for a step that is `scheduled` or is the row's last.
    /// They must have passed [`Self::check_shapes`].
    pub fn record(
        &mut self,
        version: &Version,
        row: usize,
        (batch, batch_row): (&[Option<HostRows>], usize),
        scheduled: bool,
    ) {
        let cell = row * self.capacity + self.filled;
        for column in &mut self.columns {
            let values = batch[column.output].as_ref().expect("a returned output is downloaded");
            let (signature, shape, bytes) =
                (signature(version, column), values.shape(), values.row(batch_row));
            if column.shape.is_none() && (scheduled || signature.is_fixed()) {
                column.lay_out(shape.into(), bytes.len(), self.rows, self.capacity);
            }
            // Only its elements' size matters here, and a program's bools are not checked until they are sent.
            let dtype = if signature.dtype == DType::Bool { DType::U8 } else { signature.dtype };
            let copy =
                || Tensor::new(dtype, shape.into(), bytes.to_vec().into()).expect("it is one whole row");
            match &column.shape {
                Some(slot) if slot[..] == *shape => column.write(cell, bytes),
                Some(_) => column.write_padded(cell, &copy()),
                None => {
                    column.waiting_bytes += size_of::<(usize, Tensor)>() + bytes.len();
                    column.waiting.push((row, copy()));
                }
            }
        }
    }

    /// Closes the slot of a step that is returned.
    pub fn close_step(&mut self, step: u64) {
        for column in &mut self.columns {
            // It was not scheduled, and is returned because the last rows ended in it.
            if let Some((_, last)) = column.waiting.last() {
                column.lay_out(last.shape().into(), last.data().len(), self.rows, self.capacity);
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
    pub fn take(&mut self, output: usize, dtype: DType, step_axis: bool) -> Result<Tensor> {
        let column = self
            .columns
            .iter_mut()
            .find(|column| column.output == output)
            .expect("each wanted output has a column");
        let (mut data, cell_shape) =
            (std::mem::take(&mut column.data), column.shape.take().unwrap_or_default());
        let (stride, used) = (self.capacity * column.cell_bytes, self.filled * column.cell_bytes);
        for row in (1..self.rows).filter(|_| used < stride) {
            data.copy_within(row * stride..row * stride + used, row * used);
        }
        data.truncate(self.rows * used);
        data.shrink_to_fit();
        let leading = [self.rows].into_iter().chain(step_axis.then_some(self.filled));
        Tensor::new(dtype, leading.chain(cell_shape).collect(), data.into())
    }
}

fn signature<'a>(version: &'a Version, column: &Column) -> &'a Signature {
    &version.manifest.step.outputs[column.output].signature
}
