//! Runs the jobs one after another, and draws the conclusions that span them.

use std::path::Path;
use std::time::Duration;

use super::AuditedModel;
use super::journal::{AuditJob, Entry, JobKind};
use super::process::{self, JobOutcome};
use super::report::{BatchFigures, Finding, Report, Severity};
use crate::api::units::show_size;
use crate::api::{Error, Result};
use crate::sys::TemporaryFolder;
use crate::torch::Mode;

/// Once a batch reaches this share of the best rate, a larger one adds little but latency.
const ENOUGH_OF_BEST_RATE: f64 = 0.9;

/// `progress` is told what is being tried. An error means that the model or its samples cannot be audited at all.
pub fn run(model: &AuditedModel, timeout: Duration, progress: &dyn Fn(&str)) -> Result<Report> {
    let folder = TemporaryFolder::new().map_err(|error| Error::Internal(TemporaryFolder::explain(error)))?;
    let report = Report { model: model.name.clone(), version: model.number, ..Report::default() };
    let mut auditor = Auditor { folder: folder.path(), timeout, device: None, report, details: Vec::new() };
    for mode in Mode::ALL {
        progress(&format!("trying {mode}"));
        auditor.measure(mode)?;
    }
    if let Some((mode, samples)) = auditor.judge_modes() {
        auditor.judge_growth(mode);
        progress("testing for defects, and trying batch sizes");
        auditor.examine(mode, samples)?;
    }
    if !model.other_versions.is_empty() {
        let others = &model.other_versions;
        let message = format!("{others:?} would be served too; check each with --model-version");
        auditor.add("versions", Severity::Note, message);
    }
    Ok(auditor.report)
}

/// What the report leaves out about a mode.
#[derive(Default)]
struct ModeDetails {
    samples: usize,
    difference: Option<String>,
    crashed: bool,
}

struct Auditor<'a> {
    folder: &'a Path,
    timeout: Duration,
    device: Option<usize>,
    report: Report,
    /// In the same order as `report.modes`.
    details: Vec<ModeDetails>,
}

impl Auditor<'_> {
    fn run_job(&mut self, mode: Mode, kind: JobKind) -> Result<JobOutcome> {
        let job = AuditJob { mode, kind, device: self.device, folder: self.folder.to_owned() };
        let outcome = process::run(&job, self.timeout)
            .map_err(|error| Error::Internal(format!("cannot run a process for the check: {error}")))?;
        if let Some(&Entry::Placed(device)) =
            outcome.entries.iter().rfind(|entry| matches!(entry, Entry::Placed(_)))
        {
            self.device = Some(device);
            return self.run_job(mode, kind);
        }
        let refusal = outcome.entries.iter().find_map(|entry| match entry {
            Entry::Refused(message) => Some(Error::Invalid(message.clone())),
            _ => None,
        });
        refusal.map_or(Ok(outcome), Err)
    }

    fn add(&mut self, name: &str, status: Severity, message: String) {
        self.report.checks.push(Finding { name: name.into(), status, message });
    }

    fn measure(&mut self, mode: Mode) -> Result<()> {
        let kind = JobKind::Measure { is_reference: self.report.first_working().is_none() };
        let JobOutcome { entries, crash } = self.run_job(mode, kind)?;
        let mut details = ModeDetails { crashed: crash.is_some(), ..ModeDetails::default() };
        let mut outcome = crash.map(|crash| Err(crash.description));
        for entry in entries {
            match entry {
                Entry::Loaded(setup) => self.report.setup = setup,
                Entry::Failed(error) => _ = outcome.get_or_insert(Err(error)),
                Entry::Measured { figures, samples, difference } => {
                    (details.samples, details.difference) = (samples, difference);
                    outcome.get_or_insert(Ok(figures));
                }
                _ => {}
            }
        }
        self.report.modes.push((mode, outcome.expect("a job that finishes has measured or failed")));
        self.details.push(details);
        Ok(())
    }

    /// Returns the mode to examine further, and the index of its samples. It is the served mode, if that works.
    fn judge_modes(&mut self) -> Option<(Mode, usize)> {
        let Some(first) = self.report.first_working() else {
            let message = "no mode works. Check that the inputs' order, dtypes and shapes are the program's; \
                           if made-up values upset it, give real ones with --inputs";
            self.add("mode", Severity::Error, message.into());
            return None;
        };
        let works = |mode: Mode| self.report.modes[mode as usize].1.is_ok();
        let configured = self.report.setup.configured_mode;
        let fix = format!("write `mode = \"{first}\"`");
        let crashing = Mode::ALL[..first as usize].iter().find(|&&mode| self.details[mode as usize].crashed);
        let (status, message) = match (configured, crashing) {
            (Some(mode), _) if !works(mode) => {
                (Severity::Error, format!("the manifest's mode, {mode}, fails; {fix}"))
            }
            (Some(mode), _) if mode != first => (
                Severity::Note,
                format!("the manifest's mode, {mode}, works, and so does {first}, which does less"),
            ),
            (Some(mode), _) => (Severity::Ok, format!("the manifest's mode, {mode}, works")),
            (None, Some(mode)) => (
                Severity::Error,
                format!("`auto` tries {mode} first, and the server would not survive that; {fix}"),
            ),
            (None, None) => (Severity::Ok, format!("{first} is the first mode that works")),
        };
        let served = configured.filter(|&mode| works(mode)).unwrap_or(first);
        let working = Mode::ALL.into_iter().filter(|&mode| works(mode)).count();
        self.add("mode", status, message);
        if working > 1 {
            self.judge_agreement(first);
        }
        Some((served, self.details[served as usize].samples))
    }

    fn judge_agreement(&mut self, first: Mode) {
        let differing = Mode::ALL
            .iter()
            .zip(&self.details)
            .find_map(|(mode, details)| Some((mode, details.difference.as_ref()?)));
        let uncompared = self
            .report
            .modes
            .iter()
            .find(|(_, outcome)| outcome.as_ref().is_ok_and(|it| it.agrees.is_none()));
        let (status, message) = match (differing, uncompared) {
            (Some((mode, difference)), _) => (
                Severity::Warning,
                format!(
                    "{mode} gives other results than {first}: {difference}. Name the right one as `mode`"
                ),
            ),
            (None, Some((mode, _))) => (
                Severity::Untested,
                format!("{mode} and {first} take different samples; give some with --inputs"),
            ),
            (None, None) => (Severity::Ok, "the modes that work give the same results".into()),
        };
        self.add("agreement", status, message);
    }

    fn judge_growth(&mut self, mode: Mode) {
        let figures = self.report.modes[mode as usize].1.as_ref().expect("the examined mode works");
        let (status, message) = match figures.growth_bytes {
            0 => (Severity::Ok, format!("memory stays flat under {mode}")),
            bytes => (
                Severity::Warning,
                format!(
                    "the program itself keeps {} more at every step, until it runs out of memory; look for \
                     tensors that it stores on the module",
                    show_size(bytes)
                ),
            ),
        };
        self.add("growth", status, message);
    }

    fn examine(&mut self, mode: Mode, samples: usize) -> Result<()> {
        let as_auto = self.report.setup.configured_mode.is_none()
            && !self.details[..mode as usize].iter().any(|details| details.crashed);
        let JobOutcome { entries, crash } = self.run_job(mode, JobKind::Examine { samples, as_auto })?;
        let mut sweep_end = None;
        for entry in entries {
            match entry {
                Entry::Checked(finding) => self.report.checks.push(finding),
                Entry::BatchSafe(safe) => self.report.batch_safe = Some(safe),
                Entry::NaiveGrowth(bytes) => self.report.naive_growth_bytes = Some(bytes),
                Entry::Swept(batch) => self.report.batches.push(batch),
                Entry::SweepEnded(reason) => sweep_end = Some(reason),
                _ => {}
            }
        }
        self.suggest(&sweep_end.unwrap_or_else(|| "the sweep was cut short".into()));
        if let Some(crash) = crash {
            let (status, aside) = match crash.served {
                true => (Severity::Error, ""),
                false => (Severity::Warning, ". With this manifest, a server would not try that"),
            };
            self.add("crash", status, format!("under {mode}, it {}{aside}", crash.description));
        }
        Ok(())
    }

    fn suggest(&mut self, sweep_end: &str) {
        let Report { batches, setup, batch_safe, .. } = &self.report;
        let Some(largest) = batches.last() else { return };
        let best = batches.iter().map(BatchFigures::rows_per_second).fold(0.0, f64::max);
        let enough = batches.iter().find(|batch| batch.rows_per_second() >= ENOUGH_OF_BEST_RATE * best);
        let (rows, why) = match batch_safe {
            Some(false) => (1, "since it is not safe in a batch"),
            _ => (enough.unwrap_or(largest).rows, "the smallest batch within 10% of the best rate"),
        };
        let message = format!(
            "`max_batch = {rows}` is suggested, {why}; the manifest has {}. A batch of {} fits in {}, and {sweep_end}",
            setup.max_batch,
            largest.rows,
            show_size(setup.memory_bytes),
        );
        let status = if largest.rows < setup.max_batch { Severity::Warning } else { Severity::Note };
        self.report.suggested_max_batch = Some(rows);
        self.add("max_batch", status, message);
    }
}
