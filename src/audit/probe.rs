//! The work of one of an audit's processes.

use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use super::defects::Examiner;
use super::journal::{Job, Journal, Note, Task};
use super::lab::{Lab, Seeds, Stop, TRACED_STEPS};
use super::process::JOB_VARIABLE;
use super::report::{Check, Facts, Figures, Status};
use super::samples::{Reader, Samples};
use super::{Subject, compare, naive, sweep};
use crate::api::{Error, Result};
use crate::program::{Site, Version};
use crate::sys;
use crate::torch::{self, Device, FaultReason, Format};

const STEADY_BUDGET: Duration = Duration::from_secs(1);

pub struct Probe {
    job: Job,
    journal: Journal,
}

impl Probe {
    /// `None` in the process that the user started.
    pub fn of_this_process() -> Option<io::Result<Self>> {
        let open = |text: String| {
            let job: Job = serde_json::from_str(&text)?;
            Ok(Self { journal: Journal::open(&job.journal_path())?, job })
        };
        env::var(JOB_VARIABLE).ok().map(open)
    }

    pub fn run(self, subject: &Subject, devices: Result<Vec<Device>>, read: Reader<'_>) {
        thread::spawn(|| {
            _ = io::copy(&mut io::stdin(), &mut io::sink());
            sys::exit(1)
        });
        let done = devices.and_then(|devices| {
            let Some(index) = self.job.device.or((devices.len() == 1).then_some(0)) else {
                self.place(subject, &devices);
                return Ok(());
            };
            let site = site(devices[index]);
            self.journal.doing("loading", true);
            let began = Instant::now();
            let mut version = subject.open(site)?;
            let load = began.elapsed();
            version.mode = self.job.mode;
            self.journal.note(Note::Loaded(facts(&version)));
            let candidates = Samples::candidates(&version.manifest, read)?;
            match self.job.task {
                Task::Measure { is_reference } => self.measure(version, &candidates, load, is_reference),
                Task::Examine { samples, as_auto } => {
                    self.examine(subject, version, &candidates[samples], as_auto)
                }
            }
        });
        if let Err(error) = done {
            self.journal.note(Note::Refused(error.to_string()));
        }
        self.journal.note(Note::Finished);
    }

    /// In a process of its own, since it warms the model up and would spoil the figures of a cold start.
    fn place(&self, subject: &Subject, devices: &[Device]) {
        // The probes that follow will meet any error again, and say more about it.
        _ = subject.place(devices, |device| {
            self.journal
                .note(Note::Placed(devices.iter().take_while(|other| other.kind() != device.kind()).count()));
            // The CPU is the last resort, so there is nothing to find out there.
            if device.is_cpu() { Ok(()) } else { subject.warm_up(site(device)) }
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
                self.time(Lab { version: &version, samples, journal: &self.journal }, load)
            };
            let outcome = match attempt(1) {
                Err(Stop::Raised(fault)) if fault.reason() == FaultReason::DimensionTooSmall => attempt(2),
                outcome => outcome,
            };
            match outcome {
                Ok((figures, trace)) => {
                    let (figures, difference) = self.compare(figures, &trace, index, is_reference)?;
                    self.journal.note(Note::Measured { figures, samples: index, difference });
                    return Ok(());
                }
                Err(Stop::Invalid(error) | Stop::Mismatch(error)) => return Err(error),
                Err(stop @ Stop::Raised(_)) => _ = failure.get_or_insert(stop),
                Err(stop @ Stop::OutOfMemory { .. }) => {
                    failure = Some(stop);
                    break;
                }
            }
        }
        self.journal.note(Note::Failed(failure.expect("there is always a candidate").to_string()));
        Ok(())
    }

    fn time(&self, lab: Lab<'_>, load: Duration) -> Result<(Figures, compare::Trace), Stop> {
        lab.device().reset_peak()?;
        self.journal.doing("running its first step", true);
        let first_step = lab.first_step()?;
        self.journal.doing("stepping", true);
        let trace = lab.trace(&[0], TRACED_STEPS, Seeds::default())?;
        let pace = lab.pace(1, STEADY_BUDGET)?;
        let figures = Figures {
            load_seconds: load.as_secs_f64(),
            first_step_seconds: first_step.as_secs_f64(),
            cold_start_seconds: (load + first_step).as_secs_f64(),
            step_seconds: pace.step.as_secs_f64(),
            peak_bytes: lab.device().memory().peak_bytes,
            resident_bytes: sys::resident_bytes(),
            growth_bytes: pace.growth_bytes,
            agrees: None,
        };
        Ok((figures, trace))
    }

    /// A mode that needed other samples than the reference did has nothing to compare with.
    fn compare(
        &self,
        figures: Figures,
        trace: &compare::Trace,
        samples: usize,
        is_reference: bool,
    ) -> Result<(Figures, Option<String>)> {
        let path = self.job.folder.join(format!("reference-{samples}"));
        if is_reference {
            fs::write(&path, trace.to_bytes())
                .map_err(|error| Error::Internal(format!("cannot write {}: {error}", path.display())))?;
        }
        let Ok(bytes) = fs::read(&path) else { return Ok((figures, None)) };
        let difference = match trace.like(&bytes) {
            Some(reference) => trace.difference(&reference, compare::Rounding::OtherKernels),
            None => Some("its outputs have other shapes, or end at another step".into()),
        };
        Ok((Figures { agrees: Some(difference.is_none()), ..figures }, difference))
    }

    fn examine(
        &self,
        subject: &Subject,
        mut version: Version,
        samples: &Samples,
        as_auto: bool,
    ) -> Result<()> {
        let (journal, mode) = (&self.journal, self.job.mode);
        journal.doing("warming up", true);
        if let Err(error) = version.warm_in((!as_auto).then_some(mode)) {
            let message = format!("the server would refuse it: {error}");
            journal.note(Note::Checked(Check::new("warm_up", Status::Error, message)));
            return Ok(());
        }
        let chosen = std::mem::replace(&mut version.mode, mode);
        if (chosen as usize) < mode as usize {
            let message = format!(
                "`auto` would serve it under {chosen}, which passes the warm-up and fails later; write `mode = \"{mode}\"`"
            );
            journal.note(Note::Checked(Check::new("warm_up", Status::Error, message)));
        }
        let lab = Lab { version: &version, samples, journal };
        Examiner { lab, subject }.run();
        naive::measure(lab);
        sweep::run(lab);
        Ok(())
    }
}

fn site(device: Device) -> Site {
    Site { device, max_message_bytes: usize::MAX, cuda_graphs: false }
}

fn facts(version: &Version) -> Facts {
    let device = version.site.device;
    let format = match version.step.format() {
        Format::AotInductor => "aoti",
        Format::TorchScript => "torchscript",
    };
    Facts {
        format: format.into(),
        torch: torch::torch_version().into(),
        device: device.to_string(),
        threads: device.threads(),
        memory_bytes: device.memory().limit_bytes,
        configured_mode: version.manifest.mode.map(|(mode, _)| mode),
        max_batch: version.manifest.max_batch,
    }
}
