//! Turns a rollout's collected steps and its state into messages.

use std::time::Duration;

use super::noise;
use super::plan::check_message;
use super::reduce;
use super::requested::{RequestedOutput, Source};
use super::rollout::Rollout;
use super::state::{self, RowProgress};
use super::version::Version;
use crate::api::{DType, Error, Expression, Message, Result, SequenceStatus, Tensor, invalid};
use crate::torch::{Device, Fault, RowSource, Rows};
use crate::worker::reply::ReplySender;

/// Small rows of state are sliced together, up to this size.
const SLICED_BYTES: usize = 256 << 10;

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
    pub fn returned_state_bytes(&self, version: &Version) -> usize {
        let bytes = |wanted: &RequestedOutput| {
            let Source::State(input) = wanted.source else { return None };
            Some(wanted.bytes(&version.manifest, self.plan.extent, self.held(version, 0, input)?.shape))
        };
        self.plan.wanted.iter().filter_map(bytes).fold(0, usize::saturating_add)
    }

    /// Empties the answer into a message. Only the `last` holds state.
    pub fn take_message(&mut self, version: &Version, last: bool) -> Result<Message> {
        // Whatever can fail comes first, so that the steps are still there to be sent without the state.
        let mut others = Vec::new();
        for wanted in &self.plan.wanted {
            match wanted.source {
                Source::State(input) if last => others.push(self.read_state(version, wanted, input)?),
                // A step that has failed may have run for some rows.
                Source::StepsRun => others.push(self.integers(|row| row.steps_run.min(self.step))?),
                Source::MemberSeeds => others.push(self.integers(|row| row.seed)?),
                Source::State(_) | Source::Output(_) => {}
            }
        }
        if last {
            let other_bytes: usize = others.iter().map(|tensor| tensor.data().len()).sum();
            check_message(other_bytes + self.answer.filled_bytes(), version.run_settings.max_message_bytes)?;
        }
        let (mut others, mut outputs) = (others.into_iter(), Vec::with_capacity(self.plan.wanted.len()));
        for (index, wanted) in self.plan.wanted.iter().enumerate() {
            let tensor = match wanted.source {
                Source::Output(_) => self.answer.take(&self.plan, index)?,
                Source::State(_) if !last => continue,
                _ => others.next().expect("it has been read"),
            };
            outputs.push((wanted.name(&version.manifest).to_owned(), tensor));
        }
        let steps = self.answer.reset();
        let has_position = self.plan.in_sequence || self.plan.options.from_sequence.is_some();
        let position = has_position.then_some(self.origin + steps.end);
        Ok(Message {
            version: version.number,
            outputs,
            step: steps.start,
            position,
            seed: self.seed,
            members: self.plan.extent.members.map(|members| members as u64),
            last,
            sequence_status: (last && self.plan.in_sequence).then(|| SequenceStatus {
                origin: self.origin,
                is_durable: false,
                lifetime: if self.ends_sequence(true) {
                    Duration::ZERO
                } else {
                    version.manifest.idle_timeout
                },
            }),
        })
    }

    fn integers(&self, of: impl Fn(&RowProgress) -> u64) -> Result<Tensor> {
        state::numbers(DType::I64, self.plan.extent, &self.rows, of)
    }

    /// The value that an input would get at each row's next step.
    fn read_state(&self, version: &Version, wanted: &RequestedOutput, index: usize) -> Result<Tensor> {
        let input = &version.manifest.step.inputs[index];
        let (signature, rows, device) = (&input.signature, 0..self.rows.len(), version.run_settings.device);
        let value = |row| self.held(version, row, index).expect("a row that has committed holds every input");
        let shape = if input.fill.is_some() { signature.shape_near(0) } else { value(0).shape.into() };
        if input.fill.is_none() && rows.clone().any(|row| *value(row).shape != *shape) {
            return Err(invalid!(
                "the rows of `{}` differ in shape; ask for their state in separate requests",
                signature.name
            ));
        }
        wanted.check_shape(&version.manifest, &shape)?;
        let bytes = wanted.bytes(&version.manifest, self.plan.extent, &shape);
        check_message(bytes, version.run_settings.max_message_bytes)?;
        let (mut data, row_bytes) = (Vec::with_capacity(bytes), signature.bytes_of(&shape));
        let group = (SLICED_BYTES / row_bytes.max(1)).max(1);
        for first in rows.clone().step_by(group).filter(|_| bytes > 0) {
            let rows = first..rows.end.min(first + group);
            let mut filled = Vec::new();
            let sources: Vec<_> = if let Some(fill) = input.fill {
                let keys = noise::Keys::new(fill, signature);
                let keys: Vec<_> = rows.map(|row| keys.of(self.rows[row].seed, self.position(row))).collect();
                filled.resize(keys.len() * row_bytes, 0);
                noise::write(fill, signature, &keys, &mut filled);
                filled.chunks(row_bytes).map(RowSource::Host).collect()
            } else {
                rows.map(|row| value(row).source).collect()
            };
            append(&mut data, device, &sources, (signature.dtype, &shape), &wanted.expression)
                .map_err(|fault| Error::Aborted(format!("cannot read `{}`: {fault}", signature.name)))?;
        }
        let shape = self.plan.extent.axes().chain(wanted.expression.shape(&shape));
        Tensor::new(signature.dtype, shape.collect(), data.into())
    }
}

/// Adds the bytes of the rows' values, or of a slice of each.
fn append(
    data: &mut Vec<u8>,
    device: Device,
    sources: &[RowSource<'_>],
    (dtype, shape): (DType, &[usize]),
    expression: &Expression,
) -> Result<(), Fault> {
    if expression.is_plain() {
        return sources.iter().try_for_each(|source| source.append_to(data, device));
    }
    let host = reduce::slice(&Rows::gather(device, dtype, shape, sources)?, expression)?.download()?;
    device.synchronize()?;
    (0..sources.len()).for_each(|row| data.extend_from_slice(host.row(row)));
    Ok(())
}
