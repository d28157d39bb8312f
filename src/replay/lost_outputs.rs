//! Recordings of revision 0 hold zeros where a row ended between two steps that `every` returned. Today's server puts
//! the row's last output there, and `--verify` must not take that for a difference.

use super::job::Job;
use crate::api::{DType, Delivery, Tensor};
use crate::wire::AnyResponse;
use crate::wire::proto::inference::ModelInferResponse;

pub const STEPS_RUN: &str = "steps_run";

/// The request's `every`, if its recorded responses may lack such outputs.
pub fn every(job: &Job) -> Option<u64> {
    job.recorded.as_ref().filter(|recorded| recorded.revision == 0 && !job.is_text)?;
    job.infer()?.count("every").filter(|&every| every > 1)
}

/// `got`, without the outputs that the recording lost. `None` if it can have lost none.
pub fn remove(job: &Job, recorded: &AnyResponse, got: &AnyResponse) -> Option<AnyResponse> {
    let (AnyResponse::Infer(recorded), AnyResponse::Infer(got)) = (recorded, got) else { return None };
    let (every, request) = (every(job)?, job.infer()?);
    let has_axis = request.count(if job.delivery == Delivery::Unary { "steps" } else { "chunk" }).is_some();
    let (places, mut response) = (places(got, every)?, got.clone());
    for (output, data) in got.outputs.iter().zip(&mut response.raw_output_contents) {
        if let (Some(Ok(was)), Some(Ok(is))) = (recorded.tensor(&output.name), got.tensor(&output.name))
            && (was.dtype(), was.shape()) == (is.dtype(), is.shape())
            && let Some(tensor) = remove_from(&was, &is, &places, has_axis)
        {
            *data = tensor.into_data();
        }
    }
    Some(AnyResponse::Infer(response))
}

/// For each row, the slot of this response that holds its last output, if that step itself was not returned.
fn places(response: &ModelInferResponse, every: u64) -> Option<Vec<Option<usize>>> {
    let counts = response.tensor(STEPS_RUN)?.ok()?;
    let counts: Vec<u64> = counts.numbers().map(|count| count.to_f64() as u64).collect();
    let (most, first_slot) = (*counts.iter().max()?, response.integer("step")? / every);
    let slot = |&count: &u64| {
        let is_between = count < most && !count.is_multiple_of(every);
        Some((count / every).checked_sub(first_slot).filter(|_| is_between)? as usize)
    };
    Some(counts.iter().map(slot).collect())
}

fn remove_from(was: &Tensor, is: &Tensor, places: &[Option<usize>], has_axis: bool) -> Option<Tensor> {
    let shape = was.shape();
    if shape.first() != Some(&places.len()) || was.data().is_empty() {
        return None;
    }
    if was.dtype() == DType::Bytes {
        // Classes rank all of a row's steps together, so any of them may have changed.
        let per_row: usize = shape[1..].iter().product();
        let classes = was.strings().zip(is.strings()).enumerate();
        let classes =
            classes.map(|(index, (was, is))| if places[index / per_row].is_some() { was } else { is });
        return Tensor::from_strings(shape.into(), classes).ok();
    }
    let slots = if has_axis { *shape.get(1)? } else { 1 };
    let (cell_bytes, mut data) = (was.data().len() / places.len() / slots, is.data().to_vec());
    for (row, slot) in places.iter().enumerate() {
        let Some(slot) = slot.filter(|&slot| slot < slots) else { continue };
        let start = (row * slots + slot) * cell_bytes;
        if was.data()[start..][..cell_bytes].iter().all(|&byte| byte == 0) {
            data[start..][..cell_bytes].fill(0);
        }
    }
    Tensor::new(is.dtype(), shape.into(), data.into()).ok()
}
