//! Whether a response is the recorded one and, if not, where and by how much it differs.

use serde_json::Value;

use super::job::Job;
use crate::api::{DType, Delivery, Number, Tensor, quoted};
use crate::wire::AnyResponse;
use crate::wire::proto::inference::ModelInferResponse;
use crate::wire::proto::v1::GenerateResponse;

/// For floats. Everything else must be equal.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

impl Tolerance {
    fn allows(self, recorded: f64, got: f64) -> bool {
        let near =
            recorded.is_finite() && (got - recorded).abs() <= self.absolute + self.relative * recorded.abs();
        near || recorded == got || (recorded.is_nan() && got.is_nan())
    }

    fn allows_number(self, recorded: Number, got: Number) -> bool {
        match (recorded, got) {
            (Number::Float(recorded), Number::Float(got)) => self.allows(recorded, got),
            _ => recorded == got,
        }
    }

    fn allows_json(self, recorded: &Value, got: &Value) -> bool {
        match (recorded, got) {
            (Value::Array(recorded), Value::Array(got)) => {
                recorded.len() == got.len() && recorded.iter().zip(got).all(|(a, b)| self.allows_json(a, b))
            }
            (Value::Object(recorded), Value::Object(got)) => {
                let same = |(key, a)| got.get::<String>(key).is_some_and(|b| self.allows_json(a, b));
                recorded.len() == got.len() && recorded.iter().all(same)
            }
            _ if recorded.is_f64() => {
                recorded.as_f64().zip(got.as_f64()).is_some_and(|(a, b)| self.allows(a, b))
            }
            _ => recorded == got,
        }
    }
}

/// The steps that one response holds.
#[derive(Clone, Copy)]
struct Steps {
    first: u64,
    every: u64,
    last: u64,
    /// The axis of its outputs along which they lie, if there is one.
    axis: Option<usize>,
}

/// The first difference in words, and the size of the largest. That is infinite unless only numbers differ.
pub type Difference = (String, f64);

pub fn difference(
    job: &Job,
    recorded: &AnyResponse,
    got: &AnyResponse,
    tolerance: Tolerance,
) -> Option<Difference> {
    match (recorded, got) {
        (AnyResponse::Infer(recorded), AnyResponse::Infer(got)) => outputs(job, recorded, got, tolerance),
        (AnyResponse::Generate(recorded), AnyResponse::Generate(got)) => piece(recorded, got, tolerance),
        _ => Some(("the response is of another kind than the recorded one".into(), f64::INFINITY)),
    }
}

fn outputs(
    job: &Job,
    recorded: &ModelInferResponse,
    got: &ModelInferResponse,
    tolerance: Tolerance,
) -> Option<Difference> {
    let count = |name| job.infer()?.count(name);
    let has_axis = count(if job.delivery == Delivery::Unary { "steps" } else { "chunk" }).is_some();
    let steps = Steps {
        first: recorded.integer("step").unwrap_or(0),
        every: count("every").unwrap_or(1),
        last: count("steps").map_or(u64::MAX, |steps| steps.saturating_sub(1)),
        axis: if job.is_text { Some(0) } else { has_axis.then_some(1) },
    };
    let mut largest = 0f64;
    // An output that is new breaks no client, so only the recorded ones are looked at.
    let differences = recorded.outputs.iter().filter_map(|output| {
        let name = output.name.as_str();
        let mut size = f64::INFINITY;
        let (step, what) = match (recorded.tensor(name)?, got.tensor(name)) {
            (Ok(was), Some(Ok(is))) if was == is => return None,
            (Ok(was), Some(Ok(is))) => {
                let asked = job.infer()?.outputs.iter().find(|asked| asked.name == name);
                let classified = asked.is_some_and(|asked| asked.parameters.contains_key("classification"));
                let holds_floats = classified || (job.is_text && name == "logprobs");
                tensors(&was, &is, steps, tolerance, holds_floats, &mut size)?
            }
            (_, None) => (steps.first, "it is missing".into()),
            (Err(error), _) | (_, Some(Err(error))) => (steps.first, format!("it is malformed: {error}")),
        };
        largest = largest.max(size);
        Some((step, name, what))
    });
    let (step, name, what) = differences.min_by_key(|(step, ..)| *step)?;
    let position = recorded
        .integer("position")
        .map_or(String::new(), |end| format!(" (in the response at position {end})"));
    Some((format!("output {}, step {step}{position}: {what}", quoted(name)), largest))
}

/// The earliest step that differs, and how. If numbers differ, it sets `largest_size`.
fn tensors(
    was: &Tensor,
    is: &Tensor,
    steps: Steps,
    tolerance: Tolerance,
    holds_floats: bool,
    largest_size: &mut f64,
) -> Option<(u64, String)> {
    if (was.dtype(), was.shape()) != (is.dtype(), is.shape()) {
        let (old, new) = (was.shape(), is.shape());
        return Some((steps.first, format!("recorded {} {old:?}, got {} {new:?}", was.dtype(), is.dtype())));
    }
    if was.dtype() == DType::Bytes {
        let differs =
            |(was, is): &(&[u8], &[u8])| was != is && !(holds_floats && near_in_text(was, is, tolerance));
        let (was, is) = was.strings().zip(is.strings()).find(differs)?;
        return Some((steps.first, texts(&String::from_utf8_lossy(was), &String::from_utf8_lossy(is))));
    }
    let shape = was.shape();
    let axis = steps.axis.filter(|&axis| axis < shape.len());
    let stride = axis.map(|axis| (shape[axis + 1..].iter().product::<usize>(), shape[axis]));
    let along = |index: usize| stride.map_or(0, |(stride, size)| index / stride % size) as u64;
    let (mut first, mut count, mut largest) = (None, 0, 0f64);
    for (index, (old, new)) in was.numbers().zip(is.numbers()).enumerate() {
        if !tolerance.allows_number(old, new) {
            let size = match (old, new) {
                (Number::Int(old), Number::Int(new)) => old.abs_diff(new) as f64,
                _ => (new.to_f64() - old.to_f64()).abs(),
            };
            (count, largest) = (count + 1, largest.max(if size.is_nan() { f64::INFINITY } else { size }));
            if first.is_none_or(|(earliest, _, _, _)| along(index) < along(earliest)) {
                first = Some((index, old, new, size));
            }
        }
    }
    let (index, old, new, size) = first?;
    *largest_size = largest;
    let show = |number: Number| match number {
        Number::Float(value) if was.dtype() != DType::F64 => format!("{:?}", value as f32),
        _ => number.to_string(),
    };
    let what = format!(
        "differs by {} at {:?}: recorded {}, got {}. In that response {count} of {} values differ, by up to {}",
        size as f32,
        coordinates(index, shape),
        show(old),
        show(new),
        shape.iter().product::<usize>(),
        largest as f32,
    );
    Some((steps.first.saturating_add(along(index).saturating_mul(steps.every)).min(steps.last), what))
}

fn coordinates(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut place = vec![0; shape.len()];
    for (coordinate, size) in place.iter_mut().zip(shape).rev() {
        (*coordinate, index) = (index % size, index / size);
    }
    place
}

/// Logprobs are JSON, and a class is `value:index`.
fn near_in_text(recorded: &[u8], got: &[u8], tolerance: Tolerance) -> bool {
    let parse = |text: &[u8]| {
        let class = || {
            str::from_utf8(text)
                .ok()?
                .split_once(':')
                .and_then(|(value, index)| Some(serde_json::json!([value.parse::<f64>().ok()?, index])))
        };
        serde_json::from_slice::<Value>(text).ok().or_else(class)
    };
    parse(recorded).zip(parse(got)).is_some_and(|(recorded, got)| tolerance.allows_json(&recorded, &got))
}

fn texts(recorded: &str, got: &str) -> String {
    let shared = recorded.chars().zip(got.chars()).take_while(|(a, b)| a == b).count();
    let rest = |text: &str| quoted(&text.chars().skip(shared).collect::<String>());
    format!("differs after {shared} characters: recorded {}, got {}", rest(recorded), rest(got))
}

fn piece(recorded: &GenerateResponse, got: &GenerateResponse, tolerance: Tolerance) -> Option<Difference> {
    let floats = |piece: &GenerateResponse| -> Vec<f32> {
        let prompt = piece.prompt_logprobs.iter().flat_map(|token| &token.logprobs);
        prompt.chain(&piece.logprobs).map(|entry| entry.logprob).chain(piece.cumulative_logprob).collect()
    };
    let scored = |piece: &GenerateResponse| -> Vec<_> {
        piece.prompt_logprobs.iter().map(|token| token.token_id).collect()
    };
    let far =
        floats(recorded).into_iter().zip(floats(got)).find(|&(a, b)| !tolerance.allows(a.into(), b.into()));
    let mut size = f64::INFINITY;
    let (name, what) = if recorded.token_id != got.token_id {
        let show = |piece: &GenerateResponse| format!("{} ({})", piece.token_id, quoted(&piece.text));
        ("token_id", format!("recorded {}, got {}", show(recorded), show(got)))
    } else if recorded.text != got.text {
        ("text", texts(&recorded.text, &got.text))
    } else if recorded.finish_reason != got.finish_reason {
        ("finish_reason", format!("recorded {:?}, got {:?}", recorded.finish_reason(), got.finish_reason()))
    } else if recorded.tool_calls != got.tool_calls {
        ("tool_calls", texts(&format!("{:?}", recorded.tool_calls), &format!("{:?}", got.tool_calls)))
    } else if scored(recorded) != scored(got) {
        ("prompt_logprobs", "they are of other tokens than were recorded".into())
    } else {
        let (was, is) = far?;
        size = size.min((is - was).abs().into());
        ("logprobs", format!("differs by {}: recorded {was}, got {is}", (is - was).abs()))
    };
    let choice = if recorded.index > 0 { format!(" of choice {}", recorded.index) } else { String::new() };
    let step = recorded.generated_tokens.saturating_sub(1);
    Some((format!("output `{name}`{choice}, step {step}: {what}"), size))
}
