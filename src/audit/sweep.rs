//! Times ever larger batches, until memory, the program or patience runs out.

use std::time::{Duration, Instant};

use super::journal::Note;
use super::lab::{Lab, Stop};
use super::report::{Batch, Check, Status};
use crate::program::Manifest;
use crate::sys;

const LARGEST_ROWS: usize = 1024;
/// Beyond `max_batch`, nothing slower is tried: every stream in the batch would wait that long for each step.
const SLOWEST_STEP: Duration = Duration::from_millis(250);
const BUDGET: Duration = Duration::from_millis(100);
const BUSY_SHARE: f64 = 0.1;

pub fn run(lab: Lab<'_>) {
    let manifest = &lab.version.manifest;
    let shapes = lab.samples.free_shapes(manifest);
    if !shapes.is_empty() {
        let shapes = shapes.join(", ");
        let message =
            format!("all figures are for {shapes}; to size for longer inputs, give them with --inputs");
        lab.journal.note(Note::Checked(Check::new("shapes", Status::Note, message)));
    }
    let (began, waited) = (Instant::now(), sys::thread_core_time().waited);
    let ended = sizes(manifest).into_iter().find_map(|rows| {
        lab.journal.doing(format!("stepping a batch of {rows}"), rows <= manifest.max_batch);
        match measure(lab, rows) {
            Ok(step) if step > SLOWEST_STEP && rows >= manifest.max_batch => {
                Some(format!("larger ones would take over {} ms a step", SLOWEST_STEP.as_millis()))
            }
            Ok(_) => None,
            Err(stop @ Stop::OutOfMemory { .. }) => Some(format!("a batch of {rows} runs {stop}")),
            Err(stop) => Some(format!("a batch of {rows} fails: {stop}")),
        }
    });
    lab.journal.note(Note::SweepEnded(ended.unwrap_or_else(|| "no larger one was tried".into())));
    let share = sys::thread_core_time().waited.saturating_sub(waited).div_duration_f64(began.elapsed());
    if share > BUSY_SHARE {
        let message = format!(
            "the machine is busy: steps waited for a core {:.0}% of the time, so trust neither the times nor \
             the suggested `max_batch`",
            share * 100.0
        );
        lab.journal.note(Note::Checked(Check::new("timing", Status::Note, message)));
    }
}

fn sizes(manifest: &Manifest) -> Vec<usize> {
    if !manifest.batch_sizes.is_empty() {
        return manifest.batch_sizes.clone();
    }
    let doublings = std::iter::successors(Some(1), |rows| Some(rows * 2));
    let mut sizes: Vec<_> =
        doublings.take_while(|&rows| rows <= LARGEST_ROWS.max(manifest.max_batch)).collect();
    if let Err(place) = sizes.binary_search(&manifest.max_batch) {
        sizes.insert(place, manifest.max_batch);
    }
    sizes
}

fn measure(lab: Lab<'_>, rows: usize) -> Result<Duration, Stop> {
    // Blocks cached for smaller batches are of no use to this one.
    lab.device().trim();
    lab.device().reset_peak()?;
    let step = lab.pace(rows, BUDGET)?.step;
    let peak_bytes = lab.device().memory().peak_bytes;
    lab.journal.note(Note::Swept(Batch { rows, step_seconds: step.as_secs_f64(), peak_bytes }));
    Ok(step)
}
