//! Copies a response's outputs to the regions that its request named.

use std::sync::Arc;

use bytes::Bytes;

use super::regions::Part;
use crate::api::{Error, Result, quoted};
use crate::memory::HostBudget;
use crate::service::wait;
use crate::wire::proto::inference::ModelInferResponse;
use crate::wire::shared_memory;

/// The room that is left for each output. A stream's responses lie end to end, since its client may be reading one
/// while the next is written.
pub struct SharedOutputs {
    rooms: Vec<(String, Part)>,
    host: Arc<HostBudget>,
}

/// Where each of a response's outputs has been written, with its index.
#[derive(Default)]
pub struct Written(Vec<(usize, Part)>);

impl SharedOutputs {
    pub(super) fn new(rooms: Vec<(String, Part)>, host: Arc<HostBudget>) -> Self {
        Self { rooms, host }
    }

    pub fn is_empty(&self) -> bool {
        self.rooms.is_empty()
    }

    /// Its steps have been committed, so a failure is `Aborted`.
    pub fn write(&mut self, response: &ModelInferResponse) -> impl Future<Output = Result<Written>> + use<> {
        let (copies, host) = (self.place(response), self.host.clone());
        async move {
            let copies = copies?;
            let bytes = copies.iter().map(|copy| copy.data.len()).sum();
            // A call that is cancelled gives up its own reservation.
            let memory = host.count(bytes);
            let write = move || (copies.into_iter().map(OutputCopy::write).collect::<Result<_>>(), memory).0;
            wait::offload(bytes, write).await?.map(Written)
        }
    }

    fn place(&mut self, response: &ModelInferResponse) -> Result<Vec<OutputCopy>> {
        let mut copies = Vec::new();
        for (index, (output, data)) in response.outputs.iter().zip(&response.raw_output_contents).enumerate()
        {
            let Some((name, room)) = self.rooms.iter_mut().find(|(name, _)| *name == output.name) else {
                continue;
            };
            // Only a language model's can fail here. A step program's worker has refused the step.
            let part = room.take_front(data.len() as u64).ok_or_else(|| {
                let (needed, left) = (data.len(), room.bytes);
                aborted(name, format!("it needs {needed} bytes, and `shared_memory_byte_size` leaves {left}"))
            })?;
            copies.push(OutputCopy { index, name: name.clone(), part, data: data.clone() });
        }
        Ok(copies)
    }
}

impl Written {
    /// Takes those outputs' bytes out of the response.
    pub fn refer(self, response: &mut ModelInferResponse) {
        self.0.iter().for_each(|(index, part)| shared_memory::refer(response, *index, &part.location()));
    }
}

struct OutputCopy {
    index: usize,
    name: String,
    part: Part,
    data: Bytes,
}

impl OutputCopy {
    fn write(self) -> Result<(usize, Part)> {
        self.part.write(&self.data).map_err(|why| aborted(&self.name, why))?;
        Ok((self.index, self.part))
    }
}

fn aborted(output: &str, why: String) -> Error {
    Error::Aborted(format!("output {} was computed, but cannot be written: {why}", quoted(output)))
}
