//! Times ever larger batches, until one runs out of memory, fails or is too slow.

use std::time::{Duration, Instant};

use super::harness::{Harness, RunError};
use super::journal::Entry;
use super::report::{BatchFigures, Severity};
use crate::program::Manifest;
use crate::sys;

const LARGEST_ROWS: usize = 1024;
/// Beyond `max_batch`, nothing slower is tried: every stream in the batch would wait that long for each step.
const SLOWEST_STEP: Duration = Duration::from_millis(250);
const BUDGET: Duration = Duration::from_millis(100);
const BUSY_SHARE: f64 = 0.1;

pub fn run(harness: Harness<'_>) {
    let manifest = &harness.version.manifest;
    let shapes = harness.samples.free_shapes(manifest);
    if !shapes.is_empty() {
        let shapes = shapes.join(", ");
        let message =
            format!("all figures are for {shapes}; to size for longer inputs, give them with --inputs");
        harness.journal.finding("shapes", Severity::Note, message);
    }
    let (began, waited) = (Instant::now(), sys::thread_core_time().waited);
    let ended = sizes(manifest).into_iter().find_map(|rows| {
        harness.journal.begin(format!("stepping a batch of {rows}"), rows <= manifest.max_batch);
        match measure(harness, rows) {
            Ok(step) if step > SLOWEST_STEP && rows >= manifest.max_batch => {
                Some(format!("larger ones would take over {} ms a step", SLOWEST_STEP.as_millis()))
            }
            Ok(_) => None,
            Err(error @ RunError::OutOfMemory { .. }) => Some(format!("a batch of {rows} runs {error}")),
            Err(error) => Some(format!("a batch of {rows} fails: {error}")),
        }
    });
    harness.journal.record(Entry::SweepEnded(ended.unwrap_or_else(|| "no larger one was tried".into())));
    let share = sys::thread_core_time().waited.saturating_sub(waited).div_duration_f64(began.elapsed());
    if share > BUSY_SHARE {
        let message = format!(
            "the machine is busy: steps waited for a core {:.0}% of the time, so trust neither the times nor \
             the suggested `max_batch`",
            share * 100.0
        );
        harness.journal.finding("timing", Severity::Note, message);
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

fn measure(harness: Harness<'_>, rows: usize) -> Result<Duration, RunError> {
    // Blocks cached for smaller batches are of no use to this one.
    harness.device().trim();
    harness.device().reset_peak()?;
    let step = harness.profile(rows, BUDGET)?.step;
    let peak_bytes = harness.device().memory().peak_bytes;
    harness.journal.record(Entry::Swept(BatchFigures { rows, step_seconds: step.as_secs_f64(), peak_bytes }));
    Ok(step)
}
