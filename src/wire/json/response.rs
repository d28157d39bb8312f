//! A response as the protocol's REST body.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::api::{DType, Number, Result, Tensor, invalid, quoted};
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::model_infer_response::InferOutputTensor;
use crate::wire::proto::inference::{InferParameter, InferTensorContents, ModelInferResponse};
use crate::wire::proto::v1::{GenerateResponse, Logprob, PromptToken, ToolCallPart};

/// `data` is flat. JSON has no NaN or infinity, so they become null, "inf" and "-inf", as `infer` writes them.
pub fn write(response: &ModelInferResponse) -> Result<Value> {
    let mut body = head(response);
    let outputs = response.outputs.iter().enumerate().map(|(index, tensor)| {
        output(tensor, response.raw_output_contents.get(index))
            .map_err(|error| error.about(format_args!("output {}", quoted(&tensor.name))))
    });
    body["outputs"] = outputs.collect::<Result<_>>()?;
    Ok(body)
}

/// All of the body but its `outputs`.
pub(super) fn head(response: &ModelInferResponse) -> Value {
    let mut body = json!({"model_name": response.model_name});
    for (key, text) in [("model_version", &response.model_version), ("id", &response.id)] {
        if !text.is_empty() {
            body[key] = text.as_str().into();
        }
    }
    add_parameters(&mut body, &response.parameters);
    body
}

/// All of an output but its `data`.
pub(super) fn output_head(tensor: &InferOutputTensor) -> Value {
    let mut output = json!({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape});
    add_parameters(&mut output, &tensor.parameters);
    output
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
    let mut output = output_head(tensor);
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

pub(super) fn number(number: Number, dtype: DType) -> Value {
    match number {
        Number::Int(flag) if dtype == DType::Bool => (flag != 0).into(),
        Number::Int(whole) => i64::try_from(whole).map_or((whole as u64).into(), Value::from),
        Number::Float(value) if value.is_infinite() => value.to_string().into(),
        Number::Float(value) if dtype == DType::F64 => value.into(),
        // Through its shortest digits, so that 0.1 does not gain those of a wider float.
        Number::Float(value) => format!("{:e}", value as f32).parse().unwrap_or(value).into(),
    }
}

pub(super) fn text(bytes: &[u8]) -> Value {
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

/// The protocol has no REST form of `Generate`, so these are the message's own fields. The last three are left out
/// when they are 0 or empty.
pub fn write_piece(piece: &GenerateResponse) -> Value {
    let logprobs = |entries: &[Logprob]| -> Value {
        let entry = |Logprob { token_id, text, logprob, rank }: &Logprob| json!({"token_id": token_id, "text": text, "logprob": logprob, "rank": rank});
        entries.iter().map(entry).collect()
    };
    let mut body = json!({
        "text": piece.text,
        "token_id": piece.token_id,
        "finish_reason": piece.finish_reason().as_str_name(),
        "seed": piece.seed,
        "logprobs": logprobs(&piece.logprobs),
    });
    if piece.index > 0 {
        body["index"] = piece.index.into();
    }
    if !piece.prompt_logprobs.is_empty() {
        let token =
            |token: &PromptToken| json!({"token_id": token.token_id, "logprobs": logprobs(&token.logprobs)});
        body["prompt_logprobs"] = piece.prompt_logprobs.iter().map(token).collect();
    }
    if !piece.tool_calls.is_empty() {
        let part = |ToolCallPart { index, id, name, arguments }: &ToolCallPart| json!({"index": index, "id": id, "name": name, "arguments": arguments});
        body["tool_calls"] = piece.tool_calls.iter().map(part).collect();
    }
    body
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_keeps_what_json_lacks_and_gains_no_digits() {
        let output = |datatype: &str, length| InferOutputTensor {
            datatype: datatype.into(),
            shape: vec![length],
            ..Default::default()
        };
        let floats = [0.1, f32::NAN, f32::NEG_INFINITY].map(f32::to_le_bytes).concat();
        let mut response = ModelInferResponse {
            outputs: vec![output("FP32", 3), output("UINT64", 1), output("BYTES", 2)],
            raw_output_contents: [floats, vec![255; 8], b"\x01\0\0\0a\x01\0\0\0\xff".into()]
                .map(Into::into)
                .into(),
            ..Default::default()
        };
        let body = write(&response).unwrap();
        let data = [0, 1, 2].map(|index| body["outputs"][index]["data"].clone());
        assert_eq!(data, [json!([0.1, null, "-inf"]), json!([u64::MAX]), json!(["a", {"b64": "/w=="}])]);

        response.outputs[0].shape = vec![4];
        assert!(write(&response).is_err());
    }
}
