//! Finds the regions that a request names and room for its inputs, and then copies those into it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outputs::SharedOutputs;
use super::regions::{Part, Regions};
use crate::api::units::show_size;
use crate::api::{Error, Result, quoted};
use crate::memory::{HostBudget, HostReservation};
use crate::registry::Registry;
use crate::service::wait;
use crate::wire::proto::inference::ModelInferRequest;
use crate::wire::shared_memory::{self, Location};
use crate::worker::Permit;

/// A system call takes about as long as copying this much.
const CALL_BYTES: usize = 4096;

/// A request's tensors in shared memory, before anything has been read.
pub struct SharedInputs {
    inputs: Vec<(String, Part)>,
    outputs: Vec<(String, Part)>,
    /// Counts the copies against `--max-queue` until the request does.
    permit: Permit,
}

impl SharedInputs {
    /// Grows `memory`, which covers the message of `size` bytes, to cover the copies too.
    pub async fn reserve(
        regions: &Regions,
        registry: &Registry,
        (request, size): (&ModelInferRequest, usize),
        memory: &HostReservation,
    ) -> Result<Self> {
        let inputs = request.inputs.iter().map(|input| (&input.name, Location::of(&input.parameters)));
        let outputs = request.outputs.iter().map(|output| (&output.name, Location::of(&output.parameters)));
        let (inputs, outputs) = (find(regions, "input", inputs)?, find(regions, "output", outputs)?);
        let bytes = inputs.iter().map(|(_, part)| part.bytes as usize).fold(0, usize::saturating_add);
        if bytes.saturating_add(size) > regions.max_message_bytes {
            return Err(Error::TooLarge(format!(
                "with its {} of inputs in shared memory, the request is larger than the {} of --max-message",
                show_size(bytes),
                show_size(regions.max_message_bytes)
            )));
        }
        let permit = registry.queue_budget.admit_reserved(size + bytes)?;
        let timeout = request.count("timeout").filter(|&timeout| timeout > 0).map(Duration::from_micros);
        let start_by = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        wait::for_memory_by(memory, memory.bytes().max(size) + bytes, start_by).await?;
        Ok(Self { inputs, outputs, permit })
    }

    /// What [`Self::copy_into`] takes time in proportion to.
    pub fn work_bytes(&self) -> usize {
        self.permit.bytes() + (self.inputs.len() + self.outputs.len()) * CALL_BYTES
    }

    /// Leaves a request that names no region. After an error it is as it was.
    pub fn copy_into(
        self,
        request: &mut ModelInferRequest,
        host: &Arc<HostBudget>,
    ) -> Result<(SharedOutputs, Permit)> {
        let refusal = |kind, name: &str, why| Error::Invalid(why).about(subject(kind, name));
        for (name, part) in &self.outputs {
            part.check_writable().map_err(|why| refusal("output", name, why))?;
        }
        let read = |(name, part): &(String, Part)| part.read().map_err(|why| refusal("input", name, why));
        shared_memory::inline(request, self.inputs.iter().map(read).collect::<Result<_>>()?)?;
        Ok((SharedOutputs::new(self.outputs, host.clone()), self.permit))
    }
}

fn find<'a>(
    regions: &Regions,
    kind: &str,
    tensors: impl Iterator<Item = (&'a String, Result<Option<Location<'a>>>)>,
) -> Result<Vec<(String, Part)>> {
    let mut parts = Vec::new();
    for (name, location) in tensors {
        let part = location.and_then(|location| location.map(|location| regions.part(location)).transpose());
        parts
            .extend(part.map_err(|error| error.about(subject(kind, name)))?.map(|part| (name.clone(), part)));
    }
    Ok(parts)
}

fn subject(kind: &str, name: &str) -> String {
    format!("{kind} {}", quoted(name))
}
