//! The portable back end on a GPU, where a step's speed depends on how seldom the host calls the device.
//!
//! A step's indices and draws go up in one copy, the `sampler` runs on the device, and tokens come back in one copy.
//! A step that only decodes is padded to a bucket, whose `work` is replayed as one of the `graphs`.

mod graphs;
mod sampler;
mod work;

use tch::TchError;

use super::Portable;
use super::plan::{Plan, max_gathered_tokens};
use crate::api::DType;
use crate::llm::model::architecture::Architecture;
use crate::llm::model::{Backend, Capacity, Checkpoint, ModelError, Prediction, Segment, StepLimits, step};
use crate::llm::sampling::Draw;
use crate::torch::{Device, Fault, Rows, between_captures};
use graphs::Graphs;
use sampler::Method;
use work::Work;

/// What it needs beyond the plain back end: the sampler's temporaries, and the spare page.
pub fn scratch_bytes(architecture: &Architecture, step: StepLimits, page_bytes: usize) -> usize {
    sampler::scratch_bytes(step.logit_rows, architecture.vocab_size) + page_bytes
}

pub struct GpuBackend {
    /// Its cache has one page more than the caller knows of. That is the last, and rows of padding write there.
    model: Portable,
    device: Device,
    graphs: Graphs,
    pinned: PinnedBuffers,
}

/// Every step is waited for, so the next can use the same ones.
#[derive(Default)]
struct PinnedBuffers {
    inputs: Option<Rows>,
    tokens: Option<Rows>,
    logits: Option<Rows>,
}

/// The first `count` rows of `buffer`, which grows if it must.
fn reuse(buffer: &mut Option<Rows>, dtype: DType, count: usize, shape: &[usize]) -> Result<Rows, Fault> {
    match buffer {
        Some(buffer) if buffer.count() >= count => buffer,
        _ => buffer.insert(Rows::pinned(dtype, count.next_power_of_two(), shape)?),
    }
    .range(0..count)
}

/// Queues a copy of the first `count` of `rows`, unless that is none.
fn download(rows: &Rows, count: usize, buffer: &mut Option<Rows>) -> Result<Option<Rows>, Fault> {
    if count == 0 {
        return Ok(None);
    }
    let mut host = reuse(buffer, rows.dtype(), count, rows.shape())?;
    host.copy_from(&rows.range(0..count)?).map(|()| Some(host))
}

fn read<T: tch::kind::Element + Default>(host: Option<Rows>, values: &mut Vec<T>) -> Result<(), TchError> {
    let len = host.as_ref().map_or(0, |host| host.tensor().numel());
    values.resize(len, T::default());
    host.map_or(Ok(()), |host| host.tensor().f_copy_data(values, len))
}

impl GpuBackend {
    /// The graphs' memory is charged to `version`.
    pub fn load(
        checkpoint: &Checkpoint,
        (device, cuda_graphs): (Device, bool),
        version: (&str, u64),
        capacity: Capacity,
    ) -> Result<Self, ModelError> {
        let model =
            Portable::load(checkpoint, device.to_tch(), Capacity { pages: capacity.pages + 1, ..capacity })?;
        // Nearly every prompt has a shape of its own.
        device.avoid_cudnn_attention();
        let graphs = Graphs::new(device, version, cuda_graphs);
        Ok(Self { model, device, graphs, pinned: PinnedBuffers::default() })
    }

    /// Without the spare page, whose number is thus `pages`.
    fn capacity(&self) -> Capacity {
        Capacity { pages: self.model.capacity.pages - 1, ..self.model.capacity }
    }

    fn bucketed(&mut self, segments: &[Segment]) -> Option<Plan> {
        let architecture = &self.model.decoder.architecture;
        let mut most_tokens = max_gathered_tokens(architecture);
        if !self.graphs.begin_step() {
            // With memory to spare, half of the graphs' budget may go to the copy that attention reads.
            let token_bytes = 2 * architecture.kv_width() * self.model.kind.elt_size_in_bytes();
            most_tokens = most_tokens.max(self.device.graph_budget_bytes() / 2 / token_bytes);
        }
        Plan::bucketed(segments, self.capacity().pages as u32, most_tokens)
    }

    /// Leaves the logits of the rows that have no draw in the model's buffer, and returns the others' tokens.
    fn step(&mut self, segments: &[Segment], draws: &[Option<Draw>]) -> Result<Vec<i64>, Fault> {
        let bucketed = self.bucketed(segments);
        let is_bucketed = bucketed.is_some();
        let Plan { shape, mut indices } =
            bucketed.unwrap_or_else(|| Plan::new(segments, &self.model.decoder.architecture));

        // The host's rows of logits are put first, so that they come back in one copy.
        let mut wanted: Vec<_> = indices.iter().copied().zip(draws.iter().copied()).collect();
        wanted.sort_by_key(|(_, draw)| draw.is_some());
        indices.iter_mut().zip(&wanted).for_each(|(index, &(row, _))| *index = row);
        let draw = |row: usize| wanted.get(row).and_then(|&(_, draw)| draw).unwrap_or(Draw::Greedy);
        indices.extend((0..shape.logit_rows).map(draw).flat_map(sampler::encode));
        let method = draws.iter().flatten().copied().map(Method::of).max().unwrap_or(Method::Greedy);

        let mut inputs = reuse(&mut self.pinned.inputs, DType::I64, indices.len(), &[])?;
        inputs.write(|bytes| {
            bytes.as_chunks_mut().0.iter_mut().zip(indices).for_each(|(to, index)| *to = index.to_ne_bytes());
        })?;
        let work = Work { shape, method };
        let outputs = if is_bucketed {
            self.graphs.run(&self.model, work, &inputs)?
        } else {
            work.run(&self.model, &inputs.upload(self.device)?)?
        };

        let host_rows = draws.iter().filter(|draw| draw.is_none()).count();
        let logits = download(&outputs.logits, host_rows, &mut self.pinned.logits)?;
        let drawn = outputs.tokens.range(host_rows..draws.len())?;
        let drawn = download(&drawn, drawn.count(), &mut self.pinned.tokens)?;
        self.device.synchronize()?;
        let mut tokens = Vec::new();
        read(logits, &mut self.model.logits)?;
        read(drawn, &mut tokens)?;
        Ok(tokens)
    }
}

impl Backend for GpuBackend {
    /// It captures nothing, so it may run on a loader's thread.
    fn forward(&mut self, segments: &[Segment]) -> Result<&mut [f32], ModelError> {
        step::check(segments, &self.model.decoder.architecture, self.capacity())?;
        self.model.forward(segments)
    }

    fn predict(
        &mut self,
        segments: &[Segment],
        draws: &[Option<Draw>],
    ) -> Result<Vec<Prediction<'_>>, ModelError> {
        step::check(segments, &self.model.decoder.architecture, self.capacity())?;
        if segments.is_empty() {
            return Ok(Vec::new());
        }
        let tokens = self.step(segments, draws).map_err(|fault| TchError::Torch(fault.full_text().into()))?;
        let mut tokens = tokens.into_iter().map(sampler::decode).map(Prediction::Token);
        let vocab_size = self.model.decoder.architecture.vocab_size;
        let mut logits = self.model.logits.chunks_exact_mut(vocab_size).map(Prediction::Logits);
        Ok(draws
            .iter()
            .filter_map(|draw| if draw.is_some() { tokens.next() } else { logits.next() })
            .collect())
    }

    fn resize_cache(&mut self, pages: usize) -> Result<(), ModelError> {
        self.graphs.clear();
        // It will be asked again soon, which would free any new graph.
        self.model.resize_cache(pages + 1).inspect_err(|_| _ = self.graphs.release())
    }

    fn release_memory(&mut self) -> bool {
        self.graphs.release()
    }
}

impl Drop for GpuBackend {
    /// A version may be freed on any thread.
    fn drop(&mut self) {
        between_captures(|| {
            self.graphs.clear();
            self.pinned = PinnedBuffers::default();
        });
    }
}
