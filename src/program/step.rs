//! One batch as a transaction: launch it, and once its results are known to be good, commit them.
//!
//! Until `commit` nothing has changed, so a batch that fails can be run again in smaller pieces.

use std::ops::Range;
use std::time::Instant;

use super::evaluate::{self, Evaluated, evaluate};
use super::graph_step;
use super::guards;
use super::members::{BatchRows, Member, RowOwner, Values};
use super::response_limits;
use super::results::{StateUpdate, StepFailure, StepResults};
use super::rollout::Rollout;
use super::spec::Stage;
use super::state::{Place, StateValue};
use super::summary::{Cells, Part};
use super::usage::StepUsage;
use super::version::Version;
use crate::telemetry::{Timing, note_batch};
use crate::torch::{Fault, MemoryMeter, Row, Rows};

/// A step that the device has been given.
pub struct Launched {
    results: StepResults,
    owners: Vec<RowOwner>,
    stage: Stage,
    began: Instant,
    is_answered: bool,
    /// Absent when the program did not run by itself.
    usage: Option<StepUsage>,
}

/// Runs some live rows of each rollout. They must be at the same stage, with equal shapes.
///
/// `queued_steps` is how many the executor has launched since it last waited for the device. A trial gives `None`,
/// and is never captured.
pub fn launch(
    version: &Version,
    members: &[Member],
    queued_steps: Option<usize>,
) -> Result<Launched, StepFailure> {
    let (began, members) = (Instant::now(), BatchRows::new(version, members));
    let (meter, values) = (MemoryMeter::start(version.run_settings.device), members.values()?);
    let shapes =
        values.iter().map(|values| [members.count()].into_iter().chain(values.shape().iter().copied()));
    note_batch(&version.name, version.number, members.count(), shapes);
    let sent = values.iter().filter(|values| matches!(values, Values::Rows { .. }));
    let mut usage = StepUsage::new(members.stage, members.count(), sent.map(Values::row_bytes).sum());
    let state_bytes = version.state_bytes() as isize;
    let replayed = queued_steps
        .filter(|_| members.stage == Stage::Step)
        .and_then(|queued_steps| graph_step::launch(&members, &values, queued_steps).transpose());
    let is_measured = replayed.is_none() && members.stage != Stage::Hold;
    let results = replayed.unwrap_or_else(|| launch_uncaptured(&members, &values, &mut usage));
    let results = results.map_err(|failure| diagnose(version, &meter, failure))?;
    Ok(Launched {
        usage: is_measured.then(|| usage.add(&meter, version.state_bytes() as isize - state_bytes)),
        is_answered: members.are_answered(),
        stage: members.stage,
        owners: members.owners,
        results,
        began,
    })
}

fn diagnose(version: &Version, meter: &MemoryMeter, failure: StepFailure) -> StepFailure {
    let raised = if let StepFailure::Raised(fault) = &failure { Some(fault) } else { None };
    match (version.run_settings.device.synchronize(), meter.shortfall_bytes(raised)) {
        (Err(fault), _) => StepFailure::Broken(fault),
        (Ok(()), Some(shortfall_bytes)) => StepFailure::OutOfMemory { shortfall_bytes },
        (Ok(()), None) => failure,
    }
}

fn launch_uncaptured(
    members: &BatchRows<'_>,
    values: &[Values<'_>],
    usage: &mut StepUsage,
) -> Result<StepResults, StepFailure> {
    let (version, stage, real_rows) = (members.version, members.stage, members.count());
    let count = if stage == Stage::Hold { real_rows } else { version.padded_rows(real_rows) };
    let (mut updates, mut arguments) = (Vec::new(), Vec::with_capacity(values.len()));
    for (input, values) in values.iter().enumerate() {
        if stage == Stage::Hold && !members.keep(input, false) {
            continue;
        }
        let mut rows =
            members.borrow(input, values, count)?.map_or_else(|| values.gather(version, count), Ok)?;
        usage.reused_bytes += if rows.is_exclusive() { 0 } else { rows.bytes() };
        if members.keep(input, rows.is_exclusive()) {
            let group = version.store.adopt(rows.hand_over(), real_rows)?;
            updates.push(StateUpdate { input, group, is_fed: false, range_samples: None });
        }
        arguments.push(rows);
    }
    if stage == Stage::Hold {
        return Ok(StepResults {
            updates,
            outputs: Vec::new(),
            downloads: Vec::new(),
            count,
            ran: [Instant::now(); 2],
        });
    }

    let Evaluated { outputs, fed, ran } = evaluate(version, stage, arguments, count, members.outlive_step())?;
    for (input, rows) in fed.into_iter().enumerate().filter_map(|(input, rows)| Some((input, rows?))) {
        let range_samples = evaluate::range_samples(version, &version.manifest.step.inputs[input], &rows)?;
        let range_samples = range_samples.map(|range_samples| range_samples.download()).transpose()?;
        updates.push(StateUpdate {
            input,
            group: version.store.adopt(rows, real_rows)?,
            is_fed: true,
            range_samples,
        });
    }
    let wanted = members.wanted_outputs().into_iter().zip(&outputs);
    let downloads = wanted.map(|(wanted, output)| wanted.then(|| output.download()).transpose());
    Ok(StepResults { updates, downloads: downloads.collect::<Result<_, _>>()?, outputs, count, ran })
}

/// New copies of what [`launch`] would give the program.
pub fn arguments(version: &Version, members: &[Member]) -> Result<Vec<tch::Tensor>, Fault> {
    let members = BatchRows::new(version, members);
    let (inputs, count) = (&version.function(members.stage).1.inputs, version.padded_rows(members.count()));
    let values = members.values()?.into_iter().zip(inputs);
    values.map(|(values, input)| evaluate::argument(input, values.gather(version, count)?, true)).collect()
}

impl Launched {
    /// Not to be read yet, but their shapes are known.
    pub fn outputs(&self) -> &[Rows] {
        &self.results.outputs
    }

    /// Whether the commit reads a result, or a client hears of it. Otherwise it need not wait for the device.
    pub fn must_wait(&self) -> bool {
        let StepResults { updates, downloads, .. } = &self.results;
        self.is_answered
            || downloads.iter().any(Option::is_some)
            || updates.iter().any(|update| update.range_samples.is_some())
    }

    /// Returns the memory that the step took, if that was measured. `members` are those that were launched.
    pub fn complete(
        mut self,
        version: &Version,
        members: &mut [Member],
        wait: bool,
    ) -> Result<Option<StepUsage>, StepFailure> {
        let (device, meter) = (version.run_settings.device, MemoryMeter::start(version.run_settings.device));
        let state_bytes = version.state_bytes() as isize;
        if wait {
            device.synchronize().map_err(StepFailure::Broken)?;
        }
        let finished = if device.is_cpu() { self.results.ran[1] } else { Instant::now() };
        self.download_last_outputs(version, members)
            .map_err(|fault| diagnose(version, &meter, fault.into()))?;
        self.check(version, members)?;
        let cells = self.summarise(version, members).map_err(|failure| match failure {
            StepFailure::Raised(_) => diagnose(version, &meter, failure),
            _ => failure,
        })?;

        // A summary's memory would be taken for what the program needs.
        let is_summarised = members.iter().any(|(rollout, _)| !rollout.summaries.is_empty());
        let (called, usage) = (self.results.ran[0], self.usage.take().filter(|_| !is_summarised));
        let mut timing =
            Timing { input: called - self.began, program: finished - called, ..Timing::default() };
        self.commit(version, members, cells);
        timing.output = finished.elapsed();
        members.iter_mut().for_each(|(rollout, _)| rollout.timing += timing);
        Ok(usage.map(|usage| usage.add(&meter, version.state_bytes() as isize - state_bytes)))
    }

    /// A row that has become `done` returns this step, although it may not have been scheduled to.
    fn download_last_outputs(&mut self, version: &Version, members: &[Member]) -> Result<(), Fault> {
        let Some(done) = version.manifest.done.filter(|_| self.stage == Stage::Step) else { return Ok(()) };
        let (results, mut has_queued) = (&mut self.results, false);
        for (index, owner) in self.owners.iter().enumerate() {
            if results.is_done(Some(done), index) {
                for output in members[owner.member].0.answer.plain_outputs() {
                    if results.downloads[output].is_none() {
                        (results.downloads[output], has_queued) =
                            (Some(results.outputs[output].download()?), true);
                    }
                }
            }
        }
        if has_queued { version.run_settings.device.synchronize() } else { Ok(()) }
    }

    fn check(&self, version: &Version, members: &[Member]) -> Result<(), StepFailure> {
        let mut indexes = 0..0;
        for (member, (rollout, rows)) in members.iter().enumerate() {
            indexes = indexes.end..indexes.end + rows.len();
            let refused = |error| StepFailure::Refused { member, error };
            if rollout.plan.checks_finite && self.stage == Stage::Step {
                guards::check_finite(rollout, version, &self.results, rows.clone(), indexes.start)
                    .map_err(refused)?;
            }
            if rollout.plan.checks_steps {
                let ended =
                    indexes.clone().filter(|&index| self.results.is_done(version.manifest.done, index));
                response_limits::check_step(rollout, version, &self.results, rows.clone(), ended.count())
                    .map_err(refused)?;
            }
        }
        Ok(())
    }

    /// Works out the outputs that are expressions. Each comes with its request's place in the batch.
    fn summarise(
        &self,
        version: &Version,
        members: &mut [Member],
    ) -> Result<Vec<(usize, Cells)>, StepFailure> {
        let (mut ready, mut indexes) = (Vec::new(), 0..0);
        for (member, (rollout, rows)) in members.iter_mut().enumerate() {
            indexes = indexes.end..indexes.end + rows.len();
            if rollout.summaries.is_empty() || self.stage != Stage::Step {
                continue;
            }
            let done: Vec<_> =
                indexes.clone().map(|index| self.results.is_done(version.manifest.done, index)).collect();
            let is_scheduled = rollout.is_scheduled(rollout.step);
            let ends = rollout.ends_with(rows.clone(), done.iter().filter(|&&done| done).count());
            let part = Part {
                extent: rollout.plan.extent,
                progress: &rollout.rows,
                live: &rollout.live,
                rows: &rollout.live[rows.clone()],
                done: &done,
                step: rollout.step,
                first_step: rollout.step - rollout.step % rollout.plan.every,
                is_scheduled,
                closes_step: ends || is_scheduled && rows.end == rollout.live.len(),
            };
            let mut cells = Vec::new();
            for summary in &mut rollout.summaries {
                let values = self.results.outputs[summary.output].range(indexes.clone())?;
                summary.add(version, (member, &part), &values, &mut cells)?;
            }
            ready.extend(cells.into_iter().map(|cells| (member, cells)));
        }
        if !ready.is_empty() {
            version.run_settings.device.synchronize().map_err(StepFailure::Broken)?;
        }
        Ok(ready)
    }

    /// Changes state and position together. It cannot fail.
    fn commit(mut self, version: &Version, members: &mut [Member], cells: Vec<(usize, Cells)>) {
        self.results.outputs.clear();
        if self.stage != Stage::Start {
            members.iter_mut().for_each(|(rollout, rows)| begin_commit(rollout, rows));
        }
        let mut leaving = Vec::new();
        for update in std::mem::take(&mut self.results.updates) {
            self.commit_input(version, members, update, &mut leaving);
        }
        for (index, &RowOwner { member, row }) in
            self.owners.iter().enumerate().filter(|_| self.stage == Stage::Step)
        {
            let rollout = &mut *members[member].0;
            rollout.rows[row].steps_run += 1;
            rollout.rows[row].done = self.results.is_done(version.manifest.done, index);
            let scheduled = rollout.is_scheduled(rollout.step);
            if scheduled || rollout.rows[row].done {
                rollout.answer.record(row, (&self.results.downloads, index), scheduled);
            }
        }
        cells.into_iter().for_each(|(member, cells)| members[member].0.answer.record_cells(&cells));
        drop(self);
        // Before `leaving` goes: the rows that stay will most likely be gathered into the very next batch.
        version.store.compact();
    }

    /// Gives each row its new value of one input. Those that no row keeps go to `leaving`.
    fn commit_input(
        &self,
        version: &Version,
        members: &mut [Member],
        update: StateUpdate,
        leaving: &mut Vec<Row>,
    ) {
        let StateUpdate { input, group, is_fed, range_samples } = update;
        let stray_at = |index| {
            version.manifest.step.inputs[input].first_out_of_range(range_samples.as_ref()?.row(index))
        };
        if (self.owners.len()..self.results.count).any(|spare| stray_at(spare).is_some()) {
            group.forbid_reuse();
        }
        for (index, owner) in self.owners.iter().enumerate() {
            let (rollout, row) = (&mut members[owner.member].0, group.claim(index));
            let given = rollout.plan.given[input].as_ref().filter(|given| given.applies_at(rollout.step));
            // Another request may have asked for it, and then only some of this one's batches would keep it.
            let is_others = !is_fed
                && given.is_some_and(|given| !rollout.keeps(&version.manifest.step.inputs[input], given));
            if is_others || !rollout.outlives_step() {
                leaving.push(row);
                continue;
            }
            let (place, held) = (Place::Device(row), rollout.rows[owner.row].state.get(input));
            let is_shared = !is_fed && rollout.shares(version, input);
            let has_one_copy = !is_fed && given.map_or(is_shared, |given| !given.per_member);
            let value = match rollout.earlier_member(owner.row).filter(|_| has_one_copy) {
                _ if is_shared && given.is_none() && held.is_none_or(|held| !held.place.is_on_host()) => {
                    continue;
                }
                Some(earlier) => {
                    rollout.rows[earlier].state.get(input).cloned().expect("it has just committed")
                }
                None if is_fed || given.is_some() => StateValue { place, stray: stray_at(index), is_shared },
                None => StateValue { place, stray: held.and_then(|held| held.stray), is_shared },
            };
            *rollout.rows[owner.row].state.slot(input) = Some(value);
        }
    }
}

/// A sequence's step counts only once its last batch commits. Until then it can be undone.
fn begin_commit(rollout: &mut Rollout, rows: &Range<usize>) {
    if !rollout.plan.in_sequence || rows.end == rollout.live.len() {
        rollout.committed = true;
    } else if rollout.undo.is_none() {
        rollout.undo = Some(rollout.rows.clone());
    }
    for &row in rollout.live[rows.clone()].iter().filter(|_| rollout.unpadded.is_some()) {
        rollout.rows[row].state.unpadded.clone_from(&rollout.unpadded);
    }
}
