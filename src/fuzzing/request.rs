//! A request, from its bytes on the wire to what a worker would be given. The first byte chooses the call.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use fastrand::Rng;
use prost::Message;
use serde_json::json;

use super::{
    Target, assert_one_line, assert_whole, edgy, manifest, pick, sampling, tool_calls, zeros_and_ones,
};
use crate::api::{DType, Delivery, Result, Tensor, invalid};
use crate::kernels::WeightType;
use crate::llm::model::testing::{CONTEXT_TOKENS, VOCAB_SIZE, config, folder};
use crate::llm::{BackendChoice, LanguageModel, Prompt, TextRequest, TextSettings, VersionLoader};
use crate::program::Manifest;
use crate::program::plan::Plan;
use crate::telemetry::Metrics;
use crate::text::testing::byte_level_json;
use crate::torch::Device;
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::model_infer_request::InferRequestedOutputTensor;
use crate::wire::proto::inference::{InferTensorContents, ModelInferRequest};
use crate::wire::proto::v1::constraint::Kind;
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{Chat, ChatMessage, Constraint, GenerateRequest, Sampling, TokenIds, Tools};
use crate::wire::protobuf::{self, RequestType};
use crate::wire::shared_memory::{self, Location};
use crate::wire::{AnyRequest, decode, encode, text};

pub const REQUEST: Target = Target { check, sample };

const MAX_MESSAGE_BYTES: usize = 64 << 10;

static STEP_MODEL: LazyLock<Manifest> = LazyLock::new(|| manifest::read(manifest::ROLLOUT).unwrap());

pub static LANGUAGE_MODEL: LazyLock<Arc<LanguageModel>> = LazyLock::new(|| {
    let folder = folder(&config("gpt2", json!({})), WeightType::F32, 1);
    std::fs::write(folder.path().join("tokenizer.json"), byte_level_json().to_string()).unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].n }}{{ tools | tojson }}")
        .unwrap();
    let settings = TextSettings {
        backend: BackendChoice::Auto,
        quantization: None,
        step_tokens: Some(2),
        kv_tokens: CONTEXT_TOKENS.try_into().ok(),
        speculate: true,
        cuda_graphs: false,
        stall_timeout: Duration::from_secs(1),
        max_message_bytes: MAX_MESSAGE_BYTES,
    };
    let device = Device::PLAIN_CPU;
    VersionLoader::default()
        .load(("tiny", 1), folder.path(), (device, settings), 1, &Metrics::default(), || ())
        .unwrap()
        .0
});

fn check(input: &[u8]) -> Result<()> {
    let (call, bytes) = input.split_first().ok_or_else(|| invalid!("it chooses no call"))?;
    let request_type = if call % 4 == 3 { RequestType::Generate } else { RequestType::Infer };
    // gRPC prescribes INTERNAL for bytes that are not protobuf, but here that is a refusal like any other.
    let received = protobuf::decoding_bytes(Some(request_type), bytes)
        .and_then(|_| protobuf::decode(request_type, bytes.to_vec().into()))
        .map_err(|error| invalid!("{error}"));
    let checked = received.and_then(|message| match (message, call % 4) {
        (AnyRequest::Infer(message), 0) => check_steps(message, Delivery::Unary),
        (AnyRequest::Infer(message), 1) => check_steps(message, Delivery::Stream),
        (AnyRequest::Infer(message), _) => {
            check_text(text::inputs::request(&LANGUAGE_MODEL, message, Delivery::Stream).1?.0)
        }
        (AnyRequest::Generate(message), _) => check_text(text::generate::request(&LANGUAGE_MODEL, message)?),
    });
    checked.inspect_err(assert_one_line)
}

pub fn check_steps(mut message: ModelInferRequest, delivery: Delivery) -> Result<()> {
    inline_regions(&mut message)?;
    let (_, decoded) = decode::request(message, delivery);
    let request = decoded.request?;
    request.inputs.iter().for_each(|(_, tensor)| assert_whole(tensor));
    let mut resent = ModelInferRequest::default();
    resent.set_tensors(request.inputs.clone());
    assert_eq!(resent.tensors().as_ref(), Ok(&request.inputs));

    let plan = Plan::new(&STEP_MODEL, MAX_MESSAGE_BYTES, &request, decoded.sequence.is_some(), None)?;
    assert!(plan.steps <= STEP_MODEL.max_steps && plan.extent.check().is_ok());
    assert!(plan.held_bytes >= request.inputs.iter().map(|(_, tensor)| tensor.data().len()).sum());
    let start =
        STEP_MODEL.start.iter().flat_map(|start| &start.inputs).zip(plan.start_given.iter().flatten());
    for (input, given) in STEP_MODEL.step.inputs.iter().zip(&plan.given).chain(start) {
        let Some(given) = given else {
            assert!(!(plan.starts && input.lacks_default()), "`{}` is missing", input.signature.name);
            continue;
        };
        // The furthest that a step will read.
        let row = given.row(plan.extent.count() - 1, plan.steps.saturating_sub(1));
        assert!(input.fill.is_none() && input.signature.accepts(given.shape()));
        assert_eq!(
            (row.len(), input.first_out_of_range(row)),
            (input.signature.bytes_of(given.shape()), None)
        );
    }
    Ok(())
}

/// Every region is one of zeros, as long as a message.
fn inline_regions(message: &mut ModelInferRequest) -> Result<()> {
    let (mut shared, mut left) = (Vec::new(), MAX_MESSAGE_BYTES as u64);
    for input in &message.inputs {
        let Some(Location { bytes, .. }) = Location::of(&input.parameters)? else { continue };
        left = left.checked_sub(bytes).ok_or_else(|| invalid!("its regions are too large"))?;
        shared.push(vec![0; bytes as usize].into());
    }
    shared_memory::inline(message, shared)?;
    assert!(!shared_memory::is_used(message));
    Ok(())
}

pub fn check_text(request: TextRequest) -> Result<()> {
    LANGUAGE_MODEL.check_and_size(&request)?;
    // The tokenizer is not ours, and would take nearly all the time.
    if matches!(request.prompt, Prompt::Tokens(_)) {
        let new_tokens = if request.open_ended { 1 } else { request.sampling.max_tokens };
        let biased = Vec::from_iter(request.sampling.logit_bias.keys().copied());
        let prompt = LANGUAGE_MODEL.prepare(request, Instant::now())?.prompt;
        assert!(!prompt.is_empty() && new_tokens > 0 && prompt.len() + new_tokens <= CONTEXT_TOKENS);
        assert!(prompt.iter().chain(&biased).all(|&token| (token as usize) < VOCAB_SIZE));
    }
    Ok(())
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let call = rng.u8(..4);
    let message = match call {
        0 | 1 => move_to_regions(steps(rng), rng).encode_to_vec(),
        2 => text_tensors(rng).encode_to_vec(),
        _ => generate(rng).encode_to_vec(),
    };
    [vec![call], message].concat()
}

pub fn steps(rng: &mut Rng) -> ModelInferRequest {
    let (mut request, steps) = (ModelInferRequest::default(), edgy(rng));
    request.set("steps", Choice::Uint64Param(steps));
    let in_sequence = rng.bool();
    if in_sequence {
        request.set("sequence_id", pick(rng, &[Choice::Int64Param(1), Choice::StringParam("a".into())]));
        request.set("sequence_start", Choice::BoolParam(rng.bool()));
        request.set("sequence_end", Choice::BoolParam(rng.u8(..4) == 0));
    }
    let option =
        pick(rng, &["chunk", "every", "position", "seed", "members", "from_sequence", "priority", "timeout"]);
    request.set(option, Choice::StringParam(edgy(rng).to_string()));
    request.set("return_state", Choice::BoolParam(rng.bool()));
    let name =
        pick(rng, &["value", "memory", "steps_run", "value:sum_steps", "memory[:1]", "value:q0.5"]).into();
    request.outputs.extend(rng.bool().then(|| InferRequestedOutputTensor { name, ..Default::default() }));

    let (rows, length) = (rng.usize(1..4), rng.usize(1..5));
    let inputs = [
        ("history", DType::F32, vec![rows, length]),
        ("prompt", DType::I32, vec![rows, length]),
        ("memory", DType::F32, vec![rows, rng.usize(..3), 2]),
        ("action", DType::I64, [rows, steps.min(4) as usize][..rng.usize(1..=2)].into()),
    ];
    let given = inputs.into_iter().take(rng.usize(1..=4));
    request.set_tensors(
        given.map(|(name, dtype, shape)| (name.into(), zeros_and_ones(rng, dtype, &shape))).collect(),
    );
    if rng.u8(..8) == 0 {
        request.inputs[0].shape = (0..3).map(|_| edgy(rng) as i64).collect();
        request.raw_input_contents[0].clear();
    } else if rng.bool() {
        move_to_typed_fields(&mut request);
    }
    request
}

fn move_to_regions(mut request: ModelInferRequest, rng: &mut Rng) -> ModelInferRequest {
    let mut inputs = request.inputs.iter_mut();
    request.raw_input_contents.retain(|data| {
        let (input, stays) = (inputs.next().unwrap(), rng.u8(..4) > 0);
        let region = encode::parameter("shared_memory_region", Choice::StringParam("a".into()));
        let size = encode::parameter("shared_memory_byte_size", Choice::Int64Param(data.len() as i64));
        input.parameters.extend([region, size].into_iter().filter(|_| !stays));
        stays
    });
    request
}

fn move_to_typed_fields(request: &mut ModelInferRequest) {
    let tensors = request.tensors().unwrap();
    for (input, (_, tensor)) in request.inputs.iter_mut().zip(tensors) {
        let numbers = tensor.numbers().map(|number| number.to_f64());
        let contents = input.contents.insert(InferTensorContents::default());
        match tensor.dtype() {
            DType::F32 => contents.fp32_contents.extend(numbers.map(|number| number as f32)),
            DType::I32 => contents.int_contents.extend(numbers.map(|number| number as i32)),
            _ => contents.int64_contents.extend(numbers.map(|number| number as i64)),
        }
    }
    request.raw_input_contents.clear();
}

fn text_tensors(rng: &mut Rng) -> ModelInferRequest {
    let string = |text: &[u8]| Tensor::from_strings([1][..].into(), [text]).unwrap();
    let prompts =
        [("text_input", string("Café".as_bytes())), ("input_ids", zeros_and_ones(rng, DType::I32, &[3]))];
    let inputs = [
        pick(rng, &prompts),
        (pick(rng, &["stream", "return_logprobs"]), zeros_and_ones(rng, DType::Bool, &[1])),
        ("sampling_parameters", string(&sampling::sample(rng))),
    ];
    let mut request = ModelInferRequest::default();
    request.set("max_tokens", Choice::Uint64Param(edgy(rng)));
    request.set("temperature", Choice::DoubleParam(rng.f64()));
    let given = inputs.into_iter().take(rng.usize(1..=3));
    request.set_tensors(given.map(|(name, tensor)| (name.into(), tensor)).collect());
    request
}

pub fn generate(rng: &mut Rng) -> GenerateRequest {
    let ids = (0..rng.u8(..4)).map(|_| edgy(rng) as u32).collect();
    let sampling = Sampling {
        max_tokens: rng.bool().then(|| edgy(rng) as u32),
        min_tokens: edgy(rng) as u32,
        temperature: Some(rng.f32()),
        logprobs: rng.bool().then(|| edgy(rng) as u32),
        stop: vec!["\n".into()],
        n: edgy(rng) as u32,
        logit_bias: (0..rng.u8(..3)).map(|_| (edgy(rng) as u32, pick(rng, &[-100.0, 0.5, 1e3]))).collect(),
        prompt_logprobs: rng.bool().then(|| edgy(rng) as u32),
        ..Default::default()
    };
    let extra_json = r#"{"content": null, "n": [1.5, -2]}"#.into();
    let messages = vec![ChatMessage { role: "user".into(), content: "a".into(), extra_json }];
    let chat = Input::Chat(Chat {
        messages,
        template_kwargs_json: r#"{"tools": [{"a": true}]}"#.into(),
        tools: rng.bool().then(|| Tools {
            definitions_json: tool_calls::definitions().to_string(),
            choice: rng.i32(0..3),
            name: pick(rng, &["", "", "f"]).into(),
            single_call: rng.bool(),
        }),
    });
    let kinds = [
        Kind::JsonSchema(json!({"type": "array", "items": {"$ref": "#"}}).to_string()),
        Kind::Regex("[a-c]+".into()),
        Kind::Lark(r#"start: "a" | "b""#.into()),
    ];
    GenerateRequest {
        constraint: rng.bool().then(|| Constraint { kind: Some(pick(rng, &kinds)) }),
        input: Some(pick(rng, &[Input::TokenIds(TokenIds { ids }), Input::Prompt("Café".into()), chat])),
        sampling: Some(sampling),
        queue_timeout_microseconds: edgy(rng),
        ..Default::default()
    }
}
