//! How a request that is sent differs from the one in the file.
//!
//! One that is malformed goes as it is, for the server to refuse.

use serde_json::{Map, Value};
use smallvec::smallvec;

use super::catalog::Catalog;
use super::job::Job;
use super::lost_outputs::{self, STEPS_RUN};
use crate::api::{DType, SequenceId, Shape, Tensor};
use crate::wire::AnyRequest;
use crate::wire::proto::inference::ModelInferRequest;
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::model_infer_request::InferRequestedOutputTensor;

/// An output that counts tokens, and the input that asks for it.
const COUNTERS: [(&str, &str); 2] =
    [("num_input_tokens", "return_num_input_tokens"), ("num_output_tokens", "return_num_output_tokens")];

pub fn prepare(job: &mut Job, catalog: &Catalog) {
    let begins = (job.sequence_number.is_none() || job.starts()) && job.source_number.is_none();
    if job.recorded.is_none() && catalog.is_stepserve && begins {
        job.seed = Some(seed_of_line(job.number));
    }
    job.declines_store = catalog.is_stepserve && job.starts();
    let needs_steps_run = catalog.is_stepserve && lost_outputs::every(job).is_some();
    let request = match &mut job.request {
        AnyRequest::Infer(request) => request,
        AnyRequest::Generate(request) => {
            let sampling = request.sampling.get_or_insert_default();
            sampling.seed = sampling.seed.or(job.seed);
            return;
        }
    };
    job.is_text |= request.has_input("text_input") || catalog.is_language(&request.model_name);
    if let Some(steps) = job.recorded.as_ref().and_then(|recorded| recorded.committed_steps) {
        shorten(request, steps, catalog);
    }
    if let Some(seed) = job.seed {
        give_seed(request, seed, job.is_text);
    }
    if job.is_text {
        let lacking = |(_, input): &(&str, &str)| {
            !request.has_input(input) && catalog.input(&request.model_name, input).is_some()
        };
        job.added_outputs = COUNTERS.into_iter().filter(lacking).map(|(output, _)| output).collect();
    } else if needs_steps_run
        // A model whose rows can end sends it by default.
        && !request.outputs.is_empty()
        && request.outputs.iter().all(|output| output.name != STEPS_RUN)
    {
        job.added_outputs = vec![STEPS_RUN];
    }
}

/// The request for the wire: in a sequence of its own, and asking for the added outputs.
pub fn outgoing(job: &Job, first_id: u64) -> AnyRequest {
    let mut outgoing = job.request.clone();
    let AnyRequest::Infer(request) = &mut outgoing else { return outgoing };
    let ids = [
        ("sequence_id", job.sequence_number.zip(request.sequence())),
        ("from_sequence", job.source_number.zip(request.source())),
    ];
    for (name, (number, id)) in ids.into_iter().filter_map(|(name, id)| Some((name, id?))) {
        // Triton's models take ids of one type only.
        let fresh = match id {
            SequenceId::Number(_) => Choice::Int64Param((first_id + number) as i64),
            SequenceId::Text(_) => Choice::StringParam(format!("replay-{}", first_id + number)),
        };
        request.set(name, fresh);
    }
    request.parameters.remove("checkpoint");
    if job.declines_store {
        // Whatever the manifest says, so that a replay writes nothing to a store.
        request.set("durable", Choice::BoolParam(false));
    } else {
        request.parameters.remove("durable");
    }
    if job.added_outputs.contains(&STEPS_RUN) {
        request.outputs.push(InferRequestedOutputTensor { name: STEPS_RUN.into(), ..Default::default() });
    } else if !job.added_outputs.is_empty()
        && let Ok(mut tensors) = request.tensors()
    {
        let yes = Tensor::new(DType::Bool, smallvec![1], [1].as_slice().into()).expect("it is one bool");
        let asked = COUNTERS.into_iter().filter(|(output, _)| job.added_outputs.contains(output));
        tensors.extend(asked.map(|(_, input)| (input.to_owned(), yes.clone())));
        request.set_tensors(tensors);
    }
    outgoing
}

/// So that shards, and a run that was resumed, give the results of one whole run. Row r of a request uses
/// its seed plus r, so lines lie far apart. Like a server's own, it is below 2^53.
fn seed_of_line(number: u64) -> u64 {
    number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 11
}

/// Unless it has one. For text, -1 means that it has none.
fn give_seed(request: &mut ModelInferRequest, seed: u64, is_text: bool) {
    if is_text && request.has_input("sampling_parameters") {
        _ = give_seed_in_json(request, seed);
        return;
    }
    let has_none = match request.parameters.get("seed").and_then(|seed| seed.parameter_choice.as_ref()) {
        None => !request.parameters.contains_key("seed"),
        Some(Choice::Int64Param(given)) => is_text && *given == -1,
        Some(Choice::StringParam(given)) => is_text && given.trim() == "-1",
        Some(_) => false,
    };
    if has_none {
        request.set("seed", i64::try_from(seed).map_or(Choice::Uint64Param(seed), Choice::Int64Param));
    }
}

fn give_seed_in_json(request: &mut ModelInferRequest, seed: u64) -> Option<()> {
    let mut tensors = request.tensors().ok()?;
    let is_sampling = |(name, tensor): &&mut (String, Tensor)| {
        name == "sampling_parameters" && tensor.dtype() == DType::Bytes
    };
    let (_, tensor) = tensors.iter_mut().find(is_sampling)?;
    let json = tensor.strings().next()?;
    let mut keys: Map<String, Value> =
        if json.is_empty() { Map::new() } else { serde_json::from_slice(json).ok()? };
    let given = keys.entry("seed").or_insert(Value::Null);
    if given.is_null() || given.as_f64() == Some(-1.0) || given == "-1" {
        *given = seed.into();
        *tensor = Tensor::from_strings(tensor.shape().into(), [Value::Object(keys).to_string()]).ok()?;
        request.set_tensors(tensors);
    }
    Some(())
}

/// Asks for just the steps that an interrupted request committed, and leaves its sequence open as it did.
fn shorten(request: &mut ModelInferRequest, steps: u64, catalog: &Catalog) {
    request.parameters.remove("sequence_end");
    let Some(asked) = request.count("steps").filter(|&asked| steps < asked) else { return };
    let Ok(mut tensors) = request.tensors() else { return };
    for (name, tensor) in &mut tensors {
        let rank = catalog.input(&request.model_name, name).map(|input| input.shape.len());
        // The axis for steps follows those for rows and members. A lone extra axis may be the members'.
        let axis = rank.and_then(|rank| tensor.shape().len().checked_sub(rank));
        let Some(axis @ 1..=2) = axis.filter(|&axis| axis == 2 || request.count("members") != Some(asked))
        else {
            continue;
        };
        if tensor.shape().get(axis) == Some(&(asked as usize)) && !tensor.data().is_empty() {
            let step_bytes = tensor.shape()[axis + 1..].iter().product::<usize>() * tensor.dtype().size();
            let mut shape = Shape::from(tensor.shape());
            shape[axis] = steps as usize;
            let rows = tensor.data().chunks(step_bytes * asked as usize);
            let data: Vec<_> =
                rows.flat_map(|row| row.iter().take(step_bytes * steps as usize)).copied().collect();
            *tensor = Tensor::new(tensor.dtype(), shape, data.into()).unwrap_or_else(|_| tensor.clone());
        }
    }
    request.set_tensors(tensors);
    request.set("steps", Choice::Int64Param(steps as i64));
}
