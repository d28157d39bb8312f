//! The protocol's REST request body as its gRPC message.

use bytes::Bytes;

use super::fields::{Fields, expected, flag, integer, list, number, string};
use super::inputs::{self, LabelledInput};
use super::values;
use crate::api::{DType, Error, Result, TensorInfo, invalid, quoted, unknown_name};
use crate::llm::SamplingParams;
use crate::wire::decode::{self, Parameters};
use crate::wire::names::{PARAMETERS, same_name};
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};
use crate::wire::proto::inference::{InferParameter, ModelInferRequest};

/// `None` when the object has neither inputs nor parameters. A model may need only one of the two.
pub fn read(fields: &mut Fields) -> Result<Option<ModelInferRequest>> {
    let inputs = fields.take(&["inputs"], |json| list(json, |json| input(json, &mut Bytes::new())))?;
    let parameters = fields.take(&["parameters"], parameters)?;
    if inputs.is_none() && parameters.is_none() {
        return Ok(None);
    }
    let (inputs, data): (Vec<_>, Vec<_>) = inputs.unwrap_or_default().into_iter().unzip();
    let request = ModelInferRequest {
        inputs,
        raw_input_contents: data.into_iter().flatten().collect(),
        parameters: parameters.unwrap_or_default(),
        outputs: fields.take(&["outputs"], |json| list(json, output))?.unwrap_or_default(),
        ..Default::default()
    };
    Ok(Some(request))
}

/// The short form: `inputs` is an object of bare values, and parameters may stand beside it. `None` when nothing
/// asks for a step. Each input has only its label, and its data is its JSON, until [`apply_types`].
pub fn read_short(fields: &mut Fields) -> Result<Option<ModelInferRequest>> {
    if ["inputs", "steps", "sequence_id", "from_sequence"].iter().all(|key| fields.peek(key).is_none()) {
        return Ok(None);
    }
    let members = fields.take(&["inputs"], inputs::members)?;
    let is_parameter = |key: &str| PARAMETERS.iter().any(|known| same_name(key, known));
    let mut given: Vec<_> = fields.0.extract_if(.., |(key, _)| is_parameter(key)).collect();
    given.extend(fields.take(&["parameters"], Fields::parse)?.into_iter().flat_map(|nested| nested.0));
    let untyped = |(name, json): (String, &str)| {
        (InferInputTensor { name, ..Default::default() }, json.to_owned().into())
    };
    let (inputs, raw_input_contents) = members.into_iter().flatten().map(untyped).unzip();
    Ok(Some(ModelInferRequest {
        inputs,
        raw_input_contents,
        parameters: parameters_of(Fields(given))?,
        outputs: fields.take(&["outputs"], |json| list(json, output))?.unwrap_or_default(),
        ..Default::default()
    }))
}

pub fn lacks_types(request: &ModelInferRequest) -> bool {
    request.inputs.iter().any(|input| input.datatype.is_empty())
}

/// Makes tensors of what [`read_short`] left as JSON.
pub fn apply_types(request: &mut ModelInferRequest, listed: &[TensorInfo]) -> Result<()> {
    let tensors = request.inputs.iter().zip(&request.raw_input_contents).map(|(input, json)| {
        let input = LabelledInput::find(&input.name, listed);
        input.with_row_axis(input.read(&String::from_utf8_lossy(json))?)
    });
    request.set_tensors(tensors.collect::<Result<_>>()?);
    Ok(())
}

/// It takes its `binary_data_size` from the front of `binary`. One that is in shared memory has no data.
pub(super) fn input(json: &str, binary: &mut Bytes) -> Result<(InferInputTensor, Option<Bytes>)> {
    let mut fields = Fields::parse(json)?;
    let name = fields.require(&["name"], string)?;
    let mut read = || {
        let dtype = fields.require(&["datatype"], datatype)?;
        let shape = fields.require(&["shape"], shape)?;
        let mut parameters = fields.take(&["parameters"], parameters)?.unwrap_or_default();
        let elsewhere =
            ["binary_data_size", decode::REGION].into_iter().find(|key| parameters.contains_key(*key));
        let data = match elsewhere {
            None => Some(fields.require(&["data"], |json| values::read(json, dtype, &shape))?.into()),
            Some(key) if fields.peek("data").is_some() => {
                return Err(invalid!("expected `data` or `{key}`, got both"));
            }
            Some(_) => {
                parameters.remove("binary_data_size").map(|size| take_binary(&size, binary)).transpose()?
            }
        };
        let tensor = InferInputTensor {
            name: name.clone(),
            datatype: dtype.wire_name().into(),
            shape: shape.into_iter().map(|size| size as i64).collect(),
            parameters,
            contents: None,
        };
        refuse_rest(&fields, &["name", "datatype", "shape", "data", "parameters"]).map(|()| (tensor, data))
    };
    read().map_err(|error| error.about(quoted(&name)))
}

fn shape(json: &str) -> Result<Vec<usize>> {
    decode::check_rank(json.matches(',').count() + 1)?;
    list(json, |size| integer::<u32>(size).map(|size| size as usize))
}

fn take_binary(size: &InferParameter, binary: &mut Bytes) -> Result<Bytes> {
    let size = decode::count(size, 0).map_err(|error| error.about("`binary_data_size`"))? as usize;
    if size > binary.len() {
        return Err(invalid!(
            "`binary_data_size` is {size}, and {} bytes are left after the JSON, which the header \
             `Inference-Header-Content-Length` measures",
            binary.len()
        ));
    }
    Ok(binary.split_to(size))
}

pub(super) fn output(json: &str) -> Result<InferRequestedOutputTensor> {
    if json.starts_with('"') {
        return Ok(InferRequestedOutputTensor { name: string(json)?, ..Default::default() });
    }
    let mut fields = Fields::parse(json)?;
    let name = fields.require(&["name"], string)?;
    let parameters = fields.take(&["parameters"], parameters)?.unwrap_or_default();
    refuse_rest(&fields, &["name", "parameters"]).map(|()| InferRequestedOutputTensor { name, parameters })
}

pub(super) fn refuse_rest(fields: &Fields, known: &[&str]) -> Result<()> {
    match fields.0.first() {
        Some((key, _)) => Err(Error::Invalid(unknown_name("key", key, known.iter().copied()))),
        None => Ok(()),
    }
}

fn datatype(json: &str) -> Result<DType> {
    let name = string(json)?;
    DType::all()
        .find(|dtype| same_name(&name, dtype.wire_name()) || same_name(&name, dtype.torch_name()))
        .ok_or_else(|| Error::Invalid(unknown_name("datatype", &name, DType::all().map(DType::wire_name))))
}

pub(super) fn parameters(json: &str) -> Result<Parameters> {
    parameters_of(Fields::parse(json)?)
}

fn parameters_of(fields: Fields) -> Result<Parameters> {
    let mut parameters = Parameters::new();
    for (key, json) in fields.0 {
        // A server ignores a parameter that it doesn't know, so these are put right however they are spelled.
        let known = PARAMETERS.into_iter().chain(SamplingParams::KEYS).find(|known| same_name(&key, known));
        let choice = parameter(known, json).map_err(|error| error.about(quoted(&key)))?;
        let value = InferParameter { parameter_choice: Some(choice) };
        if parameters.insert(known.unwrap_or(&key).to_owned(), value).is_some() {
            return Err(invalid!("{} is given twice", quoted(&key)));
        }
    }
    Ok(parameters)
}

fn parameter(known: Option<&str>, json: &str) -> Result<Choice> {
    let whole = || integer(json).map(Choice::Int64Param).or_else(|_| integer(json).map(Choice::Uint64Param));
    match (known, json.as_bytes()[0]) {
        (Some("sequence_start" | "sequence_end" | "return_state" | "durable" | "checkpoint"), _)
        | (_, b't' | b'f') => flag(json).map(Choice::BoolParam),
        (Some(name), b'"')
            if !["sequence_id", "from_sequence"].contains(&name) && PARAMETERS.contains(&name) =>
        {
            whole()
        }
        (_, b'"') => string(json).map(Choice::StringParam),
        (_, b'[' | b'{') => Err(expected("a number, a string or a bool", json)),
        (Some(name), _) if PARAMETERS.contains(&name) => whole(),
        _ if json.contains(['.', 'e', 'E']) => number(json).map(Choice::DoubleParam),
        _ => whole(),
    }
}
