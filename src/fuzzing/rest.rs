//! A REST body, from its bytes to what a worker would be given. The first byte chooses the route. A zero byte ends the
//! JSON, in place of the header that gives its length.

use bytes::Bytes;
use fastrand::Rng;
use serde_json::{Value, json};

use super::{Target, assert_one_line, edgy, parse_json, pick, request};
use crate::api::{Delivery, Result, invalid};
use crate::wire::json::measure::Parsed;
use crate::wire::json::pieces::JsonPieces;
use crate::wire::json::{body, regions, response};
use crate::wire::proto::inference::model_infer_response::InferOutputTensor;
use crate::wire::proto::inference::{ModelInferRequest, ModelInferResponse};

pub const REST: Target = Target { check, sample };

fn check(input: &[u8]) -> Result<()> {
    let (route, rest) = input.split_first().ok_or_else(|| invalid!("it chooses no route"))?;
    let (json, binary) = rest.split_at(rest.iter().position(|&byte| byte == 0).unwrap_or(rest.len()));
    let checked = match route % 8 {
        0 => parse_json(json, Parsed::Tree, || regions::registration("a".into(), json)).map(drop),
        route => {
            let delivery = if route % 2 == 0 { Delivery::Unary } else { Delivery::Stream };
            check_infer(json, binary.get(1..).unwrap_or_default(), delivery)
        }
    };
    checked.inspect_err(assert_one_line)
}

fn check_infer(json: &[u8], binary: &[u8], delivery: Delivery) -> Result<()> {
    let whole = Bytes::from([json, binary].concat());
    let (message, binary_outputs) = parse_json(json, Parsed::Tensors, || body::read(whole, json.len()))?;
    // Its inputs stand in for a model's outputs.
    if let Some(response) = echo(&message) {
        let (pieces, tensors) = JsonPieces::new(response.clone(), &binary_outputs);
        let written: Value = serde_json::from_slice(&pieces.collect::<Vec<_>>().concat()).unwrap();
        let outputs = written["outputs"].as_array().unwrap();
        let sizes = outputs.iter().filter_map(|output| output["parameters"]["binary_data_size"].as_u64());
        assert!(sizes.eq(tensors.iter().map(|tensor| tensor.len() as u64)));
        assert_eq!(outputs.len(), response.outputs.len());
        for output in outputs.iter().filter(|output| output["data"].is_array()) {
            let sizes = output["shape"].as_array().unwrap().iter().map(|size| size.as_u64().unwrap());
            assert_eq!(output["data"].as_array().unwrap().len() as u64, sizes.product::<u64>());
        }
    }
    request::check_steps(message, delivery)
}

fn echo(request: &ModelInferRequest) -> Option<ModelInferResponse> {
    let mut response = ModelInferResponse { id: request.id.clone(), ..Default::default() };
    for ((name, tensor), input) in request.tensors().ok()?.into_iter().zip(&request.inputs) {
        let (datatype, shape) = (input.datatype.clone(), input.shape.clone());
        response.outputs.push(InferOutputTensor { name, datatype, shape, ..Default::default() });
        response.raw_output_contents.push(tensor.into_data());
    }
    Some(response)
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let (route, mut binary) = (rng.u8(..8), Vec::new());
    let body = match route {
        0 => json!({"key": "/frames", "offset": edgy(rng), "byte_size": edgy(rng)}),
        _ => infer_body(rng, &mut binary),
    };
    [vec![route], body.to_string().into(), vec![0], binary].concat()
}

/// A response's inputs and parameters are written as a request's are.
fn infer_body(rng: &mut Rng, binary: &mut Vec<u8>) -> Value {
    let request = request::steps(rng);
    let mut response = echo(&request).unwrap_or_default();
    response.parameters = request.parameters;
    let mut written = response::write(&response).unwrap();
    let mut inputs = written["outputs"].take();
    for (input, data) in inputs.as_array_mut().unwrap().iter_mut().zip(&response.raw_output_contents) {
        let size = data.len();
        let parameters = match rng.u8(..4) {
            0 => json!({"shared_memory_region": "a", "shared_memory_byte_size": size}),
            1 => {
                binary.extend_from_slice(data);
                json!({"binary_data_size": size})
            }
            _ => continue,
        };
        (input["data"], input["parameters"]) = (Value::Null, parameters);
    }
    let parameters = pick(rng, &[json!({"binary_data": true}), json!({"classification": 2}), json!({})]);
    let outputs = request.outputs.iter().map(|output| json!({"name": output.name, "parameters": parameters}));
    written["parameters"]["binary_data_output"] = rng.bool().into();
    json!({"id": "é", "inputs": inputs, "outputs": outputs.collect::<Value>(), "parameters": written["parameters"]})
}
