//! Turns a rollout's collected steps and its state into messages.

use std::time::Duration;

use super::noise;
use super::plan::{RequestedOutput, check_message};
use super::rollout::Rollout;
use super::spec::STEPS_RUN;
use super::version::Version;
use crate::api::{DType, Error, Message, Number, Result, SequenceStatus, Tensor, invalid};
use crate::torch::RowSource;
use crate::worker::reply::ReplySender;

impl Rollout {
    /// Sends the steps collected so far. Clients expect outputs in every message but the last.
    pub fn emit(&mut self, version: &Version, replier: &mut ReplySender) -> Result<()> {
        let message = self.take_message(version, false)?;
        if !message.outputs.is_empty() {
            replier.send(Ok(message));
        }
        Ok(())
    }

    /// The state that its last message returns.
    pub fn returned_state_bytes(&self) -> usize {
        let inputs = self.plan.returned_state();
        let held = inputs.flat_map(|input| self.rows.iter().filter_map(move |row| row.state.get(input)));
        held.map(|held| held.row.bytes()).sum()
    }

    /// Empties the answer into a message. Only the `last` holds state.
    pub fn take_message(&mut self, version: &Version, last: bool) -> Result<Message> {
        let step = &version.manifest.step;
        // Whatever can fail comes first, so that the steps are still there to be sent without the state.
        let inputs = self.plan.returned_state().filter(|_| last);
        let states: Vec<_> = inputs.map(|input| self.read_state(version, input)).collect::<Result<_>>()?;
        if last {
            let state_bytes: usize = states.iter().map(|tensor| tensor.data().len()).sum();
            let count_bytes = if self.plan.wanted.contains(&RequestedOutput::StepsRun) {
                self.rows.len() * DType::I64.size()
            } else {
                0
            };
            check_message(
                state_bytes + count_bytes + self.answer.filled_bytes(),
                version.run_settings.max_message_bytes,
            )?;
        }
        let (mut states, mut outputs) = (states.into_iter(), Vec::with_capacity(self.plan.wanted.len()));
        for &wanted in &self.plan.wanted {
            let (name, tensor) = match wanted {
                RequestedOutput::Output(index) => {
                    let signature = &step.outputs[index].signature;
                    (signature.name.as_str(), self.answer.take(index, signature.dtype, self.plan.step_axis)?)
                }
                RequestedOutput::StepsRun => {
                    let counts = self.rows.iter().map(|row| Number::Int(row.steps_run.into()));
                    (STEPS_RUN, Tensor::from_numbers(DType::I64, [self.rows.len()][..].into(), counts)?)
                }
                RequestedOutput::State(index) => match states.next() {
                    Some(state) => (step.inputs[index].signature.name.as_str(), state),
                    None => continue,
                },
            };
            outputs.push((name.to_owned(), tensor));
        }
        let steps = self.answer.reset();
        let position = self.plan.in_sequence.then_some(self.origin + steps.end);
        Ok(Message {
            version: version.number,
            outputs,
            step: steps.start,
            position,
            seed: self.seed,
            last,
            sequence_status: (last && self.plan.in_sequence).then(|| SequenceStatus {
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
        let (rows, device) = (0..self.rows.len(), version.run_settings.device);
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
        let mut data = Vec::with_capacity(rows.len() * signature.bytes_of(shape));
        for row in rows.clone() {
            let RowSource::Row(row) = value(row).source else {
                unreachable!("what is held is on the device")
            };
            row.append_to(&mut data, device)
                .map_err(|fault| Error::Aborted(format!("cannot read `{}`: {fault}", signature.name)))?;
        }
        tensor(shape, data)
    }
}
