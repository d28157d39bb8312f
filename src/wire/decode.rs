//! A `ModelInferRequest` as an `api::Request`.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use bytes::Bytes;

use super::names::PARAMETERS;
use super::proto::inference::infer_parameter::ParameterChoice as Choice;
use super::proto::inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};
use super::proto::inference::{InferParameter, InferTensorContents, ModelInferRequest};
use super::warnings::Warnings;
use crate::api::{
    DType, Delivery, Error, Number, Request, Result, SequenceId, Shape, StepOptions, Tensor, invalid, quoted,
};

/// libtorch's own limit is 64.
const MAX_RANK: usize = 32;
/// For a request's `id`, a `sequence_id` and a model's name, which are kept until the answer and echoed in it.
const MAX_ID_BYTES: usize = 1024;
/// The names of a request's tensors and parameters, and the parameters' text.
const MAX_TEXT_BYTES: usize = 1 << 20;

pub(super) const REGION: &str = "shared_memory_region";
pub(super) const BYTE_SIZE: &str = "shared_memory_byte_size";

pub(super) type Parameters = BTreeMap<String, InferParameter>;

/// A decoded request. Its version and sequence are known even when the rest of it is malformed.
pub struct InferRequest {
    /// Empty for the newest.
    pub version: String,
    pub sequence: Option<SequenceId>,
    pub request: Result<Request>,
}

/// What a response needs from its request.
#[derive(Default)]
pub struct Envelope {
    pub model: String,
    pub id: String,
    /// Outputs to turn into their top K classes.
    pub classes: Vec<(String, usize)>,
    pub warnings: Warnings,
}

pub fn request(message: ModelInferRequest, delivery: Delivery) -> (Envelope, InferRequest) {
    request_with_keys(message, delivery, &PARAMETERS)
}

/// `keys` are the parameters that the model takes. A name that is close to one draws a warning.
pub fn request_with_keys(
    message: ModelInferRequest,
    delivery: Delivery,
    keys: &[&str],
) -> (Envelope, InferRequest) {
    let bounded = check_text(&message);
    let ModelInferRequest { model_name, model_version, id, parameters, inputs, outputs, raw_input_contents } =
        message;
    let mut envelope = Envelope { model: cut_short(model_name), id: cut_short(id), ..Envelope::default() };
    let sequence = parameters
        .get("sequence_id")
        .map_or(Ok(None), sequence_id)
        .map_err(|error| error.about("parameter `sequence_id`"));
    let request = bounded.and(sequence.as_ref().map_err(Error::clone)).and_then(|_| {
        let options = StepOptions::default();
        let mut request = Request {
            delivery,
            inputs: Vec::new(),
            outputs: Vec::new(),
            priority: None,
            timeout: None,
            options,
        };
        for (name, value) in &parameters {
            let is_applied = apply(&mut request, name, value)
                .map_err(|error| error.about(format_args!("parameter {}", quoted(name))))?;
            if !is_applied {
                envelope.warnings.check_name(name, keys);
            }
        }
        request.inputs = tensors(inputs, raw_input_contents)?;
        for output in outputs {
            for name in output.parameters.keys() {
                envelope.warnings.check_name(name, &["classification"]);
            }
            let about = |error: Error| error.about(format_args!("output {}", quoted(&output.name)));
            refuse_shared_memory(&output.parameters).map_err(about)?;
            let top = output_count(&output, "classification", 1).map_err(about)?.map(|top| top as usize);
            let limit = output_count(&output, BYTE_SIZE, 0).map_err(about)?;
            request.options.output_limits.extend(limit.map(|limit| (output.name.clone(), limit)));
            envelope.classes.extend(top.map(|top| (output.name.clone(), top)));
            request.outputs.push(output.name);
        }
        request.options.classes = envelope.classes.clone();
        Ok(request)
    });
    (envelope, InferRequest { version: model_version, sequence: sequence.unwrap_or_default(), request })
}

fn check_text(message: &ModelInferRequest) -> Result<()> {
    if message.id.len() > MAX_ID_BYTES {
        return Err(invalid!("`id`: expected at most {MAX_ID_BYTES} bytes, got {}", message.id.len()));
    }
    let parameter_bytes = |(name, value): (&String, &InferParameter)| match &value.parameter_choice {
        Some(Choice::StringParam(text)) => name.len() + text.len(),
        _ => name.len(),
    };
    let inputs = message.inputs.iter().map(|input| (input.name.len(), &input.parameters));
    let outputs = message.outputs.iter().map(|output| (output.name.len(), &output.parameters));
    let bytes: usize = (inputs.chain(outputs).chain([(0, &message.parameters)]))
        .map(|(name_bytes, parameters)| name_bytes + parameters.iter().map(parameter_bytes).sum::<usize>())
        .sum();
    if bytes > MAX_TEXT_BYTES {
        return Err(invalid!("expected at most {MAX_TEXT_BYTES} bytes of names and parameters, got {bytes}"));
    }
    Ok(())
}

/// A request whose id or model's name is too long fails, and its error echoes only the beginning.
fn cut_short(text: String) -> String {
    if text.len() > MAX_ID_BYTES { text[..text.floor_char_boundary(MAX_ID_BYTES)].to_owned() } else { text }
}

/// False for a name that is not an option.
fn apply(request: &mut Request, name: &str, value: &InferParameter) -> Result<bool> {
    let options = &mut request.options;
    match name {
        "steps" => options.steps = Some(count(value, 0)?),
        "chunk" => options.chunk = NonZeroU64::new(count(value, 1)?),
        "every" => options.every = NonZeroU64::new(count(value, 1)?),
        "position" => options.position = Some(count(value, 0)?),
        "expect_position" => options.expect_position = Some(count(value, 0)?),
        "members" => options.members = Some(count(value, 1)? as usize),
        "from_sequence" => options.from_sequence = sequence_id(value)?,
        "sequence_start" => options.sequence_start = flag(value)?,
        "sequence_end" => options.sequence_end = flag(value)?,
        "durable" => options.durable = Some(flag(value)?),
        "checkpoint" => options.checkpoint = flag(value)?,
        "return_state" => options.return_state = flag(value)?,
        // Any 64 bits are a seed, whether the client thinks of them as signed or not.
        "seed" => options.seed = Some(integer(value, i64::MIN.into(), u64::MAX.into())? as u64),
        "priority" => request.priority = NonZeroU64::new(integer(value, 0, u64::MAX.into())? as u64),
        "timeout" => {
            request.timeout =
                Some(Duration::from_micros(count(value, 0)?)).filter(|timeout| !timeout.is_zero())
        }
        // It permits a closing message without outputs, and none is ever needed.
        "triton_enable_empty_final_response" => _ = flag(value)?,
        _ if name.starts_with("triton_") => {
            return Err(invalid!("names that begin with `triton_` are reserved"));
        }
        _ => return Ok(false),
    }
    Ok(true)
}

pub fn sequence_id(value: &InferParameter) -> Result<Option<SequenceId>> {
    Ok(match &value.parameter_choice {
        Some(Choice::Int64Param(0) | Choice::Uint64Param(0)) => None,
        Some(Choice::Int64Param(number)) => Some(SequenceId::Number((*number).into())),
        Some(Choice::Uint64Param(number)) => Some(SequenceId::Number((*number).into())),
        Some(Choice::StringParam(text)) if text.len() <= MAX_ID_BYTES => {
            (!text.is_empty()).then(|| SequenceId::Text(text.as_str().into()))
        }
        _ => {
            return Err(invalid!(
                "expected an integer, or a string of at most {MAX_ID_BYTES} bytes; got {}",
                show(value)
            ));
        }
    })
}

/// Some clients can send numbers only as strings.
fn integer(value: &InferParameter, least: i128, most: i128) -> Result<i128> {
    let number = match &value.parameter_choice {
        Some(Choice::Int64Param(number)) => Some((*number).into()),
        Some(Choice::Uint64Param(number)) => Some((*number).into()),
        Some(Choice::StringParam(text)) => text.trim().parse().ok(),
        _ => None,
    };
    number
        .filter(|number| (least..=most).contains(number))
        .ok_or_else(|| invalid!("expected an integer from {least} to {most}, got {}", show(value)))
}

pub fn count(value: &InferParameter, least: i128) -> Result<u64> {
    integer(value, least, i64::MAX.into()).map(|count| count as u64)
}

pub fn flag(value: &InferParameter) -> Result<bool> {
    match value.parameter_choice {
        Some(Choice::BoolParam(flag)) => Ok(flag),
        _ => Err(invalid!("expected a bool, got {}", show(value))),
    }
}

pub(super) fn show(value: &InferParameter) -> String {
    match &value.parameter_choice {
        Some(Choice::BoolParam(flag)) => format!("the bool {flag}"),
        Some(Choice::Int64Param(number)) => number.to_string(),
        Some(Choice::Uint64Param(number)) => number.to_string(),
        Some(Choice::DoubleParam(number)) => format!("the double {number:?}"),
        Some(Choice::StringParam(text)) => format!("the string {}", quoted(text)),
        None => "no value".into(),
    }
}

/// A server that offers it has taken the parameter out by now.
fn refuse_shared_memory(parameters: &Parameters) -> Result<()> {
    if parameters.contains_key(REGION) {
        return Err(invalid!("`{REGION}` needs a server that was started with --shared-memory"));
    }
    Ok(())
}

fn output_count(output: &InferRequestedOutputTensor, name: &str, least: i128) -> Result<Option<u64>> {
    let count = output.parameters.get(name).map(|value| count(value, least)).transpose();
    count.map_err(|error| error.about(format_args!("parameter `{name}`")))
}

pub(super) fn typed_beside_raw() -> Error {
    invalid!("it has typed `contents` in a request with `raw_input_contents`; use one or the other")
}

pub fn tensors(inputs: Vec<InferInputTensor>, raw: Vec<Bytes>) -> Result<Vec<(String, Tensor)>> {
    let about =
        |input: &InferInputTensor, error: Error| error.about(format_args!("input {}", quoted(&input.name)));
    for input in &inputs {
        refuse_shared_memory(&input.parameters).map_err(|error| about(input, error))?;
        if !raw.is_empty() && input.contents.as_ref().is_some_and(|contents| element_total(contents) > 0) {
            return Err(about(input, typed_beside_raw()));
        }
    }
    if !raw.is_empty() && raw.len() != inputs.len() {
        return Err(invalid!(
            "expected an entry of `raw_input_contents` for each of {} inputs, got {}",
            inputs.len(),
            raw.len()
        ));
    }
    let mut raw = raw.into_iter();
    let converted = inputs.into_iter().map(|input| {
        match tensor(&input.datatype, &input.shape, input.contents.as_ref(), raw.next()) {
            Ok(tensor) => Ok((input.name, tensor)),
            Err(error) => Err(about(&input, error)),
        }
    });
    converted.collect()
}

pub fn tensor(
    datatype: &str,
    shape: &[i64],
    contents: Option<&InferTensorContents>,
    raw: Option<Bytes>,
) -> Result<Tensor> {
    let (dtype, shape) = layout(datatype, shape)?;
    match raw {
        Some(data) => Tensor::new(dtype, shape, data),
        None => typed(dtype, shape, contents.unwrap_or(&InferTensorContents::default())),
    }
}

fn layout(datatype: &str, shape: &[i64]) -> Result<(DType, Shape)> {
    let unknown =
        || Error::Invalid(crate::api::unknown_name("datatype", datatype, DType::all().map(DType::wire_name)));
    let dtype = DType::from_wire_name(datatype).ok_or_else(unknown)?;
    check_rank(shape.len())?;
    let sizes = shape.iter().map(|&size| usize::try_from(size)).collect::<Result<_, _>>();
    Ok((dtype, sizes.map_err(|_| invalid!("expected a shape with no negative size, got {shape:?}"))?))
}

pub fn check_rank(rank: usize) -> Result<()> {
    if rank > MAX_RANK {
        return Err(invalid!("expected a shape of at most {MAX_RANK} dimensions, got {rank}"));
    }
    Ok(())
}

fn element_total(contents: &InferTensorContents) -> usize {
    contents.bool_contents.len()
        + contents.int_contents.len()
        + contents.int64_contents.len()
        + contents.uint_contents.len()
        + contents.uint64_contents.len()
        + contents.fp32_contents.len()
        + contents.fp64_contents.len()
        + contents.bytes_contents.len()
}

fn typed(dtype: DType, shape: Shape, contents: &InferTensorContents) -> Result<Tensor> {
    let check = |field: &str, found: usize| {
        let total = element_total(contents);
        if total > found {
            Err(invalid!("{dtype} belongs in `{field}`, but {} elements are in other fields", total - found))
        } else if crate::api::element_count(&shape) != Some(found) {
            Err(invalid!("the shape {shape:?} does not match the {found} elements of `{field}`"))
        } else {
            Ok(shape.clone())
        }
    };
    macro_rules! read {
        ($field:ident, $kind:ident) => {{
            let numbers = contents.$field.iter().map(|&value| Number::$kind(value.into()));
            Tensor::from_numbers(dtype, check(stringify!($field), contents.$field.len())?, numbers)
        }};
    }
    match dtype {
        DType::Bool => read!(bool_contents, Int),
        DType::I8 | DType::I16 | DType::I32 => read!(int_contents, Int),
        DType::I64 => read!(int64_contents, Int),
        DType::U8 | DType::U16 | DType::U32 => read!(uint_contents, Int),
        DType::U64 => read!(uint64_contents, Int),
        DType::F32 => read!(fp32_contents, Float),
        DType::F64 => read!(fp64_contents, Float),
        DType::Bytes => Tensor::from_strings(
            check("bytes_contents", contents.bytes_contents.len())?,
            &contents.bytes_contents,
        ),
        DType::F16 | DType::BF16 => {
            Err(invalid!("{dtype} has no typed field; send it in `raw_input_contents`"))
        }
    }
}
