//! Collects a rollout's returned steps, and turns them into messages.

use std::time::Duration;

use super::noise;
use super::plan::{Plan, Wanted, check_message};
use super::rollout::Rollout;
use super::spec::STEPS_RUN;
use super::version::Version;
use crate::api::{DType, Error, Message, Number, Result, Shape, Standing, Tensor, invalid};
use crate::torch::{Fault, HostRows, Rows, Source};
use crate::worker::reply::Replier;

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
        let outputs = plan
            .wanted
            .iter()
            .filter_map(|wanted| if let Wanted::Output(output) = wanted { Some(*output) } else { None });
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

    fn filled_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.cell_bytes * self.rows * self.filled).sum()
    }

    pub fn is_full(&self) -> bool {
        self.filled > 0 && self.filled == self.capacity
    }

    pub fn has_steps(&self) -> bool {
        self.filled > 0
    }

    /// Takes one row's outputs for the current step, from its place in a batch.
    pub fn record(&mut self, version: &Version, row: usize, batch: &[Option<HostRows>], place: usize) {
        for index in 0..self.columns.len() {
            let values = batch[self.columns[index].output].as_ref().expect("a returned output is downloaded");
            let cell = values.row(place);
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
        check_message(bytes.saturating_add(other_bytes), version.site.max_message_bytes)?;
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

    /// Empties a column into a tensor, closing the gaps of a message that is not full.
    fn take(&mut self, output: usize, dtype: DType, step_axis: bool) -> Result<Tensor> {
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

impl Rollout {
    /// Sends the steps collected so far. Clients expect outputs in every message but the last.
    pub fn emit(&mut self, version: &Version, replier: &mut Replier) -> Result<()> {
        let message = self.take_message(version, false)?;
        if !message.outputs.is_empty() {
            replier.send(Ok(message));
        }
        Ok(())
    }

    /// The state that its last message returns.
    pub fn returned_state_bytes(&self) -> usize {
        let wanted = self.plan.wanted.iter();
        let inputs =
            wanted.filter_map(|wanted| if let Wanted::State(input) = wanted { Some(*input) } else { None });
        let held = inputs.flat_map(|input| self.rows.iter().filter_map(move |row| row.state.get(input)));
        held.map(|held| held.row.bytes()).sum()
    }

    /// Empties the answer into a message. Only the `last` holds state.
    pub fn take_message(&mut self, version: &Version, last: bool) -> Result<Message> {
        let step = &version.manifest.step;
        // Whatever can fail comes first, so that the steps are still there to be sent without the state.
        let wanted_states = self.plan.wanted.iter().filter_map(|wanted| match *wanted {
            Wanted::State(index) if last => Some(self.read_state(version, index)),
            _ => None,
        });
        let states: Vec<_> = wanted_states.collect::<Result<_>>()?;
        if last {
            let state_bytes: usize = states.iter().map(|tensor| tensor.data().len()).sum();
            let count_bytes = if self.plan.wanted.contains(&Wanted::StepsRun) {
                self.rows.len() * DType::I64.size()
            } else {
                0
            };
            check_message(
                state_bytes + count_bytes + self.answer.filled_bytes(),
                version.site.max_message_bytes,
            )?;
        }
        let (mut states, mut outputs) = (states.into_iter(), Vec::with_capacity(self.plan.wanted.len()));
        for &wanted in &self.plan.wanted {
            let (name, tensor) = match wanted {
                Wanted::Output(index) => {
                    let signature = &step.outputs[index].signature;
                    (signature.name.as_str(), self.answer.take(index, signature.dtype, self.plan.step_axis)?)
                }
                Wanted::StepsRun => {
                    let counts = self.rows.iter().map(|row| Number::Int(row.steps_run.into()));
                    (STEPS_RUN, Tensor::from_numbers(DType::I64, [self.rows.len()][..].into(), counts)?)
                }
                Wanted::State(index) => match states.next() {
                    Some(state) => (step.inputs[index].signature.name.as_str(), state),
                    None => continue,
                },
            };
            outputs.push((name.to_owned(), tensor));
        }
        let steps_held =
            if std::mem::take(&mut self.answer.filled) > 0 { self.answer.last_step + 1 } else { 0 };
        let position = self.plan.in_sequence.then_some(self.origin + steps_held);
        Ok(Message {
            version: version.number,
            outputs,
            step: self.answer.first_step,
            position,
            seed: self.seed,
            last,
            standing: (last && self.plan.in_sequence).then(|| Standing {
                origin: self.origin,
                lifetime: if self.ends_sequence(true) {
                    Duration::ZERO
                } else {
                    version.manifest.idle_timeout
                },
            }),
        })
    }

    /// The value that an input would get at each row's next step.
    fn read_state(&self, version: &Version, index: usize) -> Result<Tensor> {
        let input = &version.manifest.step.inputs[index];
        let signature = &input.signature;
        let (rows, device) = (0..self.rows.len(), version.site.device);
        let tensor = |shape: &[usize], data: Vec<u8>| {
            Tensor::new(signature.dtype, [rows.len()].iter().chain(shape).copied().collect(), data.into())
        };
        if let Some(fill) = input.fill {
            let (keys, shape) = (noise::Keys::new(fill, signature), signature.shape_near(0));
            let keys: Vec<_> =
                rows.clone().map(|row| keys.of(self.seed_of(row), self.position(row))).collect();
            let mut data = vec![0; rows.len() * signature.bytes_of(&shape)];
            noise::write(fill, signature, &keys, &mut data);
            return tensor(&shape, data);
        }
        let value = |row| self.held(version, row, index).expect("a row that has committed holds every input");
        let shape = value(0).shape;
        if rows.clone().any(|row| value(row).shape != shape) {
            return Err(invalid!(
                "the rows of `{}` differ in shape; ask for their state in separate requests",
                signature.name
            ));
        }
        let read = || -> Result<Vec<u8>, Fault> {
            let mut data = Vec::with_capacity(rows.len() * signature.bytes_of(shape));
            for row in rows.clone() {
                let Source::Row(row) = value(row).source else {
                    unreachable!("what is held is on the device")
                };
                row.append_to(&mut data, device)?;
            }
            Ok(data)
        };
        tensor(
            shape,
            read().map_err(|fault| Error::Aborted(format!("cannot read `{}`: {fault}", signature.name)))?,
        )
    }
}
