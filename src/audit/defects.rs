//! What a program can do that is harmless in its author's own loop, and wrong once sequences share it.

use tch::{Kind, Tensor};

use super::Subject;
use super::compare::{Rounding, Trace};
use super::journal::Note;
use super::lab::{Lab, Seeds, Stop, TRACED_STEPS};
use super::report::{Check, Status};
use super::samples::DISTINCT_ROWS;
use crate::api::quoted;
use crate::program::Returned;
use crate::torch::{Fault, Training};

/// The other half of the samples replace a row's neighbours.
const BATCH_ROWS: usize = DISTINCT_ROWS / 2;

type Finding = Result<(Status, String), Stop>;

enum Mixing {
    None,
    Found(String),
    Unclear,
}

pub struct Examiner<'a> {
    pub lab: Lab<'a>,
    pub subject: &'a Subject,
}

impl Examiner<'_> {
    pub fn run(&self) {
        let has_state = self.check("state", true, || self.hidden_state()) == Status::Warning;
        let is_random = self.check("random", true, || self.randomness(has_state)) == Status::Warning;
        self.check("training", true, || self.training());
        self.check("inputs", true, || self.written_inputs());
        let batches = self.lab.version.manifest.max_batch > 1;
        self.check("rows", batches, || self.rows(has_state, is_random));
    }

    fn check(&self, name: &str, served: bool, test: impl FnOnce() -> Finding) -> Status {
        self.lab.journal.doing(format!("testing `{name}`"), served);
        let (status, message) = test().unwrap_or_else(|stop| {
            (Status::Untested, format!("the test could not run: {stop}; give real samples with --inputs"))
        });
        self.lab.journal.note(Note::Checked(Check::new(name, status, message)));
        status
    }

    /// With `afresh`, on a new copy of the program, whose hidden state is as it was saved.
    fn trace(&self, afresh: bool, rows: &[usize], steps: u64, seeds: Seeds) -> Result<Trace, Stop> {
        if !afresh {
            return self.lab.trace(rows, steps, seeds);
        }
        let mut version = self.subject.open(self.lab.version.site).map_err(Stop::Invalid)?;
        (version.mode, version.min_rows) = (self.lab.version.mode, self.lab.version.min_rows);
        Lab { version: &version, ..self.lab }.trace(rows, steps, seeds)
    }

    fn hidden_state(&self) -> Finding {
        let run = |row| self.lab.trace(&[row], TRACED_STEPS, Seeds::default());
        let before = run(0)?;
        if let Some(name) = before.all_nan() {
            return Err(Fault::new(format!("{} is all NaN", quoted(name))).into());
        }
        // State may only remember the last input. This row is made up, so it is free to fail.
        _ = run(1);
        Ok(match run(0)?.difference(&before, Rounding::SameKernels) {
            None => (Status::Ok, "it keeps no state of its own".into()),
            Some(difference) => (
                Status::Warning,
                format!(
                    "it keeps state of its own: when the same request is run again, {difference}. All \
                     sequences would share that state; make it an input with a `feed`"
                ),
            ),
        })
    }

    fn randomness(&self, has_state: bool) -> Finding {
        // In training mode, batch norm turns a lone row into a constant, in which dropout may not show.
        let takes_pair = self.lab.version.manifest.max_batch > 1
            && self.lab.trace(&[0, 1], TRACED_STEPS, Seeds::default()).is_ok();
        let rows: &[usize] = if takes_pair { &[0, 1] } else { &[0] };
        let run = |torch| self.trace(has_state, rows, TRACED_STEPS, Seeds { torch, request: 0 });
        let first = run(0)?;
        // Several, since a program that draws one of a few choices often draws the same.
        for seed in 1..=3 {
            if let Some(difference) = run(seed)?.difference(&first, Rounding::SameKernels) {
                let message = format!(
                    "it draws its own random numbers: under another PyTorch seed, {difference}. A request's \
                     `seed` cannot repeat them; take the noise as an input with `fill`"
                );
                return Ok((Status::Warning, message));
            }
        }
        Ok((Status::Ok, "it draws no random numbers of its own".into()))
    }

    fn training(&self) -> Finding {
        let mut ran = Ok(());
        let seen = Training::during(|| ran = self.lab.trace(&[0], 1, Seeds::default()).map(drop));
        ran?;
        let manifest = &self.lab.version.manifest;
        let files = manifest.start.iter().chain([&manifest.step]).map(|function| &function.program.path);
        let layers = match files.fold(seen, |seen, path| seen.or_in_package(path)) {
            Training { dropout: false, batch_norm: false } => {
                return Ok((Status::Ok, "no dropout or batch norm is in training mode".into()));
            }
            Training { dropout: true, batch_norm: true } => "dropout and batch norm",
            Training { dropout: true, .. } => "dropout",
            Training { .. } => "batch norm",
        };
        let message =
            format!("it was saved with {layers} in training mode; call `eval()`, and export it again");
        Ok((Status::Warning, message))
    }

    /// At several steps, since multiplying a state of zeros changes nothing.
    fn written_inputs(&self) -> Finding {
        let mut trial = self.lab.begin(&[0], TRACED_STEPS, 0, Returned::Nothing)?;
        let mut written = Vec::new();
        while trial.live_rows() > 0 {
            let ((program, function), given) = (trial.function(), trial.arguments()?);
            program.run(self.lab.version.mode, given.iter().map(Tensor::shallow_clone).collect())?;
            for ((input, after), before) in function.inputs.iter().zip(&given).zip(trial.arguments()?) {
                let name = quoted(&input.signature.name);
                if !written.contains(&name) && !same(after, &before).map_err(Fault::from)? {
                    written.push(name);
                }
            }
            self.lab.advance(&mut trial)?;
        }
        Ok(match written.join(", ").as_str() {
            "" => (Status::Ok, "it does not write into its inputs".into()),
            names => (
                Status::Note,
                format!(
                    "it writes into {names}. That is safe, since it gets copies, but only a `feed` lasts"
                ),
            ),
        })
    }

    fn rows(&self, has_state: bool, is_random: bool) -> Finding {
        let max_batch = self.lab.version.manifest.max_batch;
        let rows = if max_batch > 1 { max_batch.min(BATCH_ROWS) } else { BATCH_ROWS };
        let run =
            |rows: &[usize], steps, request| self.trace(has_state, rows, steps, Seeds { request, torch: 0 });
        let problem = match run(&vec![0; rows], 1, 0) {
            Err(stop @ (Stop::Raised(_) | Stop::Mismatch(_))) => {
                Some(format!("it cannot take a batch of {rows}: {stop}"))
            }
            copies => match copies.and_then(|_| self.mixing(rows, is_random, run))? {
                Mixing::None => None,
                Mixing::Found(problem) => Some(problem),
                Mixing::Unclear => {
                    let message =
                        "its own random draws shift with its neighbours, which would hide any mixing of rows";
                    return Ok((Status::Untested, message.into()));
                }
            },
        };
        self.lab.journal.note(Note::BatchSafe(problem.is_none()));
        Ok(match problem {
            None => (Status::Ok, "a row's result does not depend on its batch".into()),
            Some(problem) if max_batch == 1 => (Status::Note, format!("{problem}. Keep `max_batch` at 1")),
            Some(problem) => (
                Status::Error,
                format!(
                    "{problem}. Unrelated sequences share batches; keep rows apart, or write `max_batch = 1`"
                ),
            ),
        })
    }

    /// A row is run among other neighbours, which takes the same kernels and so can be followed for
    /// several steps. Then it is run alone, which shows a result that depends on the batch's size.
    fn mixing(
        &self,
        rows: usize,
        is_random: bool,
        run: impl Fn(&[usize], u64, u64) -> Result<Trace, Stop>,
    ) -> Result<Mixing, Stop> {
        let batch: Vec<_> = (0..rows).collect();
        let together = run(&batch, TRACED_STEPS, 0)?;
        for place in [0, rows - 1] {
            let others: Vec<_> =
                batch.iter().map(|&row| if row == place { row } else { row + rows }).collect();
            let (expected, moved) = (together.row(place), run(&others, TRACED_STEPS, 0)?.row(place));
            if let Some(difference) = moved.difference(&expected, Rounding::SameKernels) {
                // A sampler such as `poisson` takes more draws for some values, which shifts all later ones.
                let first_draws = |rows| run(rows, 1, 0).map(|trace| trace.row(0));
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
        match together.all_nan() {
            Some(name) => Err(Fault::new(format!("{} is all NaN", quoted(name))).into()),
            None if !self.lab.samples.rows_differ() => {
                Err(Fault::new("only identical rows would run").into())
            }
            None => Ok(Mixing::None),
        }
    }
}

fn same(left: &Tensor, right: &Tensor) -> Result<bool, tch::TchError> {
    let bytes =
        |tensor: &Tensor| tensor.f_detach()?.f_contiguous()?.f_flatten(0, -1)?.f_view_dtype(Kind::Uint8);
    Ok(left.size() == right.size() && (left.numel() == 0 || bytes(left)?.f_equal(&bytes(right)?)?))
}
