//! What `infer` reads from the server's responses.

use crate::api::{DType, Error, Tensor, TensorInfo, invalid, quoted};
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::{ModelInferResponse, ModelMetadataResponse};
use crate::wire::status::Status;
use crate::wire::{decode, text};

/// One response, as a client reads it.
pub struct Reply {
    pub outputs: Vec<(String, Tensor)>,
    /// The integer parameters: `step`, `seed` and `position`.
    pub parameters: Vec<(String, i64)>,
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
