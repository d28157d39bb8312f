//! The loop that the server replaces: autograd on, and each output fed back with its graph.

use tch::{TchError, Tensor};

use super::journal::Note;
use super::lab::{Lab, Stop};
use super::report::{Check, Status};
use crate::api::units::show_size;
use crate::program::{Input, Manifest, Returned};
use crate::torch::{Fault, Format};

/// The first step's inputs have no graph, so it saves less than later ones.
const STEPS: usize = 4;

pub fn measure(lab: Lab<'_>) {
    lab.journal.doing("running the naive loop", false);
    let (status, message) = if lab.version.manifest.step.inputs.iter().all(|input| input.feed.is_none()) {
        (Status::Ok, "nothing is fed back, so no loop could keep a graph".into())
    } else if lab.version.step.format() == Format::AotInductor {
        let message = "a package is compiled without autograd; `stepserve.export` measures the eager module";
        (Status::Untested, message.into())
    } else {
        match growth_bytes(lab) {
            Ok(bytes) => {
                lab.journal.note(Note::NaiveGrowth(bytes));
                (Status::Note, describe(bytes, lab.device().memory().limit_bytes))
            }
            Err(stop) => (Status::Untested, format!("the naive loop, with autograd on, fails: {stop}")),
        }
    };
    lab.journal.note(Note::Checked(Check::new("naive_loop", status, message)));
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

fn growth_bytes(lab: Lab<'_>) -> Result<usize, Stop> {
    let mut trial = lab.begin(&[0], u64::MAX, 0, Returned::Nothing)?;
    if trial.is_starting() {
        lab.advance(&mut trial)?;
    }
    let (manifest, mut values) = (&lab.version.manifest, trial.arguments()?);
    let (mut before, mut after) = (0, 0);
    for _ in 0..STEPS {
        lab.journal.pulse();
        let outputs = lab.version.step.run_undetached(values.iter().map(Tensor::shallow_clone).collect())?;
        for (input, value) in manifest.step.inputs.iter().zip(&mut values) {
            *value = fed(manifest, input, value, &outputs).map_err(Fault::from)?;
        }
        drop(outputs);
        // State that grows would grow in a server too.
        let state_bytes: usize =
            values.iter().map(|value| value.numel() * value.kind().elt_size_in_bytes()).sum();
        (before, after) = (after, lab.device().memory().active_bytes.saturating_sub(state_bytes));
    }
    Ok(after.saturating_sub(before))
}

fn fed(manifest: &Manifest, input: &Input, value: &Tensor, outputs: &[Tensor]) -> Result<Tensor, TchError> {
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
