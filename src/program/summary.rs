//! A request's output expressions, from step to step and from batch to batch.
//!
//! A batch is summarised before it commits, and may then be run again. So it never overwrites what it reads: running
//! totals alternate between two buffers.

use tch::Tensor;

use super::extent::Extent;
use super::reduce;
use super::requested::{RequestedOutput, Source};
use super::results::StepFailure;
use super::spec::Manifest;
use super::state::RowProgress;
use super::version::Version;
use crate::api::{DType, Expression, OverMembers, invalid, quoted};
use crate::memory::Reservation;
use crate::torch::{Fault, HostRows, Row, Rows};

/// The part of one request that is in a batch, and how far that request has got.
pub struct Part<'a> {
    pub extent: Extent,
    /// Before this batch commits.
    pub progress: &'a [RowProgress],
    /// The rows that run this step, in any batch.
    pub live: &'a [usize],
    /// Those in this batch, and whether it has made each one done.
    pub rows: &'a [usize],
    pub done: &'a [bool],
    pub step: u64,
    /// The first step since the last one that was returned.
    pub first_step: u64,
    /// The step is returned whatever `done` says.
    pub is_scheduled: bool,
    /// It is the last batch of a step that is returned.
    pub closes_step: bool,
}

/// Values for one output of the answer.
pub struct Cells {
    /// Its index among the requested outputs.
    pub wanted: usize,
    pub values: HostRows,
    /// Pairs of a row of the answer and a row of `values`.
    pub places: Vec<(usize, usize)>,
    pub is_returned: bool,
}

/// A value for each row of the request.
struct Buffer {
    rows: Rows,
    _reservation: Reservation,
}

/// The expressions that differ only in their reduction over members, and so share the rest of the work.
pub struct Summary {
    pub output: usize,
    /// With no reduction over members.
    expression: Expression,
    /// Indexes of requested outputs: those that keep their members, and those that reduce them.
    by_member: Vec<usize>,
    reduced: Vec<(usize, OverMembers)>,
    totals: [Option<Buffer>; 2],
    /// Each member's result, until the others have theirs.
    results: Option<Buffer>,
}

impl Summary {
    pub fn for_outputs(wanted: &[RequestedOutput]) -> Vec<Self> {
        let mut summaries: Vec<Self> = Vec::new();
        for (index, wanted) in wanted.iter().enumerate().filter(|(_, wanted)| !wanted.expression.is_plain()) {
            let Source::Output(output) = wanted.source else { continue };
            let expression = Expression { over_members: None, ..wanted.expression.clone() };
            let known =
                summaries.iter().position(|known| known.output == output && known.expression == expression);
            let summary = match known {
                Some(place) => &mut summaries[place],
                None => summaries.push_mut(Self {
                    output,
                    expression,
                    by_member: Vec::new(),
                    reduced: Vec::new(),
                    totals: [None, None],
                    results: None,
                }),
            };
            match wanted.expression.over_members {
                Some(reduction) => summary.reduced.push((index, reduction)),
                None => summary.by_member.push(index),
            }
        }
        summaries
    }

    /// The room that its buffers need. A free dimension counts as 1 until they exist.
    pub fn footprint(&self, manifest: &Manifest, extent: Extent) -> usize {
        let signature = &manifest.step.outputs[self.output].signature;
        let sizes = self.expression.shape(&signature.shape_near(1)).into_iter().chain(extent.axes());
        let elements = sizes.fold(1, usize::saturating_mul);
        let totals =
            self.expression.over_steps.map(|reduction| reduce::total_dtype(reduction, signature.dtype));
        let results = (!self.reduced.is_empty()).then(|| self.expression.dtype(signature.dtype));
        let buffers = [totals, totals, results].into_iter().zip(self.totals.iter().chain([&self.results]));
        let bytes = buffers.filter_map(|(dtype, buffer)| {
            let least_bytes = elements.saturating_mul(dtype?.size());
            Some(Row::footprint(buffer.as_ref().map_or(least_bytes, |buffer| buffer.rows.bytes())))
        });
        bytes.fold(0, usize::saturating_add)
    }

    /// Takes in the `values` of its output for the rows of `part`, and adds what is now ready to `cells`. On a GPU
    /// those can be read once the device has been synchronised. `member` is the request's place in the batch.
    pub fn add(
        &mut self,
        version: &Version,
        (member, part): (usize, &Part<'_>),
        values: &Rows,
        cells: &mut Vec<Cells>,
    ) -> Result<(), StepFailure> {
        let (dtype, mut values) = (values.dtype(), reduce::slice(values, &self.expression)?);
        let is_fresh = self.expression.over_steps.is_none() || part.step == part.first_step;
        if is_fresh && part.rows[0] == part.live[0] {
            self.forget_other_shapes(values.shape());
        }
        if let Some(earlier) = self.buffers().find(|buffer| buffer.rows.shape() != values.shape()) {
            let name = &version.manifest.step.outputs[self.output].signature.name;
            let error = invalid!(
                "output {} changed its shape from {:?} to {:?}, so it cannot be reduced; slice it to one shape",
                quoted(&format!("{name}{}", self.expression)),
                earlier.rows.shape(),
                values.shape()
            );
            return Err(StepFailure::Refused { member, error });
        }
        let has_results = part.is_scheduled || part.done.contains(&true);
        if let Some(reduction) = self.expression.over_steps {
            let (earlier, later) = (part.step as usize % 2, 1 - part.step as usize % 2);
            let totals = self.totals[earlier].as_ref().filter(|_| !is_fresh);
            let totals = totals.map(|totals| read(&totals.rows, part.rows)).transpose()?;
            values = reduce::accumulate(reduction, totals, &values)?;
            if !part.is_scheduled {
                write(&mut self.totals[later], version, part, &values)?;
            }
            if has_results {
                values = reduce::conclude(reduction, &values, part.step - part.first_step + 1, dtype)?;
            }
        }
        if !has_results {
            return Ok(());
        }
        for &wanted in &self.by_member {
            let places = part
                .rows
                .iter()
                .copied()
                .zip(0..)
                .filter(|&(_, index)| part.is_scheduled || part.done[index]);
            let (values, places) = (values.download()?, places.collect());
            cells.push(Cells { wanted, values, places, is_returned: part.is_scheduled });
        }
        if self.reduced.is_empty() {
            return Ok(());
        }
        if !part.closes_step || part.rows.len() < part.extent.count() {
            values = write(&mut self.results, version, part, &values)?;
        }
        if part.closes_step {
            self.reduce_members(version, part, &values, cells)?;
        }
        Ok(())
    }

    fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.totals.iter().chain([&self.results]).flatten()
    }

    fn forget_other_shapes(&mut self, shape: &[usize]) {
        for buffer in self.totals.iter_mut().chain([&mut self.results]) {
            buffer.take_if(|buffer| buffer.rows.shape() != shape);
        }
    }

    /// `values` has every row of the request.
    fn reduce_members(
        &self,
        version: &Version,
        part: &Part<'_>,
        values: &Rows,
        cells: &mut Vec<Cells>,
    ) -> Result<(), Fault> {
        let (device, rows, members) = (version.run_settings.device, part.extent.rows, part.extent.width());
        let result = |&(_, reduction): &(usize, OverMembers)| {
            Ok((reduction, Rows::empty(device, reduction.dtype(values.dtype()), rows, values.shape())?))
        };
        let results = self.reduced.iter().map(result).collect::<Result<Vec<_>, Fault>>()?;
        // A member counts if it ran any of the steps that make up this value.
        let counts = |&row: &usize| {
            part.live.binary_search(&row).is_ok()
                || self.expression.over_steps.is_some() && part.progress[row].steps_run > part.first_step
        };
        if part.live.len() == part.extent.count() {
            reduce::over_members(device, values, members, &results)?;
        } else {
            let counted: Vec<Vec<_>> =
                (0..rows).map(|row| (row * members..(row + 1) * members).filter(counts).collect()).collect();
            // Neighbours with as many members left are reduced together.
            let mut run = 0..0;
            for counted in counted.chunk_by(|row, next| row.len() == next.len()) {
                run = run.end..run.end + counted.len();
                let own =
                    |(reduction, result): &(OverMembers, Rows)| Ok((*reduction, result.range(run.clone())?));
                let results = results.iter().map(own).collect::<Result<Vec<_>, Fault>>()?;
                let values = values.derived(read(values, &counted.concat())?, values.dtype())?;
                reduce::over_members(device, &values, counted[0].len(), &results)?;
            }
        }
        for (&(wanted, _), (_, result)) in self.reduced.iter().zip(results) {
            let places = (0..rows).zip(0..).collect();
            cells.push(Cells { wanted, values: result.download()?, places, is_returned: true });
        }
        Ok(())
    }
}

/// The runs of neighbours among `rows`, each as a view of `buffer`.
fn runs(buffer: &Rows, rows: &[usize]) -> impl Iterator<Item = Result<Rows, Fault>> {
    rows.chunk_by(|row, next| row + 1 == *next).map(|run| buffer.range(run[0]..run[0] + run.len()))
}

fn read(buffer: &Rows, rows: &[usize]) -> Result<Tensor, Fault> {
    let runs = runs(buffer, rows).collect::<Result<Vec<_>, _>>()?;
    Ok(match &runs[..] {
        [] => buffer.tensor().f_narrow(0, 0, 0)?,
        [only] => only.tensor().shallow_clone(),
        _ => Tensor::f_cat(&Vec::from_iter(runs.iter().map(Rows::tensor)), 0)?,
    })
}

/// Puts the part's `values` in their places, and returns the whole buffer.
fn write(
    buffer: &mut Option<Buffer>,
    version: &Version,
    part: &Part<'_>,
    values: &Rows,
) -> Result<Rows, Fault> {
    let buffer = match buffer {
        Some(buffer) => buffer,
        None => buffer.insert(Buffer::new(version, values.dtype(), part.extent.count(), values.shape())?),
    };
    let mut first = 0;
    for run in runs(&buffer.rows, part.rows) {
        let mut run = run?;
        run.copy_from(&values.range(first..first + run.count())?)?;
        first += run.count();
    }
    Ok(buffer.rows.share())
}

impl Buffer {
    fn new(version: &Version, dtype: DType, count: usize, shape: &[usize]) -> Result<Self, Fault> {
        let rows = Rows::empty(version.run_settings.device, dtype, count, shape)?;
        Ok(Self { _reservation: version.store.reserve(rows.bytes()), rows })
    }
}
