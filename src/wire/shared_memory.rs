//! The parameters with which a tensor names shared memory in place of its bytes.

use bytes::Bytes;

use super::decode::{self, BYTE_SIZE, Parameters, REGION};
use super::encode::parameter;
use super::proto::inference::infer_parameter::ParameterChoice as Choice;
use super::proto::inference::{InferTensorContents, ModelInferRequest, ModelInferResponse};
use crate::api::{Error, Result, invalid, quoted};

const OFFSET: &str = "shared_memory_offset";

/// A part of a region, as a client has named it.
pub struct Location<'a> {
    pub region: &'a str,
    pub offset: u64,
    pub bytes: u64,
}

impl<'a> Location<'a> {
    /// `None` for a tensor whose bytes go in the message.
    pub fn of(parameters: &'a Parameters) -> Result<Option<Self>> {
        let Some(region) = parameters.get(REGION) else { return Ok(None) };
        let Some(Choice::StringParam(region)) = &region.parameter_choice else {
            return Err(invalid!("parameter `{REGION}`: expected a string, got {}", decode::show(region)));
        };
        if parameters.contains_key("classification") {
            return Err(invalid!("parameter `classification` cannot go with `{REGION}`"));
        }
        let count = |name| {
            let count = parameters.get(name).map(|value| decode::count(value, 0)).transpose();
            count.map_err(|error| error.about(format_args!("parameter `{name}`")))
        };
        let bytes = count(BYTE_SIZE)?.ok_or_else(|| invalid!("parameter `{REGION}` needs `{BYTE_SIZE}`"))?;
        Ok(Some(Self { region, offset: count(OFFSET)?.unwrap_or(0), bytes }))
    }
}

pub fn is_used(request: &ModelInferRequest) -> bool {
    request.inputs.iter().any(|input| input.parameters.contains_key(REGION))
        || request.outputs.iter().any(|output| output.parameters.contains_key(REGION))
}

/// Makes it a request that needs no region, given the bytes of each input that names one. An output keeps its
/// `shared_memory_byte_size`, which bounds it. After an error the request is as it was.
pub fn inline(request: &mut ModelInferRequest, shared: Vec<Bytes>) -> Result<()> {
    if !shared.is_empty() {
        request.raw_input_contents = raw_contents(request, shared)?;
        request.inputs.iter_mut().for_each(|input| input.contents = None);
    }
    for input in &mut request.inputs {
        input.parameters.retain(|name, _| ![REGION, OFFSET, BYTE_SIZE].contains(&name.as_str()));
    }
    for output in &mut request.outputs {
        output.parameters.retain(|name, _| name != REGION && name != OFFSET);
    }
    Ok(())
}

/// Triton's clients leave out the entries of inputs in shared memory. Others may send them empty.
fn raw_contents(request: &ModelInferRequest, shared: Vec<Bytes>) -> Result<Vec<Bytes>> {
    let (inputs, sent) = (&request.inputs, &request.raw_input_contents);
    let others = inputs.len() - shared.len();
    if ![0, others, inputs.len()].contains(&sent.len()) {
        return Err(invalid!(
            "expected an entry of `raw_input_contents` for each of {others} inputs outside shared memory, got {}",
            sent.len()
        ));
    }
    let has_every_entry = sent.len() == inputs.len();
    let (mut shared, mut sent) = (shared.into_iter(), sent.iter().cloned());
    let entries = inputs.iter().map(|input| {
        let is_shared = input.parameters.contains_key(REGION);
        let raw = if is_shared && !has_every_entry { None } else { sent.next() };
        let typed = input.contents.as_ref().filter(|&typed| *typed != InferTensorContents::default());
        let data = match (is_shared, raw, typed) {
            (true, raw, None) if raw.as_ref().is_none_or(Bytes::is_empty) => {
                Ok(shared.next().expect("each input that names a region has been read"))
            }
            (true, ..) => {
                Err(invalid!("it has both `{REGION}` and data in the message; use one or the other"))
            }
            (false, Some(raw), None) => Ok(raw),
            (false, Some(_), Some(_)) => Err(decode::typed_beside_raw()),
            (false, None, typed) => {
                decode::tensor(&input.datatype, &input.shape, typed, None).map(|tensor| tensor.into_data())
            }
        };
        data.map_err(|error: Error| error.about(format_args!("input {}", quoted(&input.name))))
    });
    entries.collect()
}

/// Replaces an output's bytes with where they now are. Its entry stays, since clients find the others' by index.
pub fn refer(response: &mut ModelInferResponse, output: usize, location: &Location<'_>) {
    response.raw_output_contents[output] = Bytes::new();
    response.outputs[output].parameters.extend([
        parameter(REGION, Choice::StringParam(location.region.to_owned())),
        parameter(OFFSET, Choice::Int64Param(location.offset as i64)),
        parameter(BYTE_SIZE, Choice::Int64Param(location.bytes as i64)),
    ]);
}
