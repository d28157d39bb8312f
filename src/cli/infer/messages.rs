//! The request that `infer` sends, and what it reads from the server's responses.

use crate::api::{DType, Request, SequenceId, Tensor, TensorInfo, invalid, quoted};
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::model_infer_request::InferRequestedOutputTensor;
use crate::wire::proto::inference::{ModelInferRequest, ModelInferResponse, ModelMetadataResponse};
use crate::wire::status::Status;
use crate::wire::{decode, encode, text};

/// One response, as a client reads it.
pub struct Reply {
    pub outputs: Vec<(String, Tensor)>,
    /// The integer parameters: `step`, `seed` and `position`.
    pub parameters: Vec<(String, i64)>,
}

/// Which model a request is for.
pub struct Destination {
    pub model: String,
    /// Empty for the newest.
    pub version: String,
    pub sequence: Option<SequenceId>,
}

/// The inputs that a client must send to a step model.
pub fn inputs(metadata: ModelMetadataResponse) -> Result<Vec<TensorInfo>, Status> {
    if metadata.platform == text::PLATFORM {
        return Err(
            invalid!("{} is a language model; use `stepserve generate`", quoted(&metadata.name)).into()
        );
    }
    let inputs = metadata.inputs.into_iter().filter_map(|input| {
        let dims = input.shape.get(1..).unwrap_or_default().to_vec();
        Some(TensorInfo { dtype: DType::from_wire_name(&input.datatype)?, name: input.name, dims })
    });
    Ok(inputs.collect())
}

pub fn request(to: &Destination, request: Request) -> ModelInferRequest {
    let Request { inputs, outputs, priority, timeout, options, .. } = request;
    let integers = [
        ("steps", options.steps),
        ("chunk", options.chunk.map(u64::from)),
        ("every", options.every.map(u64::from)),
        ("position", options.position),
        ("expect_position", options.expect_position),
        ("seed", options.seed),
        ("priority", priority.map(u64::from)),
        ("timeout", timeout.map(|timeout| timeout.as_micros() as u64)),
    ];
    let integers =
        integers.into_iter().filter_map(|(name, value)| Some((name, Choice::Int64Param(value? as i64))));
    let flags = [
        ("sequence_start", options.sequence_start),
        ("sequence_end", options.sequence_end),
        ("return_state", options.return_state),
    ];
    let flags = flags.into_iter().filter(|&(_, set)| set).map(|(name, _)| (name, Choice::BoolParam(true)));
    let sequence = to.sequence.clone().map(|id| ("sequence_id", id.into()));
    let mut message = ModelInferRequest {
        model_name: to.model.clone(),
        model_version: to.version.clone(),
        id: String::new(),
        parameters: integers
            .chain(flags)
            .chain(sequence)
            .map(|(name, choice)| encode::parameter(name, choice))
            .collect(),
        outputs: outputs
            .into_iter()
            .map(|name| InferRequestedOutputTensor { name, ..Default::default() })
            .collect(),
        ..Default::default()
    };
    message.set_tensors(inputs);
    message
}

pub fn reply(response: ModelInferResponse) -> Result<Reply, Status> {
    let outputs = response.outputs.into_iter().zip(response.raw_output_contents).map(|(output, data)| {
        let tensor = decode::layout(&output.datatype, &output.shape)
            .and_then(|(dtype, shape)| Tensor::new(dtype, shape, data));
        Ok((
            output.name,
            tensor
                .map_err(|error| Status::internal(format!("the server sent a malformed output: {error}")))?,
        ))
    });
    let parameters =
        response.parameters.into_iter().filter_map(|(name, value)| match value.parameter_choice? {
            Choice::Int64Param(number) => Some((name, number)),
            _ => None,
        });
    Ok(Reply { outputs: outputs.collect::<Result<_, Status>>()?, parameters: parameters.collect() })
}
