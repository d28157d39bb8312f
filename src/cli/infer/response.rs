//! What `infer` reads from the server's responses.

use crate::api::{DType, Error, Expression, Number, Tensor, TensorInfo, invalid, quoted};
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::{ModelInferResponse, ModelMetadataResponse};
use crate::wire::status::Status;
use crate::wire::{decode, json, text};

/// One response, as a client reads it.
pub struct Reply {
    pub outputs: Vec<(String, Tensor)>,
    /// The integer parameters: `step`, `seed`, `position` and `members`.
    pub parameters: Vec<(String, i64)>,
}

impl Reply {
    /// The index of its first step.
    pub fn step(&self) -> u64 {
        self.parameter("step").unwrap_or(0) as u64
    }

    pub fn members(&self) -> Option<usize> {
        self.parameter("members").map(|members| members as usize)
    }

    fn parameter(&self, name: &str) -> Option<i64> {
        self.parameters.iter().find(|(known, _)| known == name).map(|&(_, value)| value)
    }
}

/// Whether an output's second axis is that of the `members`.
pub fn has_members(name: &str, tensor: &Tensor, members: Option<usize>) -> bool {
    let last = name.rfind(':').and_then(|at| Expression::parse(&name[at..]).ok());
    members.is_some()
        && tensor.shape().get(1).copied() == members
        && last.is_none_or(|last| last.over_members.is_none())
}

/// The server's own outputs describe the whole request, and have no step axis.
pub fn is_per_request(name: &str, tensor: &Tensor, members: Option<usize>) -> bool {
    // A model may have an output of the second name.
    let is_seeds = tensor.dtype() == DType::I64
        && members.is_some_and(|members| tensor.shape().get(1..) == Some(&[members]));
    name == "steps_run" || name == "member_seeds" && is_seeds
}

/// Each element in the fewest digits that read back exactly.
pub fn texts(tensor: &Tensor) -> Vec<String> {
    let text = |number| match (number, tensor.dtype()) {
        (Number::Int(flag), DType::Bool) => (flag != 0).to_string(),
        (Number::Int(whole), _) => whole.to_string(),
        (Number::Float(value), DType::F64) => format!("{value:?}"),
        (Number::Float(value), _) => format!("{:?}", value as f32),
    };
    tensor.numbers().map(text).collect()
}

/// The server chose an output's name, so that must not be able to choose the folder.
pub fn file_name(name: &str) -> String {
    name.replace('%', "%25").replace('/', "%2F")
}

/// The inputs that a client may send to a step model, with those that it must send first.
pub fn inputs(metadata: &ModelMetadataResponse) -> Result<Vec<TensorInfo>, Status> {
    if metadata.platform == text::PLATFORM {
        return Err(
            invalid!("{} is a language model; use `stepserve generate`", quoted(&metadata.name)).into()
        );
    }
    Ok(json::inputs::listed(metadata))
}

pub fn reply(response: ModelInferResponse) -> Result<Reply, Status> {
    let outputs = response.outputs.into_iter().zip(response.raw_output_contents).map(|(output, data)| {
        Ok((output.name, decode::tensor(&output.datatype, &output.shape, None, Some(data))?))
    });
    let malformed = |error| Status::internal(format!("the server sent a malformed output: {error}"));
    let outputs = outputs.collect::<Result<_, Error>>().map_err(malformed)?;
    let parameters =
        response.parameters.into_iter().filter_map(|(name, value)| match value.parameter_choice? {
            Choice::Int64Param(number) => Some((name, number)),
            _ => None,
        });
    Ok(Reply { outputs, parameters: parameters.collect() })
}
