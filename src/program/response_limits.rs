//! Refuses a response that could not be sent, before the step that would make it commits.
//!
//! Most are known from the request alone. A free dimension, or the step at which rows are `done`, shows only once the
//! program has run.

use std::ops::Range;

use super::plan::{Plan, RequestedOutput, check_message};
use super::results::StepResults;
use super::rollout::Rollout;
use super::spec::{Manifest, Signature, Stage};
use super::version::Version;
use crate::api::{Error, Result};

/// Classes in one response. They are sorted and written on a thread that also answers probes.
const MAX_CLASSES: usize = 100_000;

/// Which of a request's responses is meant.
#[derive(Clone, Copy)]
struct Response {
    /// The returned steps in it.
    steps: u64,
    is_last: bool,
}

impl Response {
    /// The one that begins with the `first` of the returned steps, if no row is ever `done`.
    fn planned(plan: &Plan, first: u64) -> Self {
        let left = plan.steps.div_ceil(plan.every) - first;
        Self { steps: left.min(plan.steps_per_message), is_last: left <= plan.steps_per_message }
    }

    /// How many values of this output it has for each row.
    fn values_of(self, wanted: RequestedOutput) -> usize {
        match wanted {
            RequestedOutput::Output(_) => self.steps as usize,
            RequestedOutput::StepsRun => 1,
            RequestedOutput::State(_) => self.is_last.into(),
        }
    }

    /// `elements` is the size of one value.
    fn check_classes(self, plan: &Plan, elements: impl Fn(RequestedOutput) -> usize) -> Result<()> {
        let classes = |&(wanted, top): &(RequestedOutput, usize)| {
            elements(wanted).saturating_mul(self.values_of(wanted)).min(top).saturating_mul(plan.rows)
        };
        match plan.classes.iter().map(classes).fold(0, usize::saturating_add) {
            0..=MAX_CLASSES => Ok(()),
            total => Err(Error::TooLarge(format!(
                "parameter `classification`: a response holds at most {MAX_CLASSES} classes, and this one would \
                 have {total} or more; ask for fewer classes, or send fewer rows"
            ))),
        }
    }
}

/// Counts the fewest classes that the request can come to.
pub fn check_request(plan: &Plan, manifest: &Manifest) -> Result<()> {
    if plan.classes.is_empty() {
        return Ok(());
    }
    let elements = |wanted: RequestedOutput| {
        wanted.signature(manifest).map_or(1, |value| value.shape_near(1).iter().product())
    };
    if manifest.done.is_some() {
        return Response { steps: plan.steps.min(1), is_last: true }.check_classes(plan, elements);
    }
    let last = plan.steps.div_ceil(plan.every).saturating_sub(1);
    let firsts = [0, last - last % plan.steps_per_message.max(1)];
    firsts.into_iter().try_for_each(|first| Response::planned(plan, first).check_classes(plan, elements))
}

/// Whether the request alone leaves something for [`check_step`] to decide.
pub fn needs_step_checks(plan: &Plan, manifest: &Manifest) -> bool {
    let is_fixed = |wanted: &RequestedOutput| wanted.signature(manifest).is_none_or(Signature::is_fixed);
    !plan.wanted.iter().all(is_fixed) || manifest.done.is_some() && !plan.classes.is_empty()
}

/// Checks a batch that has run and not yet committed. `rows` says which of the rollout's live rows are in it, and
/// `done` how many of those it has ended.
pub fn check_step(
    rollout: &Rollout,
    version: &Version,
    results: &StepResults,
    rows: Range<usize>,
    done: usize,
) -> Result<()> {
    let (plan, manifest) = (&rollout.plan, &version.manifest);
    let response = match rollout.stage {
        Stage::Hold => Response { steps: 0, is_last: true },
        Stage::Step if done > 0 || rollout.is_scheduled(rollout.step) => {
            let ends = done == rows.len()
                && rows.end == rollout.live.len()
                && rollout.live[..rows.start].iter().all(|&row| rollout.rows[row].done);
            rollout.answer.check_shapes(
                version,
                &results.outputs,
                ends || rollout.is_scheduled(rollout.step),
            )?;
            let earlier = rollout.answer.steps() as u64;
            let is_last = ends || rollout.step + 1 == plan.steps;
            match manifest.done {
                Some(_) => Response { steps: earlier + 1, is_last },
                // State may change its shape until the last step.
                None => Response { is_last, ..Response::planned(plan, rollout.step / plan.every - earlier) },
            }
        }
        Stage::Start | Stage::Step => return Ok(()),
    };
    let elements = |wanted: RequestedOutput| match wanted {
        RequestedOutput::Output(output) => results.outputs[output].shape().iter().product(),
        RequestedOutput::StepsRun => 1,
        RequestedOutput::State(input) => {
            let updated = results.updates.iter().find(|update| update.input == input);
            let unchanged = || Some(rollout.value(version, rollout.live[rows.start], input)?.shape);
            match updated.map(|update| update.group.shape()).or_else(unchanged) {
                Some(shape) => shape.iter().product(),
                None => manifest.step.inputs[input].signature.shape_near(1).iter().product(),
            }
        }
    };
    response.check_classes(plan, elements)?;

    let check_bytes = |response: Response| {
        let bytes = |&wanted: &RequestedOutput| {
            let row_bytes: usize = elements(wanted) * wanted.dtype(manifest).size();
            row_bytes.saturating_mul(response.values_of(wanted)).saturating_mul(plan.rows)
        };
        let total = plan.wanted.iter().map(bytes).fold(0, usize::saturating_add);
        check_message(total, version.run_settings.max_message_bytes)
    };
    // A full message is allocated, even if it will not be filled.
    check_bytes(Response { steps: plan.steps_per_message, is_last: false })?;
    // A stream still delivers its last steps if the state does not fit beside them.
    if response.is_last && (!plan.streams || rollout.stage == Stage::Hold) {
        check_bytes(response)?;
    }
    Ok(())
}
