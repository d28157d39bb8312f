//! A request's tensors and parameters as a `TextRequest`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::outputs::Wanted;
use super::tensors::{INPUTS, OUTPUTS};
use crate::api::{Delivery, Error, Request, Result, StepOptions, Tensor, invalid, quoted, unknown_name};
use crate::llm::{LanguageModel, Prompt, SamplingParams, TextRequest};
use crate::wire::decode::{self, Envelope, InferRequest};
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::{InferParameter, ModelInferRequest};

/// It is parsed on a thread that has other requests to serve.
const MAX_JSON_BYTES: usize = 1 << 20;

/// Every parameter of a request for a language model.
static PARAMETERS: LazyLock<Vec<&str>> =
    LazyLock::new(|| [&SamplingParams::KEYS[..], &["priority", "timeout"]].concat());

pub fn request(
    model: &LanguageModel,
    message: ModelInferRequest,
    delivery: Delivery,
) -> (Envelope, Result<(TextRequest, Wanted)>) {
    let parameters = sampling_keys(&message.parameters);
    let (mut envelope, decoded) = decode::request_with_keys(message, delivery, &PARAMETERS);
    let request = read(model, &mut envelope, decoded, parameters);
    (envelope, request)
}

/// Those of a request's parameters that are sampling keys, as JSON.
fn sampling_keys(parameters: &BTreeMap<String, InferParameter>) -> Map<String, Value> {
    let json = |parameter: &InferParameter| match parameter.parameter_choice.clone() {
        Some(Choice::BoolParam(flag)) => flag.into(),
        Some(Choice::Int64Param(number)) => number.into(),
        Some(Choice::Uint64Param(number)) => number.into(),
        Some(Choice::DoubleParam(number)) if number.is_finite() => number.into(),
        // JSON would make it null, which means the default.
        Some(Choice::DoubleParam(number)) => number.to_string().into(),
        Some(Choice::StringParam(text)) => text.into(),
        None => Value::Null,
    };
    let known = parameters.iter().filter(|(name, _)| SamplingParams::KEYS.contains(&name.as_str()));
    known.map(|(name, parameter)| (name.clone(), json(parameter))).collect()
}

fn read(
    model: &LanguageModel,
    envelope: &mut Envelope,
    InferRequest { sequence, request, .. }: InferRequest,
    parameters: Map<String, Value>,
) -> Result<(TextRequest, Wanted)> {
    let Request { delivery, inputs, outputs, priority, timeout, options } = request?;
    refuse_step_options(&options, sequence.is_some(), !envelope.classes.is_empty())?;
    let inputs = Inputs::check(inputs)?;
    let output_names = OUTPUTS.map(|(name, ..)| name);
    if let Some(name) = outputs.iter().find(|name| !output_names.contains(&name.as_str())) {
        return Err(Error::Invalid(unknown_name("output", name, output_names)));
    }

    let prompt = match (inputs.text("text_input")?, inputs.0.get("input_ids")) {
        (Some(text), None) => Prompt::Text(text.to_owned()),
        (None, Some(ids)) => {
            let ids =
                model.token_ids(ids.data().as_chunks().0.iter().map(|&id| i32::from_le_bytes(id).into()));
            Prompt::Tokens(ids.map_err(|error| error.about("input `input_ids`"))?)
        }
        (text, _) => {
            let got = if text.is_some() { "both" } else { "neither" };
            return Err(invalid!("expected one of the inputs `text_input` and `input_ids`, got {got}"));
        }
    };
    let keys = match inputs.text("sampling_parameters")? {
        Some(json) => {
            let keys = parse_object(json)?;
            // Triton's sample client sends the same keys both ways.
            for (name, _) in parameters.iter().filter(|&(name, value)| keys.get(name) != Some(value)) {
                envelope.warnings.ignored(name, "put it into the input `sampling_parameters`");
            }
            keys
        }
        None => parameters,
    };
    let sampling = SamplingParams::from_json(&keys, model.vocab_size)?;
    if let n @ 2.. = sampling.n {
        return Err(invalid!(
            "sampling parameter `n`: only 1 is supported, got {n}: use `Generate` for several choices"
        ));
    }
    let stream = inputs.flag("stream").unwrap_or(false);
    let echo = !inputs.flag("exclude_input_in_output").unwrap_or(stream);
    if stream && echo {
        return Err(invalid!("input `exclude_input_in_output`: it cannot be false when `stream` is true"));
    }
    let asks = |name| inputs.flag(name).unwrap_or(false);
    let wanted = Wanted {
        each_piece: stream && delivery == Delivery::Stream,
        finish_reason: asks("return_finish_reason"),
        num_input_tokens: asks("return_num_input_tokens"),
        num_output_tokens: asks("return_num_output_tokens"),
        cumulative_logprob: asks("return_cumulative_logprob"),
        logprobs: asks("return_logprobs"),
        token_ids: outputs.iter().any(|name| name == "token_ids"),
    };
    let (streams, cumulative_logprob) = (wanted.each_piece, wanted.cumulative_logprob);
    let request = TextRequest {
        prompt,
        sampling,
        constraint: None,
        open_ended: false,
        cumulative_logprob,
        echo,
        streams,
        priority,
        timeout,
    };
    Ok((request, wanted))
}

/// Ignoring one of these would let a client believe that it had an effect.
fn refuse_step_options(options: &StepOptions, in_sequence: bool, classified: bool) -> Result<()> {
    let given = [
        ("sequence_id", in_sequence),
        ("sequence_start", options.sequence_start),
        ("sequence_end", options.sequence_end),
        ("steps", options.steps.is_some()),
        ("chunk", options.chunk.is_some()),
        ("every", options.every.is_some()),
        ("position", options.position.is_some()),
        ("expect_position", options.expect_position.is_some()),
        ("members", options.members.is_some()),
        ("from_sequence", options.from_sequence.is_some()),
        ("durable", options.durable == Some(true)),
        ("checkpoint", options.checkpoint),
        ("return_state", options.return_state),
        ("classification", classified),
    ];
    match given.into_iter().find(|&(_, given)| given) {
        Some((name, _)) => {
            Err(invalid!("parameter `{name}`: it is for step programs, and this is a language model"))
        }
        None => Ok(()),
    }
}

fn parse_object(json: &str) -> Result<Map<String, Value>> {
    let object = match json.len() {
        // Triton's backend reads an empty string as no keys.
        0 => Ok(Map::new()),
        1..=MAX_JSON_BYTES => serde_json::from_str(json).map_err(|error| {
            invalid!(
                "expected a JSON object, got {}, which fails at line {}, column {}",
                quoted(json),
                error.line(),
                error.column()
            )
        }),
        bytes => Err(invalid!("expected at most {MAX_JSON_BYTES} bytes, got {bytes}")),
    };
    object.map_err(|error| error.about("input `sampling_parameters`"))
}

/// Tensors that agree with `INPUTS`.
struct Inputs(BTreeMap<&'static str, Tensor>);

impl Inputs {
    fn check(inputs: Vec<(String, Tensor)>) -> Result<Self> {
        let mut checked = BTreeMap::new();
        for (name, tensor) in inputs {
            let Some(&(name, dtype, size)) = INPUTS.iter().find(|(known, ..)| *known == name) else {
                return Err(Error::Invalid(unknown_name("input", &name, INPUTS.map(|(name, ..)| name))));
            };
            let (got, shape) = (tensor.dtype(), tensor.shape());
            if got != dtype || !matches!(shape, &[length] if size == -1 || length as i64 == size) {
                return Err(invalid!("input `{name}`: expected {dtype} [{size}], got {got} {shape:?}"));
            }
            if checked.insert(name, tensor).is_some() {
                return Err(invalid!("input `{name}`: it is given twice"));
            }
        }
        Ok(Self(checked))
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.0.get(name).map(|tensor| tensor.data() == [1])
    }

    fn text(&self, name: &str) -> Result<Option<&str>> {
        // The one element follows its length.
        let text = self.0.get(name).map(|tensor| str::from_utf8(&tensor.data()[size_of::<u32>()..]));
        text.transpose().map_err(|error| invalid!("input `{name}`: expected UTF-8, got an {error}"))
    }
}
