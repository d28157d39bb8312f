//! The loop that the server replaces: autograd on, and each output fed back with its graph.

use tch::{TchError, Tensor};

use super::harness::{Harness, RunError};
use super::journal::Entry;
use super::report::Severity;
use crate::api::units::show_size;
use crate::program::{Input, Manifest, TrialOutputs};
use crate::torch::{Fault, Format};

/// The first step's inputs have no graph, so it saves less than later ones.
const STEPS: usize = 4;

pub fn measure(harness: Harness<'_>) {
    harness.journal.begin("running the naive loop", false);
    let (status, message) = if harness.version.manifest.step.inputs.iter().all(|input| input.feed.is_none()) {
        (Severity::Ok, "nothing is fed back, so no loop could keep a graph".into())
    } else if harness.version.step.format() == Format::AotInductor {
        let message = "a package is compiled without autograd; `stepserve.export` measures the eager module";
        (Severity::Untested, message.into())
    } else {
        match growth_bytes(harness) {
            Ok(bytes) => {
                harness.journal.record(Entry::NaiveGrowth(bytes));
                (Severity::Note, describe(bytes, harness.device().memory().limit_bytes))
            }
            Err(error) => (Severity::Untested, format!("the naive loop, with autograd on, fails: {error}")),
        }
    };
    harness.journal.finding("naive_loop", status, message);
}

fn describe(bytes: usize, limit_bytes: usize) -> String {
    let gain = match limit_bytes.checked_div(bytes) {
        None => "no tensors".into(),
        Some(steps) => {
            format!("{} a step, and fill {} in {steps} steps", show_size(bytes), show_size(limit_bytes))
        }
    };
    format!("a naive loop, undetached with autograd on, would gain {gain}")
}

fn growth_bytes(harness: Harness<'_>) -> Result<usize, RunError> {
    let mut trial = harness.begin(&[0], u64::MAX, 0, TrialOutputs::Nothing)?;
    if trial.is_starting() {
        harness.advance(&mut trial)?;
    }
    let (manifest, mut values) = (&harness.version.manifest, trial.arguments()?);
    let (mut before, mut after) = (0, 0);
    for _ in 0..STEPS {
        harness.journal.heartbeat();
        let outputs =
            harness.version.step.run_undetached(values.iter().map(Tensor::shallow_clone).collect())?;
        for (input, value) in manifest.step.inputs.iter().zip(&mut values) {
            *value = next_input(manifest, input, value, &outputs).map_err(Fault::from)?;
        }
        drop(outputs);
        // State that grows would grow in a server too.
        let state_bytes: usize =
            values.iter().map(|value| value.numel() * value.kind().elt_size_in_bytes()).sum();
        (before, after) = (after, harness.device().memory().active_bytes.saturating_sub(state_bytes));
    }
    Ok(after.saturating_sub(before))
}

fn next_input(
    manifest: &Manifest,
    input: &Input,
    value: &Tensor,
    outputs: &[Tensor],
) -> Result<Tensor, TchError> {
    let Some(feed) = input.feed else { return Ok(value.shallow_clone()) };
    let batch_axis = input.signature.batch_axis as i64;
    let mut next =
        outputs[feed.output].f_movedim(manifest.step.outputs[feed.output].signature.batch_axis as i64, 0)?;
    if let Some(axis) = feed.window.map(|axis| axis as i64 + 1) {
        let window = value.f_movedim(batch_axis, 0)?;
        let length = window.size()[axis as usize];
        let newest = if next.dim() < window.dim() { next.f_unsqueeze(axis)? } else { next };
        let added = newest.size()[axis as usize].min(length);
        let parts = [window.f_narrow(axis, added, length - added)?, newest.f_narrow(axis, -added, added)?];
        next = Tensor::f_cat(&parts, axis)?;
    }
    next.f_movedim(0, batch_axis)?.f_contiguous()
}
