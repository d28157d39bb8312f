//! What a child process does with its job.

use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use super::compare::{Rounding, Trajectory};
use super::defects::DefectTests;
use super::harness::{COMPARED_STEPS, Harness, RunError, Seeds};
use super::journal::{AuditJob, Entry, JobKind, Journal};
use super::process::JOB_VARIABLE;
use super::report::{ModeFigures, Setup, Severity};
use super::samples::{SampleReader, Samples};
use super::{AuditedModel, naive_loop, sweep};
use crate::api::{Error, Result};
use crate::program::{RunSettings, Version};
use crate::sys;
use crate::torch::{self, Device, FaultReason, Format};

const STEADY_BUDGET: Duration = Duration::from_secs(1);

pub struct JobRunner {
    job: AuditJob,
    journal: Journal,
}

impl JobRunner {
    /// `None` in the process that the user started.
    pub fn of_this_process() -> Option<io::Result<Self>> {
        let open = |text: String| {
            let job: AuditJob = serde_json::from_str(&text)?;
            Ok(Self { journal: Journal::open(&job.journal_path())?, job })
        };
        env::var(JOB_VARIABLE).ok().map(open)
    }

    pub fn run(self, model: &AuditedModel, devices: Result<Vec<Device>>, read: SampleReader<'_>) {
        thread::spawn(|| {
            _ = io::copy(&mut io::stdin(), &mut io::sink());
            sys::exit(1)
        });
        let done = devices.and_then(|devices| {
            let Some(index) = self.job.device.or((devices.len() == 1).then_some(0)) else {
                self.place(model, &devices);
                return Ok(());
            };
            let run_settings = run_settings(devices[index]);
            self.journal.begin("loading", true);
            let began = Instant::now();
            let mut version = model.open(run_settings)?;
            let load = began.elapsed();
            version.mode = self.job.mode;
            self.journal.record(Entry::Loaded(setup(&version)));
            let candidates = Samples::candidates(&version.manifest, read)?;
            match self.job.kind {
                JobKind::Measure { is_reference } => self.measure(version, &candidates, load, is_reference),
                JobKind::Examine { samples, as_auto } => {
                    self.examine(model, version, &candidates[samples], as_auto)
                }
            }
        });
        if let Err(error) = done {
            self.journal.record(Entry::Refused(error.to_string()));
        }
        self.journal.record(Entry::Finished);
    }

    /// Finds the model's device. It is a job of its own, since the warm-up would spoil the figures of a cold start.
    fn place(&self, model: &AuditedModel, devices: &[Device]) {
        // The jobs that follow will meet any error again, and say more about it.
        _ = model.place(devices, |device| {
            let index = devices.iter().take_while(|other| other.kind() != device.kind()).count();
            self.journal.record(Entry::Placed(index));
            // The CPU is the last resort, so there is nothing to find out there.
            if device.is_cpu() { Ok(()) } else { model.warm_up(run_settings(device)) }
        });
    }

    fn measure(
        &self,
        mut version: Version,
        candidates: &[Samples],
        load: Duration,
        is_reference: bool,
    ) -> Result<()> {
        let mut failure = None;
        for (index, samples) in candidates.iter().enumerate() {
            let mut attempt = |min_rows| {
                version.min_rows = min_rows;
                time(Harness { version: &version, samples, journal: &self.journal }, load)
            };
            let outcome = match attempt(1) {
                Err(RunError::Raised(fault)) if fault.reason() == FaultReason::DimensionTooSmall => {
                    attempt(2)
                }
                outcome => outcome,
            };
            match outcome {
                Ok((figures, trajectory)) => {
                    let (figures, difference) = self.compare(figures, &trajectory, index, is_reference)?;
                    self.journal.record(Entry::Measured { figures, samples: index, difference });
                    return Ok(());
                }
                Err(RunError::Invalid(error) | RunError::Mismatch(error)) => return Err(error),
                Err(error @ RunError::Raised(_)) => _ = failure.get_or_insert(error),
                Err(error @ RunError::OutOfMemory { .. }) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        self.journal.record(Entry::Failed(failure.expect("there is always a candidate").to_string()));
        Ok(())
    }

    /// A mode that needed other samples than the reference did has nothing to compare with.
    fn compare(
        &self,
        figures: ModeFigures,
        trajectory: &Trajectory,
        samples: usize,
        is_reference: bool,
    ) -> Result<(ModeFigures, Option<String>)> {
        let path = self.job.folder.join(format!("reference-{samples}"));
        if is_reference {
            fs::write(&path, trajectory.to_bytes())
                .map_err(|error| Error::Internal(sys::TemporaryFolder::explain(error)))?;
        }
        let Ok(bytes) = fs::read(&path) else { return Ok((figures, None)) };
        let difference = match trajectory.with_bytes(&bytes) {
            Some(reference) => trajectory.difference(&reference, Rounding::OtherKernels),
            None => Some("its outputs have other shapes, or end at another step".into()),
        };
        Ok((ModeFigures { agrees: Some(difference.is_none()), ..figures }, difference))
    }

    fn examine(
        &self,
        model: &AuditedModel,
        mut version: Version,
        samples: &Samples,
        as_auto: bool,
    ) -> Result<()> {
        let (journal, mode) = (&self.journal, self.job.mode);
        journal.begin("warming up", true);
        if let Err(error) = version.warm_in((!as_auto).then_some(mode)) {
            let message = format!("the server would refuse it: {error}");
            journal.finding("warm_up", Severity::Error, message);
            return Ok(());
        }
        let chosen = std::mem::replace(&mut version.mode, mode);
        if (chosen as usize) < mode as usize {
            let message = format!(
                "`auto` would serve it under {chosen}, which passes the warm-up and fails later; write `mode = \"{mode}\"`"
            );
            journal.finding("warm_up", Severity::Error, message);
        }
        let harness = Harness { version: &version, samples, journal };
        DefectTests { harness, model }.run();
        naive_loop::measure(harness);
        sweep::run(harness);
        Ok(())
    }
}

fn time(harness: Harness<'_>, load: Duration) -> Result<(ModeFigures, Trajectory), RunError> {
    harness.device().reset_peak()?;
    harness.journal.begin("running its first step", true);
    let first_step = harness.first_step()?;
    harness.journal.begin("stepping", true);
    let trajectory = harness.trajectory(&[0], COMPARED_STEPS, Seeds::default())?;
    let profile = harness.profile(1, STEADY_BUDGET)?;
    let figures = ModeFigures {
        load_seconds: load.as_secs_f64(),
        first_step_seconds: first_step.as_secs_f64(),
        cold_start_seconds: (load + first_step).as_secs_f64(),
        step_seconds: profile.step.as_secs_f64(),
        peak_bytes: harness.device().memory().peak_bytes,
        resident_bytes: sys::resident_bytes(),
        growth_bytes: profile.growth_bytes,
        agrees: None,
    };
    Ok((figures, trajectory))
}

fn run_settings(device: Device) -> RunSettings {
    RunSettings { device, max_message_bytes: usize::MAX, cuda_graphs: false }
}

fn setup(version: &Version) -> Setup {
    let device = version.run_settings.device;
    let format = match version.step.format() {
        Format::AotInductor => "aoti",
        Format::TorchScript => "torchscript",
    };
    Setup {
        format: format.into(),
        torch: torch::torch_version().into(),
        device: device.to_string(),
        threads: device.threads(),
        memory_bytes: device.memory().limit_bytes,
        configured_mode: version.manifest.mode.map(|(mode, _)| mode),
        max_batch: version.manifest.max_batch,
    }
}
