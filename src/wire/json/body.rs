//! The body of a REST request for a model: JSON, and after it any tensors of Triton's binary extension.

use std::borrow::Cow;

use bytes::Bytes;
use serde::de::IgnoredAny;

use super::fields::{Fields, list, string};
use super::measure::Measure;
use super::request;
use crate::api::encoding::without_python_numbers;
use crate::api::{Result, invalid, quoted};
use crate::wire::decode::{self, Parameters};
use crate::wire::proto::inference::ModelInferRequest;
use crate::wire::proto::inference::model_infer_request::InferRequestedOutputTensor;
use crate::wire::protobuf::{MAX_PARTS, copy_small_share, too_many};

/// KServe's client repeats the path's model in the body.
const KEYS: [&str; 6] = ["id", "inputs", "outputs", "parameters", "model_name", "model_version"];

/// The outputs that a request wants after the response's JSON, rather than in it.
#[derive(Default)]
pub struct BinaryOutputs {
    by_default: bool,
    /// Those that differ from the default.
    exceptions: Vec<String>,
}

impl BinaryOutputs {
    pub fn has(&self, name: &str) -> bool {
        self.by_default != self.exceptions.iter().any(|exception| exception == name)
    }
}

/// A body as text, if it is JSON. Windows' tools may begin it with a byte-order mark.
pub fn text(json: &[u8]) -> Result<Cow<'_, str>> {
    let text = str::from_utf8(json).map_err(|error| invalid!("the body is not JSON in UTF-8: {error}"))?;
    let text = text.trim_start_matches('\u{feff}');
    let has_python_numbers = Measure::of(json).has_python_numbers;
    // As null, a parameter would be dropped unnoticed.
    Ok(if has_python_numbers { without_python_numbers(text, "\"nan\"").into() } else { text.into() })
}

/// The members of a body's object.
pub fn fields(json: &str) -> Result<Fields<'_>> {
    Fields::parse(json).map_err(|not_an_object| match serde_json::from_str::<IgnoredAny>(json) {
        Ok(_) => not_an_object.about("the body"),
        Err(error) => invalid!("the body is not JSON: {error}"),
    })
}

/// Its first `json_bytes` must have passed `measure::parsing_bytes`. The model is left for the caller to name.
pub fn read(mut body: Bytes, json_bytes: usize) -> Result<(ModelInferRequest, BinaryOutputs)> {
    let size = body.len();
    let mut binary = body.split_off(json_bytes);
    let json = text(&body)?;
    let mut fields = fields(&json)?;
    let id = fields.take(&["id"], string)?;
    let inputs = fields.take(&["inputs"], |json| list(json, |json| request::input(json, &mut binary)))?;
    let outputs = fields.take(&["outputs"], outputs)?;
    let parameters = fields.take(&["parameters"], request::parameters)?;
    fields.0.retain(|(key, _)| !KEYS.contains(&key.as_str()));
    request::refuse_rest(&fields, &KEYS[..4])?;
    if !binary.is_empty() {
        return Err(invalid!("{} bytes after the JSON are in no input's `binary_data_size`", binary.len()));
    }

    let (inputs, data): (Vec<_>, Vec<_>) = inputs.unwrap_or_default().into_iter().unzip();
    let mut request = ModelInferRequest {
        id: id.unwrap_or_default(),
        inputs,
        raw_input_contents: data.into_iter().flatten().collect(),
        outputs: outputs.unwrap_or_default(),
        parameters: parameters.unwrap_or_default(),
        ..Default::default()
    };
    if json_bytes < size {
        copy_small_share(&mut request.raw_input_contents, size - json_bytes, size);
    }
    let by_default = take_flag(&mut request.parameters, "binary_data_output")?.unwrap_or(false);
    let mut exceptions = Vec::new();
    for output in &mut request.outputs {
        let is_binary = take_flag(&mut output.parameters, "binary_data")
            .map_err(|error| error.about(format_args!("output {}", quoted(&output.name))))?;
        exceptions
            .extend(is_binary.filter(|&is_binary| is_binary != by_default).map(|_| output.name.clone()));
    }
    Ok((request, BinaryOutputs { by_default, exceptions }))
}

/// An output may be a bare name, which the bound on keys doesn't count.
fn outputs(json: &str) -> Result<Vec<InferRequestedOutputTensor>> {
    // A list of these takes no memory.
    if serde_json::from_str::<Vec<IgnoredAny>>(json).is_ok_and(|items| items.len() > MAX_PARTS) {
        return Err(too_many(MAX_PARTS, "outputs"));
    }
    list(json, request::output)
}

/// It is the transport's, so neither the model nor a recording sees it.
fn take_flag(parameters: &mut Parameters, name: &str) -> Result<Option<bool>> {
    let flag = parameters.remove(name).map(|value| decode::flag(&value)).transpose();
    flag.map_err(|error| error.about(format_args!("parameter `{name}`")))
}
