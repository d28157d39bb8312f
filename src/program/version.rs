//! One version of a step model: loaded, warmed, and from then on never changed.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::graph_cache::GraphCache;
use super::manifest::{self, ManifestSource};
use super::noise;
use super::spec::{FileRef, Fill, Function, Init, Manifest, STEPS_RUN, Stage};
use super::usage::{VersionUsage, Weights};
use crate::api::units::show_size;
use crate::api::{DType, Error, ModelInfo, Result, Tensor, TensorInfo};
use crate::telemetry::Statistics;
use crate::torch::{
    self, Device, Fault, Format, MemoryMeter, Mode, Program, Row, RowSource, Rows, StateStore,
};

/// The server's settings that apply to every step program.
#[derive(Debug, Clone, Copy)]
pub struct RunSettings {
    pub device: Device,
    pub max_message_bytes: usize,
    pub cuda_graphs: bool,
}

pub struct Version {
    pub(super) name: String,
    pub number: u64,
    pub fingerprint: String,
    pub statistics: Statistics,
    /// Tells this load from every other, even of the same number.
    pub(super) serial: u64,
    pub run_settings: RunSettings,
    pub manifest: Manifest,
    /// Declared before the programs so that it is dropped first: graphs point to their weights.
    pub(super) graphs: Mutex<GraphCache>,
    pub step: Program,
    pub start: Option<Program>,
    /// Each input's `init` value on the device. Sequences read it until they have a value of their own.
    pub(super) initial: Vec<Option<Row>>,
    /// A program may hold on to an input, which must then be memory that the allocator counts.
    pub(super) may_keep_inputs: bool,
    pub mode: Mode,
    /// Batches are padded up to this. By default `torch.export` rules a batch of one out.
    pub min_rows: usize,
    pub(super) store: Arc<StateStore>,
    pub(super) usage: Mutex<VersionUsage>,
    weights: Weights,
}

impl Version {
    /// `load` without the warm-up: no step has run, so the mode is not settled and the manifest is unproved.
    pub fn open(
        name: &str,
        number: u64,
        manifest_path: &Path,
        folder: &Path,
        run_settings: RunSettings,
    ) -> Result<Self> {
        static LOADS: AtomicU64 = AtomicU64::new(0);
        let device = run_settings.device;
        device.attach().map_err(|fault| Error::Internal(fault.to_string()))?;
        let (device_kind, limit_bytes) = (device.kind(), device.memory().limit_bytes);
        let mut manifest =
            manifest::read(ManifestSource { path: manifest_path, folder, device_kind, limit_bytes })?;
        if !device.is_cpu()
            && manifest.inputs().any(|input| input.fill.is_some_and(|fill| fill != Fill::Step))
        {
            noise::prepare_gpu(device);
        }

        let meter = MemoryMeter::start(device);
        let refuse = |file: &FileRef, problem: String| {
            if meter.shortfall_bytes(None).is_some() {
                return no_room(&manifest, file, "does not fit", device);
            }
            manifest.error_at(file.line, format!("{} {problem}", file.path.display()))
        };
        for library in &manifest.operators {
            torch::load_operators(&library.path).map_err(|problem| refuse(library, problem))?;
        }
        let load = |function: &Function| {
            Program::load(&function.program.path, device)
                .map_err(|problem| refuse(&function.program, problem))
        };
        let (step, start) = (load(&manifest.step)?, manifest.start.as_ref().map(load).transpose()?);
        let store = StateStore::new(device, (name, number));
        let initial = manifest.step.inputs.iter().map(|input| match &input.init {
            Some(Init::Value(value)) => upload(device, &store, value).map(Some),
            _ => Ok(None),
        });
        let initial = initial
            .collect::<Result<_, _>>()
            .map_err(|fault| refuse(&manifest.step.program, fault.to_string()))?;

        let packages = [&step].into_iter().chain(&start).map(Program::package_weight_bytes);
        let package_bytes: usize = packages
            .sum::<Result<_, _>>()
            .map_err(|fault| refuse(&manifest.step.program, fault.to_string()))?;
        let weights =
            Weights::reserve((name, number), device, meter.growth_bytes().max(0) as usize, package_bytes)
                .ok_or_else(|| no_room(&manifest, &manifest.step.program, "does not fit", device))?;

        let mut graphs = GraphCache::new(device, run_settings.cuda_graphs, name, number);
        let effects = [Some(&step), start.as_ref()].map(|program| program?.effects());
        for (function, effects) in [&mut manifest.step].into_iter().chain(&mut manifest.start).zip(effects) {
            let Some(read_only) = effects.map(|effects| !effects.writes_inputs) else { continue };
            function.inputs.iter_mut().for_each(|input| input.read_only = read_only);
            tracing::debug!(model = name, program = %function.program.path.display(), read_only, "analysed");
        }
        if effects[0].is_some_and(|effects| effects.changes_attributes) {
            // A graph would go on reading a tensor that the program had replaced.
            graphs.turn_off("it assigns to an attribute");
        }

        let (serial, statistics) = (LOADS.fetch_add(1, Ordering::Relaxed), Statistics::default());
        Ok(Self {
            fingerprint: manifest.fingerprint(start.iter().chain([&step]))?,
            graphs: Mutex::new(graphs),
            usage: Mutex::new(VersionUsage::new(device, (name, number))),
            store,
            weights,
            name: name.to_owned(),
            number,
            statistics,
            serial,
            run_settings,
            manifest,
            step,
            start,
            initial,
            may_keep_inputs: effects.iter().flatten().any(|effects| effects.changes_attributes),
            mode: Mode::Inference,
            min_rows: 1,
        })
    }

    /// What it holds of the device's budget for as long as it is loaded.
    pub fn loaded_bytes(&self) -> usize {
        self.weights.budgeted_bytes()
    }

    /// The state of its sequences.
    pub fn state_bytes(&self) -> usize {
        self.store.bytes()
    }

    pub fn info(&self) -> ModelInfo {
        let Manifest { step, done, max_batch, advertise, max_wait, idle_timeout, .. } = &self.manifest;
        let inputs = self.manifest.inputs().filter(|input| input.lacks_default());
        let with_init = self.manifest.inputs().filter(|input| input.init.is_some());
        let outputs = |send| {
            step.outputs
                .iter()
                .filter(move |output| output.send == send)
                .map(|output| output.signature.info())
        };
        let steps_run =
            done.map(|_| TensorInfo { name: STEPS_RUN.into(), dtype: DType::I64, dims: Vec::new() });
        ModelInfo {
            platform: self.platform(),
            inputs: inputs.map(|input| input.signature.info()).collect(),
            outputs: outputs(true).chain(steps_run).collect(),
            optional_inputs: with_init.map(|input| input.signature.info()).collect(),
            optional_outputs: outputs(false).collect(),
            max_batch: *max_batch,
            advertise: *advertise,
            max_wait: *max_wait,
            idle_timeout: *idle_timeout,
        }
    }

    /// The program of a stage, and its description. `Hold` goes by the step's.
    pub(super) fn function(&self, stage: Stage) -> (&Program, &Function) {
        match (stage, &self.start, &self.manifest.start) {
            (Stage::Start, Some(program), Some(function)) => (program, function),
            _ => (&self.step, &self.manifest.step),
        }
    }

    /// How many rows the program is given for a batch of `rows`.
    pub(super) fn padded_rows(&self, rows: usize) -> usize {
        self.manifest
            .batch_sizes
            .iter()
            .copied()
            .find(|&size| size >= rows)
            .unwrap_or(rows)
            .max(self.min_rows)
    }

    pub(super) fn platform(&self) -> &'static str {
        match self.step.format() {
            Format::AotInductor => "torch_aoti",
            Format::TorchScript => "pytorch_libtorch",
        }
    }
}

/// Whether `file` would fit later depends on who holds the memory, which the registry knows.
pub(super) fn no_room(manifest: &Manifest, file: &FileRef, problem: &str, device: Device) -> Error {
    let (path, limit) = (file.path.display(), show_size(device.memory().limit_bytes));
    let message = format!("{path} {problem} the {limit} of --memory; raise it");
    Error::Unavailable(manifest.error_at(file.line, message).to_string())
}

/// It counts among the weights, since it lasts as long as they do.
fn upload(device: Device, store: &Arc<StateStore>, value: &Tensor) -> Result<Row, Fault> {
    let rows = Rows::gather(device, value.dtype(), value.shape(), &[RowSource::Host(value.data())])?;
    Ok(store.borrow(rows, 1).claim(0))
}
