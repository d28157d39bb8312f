//! The device's part of a step: from a batch of each input to the outputs and the next values of the state.
//!
//! It reads nothing back to the host and changes none of its inputs, so a CUDA graph can capture it.

use std::time::Instant;

use tch::{Kind, Tensor};

use super::noise;
use super::results::StepFailure;
use super::spec::{Function, Init, Input, Stage};
use super::version::Version;
use crate::api::Number;
use crate::torch::{Fault, Output, Rows, scalar};

pub struct Evaluated {
    /// The program's, and then the [`magnitudes`] of each that must be finite.
    pub outputs: Vec<Rows>,
    /// By input of the step: the value that the program has made for it.
    pub fed: Vec<Option<Rows>>,
    /// When the program was called, and when it returned.
    pub ran: [Instant; 2],
}

/// `values` has a batch for each input, or its keys if it has `fill`. Without `feeds`, nothing is fed back.
pub fn evaluate(
    version: &Version,
    stage: Stage,
    values: Vec<Rows>,
    count: usize,
    feeds: bool,
) -> Result<Evaluated, StepFailure> {
    let (program, function) = version.function(stage);
    let (mut windows, mut arguments) = (Vec::new(), Vec::with_capacity(values.len()));
    for (input, mut value) in function.inputs.iter().zip(values) {
        if feeds && input.feed.is_some_and(|feed| feed.window.is_some()) {
            let shared = value.share();
            windows.push(std::mem::replace(&mut value, shared));
        }
        arguments.push(argument(input, value, !input.read_only)?);
    }
    let called = Instant::now();
    let results = program.run(version.mode, arguments)?;
    let ran = [called, Instant::now()];
    let mut outputs = check_results(version, function, results, count)?;

    let (mut windows, mut fed) = (windows.into_iter(), Vec::<Option<Rows>>::new());
    for input in &version.manifest.step.inputs {
        let value = match (stage, input.feed, &input.init) {
            _ if !feeds => None,
            (Stage::Start, _, Some(Init::Start(output))) => Some(take(&mut outputs[*output], &fed)),
            (Stage::Step, Some(feed), _) => Some(match feed.window {
                Some(axis) => {
                    windows.next().expect("each window was kept").slid(axis, &outputs[feed.output])?
                }
                None => take(&mut outputs[feed.output], &fed),
            }),
            _ => None,
        };
        fed.push(value.map(|value| pad(input, value)).transpose()?);
    }
    for &output in version.manifest.finite.iter().filter(|_| stage == Stage::Step) {
        outputs.push(magnitudes(&outputs[output])?);
    }
    Ok(Evaluated { outputs, fed, ran })
}

/// The largest absolute value of each row, which is finite only if the whole row is.
fn magnitudes(rows: &Rows) -> Result<Rows, Fault> {
    let flat = rows.tensor().f_unsqueeze(1)?.f_flatten(1, -1)?;
    let largest = match rows.bytes() {
        0 => flat.f_sum_dim_intlist(1, false, None::<Kind>)?,
        _ => flat.f_amax(1, false)?.f_maximum(&flat.f_amin(1, false)?.f_neg()?)?,
    };
    rows.derived(largest, rows.dtype())
}

/// What the program is given for an input.
pub fn argument(input: &Input, value: Rows, writable: bool) -> Result<Tensor, Fault> {
    let value = match input.fill {
        Some(fill) => noise::expand(fill, &input.signature, &value)?,
        None => value,
    };
    value.into_argument(input.signature.batch_axis, writable)
}

/// A program may return the same memory twice, and it can be only one input's own.
fn take(output: &mut Rows, fed: &[Option<Rows>]) -> Rows {
    let is_taken = fed.iter().flatten().any(|other| other.tensor().data_ptr() == output.tensor().data_ptr());
    if is_taken { output.share() } else { output.hand_over() }
}

fn pad(input: &Input, values: Rows) -> Result<Rows, Fault> {
    match input.padded_shape(values.shape()).zip(input.padding.as_ref()) {
        Some((shape, padding)) => values.padded(&shape, &padding.element, padding.at_start),
        None => Ok(values),
    }
}

fn check_results(
    version: &Version,
    function: &Function,
    results: Vec<Output>,
    rows: usize,
) -> Result<Vec<Rows>, StepFailure> {
    if results.len() != function.outputs.len() {
        let (listed, returned) = (function.outputs.len(), results.len());
        let problem = format!("the manifest lists {listed} outputs, but the program returns {returned}");
        return Err(StepFailure::Mismatch { line: function.program.line, problem });
    }
    let checked = function.outputs.iter().zip(results).map(|(output, result)| {
        let signature = &output.signature;
        let mismatch = |problem| StepFailure::Mismatch { line: signature.line, problem: format!("output `{}`: {problem}", signature.name) };
        let got = Rows::from_result(version.run_settings.device, result, signature.batch_axis);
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

/// What the host must look at to check a fed-back value against its input's `range`, if it has one.
///
/// On a GPU that is one element of each row: the first that is out of range, if any is.
pub fn range_samples(version: &Version, input: &Input, value: &Rows) -> Result<Option<Rows>, Fault> {
    let Some((low, high)) = input.range.filter(|_| value.bytes() > 0) else { return Ok(None) };
    if version.run_settings.device.is_cpu() {
        return Ok(Some(value.share()));
    }
    let flat = value.tensor().f_reshape([value.count() as i64, -1])?;
    let (wide, low, high) = if value.dtype().is_float() {
        let wide = if value.dtype().size() < 4 { flat.f_to_kind(Kind::Float)? } else { flat.shallow_clone() };
        (wide, scalar(low.to_f64())?, scalar(high.to_f64())?)
    } else {
        let whole = |bound: Number, round: fn(f64) -> f64| match bound {
            Number::Int(whole) => scalar(whole.clamp(i64::MIN.into(), i64::MAX.into()) as i64),
            Number::Float(float) => scalar(round(float) as i64),
        };
        (flat.f_to_kind(Kind::Int64)?, whole(low, f64::ceil)?, whole(high, f64::floor)?)
    };
    let mut inside = wide.f_ge_tensor(&low)?.f_logical_and(&wide.f_le_tensor(&high)?)?;
    if input.padding.as_ref().is_some_and(|padding| padding.is_nan) {
        inside = inside.f_logical_or(&wide.f_isnan()?)?;
    }
    let first = inside.f_to_kind(Kind::Uint8)?.f_argmin(1, true)?;
    value.derived(flat.f_gather(1, &first, false)?, value.dtype()).map(Some)
}
