//! What a program can do that is harmless in its author's own loop, and wrong once sequences share it.

use tch::{Kind, Tensor};

use super::AuditedModel;
use super::compare::{Rounding, Trajectory};
use super::harness::{COMPARED_STEPS, Harness, RunError, Seeds};
use super::journal::Entry;
use super::report::Severity;
use super::samples::DISTINCT_ROWS;
use crate::api::quoted;
use crate::program::TrialOutputs;
use crate::torch::{Fault, TrainingLayers};

/// Half of the samples, so that the other half can replace a row's neighbours.
const BATCH_ROWS: usize = DISTINCT_ROWS / 2;

type Verdict = Result<(Severity, String), RunError>;

enum Mixing {
    None,
    Found(String),
    Unclear,
}

pub struct DefectTests<'a> {
    pub harness: Harness<'a>,
    pub model: &'a AuditedModel,
}

impl DefectTests<'_> {
    pub fn run(&self) {
        let has_state = self.check("state", true, || self.hidden_state()) == Severity::Warning;
        let is_random = self.check("random", true, || self.randomness(has_state)) == Severity::Warning;
        self.check("training", true, || self.training());
        self.check("inputs", true, || self.written_inputs());
        let batches = self.harness.version.manifest.max_batch > 1;
        self.check("rows", batches, || self.rows(has_state, is_random));
    }

    fn check(&self, name: &str, served: bool, test: impl FnOnce() -> Verdict) -> Severity {
        self.harness.journal.begin(format!("testing `{name}`"), served);
        let (status, message) = test().unwrap_or_else(|error| {
            (Severity::Untested, format!("the test could not run: {error}; give real samples with --inputs"))
        });
        self.harness.journal.finding(name, status, message);
        status
    }

    /// With `reload`, it runs a new copy of the program, whose hidden state is as it was saved.
    fn trajectory(
        &self,
        reload: bool,
        rows: &[usize],
        steps: u64,
        seeds: Seeds,
    ) -> Result<Trajectory, RunError> {
        if !reload {
            return self.harness.trajectory(rows, steps, seeds);
        }
        let mut version = self.model.open(self.harness.version.run_settings).map_err(RunError::Invalid)?;
        (version.mode, version.min_rows) = (self.harness.version.mode, self.harness.version.min_rows);
        Harness { version: &version, ..self.harness }.trajectory(rows, steps, seeds)
    }

    fn hidden_state(&self) -> Verdict {
        let run = |row| self.harness.trajectory(&[row], COMPARED_STEPS, Seeds::default());
        let before = run(0)?;
        before.check_comparable()?;
        // State may only remember the last input. This row is made up, so it is free to fail.
        _ = run(1);
        Ok(match run(0)?.difference(&before, Rounding::SameKernels) {
            None => (Severity::Ok, "it keeps no state of its own".into()),
            Some(difference) => (
                Severity::Warning,
                format!(
                    "it keeps state of its own: when the same request is run again, {difference}. All \
                     sequences would share that state; make it an input with a `feed`"
                ),
            ),
        })
    }

    fn randomness(&self, has_state: bool) -> Verdict {
        // In training mode, batch norm turns a lone row into a constant, in which dropout may not show.
        let takes_pair = self.harness.version.manifest.max_batch > 1
            && self.harness.trajectory(&[0, 1], COMPARED_STEPS, Seeds::default()).is_ok();
        let rows: &[usize] = if takes_pair { &[0, 1] } else { &[0] };
        let run = |torch| self.trajectory(has_state, rows, COMPARED_STEPS, Seeds { torch, request: 0 });
        let first = run(0)?;
        // Several, since a program that draws one of a few choices often draws the same.
        for seed in 1..=3 {
            if let Some(difference) = run(seed)?.difference(&first, Rounding::SameKernels) {
                let message = format!(
                    "it draws its own random numbers: under another PyTorch seed, {difference}. A request's \
                     `seed` cannot repeat them; take the noise as an input with `fill`"
                );
                return Ok((Severity::Warning, message));
            }
        }
        Ok((Severity::Ok, "it draws no random numbers of its own".into()))
    }

    fn training(&self) -> Verdict {
        let mut ran = Ok(());
        let seen =
            TrainingLayers::during(|| ran = self.harness.trajectory(&[0], 1, Seeds::default()).map(drop));
        ran?;
        let manifest = &self.harness.version.manifest;
        let files = manifest.start.iter().chain([&manifest.step]).map(|function| &function.program.path);
        let layers = match files.fold(seen, |seen, path| seen.or_in_package(path)) {
            TrainingLayers { dropout: false, batch_norm: false } => {
                return Ok((Severity::Ok, "no dropout or batch norm is in training mode".into()));
            }
            TrainingLayers { dropout: true, batch_norm: true } => "dropout and batch norm",
            TrainingLayers { dropout: true, .. } => "dropout",
            TrainingLayers { .. } => "batch norm",
        };
        let message =
            format!("it was saved with {layers} in training mode; call `eval()`, and export it again");
        Ok((Severity::Warning, message))
    }

    /// Looks at several steps, since multiplying a state of zeros changes nothing.
    fn written_inputs(&self) -> Verdict {
        let mut trial = self.harness.begin(&[0], COMPARED_STEPS, 0, TrialOutputs::Nothing)?;
        let mut written = Vec::new();
        while trial.live_rows() > 0 {
            let ((program, function), given) = (trial.function(), trial.arguments()?);
            program.run(self.harness.version.mode, given.iter().map(Tensor::shallow_clone).collect())?;
            for ((input, after), before) in function.inputs.iter().zip(&given).zip(trial.arguments()?) {
                let name = quoted(&input.signature.name);
                if !written.contains(&name) && !same(after, &before).map_err(Fault::from)? {
                    written.push(name);
                }
            }
            self.harness.advance(&mut trial)?;
        }
        Ok(match written.join(", ").as_str() {
            "" => (Severity::Ok, "it does not write into its inputs".into()),
            names => (
                Severity::Note,
                format!(
                    "it writes into {names}. That is safe, since it gets copies, but only a `feed` lasts"
                ),
            ),
        })
    }

    fn rows(&self, has_state: bool, is_random: bool) -> Verdict {
        let max_batch = self.harness.version.manifest.max_batch;
        let rows = if max_batch > 1 { max_batch.min(BATCH_ROWS) } else { BATCH_ROWS };
        let run = |rows: &[usize], steps, request| {
            self.trajectory(has_state, rows, steps, Seeds { request, torch: 0 })
        };
        let problem = match run(&vec![0; rows], 1, 0) {
            Err(error @ (RunError::Raised(_) | RunError::Mismatch(_))) => {
                Some(format!("it cannot take a batch of {rows}: {error}"))
            }
            copies => match copies.and_then(|_| self.mixing(rows, is_random, run))? {
                Mixing::None => None,
                Mixing::Found(problem) => Some(problem),
                Mixing::Unclear => {
                    let message =
                        "its own random draws shift with its neighbours, which would hide any mixing of rows";
                    return Ok((Severity::Untested, message.into()));
                }
            },
        };
        self.harness.journal.record(Entry::BatchSafe(problem.is_none()));
        Ok(match problem {
            None => (Severity::Ok, "a row's result does not depend on its batch".into()),
            Some(problem) if max_batch == 1 => (Severity::Note, format!("{problem}. Keep `max_batch` at 1")),
            Some(problem) => (
                Severity::Error,
                format!(
                    "{problem}. Unrelated sequences share batches; keep rows apart, or write `max_batch = 1`"
                ),
            ),
        })
    }

    /// First runs a row with different neighbours. The kernels are the same, so several steps can be compared.
    /// Then runs it alone, to find a result that depends on the batch's size.
    fn mixing(
        &self,
        rows: usize,
        is_random: bool,
        run: impl Fn(&[usize], u64, u64) -> Result<Trajectory, RunError>,
    ) -> Result<Mixing, RunError> {
        let batch: Vec<_> = (0..rows).collect();
        let together = run(&batch, COMPARED_STEPS, 0)?;
        for place in [0, rows - 1] {
            let others: Vec<_> =
                batch.iter().map(|&row| if row == place { row } else { row + rows }).collect();
            let (expected, moved) = (together.row(place), run(&others, COMPARED_STEPS, 0)?.row(place));
            if let Some(difference) = moved.difference(&expected, Rounding::SameKernels) {
                // A sampler such as `poisson` takes more draws for some values, which shifts all later ones.
                let first_draws = |rows| run(rows, 1, 0).map(|trajectory| trajectory.row(0));
                if is_random
                    && (place > 0
                        || first_draws(&others)?
                            .difference(&first_draws(&batch)?, Rounding::SameKernels)
                            .is_none())
                {
                    return Ok(Mixing::Unclear);
                }
                return Ok(Mixing::Found(format!(
                    "it mixes rows: when only a row's neighbours change, {difference}"
                )));
            }
            // A program's own draws fall on other rows in a batch of another size.
            if !is_random
                && let Some(difference) =
                    run(&[place], 1, place as u64)?.difference(&expected, Rounding::OtherKernels)
            {
                return Ok(Mixing::Found(format!("it mixes rows: when a row runs alone, {difference}")));
            }
        }
        together.check_comparable()?;
        if !self.harness.samples.rows_differ() {
            return Err(Fault::new("only identical rows would run").into());
        }
        Ok(Mixing::None)
    }
}

fn same(left: &Tensor, right: &Tensor) -> Result<bool, tch::TchError> {
    let bytes =
        |tensor: &Tensor| tensor.f_detach()?.f_contiguous()?.f_flatten(0, -1)?.f_view_dtype(Kind::Uint8);
    Ok(left.size() == right.size() && (left.numel() == 0 || bytes(left)?.f_equal(&bytes(right)?)?))
}
