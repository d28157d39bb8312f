//! Starts the probes one after another, and draws the conclusions that span them.

use std::path::Path;
use std::time::Duration;

use super::Subject;
use super::journal::{Job, Note, Task};
use super::process::{self, Outcome};
use super::report::{Batch, Check, Report, Status};
use crate::api::units::show_size;
use crate::api::{Error, Result};
use crate::torch::Mode;

/// A larger batch than one that reaches this share of the best rate adds little but latency.
const ENOUGH_OF_BEST_RATE: f64 = 0.9;

/// `progress` hears what is being tried. An error means a model or samples that cannot be audited at all.
pub fn survey(subject: &Subject, patience: Duration, progress: &dyn Fn(&str)) -> Result<Report> {
    let folder = tempfile::Builder::new().prefix("stepserve-check-").tempdir();
    let folder =
        folder.map_err(|error| Error::Internal(format!("cannot make a temporary folder: {error}")))?;
    let report = Report { model: subject.name.clone(), version: subject.number, ..Report::default() };
    let mut survey = Survey { folder: folder.path(), patience, device: None, report, runs: Vec::new() };
    for mode in Mode::ALL {
        progress(&format!("trying {mode}"));
        survey.measure(mode)?;
    }
    if let Some((mode, samples)) = survey.judge_modes() {
        survey.judge_growth(mode);
        progress("testing for defects, and trying batch sizes");
        survey.examine(mode, samples)?;
    }
    if !subject.other_versions.is_empty() {
        let others = &subject.other_versions;
        survey.add(
            "versions",
            Status::Note,
            format!("{others:?} would be served too; check each with --model-version"),
        );
    }
    Ok(survey.report)
}

/// What the report leaves out about a mode.
#[derive(Default)]
struct Run {
    samples: usize,
    difference: Option<String>,
    died: bool,
}

struct Survey<'a> {
    folder: &'a Path,
    patience: Duration,
    device: Option<usize>,
    report: Report,
    /// Beside `report.modes`.
    runs: Vec<Run>,
}

impl Survey<'_> {
    fn probe(&mut self, mode: Mode, task: Task) -> Result<Outcome> {
        let job = Job { mode, task, device: self.device, folder: self.folder.to_owned() };
        let outcome = process::run(&job, self.patience)
            .map_err(|error| Error::Internal(format!("cannot run a process for the check: {error}")))?;
        if let Some(&Note::Placed(device)) =
            outcome.notes.iter().rfind(|note| matches!(note, Note::Placed(_)))
        {
            self.device = Some(device);
            return self.probe(mode, task);
        }
        let refusal = outcome.notes.iter().find_map(|note| match note {
            Note::Refused(message) => Some(Error::Invalid(message.clone())),
            _ => None,
        });
        refusal.map_or(Ok(outcome), Err)
    }

    fn add(&mut self, name: &str, status: Status, message: String) {
        self.report.checks.push(Check::new(name, status, message));
    }

    fn measure(&mut self, mode: Mode) -> Result<()> {
        let task = Task::Measure { is_reference: self.report.first_working().is_none() };
        let Outcome { notes, death } = self.probe(mode, task)?;
        let mut run = Run { died: death.is_some(), ..Run::default() };
        let mut outcome = death.map(|death| Err(death.account));
        for note in notes {
            match note {
                Note::Loaded(facts) => self.report.facts = facts,
                Note::Failed(error) => _ = outcome.get_or_insert(Err(error)),
                Note::Measured { figures, samples, difference } => {
                    (run.samples, run.difference) = (samples, difference);
                    outcome.get_or_insert(Ok(figures));
                }
                _ => {}
            }
        }
        self.report.modes.push((mode, outcome.expect("a probe that finishes has measured or failed")));
        self.runs.push(run);
        Ok(())
    }

    /// Returns the mode to examine further, which is the served one if that works, and its samples.
    fn judge_modes(&mut self) -> Option<(Mode, usize)> {
        let Some(first) = self.report.first_working() else {
            let message = "no mode works. Check that the inputs' order, dtypes and shapes are the program's; \
                           if made-up values upset it, give real ones with --inputs";
            self.add("mode", Status::Error, message.into());
            return None;
        };
        let works = |mode: Mode| self.report.modes[mode as usize].1.is_ok();
        let configured = self.report.facts.configured_mode;
        let fix = format!("write `mode = \"{first}\"`");
        let deadly = Mode::ALL[..first as usize].iter().find(|&&mode| self.runs[mode as usize].died);
        let (status, message) = match (configured, deadly) {
            (Some(mode), _) if !works(mode) => {
                (Status::Error, format!("the manifest's mode, {mode}, fails; {fix}"))
            }
            (Some(mode), _) if mode != first => (
                Status::Note,
                format!("the manifest's mode, {mode}, works, and so does {first}, which does less"),
            ),
            (Some(mode), _) => (Status::Ok, format!("the manifest's mode, {mode}, works")),
            (None, Some(mode)) => (
                Status::Error,
                format!("`auto` tries {mode} first, and the server would not survive that; {fix}"),
            ),
            (None, None) => (Status::Ok, format!("{first} is the first mode that works")),
        };
        let served = configured.filter(|&mode| works(mode)).unwrap_or(first);
        let working = Mode::ALL.into_iter().filter(|&mode| works(mode)).count();
        self.add("mode", status, message);
        if working > 1 {
            self.judge_agreement(first);
        }
        Some((served, self.runs[served as usize].samples))
    }

    fn judge_agreement(&mut self, first: Mode) {
        let differing =
            Mode::ALL.iter().zip(&self.runs).find_map(|(mode, run)| Some((mode, run.difference.as_ref()?)));
        let uncompared = self
            .report
            .modes
            .iter()
            .find(|(_, outcome)| outcome.as_ref().is_ok_and(|it| it.agrees.is_none()));
        let (status, message) = match (differing, uncompared) {
            (Some((mode, difference)), _) => (
                Status::Warning,
                format!(
                    "{mode} gives other results than {first}: {difference}. Name the right one as `mode`"
                ),
            ),
            (None, Some((mode, _))) => (
                Status::Untested,
                format!("{mode} and {first} take different samples; give some with --inputs"),
            ),
            (None, None) => (Status::Ok, "the modes that work give the same results".into()),
        };
        self.add("agreement", status, message);
    }

    fn judge_growth(&mut self, mode: Mode) {
        let figures = self.report.modes[mode as usize].1.as_ref().expect("the examined mode works");
        let (status, message) = match figures.growth_bytes {
            0 => (Status::Ok, format!("memory stays flat under {mode}")),
            bytes => (
                Status::Warning,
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
        let as_auto = self.report.facts.configured_mode.is_none()
            && !self.runs[..mode as usize].iter().any(|run| run.died);
        let Outcome { notes, death } = self.probe(mode, Task::Examine { samples, as_auto })?;
        let mut sweep_end = None;
        for note in notes {
            match note {
                Note::Checked(check) => self.report.checks.push(check),
                Note::BatchSafe(safe) => self.report.batch_safe = Some(safe),
                Note::NaiveGrowth(bytes) => self.report.naive_growth_bytes = Some(bytes),
                Note::Swept(batch) => self.report.batches.push(batch),
                Note::SweepEnded(reason) => sweep_end = Some(reason),
                _ => {}
            }
        }
        self.suggest(&sweep_end.unwrap_or_else(|| "the sweep was cut short".into()));
        if let Some(death) = death {
            let (status, aside) = match death.served {
                true => (Status::Error, ""),
                false => (Status::Warning, ". With this manifest, a server would not try that"),
            };
            self.add("crash", status, format!("under {mode}, it {}{aside}", death.account));
        }
        Ok(())
    }

    fn suggest(&mut self, sweep_end: &str) {
        let Report { batches, facts, batch_safe, .. } = &self.report;
        let Some(largest) = batches.last() else { return };
        let best = batches.iter().map(Batch::rows_per_second).fold(0.0, f64::max);
        let enough = batches.iter().find(|batch| batch.rows_per_second() >= ENOUGH_OF_BEST_RATE * best);
        let (rows, why) = match batch_safe {
            Some(false) => (1, "since it is not safe in a batch"),
            _ => (enough.unwrap_or(largest).rows, "the smallest batch within 10% of the best rate"),
        };
        let message = format!(
            "`max_batch = {rows}` is suggested, {why}; the manifest has {}. A batch of {} fits in {}, and {sweep_end}",
            facts.max_batch,
            largest.rows,
            show_size(facts.memory_bytes),
        );
        let status = if largest.rows < facts.max_batch { Status::Warning } else { Status::Note };
        self.report.suggested_max_batch = Some(rows);
        self.add("max_batch", status, message);
    }
}
