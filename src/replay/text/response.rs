//! A response as the protocol's REST body.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::api::{DType, Number, Result, Tensor, invalid, quoted};
use crate::grpc::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::grpc::proto::inference::model_infer_response::InferOutputTensor;
use crate::grpc::proto::inference::{InferParameter, InferTensorContents, ModelInferResponse};

/// `data` is flat. JSON has no NaN or infinity, so they become null, "inf" and "-inf", as `infer` writes them.
pub fn response_json(response: &ModelInferResponse) -> Result<Value> {
    let mut body = json!({"model_name": response.model_name});
    for (key, text) in [("model_version", &response.model_version), ("id", &response.id)] {
        if !text.is_empty() {
            body[key] = text.as_str().into();
        }
    }
    add_parameters(&mut body, &response.parameters);
    let outputs = response.outputs.iter().enumerate().map(|(index, tensor)| {
        output(tensor, response.raw_output_contents.get(index))
            .map_err(|error| error.about(format_args!("output {}", quoted(&tensor.name))))
    });
    body["outputs"] = outputs.collect::<Result<_>>()?;
    Ok(body)
}

fn output(tensor: &InferOutputTensor, raw: Option<&Bytes>) -> Result<Value> {
    let dtype = DType::from_wire_name(&tensor.datatype)
        .ok_or_else(|| invalid!("unknown datatype {}", quoted(&tensor.datatype)))?;
    let data = match (raw, &tensor.contents) {
        (Some(raw), _) => {
            let shape = tensor.shape.iter().map(|&size| size as usize).collect();
            let tensor = Tensor::new(dtype, shape, raw.clone())?;
            match dtype {
                DType::Bytes => tensor.strings().map(text).collect(),
                _ => tensor.numbers().map(|value| number(value, dtype)).collect(),
            }
        }
        (None, Some(contents)) => typed(contents, dtype),
        (None, None) => Vec::new(),
    };
    let mut output = json!({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape});
    add_parameters(&mut output, &tensor.parameters);
    output["data"] = Value::Array(data);
    Ok(output)
}

/// Other servers may answer so. Only one of the fields is filled.
fn typed(contents: &InferTensorContents, dtype: DType) -> Vec<Value> {
    let whole = (contents.bool_contents.iter().map(|&value| i128::from(value)))
        .chain(contents.int_contents.iter().map(|&value| value.into()))
        .chain(contents.int64_contents.iter().map(|&value| value.into()))
        .chain(contents.uint_contents.iter().map(|&value| value.into()))
        .chain(contents.uint64_contents.iter().map(|&value| value.into()));
    let floats =
        contents.fp32_contents.iter().map(|&value| value.into()).chain(contents.fp64_contents.clone());
    let numbers = whole.map(Number::Int).chain(floats.map(Number::Float)).map(|value| number(value, dtype));
    numbers.chain(contents.bytes_contents.iter().map(|bytes| text(bytes))).collect()
}

fn number(number: Number, dtype: DType) -> Value {
    match number {
        Number::Int(flag) if dtype == DType::Bool => (flag != 0).into(),
        Number::Int(whole) => i64::try_from(whole).map_or((whole as u64).into(), Value::from),
        Number::Float(value) if value.is_infinite() => value.to_string().into(),
        Number::Float(value) if dtype == DType::F64 => value.into(),
        // Through its shortest digits, so that 0.1 does not gain those of a wider float.
        Number::Float(value) => format!("{:e}", value as f32).parse().unwrap_or(value).into(),
    }
}

fn text(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| json!({"b64": BASE64_STANDARD.encode(bytes)}), Value::from)
}

fn add_parameters(object: &mut Value, parameters: &BTreeMap<String, InferParameter>) {
    let value = |parameter: &InferParameter| match &parameter.parameter_choice {
        Some(Choice::BoolParam(flag)) => (*flag).into(),
        Some(Choice::Int64Param(whole)) => (*whole).into(),
        Some(Choice::Uint64Param(whole)) => (*whole).into(),
        Some(Choice::DoubleParam(value)) => number(Number::Float(*value), DType::F64),
        Some(Choice::StringParam(text)) => text.as_str().into(),
        None => Value::Null,
    };
    if !parameters.is_empty() {
        let members = parameters.iter().map(|(name, parameter)| (name.clone(), value(parameter)));
        object["parameters"] = members.collect::<Map<_, _>>().into();
    }
}
