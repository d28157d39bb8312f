//! Refuses a step that has run and not yet committed, for what it would leave behind.

use std::ops::Range;

use super::results::StepResults;
use super::rollout::Rollout;
use super::version::Version;
use crate::api::{Error, Result};

/// `rows` says which of the rollout's live rows are in the batch, where they begin at the index `first`.
pub fn check_finite(
    rollout: &Rollout,
    version: &Version,
    results: &StepResults,
    rows: Range<usize>,
    first: usize,
) -> Result<()> {
    let outputs = &version.manifest.step.outputs;
    for (&output, magnitudes) in version.manifest.finite.iter().zip(&results.downloads[outputs.len()..]) {
        let (signature, magnitudes) =
            (&outputs[output].signature, magnitudes.as_ref().expect("it is always read"));
        for (&row, index) in rollout.live[rows.clone()].iter().zip(first..) {
            if let Some(stray) =
                signature.dtype.read(magnitudes.row(index)).find(|value| !value.to_f64().is_finite())
            {
                return Err(Error::NotFinite(format!(
                    "output `{}` must be finite, but the step from position {} made {} in {}",
                    signature.name,
                    rollout.position(row),
                    if stray.is_nan() { "NaN" } else { "infinity" },
                    rollout.plan.extent.describe(row)
                )));
            }
        }
    }
    Ok(())
}

/// A sequence that was started from such state would bring the rows that are done back to life.
pub fn partly_done() -> Error {
    Error::PartlyDone(
        "a sequence's state cannot be returned while only some of its rows are done; ask for outputs alone"
            .into(),
    )
}
