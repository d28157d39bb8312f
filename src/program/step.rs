//! One batch as a transaction: launch it, and once its results are known to be good, commit them.
//!
//! Until `commit` nothing has changed, so a batch that fails can be run again in smaller pieces.

use std::sync::Arc;
use std::time::Instant;

use super::evaluate::{self, Evaluated, evaluate};
use super::members::{Member, Members, Place, Values};
use super::rollout::Held;
use super::usage::StepUsage;
use super::version::{Stage, Version};
use crate::telemetry::Timing;
use crate::torch::{Fault, Group, HostRows, Meter, Rows};

pub enum Failure {
    Raised(Fault),
    /// The program's results disagree with this line of the manifest.
    Mismatch {
        line: usize,
        problem: String,
    },
    OutOfMemory {
        shortfall_bytes: usize,
    },
    /// The device is poisoned.
    Broken(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Raised(fault)
    }
}

/// New values of one input, for every row of the batch.
pub struct Write {
    pub input: usize,
    pub group: Arc<Group>,
    /// The program made them. Otherwise they are what the step was given.
    pub is_fed: bool,
    /// What to check against the input's `range`.
    pub suspects: Option<HostRows>,
}

/// All that a commit needs, already allocated or queued.
pub struct Results {
    pub writes: Vec<Write>,
    pub outputs: Vec<Rows>,
    /// By output: those that someone reads.
    pub downloads: Vec<Option<HostRows>>,
    /// With the padding.
    pub count: usize,
    /// When the program was called, and when it returned.
    pub ran: [Instant; 2],
}

/// A step that the device has been given.
pub struct Launched {
    results: Results,
    places: Vec<Place>,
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
) -> Result<Launched, Failure> {
    let (began, members) = (Instant::now(), Members::new(version, members));
    let (meter, values) = (Meter::start(version.site.device), members.values()?);
    let (mut usage, state_bytes) = (StepUsage::new(&members, &values), version.state_bytes() as isize);
    let replayed = queued_steps
        .filter(|_| members.stage == Stage::Step)
        .and_then(|queued_steps| version.graphs.lock().launch(&members, &values, queued_steps).transpose());
    let is_measured = replayed.is_none() && members.stage != Stage::Hold;
    let results = replayed.unwrap_or_else(|| launch_uncaptured(&members, &values, &mut usage));
    let results = results.map_err(|failure| diagnose(version, &meter, failure))?;
    Ok(Launched {
        usage: is_measured.then(|| usage.add(&meter, version.state_bytes() as isize - state_bytes)),
        is_answered: members.are_answered(),
        stage: members.stage,
        places: members.places,
        results,
        began,
    })
}

fn diagnose(version: &Version, meter: &Meter, failure: Failure) -> Failure {
    let raised = if let Failure::Raised(fault) = &failure { Some(fault) } else { None };
    match (version.site.device.synchronize(), meter.shortfall_bytes(raised)) {
        (Err(fault), _) => Failure::Broken(fault),
        (Ok(()), Some(shortfall_bytes)) => Failure::OutOfMemory { shortfall_bytes },
        (Ok(()), None) => failure,
    }
}

fn launch_uncaptured(
    members: &Members<'_>,
    values: &[Values<'_>],
    usage: &mut StepUsage,
) -> Result<Results, Failure> {
    let (version, stage, real_rows) = (members.version, members.stage, members.count());
    let count = if stage == Stage::Hold { real_rows } else { version.padded_rows(real_rows) };
    let (mut writes, mut arguments) = (Vec::new(), Vec::with_capacity(values.len()));
    for (input, values) in values.iter().enumerate() {
        if stage == Stage::Hold && !members.keep(input, false) {
            continue;
        }
        let mut rows = values.gather(version, count)?;
        usage.reused_bytes += if rows.is_exclusive() { 0 } else { rows.bytes() };
        if members.keep(input, rows.is_exclusive()) {
            let group = version.store.adopt(rows.hand_over(), real_rows)?;
            writes.push(Write { input, group, is_fed: false, suspects: None });
        }
        arguments.push(rows);
    }
    if stage == Stage::Hold {
        return Ok(Results {
            writes,
            outputs: Vec::new(),
            downloads: Vec::new(),
            count,
            ran: [Instant::now(); 2],
        });
    }

    let Evaluated { outputs, fed, ran } = evaluate(version, stage, arguments, count, members.outlive_step())?;
    for (input, rows) in fed.into_iter().enumerate().filter_map(|(input, rows)| Some((input, rows?))) {
        let suspects = evaluate::suspects(version, &version.manifest.step.inputs[input], &rows)?;
        let suspects = suspects.map(|suspects| suspects.download()).transpose()?;
        writes.push(Write { input, group: version.store.adopt(rows, real_rows)?, is_fed: true, suspects });
    }
    let wanted = members.wanted_outputs().into_iter().zip(&outputs);
    let downloads = wanted.map(|(wanted, output)| wanted.then(|| output.download()).transpose());
    Ok(Results { writes, downloads: downloads.collect::<Result<_, _>>()?, outputs, count, ran })
}

/// New copies of what [`launch`] would give the program.
pub fn arguments(version: &Version, members: &[Member]) -> Result<Vec<tch::Tensor>, Fault> {
    let members = Members::new(version, members);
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
        let Results { writes, downloads, .. } = &self.results;
        self.is_answered
            || downloads.iter().any(Option::is_some)
            || writes.iter().any(|write| write.suspects.is_some())
    }

    /// Returns the memory that the step took, if that was measured. `members` are those that were launched.
    pub fn complete(
        mut self,
        version: &Version,
        members: &mut [Member],
        wait: bool,
    ) -> Result<Option<StepUsage>, Failure> {
        let (device, meter) = (version.site.device, Meter::start(version.site.device));
        let state_bytes = version.state_bytes() as isize;
        if wait {
            device.synchronize().map_err(Failure::Broken)?;
        }
        let finished = if device.is_cpu() { self.results.ran[1] } else { Instant::now() };
        self.download_last_outputs(version, members)
            .map_err(|fault| diagnose(version, &meter, fault.into()))?;

        let (called, usage) = (self.results.ran[0], self.usage.take());
        let mut timing =
            Timing { input: called - self.began, program: finished - called, ..Timing::default() };
        self.commit(version, members);
        timing.output = finished.elapsed();
        members.iter_mut().for_each(|(rollout, _)| rollout.timing += timing);
        Ok(usage.map(|usage| usage.add(&meter, version.state_bytes() as isize - state_bytes)))
    }

    /// A row that has become `done` returns this step, although it may not have been scheduled to.
    fn download_last_outputs(&mut self, version: &Version, members: &[Member]) -> Result<(), Fault> {
        let Results { outputs, downloads, .. } = &mut self.results;
        let Some(done) = version.manifest.done.filter(|_| self.stage == Stage::Step) else { return Ok(()) };
        let mut has_queued = false;
        for (index, place) in self.places.iter().enumerate() {
            if is_done(downloads, Some(done), index) {
                for output in members[place.member].0.answer.outputs() {
                    if downloads[output].is_none() {
                        (downloads[output], has_queued) = (Some(outputs[output].download()?), true);
                    }
                }
            }
        }
        if has_queued { version.site.device.synchronize() } else { Ok(()) }
    }

    /// Changes state and position together. It cannot fail.
    fn commit(self, version: &Version, members: &mut [Member]) {
        let Results { writes, outputs, downloads, count, .. } = self.results;
        drop(outputs);
        let mut leaving = Vec::new();
        for Write { input, group, is_fed, suspects } in writes {
            let stray_at = |index| version.manifest.step.inputs[input].stray(suspects.as_ref()?.row(index));
            if (self.places.len()..count).any(|spare| stray_at(spare).is_some()) {
                group.forbid_reuse();
            }
            for (index, place) in self.places.iter().enumerate() {
                let (rollout, row) = (&mut members[place.member].0, group.claim(index));
                if !rollout.outlives_step() {
                    leaving.push(row);
                    continue;
                }
                let is_unchanged = !is_fed && rollout.given_now(input).is_none();
                let slot = rollout.rows[place.row].state.slot(input);
                let stray =
                    if is_unchanged { slot.as_ref().and_then(|held| held.stray) } else { stray_at(index) };
                *slot = Some(Held { row, stray });
            }
        }
        for (index, &Place { member, row }) in self.places.iter().enumerate() {
            let rollout = &mut *members[member].0;
            rollout.committed |= self.stage != Stage::Start;
            if self.stage == Stage::Step {
                rollout.rows[row].steps_run += 1;
                rollout.rows[row].done = is_done(&downloads, version.manifest.done, index);
                if rollout.rows[row].done || rollout.is_scheduled(rollout.step) {
                    rollout.answer.record(version, row, &downloads, index);
                }
            }
        }
        drop(downloads);
        // Before `leaving` goes: the rows that stay will most likely be gathered into the very next batch.
        version.store.compact();
    }
}

fn is_done(downloads: &[Option<HostRows>], done: Option<usize>, index: usize) -> bool {
    done.and_then(|done| downloads[done].as_ref())
        .is_some_and(|flags| flags.row(index).iter().any(|&flag| flag != 0))
}
