//! A prompt and its sampling keys as a request in Triton's text convention.

use bytes::Bytes;
use serde_json::{Map, Value};

use super::Entry;
use crate::api::{DType, Result, invalid};
use crate::llm::SamplingParams;
use crate::wire::AnyRequest;
use crate::wire::json::fields::{Fields, flag, integer, list, number, string};
use crate::wire::proto::inference::ModelInferRequest;
use crate::wire::proto::inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};

pub enum Prompt {
    Text(String),
    Ids(Vec<i32>),
}

/// `None` when the line has no prompt.
pub fn read(fields: &mut Fields) -> Result<Option<Entry>> {
    let prompt = fields.take(&["prompt", "text_input"], |json| match json {
        _ if json.starts_with('[') => list(json, integer).map(Prompt::Ids),
        // A number too: pandas reads a column of sums and years as numbers.
        _ => string(json).map(Prompt::Text),
    })?;
    let Some(prompt) = prompt else { return Ok(None) };
    let streamed = fields.take(&["stream"], flag)?.unwrap_or(false);
    Ok(Some(entry(prompt, sampling(fields)?, streamed)))
}

pub fn sampling(fields: &mut Fields) -> Result<Map<String, Value>> {
    let mut sampling = Map::new();
    for key in SamplingParams::KEYS {
        sampling
            .extend(fields.take(&[key], |json| sampling_value(key, json))?.map(|value| (key.into(), value)));
    }
    Ok(sampling)
}

/// Only the type is checked: which values are allowed is for the server to say.
fn sampling_value(key: &str, json: &str) -> Result<Value> {
    match key {
        "max_tokens" | "min_tokens" | "top_k" | "logprobs" | "n" => integer::<i64>(json).map(Value::from),
        "seed" => integer::<i64>(json).map(Value::from).or_else(|_| integer::<u64>(json).map(Value::from)),
        "ignore_eos" | "skip_special_tokens" | "include_stop_str_in_output" => flag(json).map(Value::from),
        "stop" | "stop_token_ids" | "logit_bias" => {
            serde_json::from_str(json).map_err(|error| invalid!("{error}"))
        }
        _ => number(json).map(Value::from),
    }
}

/// The answer holds the new text alone, the token counts and why it ended.
pub fn entry(prompt: Prompt, sampling: Map<String, Value>, streamed: bool) -> Entry {
    let mut request = ModelInferRequest::default();
    if matches!(prompt, Prompt::Ids(_)) {
        let output = |name: &str| InferRequestedOutputTensor { name: name.into(), ..Default::default() };
        request.outputs = vec![output("text_output"), output("token_ids")];
    }
    let mut add = |name: &str, dtype: DType, length: usize, data: Bytes| {
        let (name, datatype, shape) = (name.into(), dtype.wire_name().into(), vec![length as i64]);
        request.inputs.push(InferInputTensor { name, datatype, shape, ..Default::default() });
        request.raw_input_contents.push(data);
    };
    let text = |text: &str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat().into();
    match prompt {
        Prompt::Text(prompt) => add("text_input", DType::Bytes, 1, text(&prompt)),
        Prompt::Ids(ids) => {
            add("input_ids", DType::I32, ids.len(), ids.iter().flat_map(|id| id.to_le_bytes()).collect());
        }
    }
    add("sampling_parameters", DType::Bytes, 1, text(&Value::Object(sampling).to_string()));
    add("stream", DType::Bool, 1, vec![streamed.into()].into());
    for name in [
        "exclude_input_in_output",
        "return_num_input_tokens",
        "return_num_output_tokens",
        "return_finish_reason",
    ] {
        add(name, DType::Bool, 1, Bytes::from_static(&[1]));
    }
    Entry::new(AnyRequest::Infer(request), true, streamed)
}
