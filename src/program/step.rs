//! One batch as a transaction: gather copies, run, check, and only then commit.
//!
//! Until `commit` nothing has changed, so a batch that fails can be run again in smaller pieces.

use std::ops::Range;
use std::time::Instant;

use super::noise;
use super::rollout::{Held, Rollout};
use super::spec::{Function, Init, Input};
use super::version::{Stage, Version};
use crate::api::{Number, Shape};
use crate::telemetry::Timing;
use crate::torch::{Fault, HostRows, Row, Rows, Source};

pub enum Failure {
    Raised(Fault),
    /// The program's results disagree with this line of the manifest.
    Mismatch {
        line: usize,
        problem: String,
    },
    /// `shortfall_bytes` is zero where the device does not say.
    OutOfMemory {
        shortfall_bytes: usize,
    },
    /// State may be half written, or the device poisoned.
    Broken(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Raised(fault)
    }
}

/// Runs some live rows of each rollout. They must be at the same stage, with equal shapes.
pub fn run(version: &Version, members: &mut [(Box<Rollout>, Range<usize>)]) -> Result<(), Failure> {
    let mut step = Step::new(version, members);
    let device = version.site.device;
    let refusals = device.memory().refusals;
    let (outcome, mut timing, ran) =
        step.prepare().map_err(|failure| match (device.synchronize(), device.memory()) {
            (Err(fault), _) => Failure::Broken(fault),
            (Ok(()), memory) if memory.refusals > refusals => {
                Failure::OutOfMemory { shortfall_bytes: memory.shortfall_bytes }
            }
            _ => failure,
        })?;
    step.commit(outcome).map_err(Failure::Broken)?;
    timing.output = ran.elapsed();
    members.iter_mut().for_each(|(rollout, _)| rollout.timing += timing);
    Ok(())
}

/// What [`run`] would give the program.
pub fn arguments(
    version: &Version,
    members: &mut [(Box<Rollout>, Range<usize>)],
) -> Result<Vec<tch::Tensor>, Fault> {
    let step = Step::new(version, members);
    step.arguments(version.function(step.stage).1, version.padded_rows(step.places.len()))
}

/// Whose row stands at one index of the batch.
#[derive(Clone, Copy)]
struct Place {
    member: usize,
    row: usize,
}

/// New values of one input.
struct Write {
    input: usize,
    values: Rows,
    targets: Vec<Target>,
}

struct Target {
    place: Place,
    /// Its index in `values`.
    index: usize,
    /// A new buffer, where the row has none of the right shape.
    buffer: Option<Row>,
    stray: Option<Number>,
}

/// All that a commit needs, already allocated.
struct Outcome {
    writes: Vec<Write>,
    /// By output: those that someone reads.
    downloads: Vec<Option<HostRows>>,
}

struct Step<'a> {
    version: &'a Version,
    stage: Stage,
    members: &'a mut [(Box<Rollout>, Range<usize>)],
    places: Vec<Place>,
}

impl<'a> Step<'a> {
    fn new(version: &'a Version, members: &'a mut [(Box<Rollout>, Range<usize>)]) -> Self {
        let places = members.iter().enumerate().flat_map(|(member, (rollout, rows))| {
            rollout.live[rows.clone()].iter().map(move |&row| Place { member, row })
        });
        Self { version, stage: members[0].0.stage, places: places.collect(), members }
    }

    fn rollout(&self, place: Place) -> &Rollout {
        &self.members[place.member].0
    }

    /// Also gives the time taken so far, and when the program returned.
    fn prepare(&self) -> Result<(Outcome, Timing, Instant), Failure> {
        let began = Instant::now();
        let (mut gathered, mut outputs) = (began, Vec::new());
        if self.stage != Stage::Hold {
            let (program, function) = self.version.function(self.stage);
            let rows = self.version.padded_rows(self.places.len());
            let arguments = self.arguments(function, rows)?;
            gathered = Instant::now();
            outputs = self.check_results(function, program.run(self.version.mode, arguments)?, rows)?;
        }
        let ran = Instant::now();

        let mut writes = Vec::new();
        for (index, input) in self.version.manifest.step.inputs.iter().enumerate() {
            writes.extend(self.plan_write(input, index, &outputs)?);
        }
        // The step's one wait for the device. The downloads after it find their data ready.
        self.version.site.device.synchronize()?;
        for write in &mut writes {
            self.find_strays(write)?;
        }
        let timing = Timing { input: gathered - began, program: ran - gathered, ..Timing::default() };
        Ok((Outcome { writes, downloads: self.download(&outputs)? }, timing, ran))
    }

    fn arguments(&self, function: &Function, rows: usize) -> Result<Vec<tch::Tensor>, Fault> {
        // Spare rows repeat the first, which is known to be valid.
        let padded = self.places.iter().copied().chain(std::iter::repeat(self.places[0])).take(rows);
        let arguments = function.inputs.iter().enumerate().map(|(index, input)| {
            self.gather(input, index, padded.clone())?.into_argument(input.signature.batch_axis)
        });
        arguments.collect()
    }

    /// A copy of the coming step's value for an input, which the program is free to overwrite.
    fn gather(
        &self,
        input: &Input,
        index: usize,
        places: impl Iterator<Item = Place>,
    ) -> Result<Rows, Fault> {
        let (device, signature) = (self.version.site.device, &input.signature);
        if let Some(fill) = input.fill {
            let mut data = Vec::new();
            for place in places {
                let rollout = self.rollout(place);
                noise::fill_row(
                    fill,
                    signature,
                    rollout.seed_of(place.row),
                    rollout.position(place.row),
                    &mut data,
                );
            }
            let shape = signature.shape_near(0);
            let sources: Vec<_> = data.chunks(signature.bytes_of(&shape)).map(Source::Host).collect();
            return Rows::gather(device, signature.dtype, &shape, &sources);
        }
        let mut shape: Option<&[usize]> = None;
        let mut sources = Vec::with_capacity(self.places.len());
        for place in places {
            let value = self
                .rollout(place)
                .value(self.version, place.row, index)
                .expect("a scheduled row has every value");
            // Classes are hashes, so this is not impossible. Splitting the batch cures it.
            if *shape.get_or_insert(value.shape) != value.shape {
                return Err(Fault::new("rows of different shapes met in a batch"));
            }
            sources.push(value.source);
        }
        Rows::gather(device, signature.dtype, shape.unwrap_or_default(), &sources)
    }

    fn check_results(
        &self,
        function: &Function,
        results: Vec<tch::Tensor>,
        rows: usize,
    ) -> Result<Vec<Rows>, Failure> {
        if results.len() != function.outputs.len() {
            let (listed, returned) = (function.outputs.len(), results.len());
            let problem = format!("the manifest lists {listed} outputs, but the program returns {returned}");
            return Err(Failure::Mismatch { line: function.program.line, problem });
        }
        let checked = function.outputs.iter().zip(results).map(|(output, result)| {
            let signature = &output.signature;
            let mismatch = |problem| Failure::Mismatch { line: signature.line, problem: format!("output `{}`: {problem}", signature.name) };
            let got = Rows::from_result(self.version.site.device, result, signature.batch_axis);
            let got = got.map_err(|fault| mismatch(fault.to_string()))?;
            if got.dtype() == signature.dtype && got.count() == rows && signature.accepts(got.shape()) {
                return Ok(got);
            }
            Err(mismatch(format!(
                "expected {} {} for each row of a batch of {rows}, but the program gave {} {:?} with {} along `batch_axis`",
                signature.dtype.torch_name(),
                signature.describe(&[]),
                got.dtype().torch_name(),
                got.shape(),
                got.count()
            )))
        });
        checked.collect()
    }

    /// What this batch changes about an input, in the rows whose state will be read again.
    fn plan_write(&self, input: &Input, index: usize, outputs: &[Rows]) -> Result<Option<Write>, Fault> {
        let all = || self.places.iter().copied();
        let lasting = || all().enumerate().filter(|&(_, place)| self.rollout(place).outlives_step());
        let (values, rows): (Rows, Vec<(usize, Place)>) = match (self.stage, input.feed, &input.init) {
            _ if lasting().next().is_none() => return Ok(None),
            (Stage::Start, _, Some(Init::Start(output))) => {
                (pad(input, outputs[*output].share())?, lasting().collect())
            }
            (Stage::Start, ..) => return Ok(None),
            (Stage::Step, Some(feed), _) => {
                let output = &outputs[feed.output];
                let values = match feed.window {
                    // Gathered again, since the program may have written into its own copy.
                    Some(axis) => self.gather(input, index, all())?.slid(axis, output)?,
                    None => output.share(),
                };
                (pad(input, values)?, lasting().collect())
            }
            _ => {
                let sent = || {
                    lasting()
                        .map(|(_, place)| place)
                        .filter(|&place| self.rollout(place).given_now(index).is_some())
                };
                if sent().next().is_none() {
                    return Ok(None);
                }
                (self.gather(input, index, sent())?, sent().enumerate().collect())
            }
        };
        let mut targets = Vec::with_capacity(rows.len());
        for (at, place) in rows {
            let reusable = self.rollout(place).rows[place.row]
                .state
                .get(index)
                .is_some_and(|held| held.row.shape() == values.shape());
            let buffer = (!reusable)
                .then(|| Row::empty(self.version.site.device, values.dtype(), values.shape()))
                .transpose()?;
            targets.push(Target { place, index: at, buffer, stray: None });
        }
        Ok(Some(Write { input: index, values, targets }))
    }

    fn find_strays(&self, write: &mut Write) -> Result<(), Fault> {
        let input = &self.version.manifest.step.inputs[write.input];
        if input.range.is_some() {
            let values = write.values.to_host()?;
            write.targets.iter_mut().for_each(|target| target.stray = input.stray(values.row(target.index)));
        }
        Ok(())
    }

    fn download(&self, outputs: &[Rows]) -> Result<Vec<Option<HostRows>>, Fault> {
        let mut downloads: Vec<Option<HostRows>> = outputs.iter().map(|_| None).collect();
        if self.stage != Stage::Step {
            return Ok(downloads);
        }
        let done = self.version.manifest.done;
        if let Some(done) = done {
            downloads[done] = Some(outputs[done].to_host()?);
        }
        for (index, &place) in self.places.iter().enumerate() {
            let rollout = self.rollout(place);
            if rollout.is_scheduled(rollout.step) || is_done(&downloads, done, index) {
                for output in rollout.answer.outputs() {
                    if downloads[output].is_none() {
                        downloads[output] = Some(outputs[output].to_host()?);
                    }
                }
            }
        }
        Ok(downloads)
    }

    /// Changes state and position together. It allocates no tensor, so only a broken device fails it.
    fn commit(&mut self, Outcome { writes, downloads }: Outcome) -> Result<(), Fault> {
        for Write { input, values, targets } in writes {
            let mut scatter = values.scatter();
            for Target { place, index, buffer, stray } in targets {
                let slot = self.members[place.member].0.rows[place.row].state.slot(input);
                if let Some(row) = buffer {
                    *slot = Some(Held { row, stray });
                }
                let held = slot.as_mut().expect("a target has a buffer, old or new");
                held.stray = stray;
                scatter.copy(index, &mut held.row);
            }
            scatter.finish()?;
        }
        for (index, &Place { member, row }) in self.places.iter().enumerate() {
            let rollout = &mut *self.members[member].0;
            rollout.committed |= self.stage != Stage::Start;
            if self.stage == Stage::Step {
                rollout.rows[row].steps_run += 1;
                rollout.rows[row].done = is_done(&downloads, self.version.manifest.done, index);
                if rollout.rows[row].done || rollout.is_scheduled(rollout.step) {
                    rollout.answer.record(self.version, row, &downloads, index);
                }
            }
        }
        Ok(())
    }
}

fn is_done(downloads: &[Option<HostRows>], done: Option<usize>, index: usize) -> bool {
    done.and_then(|done| downloads[done].as_ref())
        .is_some_and(|flags| flags.row(index).iter().any(|&flag| flag != 0))
}

fn pad(input: &Input, values: Rows) -> Result<Rows, Fault> {
    let grown: Option<Shape> = input.padded_shape(values.shape());
    match grown.zip(input.padding.as_ref()) {
        Some((shape, padding)) => values.padded(&shape, &padding.element, padding.at_start),
        None => Ok(values),
    }
}
