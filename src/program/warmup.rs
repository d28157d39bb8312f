//! Loads a version and tries it out: finds its autograd mode, and checks the manifest against the program.

use std::path::Path;

use super::results::StepFailure;
use super::spec::{Dim, Input, Manifest};
use super::trial::{NamedTensors, Trial, TrialFailure, TrialOptions, TrialOutputs};
use super::version::{RunSettings, Version, no_room};
use crate::api::{Error, Number, Result, Shape, Tensor};
use crate::torch::{FaultReason, Format, Mode};

/// Trials larger than this are left out, so that a generous bound does not slow the start.
const LARGEST_TRIAL_BYTES: usize = 256 << 20;

/// How to make up the inputs that have no `example`.
#[derive(Clone, Copy)]
struct Sample {
    value: i128,
    length: Length,
}

/// How long to make free dimensions.
#[derive(Clone, Copy)]
enum Length {
    /// As in the input's `example`, or else as near to this as the bound allows.
    About(usize),
    /// This much less than the bound.
    Bound(usize),
}

/// Zeros upset some programs, and short inputs others.
const SAMPLES: [Sample; 3] = [
    Sample { value: 0, length: Length::About(8) },
    Sample { value: 1, length: Length::About(8) },
    Sample { value: 1, length: Length::About(256) },
];

/// The rows that a warm-up tries in turn, until one works.
pub fn made_up_rows(manifest: &Manifest) -> Vec<NamedTensors> {
    SAMPLES.into_iter().filter_map(|sample| make_up_all(manifest, sample, 1)).collect()
}

impl Version {
    /// Loads the files of `folder` as `manifest_path` describes them. It runs steps on the calling thread.
    pub fn load(
        name: &str,
        number: u64,
        manifest_path: &Path,
        folder: &Path,
        run_settings: RunSettings,
    ) -> Result<Self> {
        let mut version = Self::open(name, number, manifest_path, folder, run_settings)?;
        version.warn_of_unchecked_indexes(name);
        warm(&mut version)?;
        tracing::info!(model = name, version = number, mode = %version.mode, format = version.platform(), "loaded");
        Ok(version)
    }

    /// Warms up a version from `open`, as if the manifest named this mode, or `auto`.
    pub fn warm_in(&mut self, mode: Option<Mode>) -> Result<()> {
        let line = self.manifest.mode.map_or(self.manifest.step.program.line, |(_, line)| line);
        self.manifest.mode = mode.map(|mode| (mode, line));
        warm(self)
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

fn warm(version: &mut Version) -> Result<()> {
    let sample = find_mode(version)?;
    let manifest = &version.manifest;
    let mut trials: Vec<_> = manifest.batch_sizes.iter().map(|&rows| rows.min(manifest.max_batch)).collect();
    trials.push(manifest.max_batch);
    trials.dedup();
    for rows in trials.into_iter().filter(|&rows| rows > 1) {
        probe(
            version,
            sample,
            rows,
            &format!("on a batch of {rows}"),
            "export it with a free batch axis, or set `max_batch` and `batch_sizes` to what it takes",
        )?;
    }
    // Only a package knows the sizes that it was made for.
    let free = manifest.inputs().any(|input| !input.signature.is_fixed());
    if free && version.step.format() == Format::AotInductor {
        let at = |short| Sample { length: Length::Bound(short), ..sample };
        probe(version, at(0), 1, "at `max_shape`", "lower `max_shape`, or export it for these sizes")?;
        // A package may rightly need multiples of some size, so only its own check of a fixed one counts.
        if let Err(failed) = trial(version, at(1), 1, 1)?
            && failed.reason() == Some(FaultReason::DimensionMismatch)
        {
            return Err(explain(
                version,
                &failed,
                "below `max_shape`",
                "export that dimension as free, or give it its fixed size in `shape`",
            ));
        }
    }
    Ok(())
}

/// Settles on the first mode that completes two chained steps, and returns the sample that did.
fn find_mode(version: &mut Version) -> Result<Sample> {
    let modes = version.manifest.mode.map_or(Mode::ALL.to_vec(), |(mode, _)| vec![mode]);
    let mut failures: Vec<TrialFailure> = Vec::new();
    for mode in modes {
        version.mode = mode;
        for sample in SAMPLES {
            let mut outcome = trial(version, sample, 1, 2)?;
            if outcome.as_ref().is_err_and(TrialFailure::needs_two_rows) {
                version.min_rows = 2;
                outcome = trial(version, sample, 1, 2)?;
            }
            match outcome {
                Ok(()) => return Ok(sample),
                Err(failed @ TrialFailure { failure: StepFailure::Raised(_), .. }) => failures.push(failed),
                Err(failed) => return Err(explain(version, &failed, "", "")),
            }
            version.min_rows = 1;
        }
    }
    // The last mode allows the most, so what fails there is the real fault.
    let failed = &failures[failures.len() - SAMPLES.len()];
    if let (Some((mode, line)), StepFailure::Raised(fault)) = (version.manifest.mode.take(), &failed.failure)
        && find_mode(version).is_ok()
    {
        let works = version.mode;
        let problem =
            format!("the program fails in mode `{mode}`: {fault}; write `mode = \"{works}\"`, or \"auto\"");
        return Err(version.manifest.error_at(line, problem));
    }
    let fix = "check that the inputs' order, dtypes and shapes are the program's, or give them an `example`";
    Err(explain(version, failed, "in every mode", fix))
}

/// A batch that is too large for memory is no fault: at run time it would be split.
fn probe(version: &Version, sample: Sample, rows: usize, circumstance: &str, fix: &str) -> Result<()> {
    match trial(version, sample, rows, 1)? {
        Ok(()) | Err(TrialFailure { failure: StepFailure::OutOfMemory { .. }, .. }) => Ok(()),
        Err(failed) => Err(explain(version, &failed, circumstance, fix)),
    }
}

fn explain(
    version: &Version,
    TrialFailure { stage, failure }: &TrialFailure,
    circumstance: &str,
    fix: &str,
) -> Error {
    let (manifest, program) = (&version.manifest, &version.function(*stage).1.program);
    let file = program.path.display();
    match failure {
        StepFailure::Raised(fault) | StepFailure::Broken(fault) => {
            tracing::debug!(text = fault.full_text(), "a warm-up step failed");
            manifest
                .error_at(program.line, format!("{file} fails its warm-up {circumstance}: {fault}; {fix}"))
        }
        StepFailure::Mismatch { line, problem } => {
            let fix = if fix.is_empty() { "make the manifest say what the program returns" } else { fix };
            manifest.error_at(*line, format!("{problem}; {fix}"))
        }
        StepFailure::Refused { error, .. } => error.clone(),
        StepFailure::OutOfMemory { .. } => {
            no_room(manifest, program, "cannot step one row within", version.run_settings.device)
        }
    }
}

fn trial(version: &Version, sample: Sample, rows: usize, steps: u64) -> Result<Result<(), TrialFailure>> {
    let manifest = &version.manifest;
    let Some(inputs) = make_up_all(manifest, sample, rows) else { return Ok(Ok(())) };
    let options = TrialOptions { rows, steps, seed: 0, returned: TrialOutputs::Nothing };
    let mut trial = Trial::begin(version, inputs, options)
        .map_err(|error| manifest.error_at(manifest.step.program.line, format!("cannot warm up: {error}")))?;
    while trial.live_rows() > 0 {
        if let Err(failed) = trial.advance() {
            return Ok(Err(failed));
        }
    }
    Ok(Ok(()))
}

fn make_up_all(manifest: &Manifest, sample: Sample, rows: usize) -> Option<NamedTensors> {
    let inputs = manifest.inputs().filter(|input| input.lacks_default() || input.example.is_some());
    inputs.map(|input| Some((input.signature.name.clone(), make_up(input, sample, rows)?))).collect()
}

/// `None` when a trial beyond the first would be too large to be worth it.
fn make_up(input: &Input, sample: Sample, rows: usize) -> Option<Tensor> {
    let signature = &input.signature;
    let at_bound = matches!(sample.length, Length::Bound(_)) && !signature.is_fixed();
    let example = input.example.as_ref().filter(|_| !at_bound);
    let size_of = |dim: &Dim| match (dim, sample.length) {
        (&Dim::Fixed(size), _) => size,
        (&Dim::Free { max, .. }, Length::About(length)) => length.min(max),
        (&Dim::Free { max, .. }, Length::Bound(short)) => (max - short).max(1),
    };
    let shape: Shape = example
        .map_or_else(|| signature.dims.iter().map(size_of).collect(), |example| example.shape().into());
    if (rows > 1 || at_bound) && signature.bytes_of(&shape).saturating_mul(rows) > LARGEST_TRIAL_BYTES {
        return None;
    }
    let data = match example {
        Some(example) => example.data().repeat(rows),
        None => {
            let preferred = Number::Int(sample.value);
            let value = match input.range {
                Some((low, _)) if preferred < low => low,
                Some((_, high)) if preferred > high => high,
                _ => preferred,
            };
            let element = signature.dtype.encode(value).unwrap_or_else(|| vec![0; signature.dtype.size()]);
            element.repeat(rows * shape.iter().product::<usize>())
        }
    };
    let tensor = Tensor::new(signature.dtype, [rows].into_iter().chain(shape).collect(), data.into());
    Some(tensor.expect("the data was made to fit the shape"))
}
