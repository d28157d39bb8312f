//! An `api::Message` as a `ModelInferResponse`.

use super::classify;
use super::decode::Envelope;
use super::proto::inference::infer_parameter::ParameterChoice as Choice;
use super::proto::inference::model_infer_response::InferOutputTensor;
use super::proto::inference::{InferParameter, ModelInferResponse, ModelStreamInferResponse};
use crate::api::{Error, Message, Tensor, quoted};

pub const FINAL_FLAG: &str = "triton_final_response";

pub fn parameter(name: &str, choice: Choice) -> (String, InferParameter) {
    (name.to_owned(), InferParameter { parameter_choice: Some(choice) })
}

pub fn layout(tensor: &Tensor) -> (String, Vec<i64>) {
    (tensor.dtype().wire_name().to_owned(), tensor.shape().iter().map(|&size| size as i64).collect())
}

pub fn response(envelope: &Envelope, message: Message) -> ModelInferResponse {
    let mut response =
        ModelInferResponse { model_version: message.version.to_string(), ..addressed(envelope) };
    // As int64, because KServe's client knows no other integer.
    for (name, number) in [
        ("step", Some(message.step)),
        ("seed", Some(message.seed)),
        ("position", message.position),
        ("members", message.members),
    ] {
        response.parameters.extend(number.map(|number| parameter(name, Choice::Int64Param(number as i64))));
    }
    if message.sequence_status.is_some_and(|status| status.is_durable) {
        response.parameters.extend([parameter("durable", Choice::BoolParam(true))]);
    }
    if let Some(warning) = envelope.warnings.text() {
        response.parameters.extend([parameter("warning", Choice::StringParam(warning.to_owned()))]);
    }
    for (name, mut tensor) in message.outputs {
        if let Some(&(_, top)) = envelope.classes.iter().find(|(output, _)| *output == name) {
            tensor = classify::top_classes(&tensor, top);
        }
        let (datatype, shape) = layout(&tensor);
        response.outputs.push(InferOutputTensor { name, datatype, shape, ..Default::default() });
        response.raw_output_contents.push(tensor.into_data());
    }
    response
}

/// The start of an error's message. tritonclient hands its caller the text of a stream's error, and nothing else.
pub fn error_subject(id: &str) -> Option<String> {
    (!id.is_empty()).then(|| format!("request {}", quoted(id)))
}

/// The flag goes on every message of a stream: Triton's C++ client takes its absence as true.
pub fn flagged(mut response: ModelInferResponse, last: bool) -> ModelInferResponse {
    response.parameters.extend([parameter(FINAL_FLAG, Choice::BoolParam(last))]);
    response
}

pub fn streamed(response: ModelInferResponse, last: bool) -> ModelStreamInferResponse {
    ModelStreamInferResponse { error_message: String::new(), infer_response: Some(flagged(response, last)) }
}

pub fn streamed_error(envelope: &Envelope, error: &Error) -> ModelStreamInferResponse {
    ModelStreamInferResponse { error_message: error.to_string(), ..streamed(addressed(envelope), true) }
}

fn addressed(envelope: &Envelope) -> ModelInferResponse {
    ModelInferResponse { model_name: envelope.model.clone(), id: envelope.id.clone(), ..Default::default() }
}
