//! Collects a rollout's returned steps until they fill a message.

use std::ops::Range;

use super::plan::{Plan, RequestedOutput, check_message};
use super::version::Version;
use crate::api::{DType, Error, Result, Shape, Tensor, invalid};
use crate::torch::{HostRows, Rows};

/// One output, laid out as `[rows, capacity, ...]` and zero wherever nothing was written.
struct Column {
    output: usize,
    /// Of one row at one step. `None` until the message's first value arrives.
    shape: Option<Shape>,
    cell_bytes: usize,
    data: Vec<u8>,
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
    /// Why it cannot be sent. The step that showed this has committed all the same.
    pub problem: Option<Error>,
}

impl Answer {
    pub fn new(plan: &Plan) -> Self {
        let outputs = plan.wanted.iter().filter_map(|wanted| {
            if let RequestedOutput::Output(output) = wanted { Some(*output) } else { None }
        });
        Self {
            columns: outputs
                .map(|output| Column { output, shape: None, cell_bytes: 0, data: Vec::new() })
                .collect(),
            rows: plan.rows,
            capacity: plan.steps_per_message as usize,
            filled: 0,
            first_step: 0,
            last_step: 0,
            problem: None,
        }
    }

    pub fn outputs(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().map(|column| column.output)
    }

    pub fn allocated_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.data.len()).sum()
    }

    /// What it comes to once it has a step of these outputs.
    pub fn bytes_with(&self, outputs: &[Rows]) -> usize {
        let cell_bytes = self.outputs().map(|output| outputs[output].bytes() / outputs[output].count());
        cell_bytes.sum::<usize>().saturating_mul(self.rows).saturating_mul(self.capacity)
    }

    pub fn filled_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.cell_bytes * self.rows * self.filled).sum()
    }

    pub fn is_full(&self) -> bool {
        self.filled > 0 && self.filled == self.capacity
    }

    pub fn has_steps(&self) -> bool {
        self.filled > 0
    }

    /// Takes one row's outputs for the current step, from row `batch_row` of a batch.
    pub fn record(&mut self, version: &Version, row: usize, batch: &[Option<HostRows>], batch_row: usize) {
        for index in 0..self.columns.len() {
            let values = batch[self.columns[index].output].as_ref().expect("a returned output is downloaded");
            let cell = values.row(batch_row);
            if self.problem.is_none() && self.columns[index].shape.as_deref() != Some(values.shape()) {
                self.problem = self.lay_out(version, index, values.shape(), cell.len()).err();
            }
            if self.problem.is_none() {
                self.columns[index].data[(row * self.capacity + self.filled) * cell.len()..][..cell.len()]
                    .copy_from_slice(cell);
            }
        }
    }

    fn lay_out(&mut self, version: &Version, index: usize, shape: &[usize], cell_bytes: usize) -> Result<()> {
        let bytes = cell_bytes.saturating_mul(self.rows).saturating_mul(self.capacity);
        let other_bytes = self.allocated_bytes();
        let column = &mut self.columns[index];
        if let Some(earlier) = &column.shape {
            let name = &version.manifest.step.outputs[column.output].signature.name;
            return Err(invalid!(
                "output `{name}` changed its shape from {earlier:?} to {shape:?}, so one response cannot hold it; stream it without `chunk`"
            ));
        }
        check_message(bytes.saturating_add(other_bytes), version.run_settings.max_message_bytes)?;
        *column =
            Column { output: column.output, shape: Some(shape.into()), cell_bytes, data: vec![0; bytes] };
        Ok(())
    }

    /// Rows that became `done` were recorded in case the step proved to be the last. If not, that is undone.
    pub fn close_step(&mut self, step: u64, returned: bool, newly_done: impl Iterator<Item = usize>) {
        if self.problem.is_some() {
            return;
        }
        if returned {
            self.first_step = if self.filled == 0 { step } else { self.first_step };
            self.last_step = step;
            self.filled += 1;
            return;
        }
        if self.filled == 0 {
            // The step that is returned may have another shape.
            self.columns.iter_mut().for_each(|column| (column.shape, column.data) = (None, Vec::new()));
            return;
        }
        for row in newly_done {
            for column in &mut self.columns {
                column.data[(row * self.capacity + self.filled) * column.cell_bytes..][..column.cell_bytes]
                    .fill(0);
            }
        }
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
