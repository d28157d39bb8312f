//! Refuses a response that could not be sent, before the step that would make it commits.
//!
//! Most are known from the request alone. A free dimension, or the step at which rows are `done`, shows only once the
//! program has run.

use std::ops::Range;

use super::guards;
use super::plan::{Plan, check_message};
use super::requested::{RequestedOutput, Source};
use super::results::StepResults;
use super::rollout::Rollout;
use super::spec::{Manifest, Stage};
use super::version::Version;
use crate::api::{Error, Result, Shape, invalid, quoted};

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
    fn values_of(self, wanted: &RequestedOutput) -> usize {
        match wanted.source {
            Source::Output(_) => self.steps as usize,
            Source::StepsRun | Source::MemberSeeds => 1,
            Source::State(_) => self.is_last.into(),
        }
    }

    /// `shape` gives one row of an output's source.
    fn check_classes(self, plan: &Plan, shape: impl Fn(&RequestedOutput) -> Shape) -> Result<()> {
        let classes = |&(wanted, top): &(usize, usize)| {
            let wanted = &plan.wanted[wanted];
            let values = self.values_of(wanted).saturating_mul(wanted.extent(plan.extent).width());
            let elements =
                wanted.expression.shape(&shape(wanted)).into_iter().fold(values, usize::saturating_mul);
            elements.min(top).saturating_mul(plan.extent.rows)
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

/// Refuses an output that takes more than its part of a shared-memory region. `bytes` gets the output's index, and
/// says what all responses are known to need.
fn check_output_limits(plan: &Plan, manifest: &Manifest, bytes: impl Fn(usize) -> usize) -> Result<()> {
    for (name, limit) in &plan.options.output_limits {
        let needed = plan.wanted.iter().position(|wanted| wanted.name(manifest) == name).map_or(0, &bytes);
        if needed as u64 > *limit {
            return Err(invalid!(
                "output {}: expected a `shared_memory_byte_size` of at least {needed}, got {limit}",
                quoted(name)
            ));
        }
    }
    Ok(())
}

/// Counts the fewest classes that the request can come to, and the fewest bytes if no row is ever `done`.
pub fn check_request(plan: &Plan, manifest: &Manifest) -> Result<()> {
    check_output_limits(plan, manifest, |index| {
        let (wanted, returned) = (&plan.wanted[index], plan.steps.div_ceil(plan.every));
        let values = match wanted.source {
            Source::Output(_) => returned,
            Source::StepsRun | Source::MemberSeeds => returned.div_ceil(plan.steps_per_message.max(1)).max(1),
            Source::State(_) => 1,
        };
        wanted
            .bytes(manifest, plan.extent, &wanted.least_source_shape(manifest))
            .saturating_mul(values as usize)
    })?;
    if plan.classes.is_empty() {
        return Ok(());
    }
    let shape = |wanted: &RequestedOutput| wanted.least_source_shape(manifest);
    if manifest.done.is_some() {
        return Response { steps: plan.steps.min(1), is_last: true }.check_classes(plan, shape);
    }
    let last = plan.steps.div_ceil(plan.every).saturating_sub(1);
    let firsts = [0, last - last % plan.steps_per_message.max(1)];
    firsts.into_iter().try_for_each(|first| Response::planned(plan, first).check_classes(plan, shape))
}

/// Whether the request alone leaves something for [`check_step`] to decide.
pub fn needs_step_checks(plan: &Plan, manifest: &Manifest) -> bool {
    let may_be_partly_done = plan.in_sequence && plan.returns_state();
    !plan.wanted.iter().all(|wanted| wanted.is_fixed(manifest))
        || manifest.done.is_some() && (!plan.classes.is_empty() || may_be_partly_done)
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
    for wanted in plan.wanted.iter().filter(|_| rollout.stage == Stage::Step) {
        if let Source::Output(output) = wanted.source {
            wanted.check_shape(manifest, results.outputs[output].shape())?;
        }
    }
    let response = match rollout.stage {
        Stage::Hold => Response { steps: 0, is_last: true },
        Stage::Step if done > 0 || rollout.is_scheduled(rollout.step) => {
            let ends = rollout.ends_with(rows.clone(), done);
            let is_returned = ends || rollout.is_scheduled(rollout.step);
            rollout.answer.check_shapes(plan, manifest, &results.outputs, is_returned)?;
            if plan.in_sequence && plan.returns_state() && rollout.step + 1 == plan.steps {
                let ended = done + rollout.rows.iter().filter(|row| row.done).count();
                if rows.end == rollout.live.len() && ended > 0 && !ends {
                    return Err(guards::partly_done());
                }
            }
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
    let shape = |wanted: &RequestedOutput| match wanted.source {
        Source::Output(output) => results.outputs[output].shape().into(),
        Source::StepsRun | Source::MemberSeeds => Shape::new(),
        Source::State(input) => {
            let updated = results.updates.iter().find(|update| update.input == input);
            let unchanged = || Some(rollout.value(version, rollout.live[rows.start], input)?.shape);
            let known = updated.map(|update| update.group.shape()).or_else(unchanged);
            known.map_or_else(|| wanted.least_source_shape(manifest), Shape::from)
        }
    };
    for wanted in plan.wanted.iter().filter(|_| response.is_last) {
        wanted.check_shape(manifest, &shape(wanted))?;
    }
    response.check_classes(plan, shape)?;
    check_output_limits(plan, manifest, |index| {
        let wanted = &plan.wanted[index];
        let bytes = wanted.bytes(manifest, plan.extent, &shape(wanted));
        bytes.saturating_mul(response.values_of(wanted)).saturating_add(rollout.answer.sent_bytes(index))
    })?;

    let check_bytes = |response: Response| {
        let bytes = |wanted| {
            RequestedOutput::bytes(wanted, manifest, plan.extent, &shape(wanted))
                .saturating_mul(response.values_of(wanted))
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
