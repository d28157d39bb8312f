//! A loaded model and its samples, with the means to collect its outputs and to time its steps.

use std::fmt;
use std::time::{Duration, Instant};

use super::compare::Trajectory;
use super::journal::Journal;
use super::samples::Samples;
use crate::api::Error;
use crate::api::units::show_size;
use crate::program::{NamedTensors, StepFailure, Trial, TrialFailure, TrialOptions, TrialOutputs, Version};
use crate::torch::{Device, Fault};

/// Enough for a defect to pass through the state, and too few for rounding errors to grow.
pub const COMPARED_STEPS: u64 = 3;

const SETTLING_STEPS: usize = 2;
const FEWEST_TIMED_STEPS: usize = 5;
const MOST_TIMED_STEPS: usize = 200;

/// Why a run did not complete.
pub enum RunError {
    /// The server would refuse these inputs.
    Invalid(Error),
    /// The program's results are not what the manifest says.
    Mismatch(Error),
    OutOfMemory {
        limit_bytes: usize,
    },
    Raised(Fault),
}

impl fmt::Display for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(error) | Self::Mismatch(error) => error.fmt(f),
            Self::OutOfMemory { limit_bytes } => {
                write!(f, "out of the {} of --memory", show_size(*limit_bytes))
            }
            Self::Raised(fault) => fault.fmt(f),
        }
    }
}

impl From<Fault> for RunError {
    fn from(fault: Fault) -> Self {
        Self::Raised(fault)
    }
}

/// The seeds of a run.
#[derive(Clone, Copy, Default)]
pub struct Seeds {
    /// For the noise that the server supplies.
    pub request: u64,
    /// For PyTorch's own generator, which a server leaves alone.
    pub torch: i64,
}

pub struct StepProfile {
    /// The median time of a step.
    pub step: Duration,
    /// Tensor bytes that each step leaves behind, apart from the sequence's state.
    pub growth_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Harness<'a> {
    pub version: &'a Version,
    pub samples: &'a Samples,
    pub journal: &'a Journal,
}

impl<'a> Harness<'a> {
    pub fn device(&self) -> Device {
        self.version.run_settings.device
    }

    /// `rows` are indexes of samples.
    pub fn begin(
        &self,
        rows: &[usize],
        steps: u64,
        seed: u64,
        returned: TrialOutputs,
    ) -> Result<Trial<'a>, RunError> {
        let options = TrialOptions { rows: rows.len(), steps, seed, returned };
        Trial::begin(self.version, self.samples.batch(rows), options).map_err(RunError::Invalid)
    }

    /// Runs whichever program is next, and returns a step's outputs.
    pub fn advance(&self, trial: &mut Trial<'_>) -> Result<Option<NamedTensors>, RunError> {
        let starting = trial.is_starting();
        self.journal.heartbeat();
        trial.advance().map_err(|failed| self.explain(failed))?;
        if starting && trial.live_rows() == 0 {
            let problem = "the start program's results are out of the bounds of the step's inputs";
            return Err(Fault::new(problem).into());
        }
        (!starting).then(|| trial.take_outputs().map_err(RunError::Invalid)).transpose()
    }

    /// The time to the first step's result, including the start program if there is one.
    pub fn first_step(&self) -> Result<Duration, RunError> {
        let began = Instant::now();
        let mut trial = self.begin(&[0], u64::MAX, 0, TrialOutputs::Usual)?;
        while self.advance(&mut trial)?.is_none() {}
        Ok(began.elapsed())
    }

    pub fn trajectory(&self, rows: &[usize], steps: u64, seeds: Seeds) -> Result<Trajectory, RunError> {
        tch::manual_seed(seeds.torch);
        let (mut trial, mut trajectory) =
            (self.begin(rows, steps, seeds.request, TrialOutputs::Everything)?, Trajectory::default());
        while trial.live_rows() > 0 {
            trajectory.0.extend(self.advance(&mut trial)?);
        }
        Ok(trajectory)
    }

    /// Steps a batch for about as long as `budget`, beginning again whenever one of its rows ends.
    pub fn profile(&self, rows: usize, budget: Duration) -> Result<StepProfile, RunError> {
        let (indexes, began) = ((0..rows).collect::<Vec<_>>(), Instant::now());
        let (mut times, mut kept_bytes) = (Vec::new(), Vec::new());
        let enough = |steps: usize| match steps.saturating_sub(SETTLING_STEPS) {
            ..FEWEST_TIMED_STEPS => false,
            timed => timed >= MOST_TIMED_STEPS || began.elapsed() > budget,
        };
        while !enough(times.len()) {
            let mut trial = self.begin(&indexes, u64::MAX, 0, TrialOutputs::Usual)?;
            while trial.live_rows() == rows && !enough(times.len()) {
                self.journal.heartbeat();
                let began = Instant::now();
                if self.advance(&mut trial)?.is_some() {
                    times.push(began.elapsed());
                    kept_bytes
                        .push(self.device().memory().active_bytes.saturating_sub(self.version.state_bytes()));
                }
            }
        }
        let (times, kept_bytes) = (&mut times[SETTLING_STEPS..], &kept_bytes[SETTLING_STEPS..]);
        // A leak grows in both halves of the run, and a cache that is filled once in only one.
        let slope = |half: &[usize]| half[half.len() - 1].saturating_sub(half[0]).div_ceil(half.len() - 1);
        let middle = times.len() / 2;
        Ok(StepProfile {
            step: *times.select_nth_unstable(middle).1,
            growth_bytes: slope(&kept_bytes[..=middle]).min(slope(&kept_bytes[middle..])),
        })
    }

    fn explain(&self, failed: TrialFailure) -> RunError {
        match failed.failure {
            StepFailure::Raised(fault) | StepFailure::Broken(fault) => RunError::Raised(fault),
            StepFailure::Mismatch { line, problem } => {
                RunError::Mismatch(self.version.manifest.error_at(line, problem))
            }
            StepFailure::Refused { error, .. } => RunError::Invalid(error),
            StepFailure::OutOfMemory { .. } => {
                RunError::OutOfMemory { limit_bytes: self.device().memory().limit_bytes }
            }
        }
    }
}
