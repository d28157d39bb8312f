//! One version of a step model: loaded, warmed, and from then on never changed.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::graphs::Graphs;
use super::spec::{FileRef, Function, Init, Manifest, STEPS_RUN};
use super::usage::{Usage, Weights};
use super::{manifest, warmup};
use crate::api::units::show_size;
use crate::api::{DType, Error, ModelInfo, Result, Tensor, TensorInfo};
use crate::telemetry::Statistics;
use crate::torch::{self, Device, Fault, Format, Meter, Mode, Program, Row, Rows, Source, StateStore};

/// Where, and within what limit, every model of a server runs.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    pub device: Device,
    pub max_message_bytes: usize,
    pub cuda_graphs: bool,
}

/// Which of a model's functions a batch runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    Start,
    Step,
    /// Neither: a request with `steps = 0` only commits its inputs.
    Hold,
}

pub struct Version {
    pub(super) name: String,
    pub number: u64,
    pub statistics: Statistics,
    /// Tells this load from every other, even of the same number.
    pub(super) serial: u64,
    pub site: Site,
    pub manifest: Manifest,
    /// Before the programs, whose weights the graphs point to.
    pub(super) graphs: Mutex<Graphs>,
    pub step: Program,
    pub start: Option<Program>,
    /// Each input's `init` value on the device. Sequences read it until they have a value of their own.
    pub(super) initial: Vec<Option<Row>>,
    pub mode: Mode,
    /// Batches are padded up to this. By default `torch.export` rules a batch of one out.
    pub min_rows: usize,
    pub(super) store: Arc<StateStore>,
    pub(super) usage: Mutex<Usage>,
    weights: Weights,
}

impl Version {
    /// Loads the files of `folder` as `manifest_path` describes them. It runs steps on the calling thread.
    pub fn load(name: &str, number: u64, manifest_path: &Path, folder: &Path, site: Site) -> Result<Self> {
        let mut version = Self::open(name, number, manifest_path, folder, site)?;
        version.warn_of_unchecked_indexes(name);
        warmup::warm(&mut version)?;
        tracing::info!(model = name, version = number, mode = %version.mode, format = version.platform(), "loaded");
        Ok(version)
    }

    /// The first half of `load`: no step has run, so the mode is not settled and nothing is proved.
    pub fn open(name: &str, number: u64, manifest_path: &Path, folder: &Path, site: Site) -> Result<Self> {
        static LOADS: AtomicU64 = AtomicU64::new(0);
        let device = site.device;
        device.attach().map_err(|fault| Error::Internal(fault.to_string()))?;
        let (device_kind, limit_bytes) = (device.kind(), device.memory().limit_bytes);
        let mut manifest =
            manifest::read(manifest::Place { path: manifest_path, folder, device_kind, limit_bytes })?;

        let meter = Meter::start(device);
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
        let store = StateStore::new(device, name);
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
        let weights = Weights::reserve(name, device, meter.growth_bytes().max(0) as usize, package_bytes)
            .ok_or_else(|| no_room(&manifest, &manifest.step.program, "does not fit", device))?;

        let (mut graphs, effects) =
            (Graphs::new(site, name), [Some(&step), start.as_ref()].map(|program| program?.effects()));
        for (function, effects) in [&mut manifest.step].into_iter().chain(&mut manifest.start).zip(effects) {
            let Some(read_only) = effects.map(|effects| !effects.writes_inputs) else { continue };
            function.inputs.iter_mut().for_each(|input| input.read_only = read_only);
            tracing::debug!(model = name, program = %function.program.path.display(), read_only, "analysed");
        }
        if effects[0].is_some_and(|effects| effects.changes_attributes) {
            // A graph would go on reading a tensor that the program had replaced.
            graphs.turn_off(name, number, "it assigns to an attribute");
        }

        let (serial, statistics) = (LOADS.fetch_add(1, Ordering::Relaxed), Statistics::default());
        Ok(Self {
            name: name.to_owned(),
            graphs: Mutex::new(graphs),
            usage: Mutex::new(Usage::new(device, name)),
            store,
            weights,
            number,
            statistics,
            serial,
            site,
            manifest,
            step,
            start,
            initial,
            mode: Mode::Inference,
            min_rows: 1,
        })
    }

    /// The second half of `load`, as if the manifest named this mode, or `auto`.
    pub fn warm_in(&mut self, mode: Option<Mode>) -> Result<()> {
        let line = self.manifest.mode.map_or(self.manifest.step.program.line, |(_, line)| line);
        self.manifest.mode = mode.map(|mode| (mode, line));
        warmup::warm(self)
    }

    /// What it holds of the device's budget for as long as it is loaded.
    pub fn loaded_bytes(&self) -> usize {
        self.weights.budgeted_bytes()
    }

    /// The state of all the model's sequences on this device.
    pub fn state_bytes(&self) -> usize {
        self.store.bytes()
    }

    pub fn info(&self) -> ModelInfo {
        let Manifest { step, done, max_batch, advertise, max_wait, idle_timeout, .. } = &self.manifest;
        let inputs = self.manifest.inputs().filter(|input| input.is_required());
        let outputs = step.outputs.iter().filter(|output| output.send).map(|output| output.signature.info());
        let steps_run =
            done.map(|_| TensorInfo { name: STEPS_RUN.into(), dtype: DType::I64, dims: Vec::new() });
        ModelInfo {
            platform: self.platform(),
            inputs: inputs.map(|input| input.signature.info()).collect(),
            outputs: outputs.chain(steps_run).collect(),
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

    fn platform(&self) -> &'static str {
        match self.step.format() {
            Format::AotInductor => "torch_aoti",
            Format::TorchScript => "pytorch_libtorch",
        }
    }

    fn warn_of_unchecked_indexes(&self, model: &str) {
        for input in self.manifest.inputs() {
            if input.signature.dtype.is_integer() && input.range.is_none() && input.fill.is_none() {
                tracing::warn!(
                    model,
                    input = input.signature.name,
                    "an integer input has no `range`; if it is an index, a bad one can crash an AOTInductor program, and the server with it"
                );
            }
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
    let rows = Rows::gather(device, value.dtype(), value.shape(), &[Source::Host(value.data())])?;
    Ok(store.borrow(rows, 1).claim(0))
}
