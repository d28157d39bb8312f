//! The client side, for the command line. It speaks to any server of the protocol.

use tonic::Streaming;

use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::dial::{Access, Channel, dial};
use super::proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use super::proto::inference::infer_parameter::ParameterChoice as Choice;
use super::proto::inference::model_infer_request::InferRequestedOutputTensor;
use super::proto::inference::{
    ModelInferRequest, ModelInferResponse, ModelMetadataRequest, RepositoryIndexRequest,
};
use super::proto::v1::admin_service_client::AdminServiceClient;
use super::proto::v1::generation_service_client::GenerationServiceClient;
use super::proto::v1::{GenerateRequest, GenerateResponse, StatusRequest, StatusResponse};
use super::{Address, decode, encode, health, text};
use crate::api::{DType, Request, SequenceId, Tensor, TensorInfo, invalid, quoted};

pub use tonic::{Code, Status};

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

pub struct Client {
    pub(super) channel: Channel,
}

impl Client {
    pub async fn connect(address: &Address, access: &Access) -> Result<Self, Status> {
        Ok(Self { channel: dial(address, access).await? })
    }

    pub async fn is_healthy(&self, liveness: bool) -> Result<bool, Status> {
        let service = if liveness { health::LIVENESS } else { "" }.to_owned();
        let response = HealthClient::new(self.channel.clone()).check(HealthCheckRequest { service }).await?;
        Ok(response.get_ref().status() == ServingStatus::Serving)
    }

    pub async fn status(&self) -> Result<StatusResponse, Status> {
        Ok(AdminServiceClient::new(self.channel.clone()).status(StatusRequest {}).await?.into_inner())
    }

    pub async fn model_names(&self) -> Result<Vec<String>, Status> {
        let index = self.inference().repository_index(RepositoryIndexRequest::default()).await?.into_inner();
        let mut names: Vec<_> = index.models.into_iter().map(|model| model.name).collect();
        names.dedup();
        Ok(names)
    }

    /// The inputs that a client must send to a step model.
    pub async fn inputs(&self, to: &Destination) -> Result<Vec<TensorInfo>, Status> {
        let request = ModelMetadataRequest { name: to.model.clone(), version: to.version.clone() };
        let metadata = self.inference().model_metadata(request).await?.into_inner();
        if metadata.platform == text::PLATFORM {
            return Err(
                invalid!("{} is a language model; use `stepserve generate`", quoted(&to.model)).into()
            );
        }
        let inputs = metadata.inputs.into_iter().filter_map(|input| {
            let dims = input.shape.get(1..).unwrap_or_default().to_vec();
            Some(TensorInfo { dtype: DType::from_wire_name(&input.datatype)?, name: input.name, dims })
        });
        Ok(inputs.collect())
    }

    pub async fn infer(&self, to: &Destination, request: Request) -> Result<Reply, Status> {
        reply(self.inference().model_infer(message(to, request)).await?.into_inner())
    }

    /// Calls `each` with every response, until it returns false.
    pub async fn stream(
        &self,
        to: &Destination,
        request: Request,
        mut each: impl FnMut(Reply) -> bool,
    ) -> Result<(), Status> {
        let mut call = tonic::Request::new(futures_util::stream::iter([message(to, request)]));
        call.metadata_mut().insert("triton_grpc_error", tonic::metadata::MetadataValue::from_static("true"));
        let mut responses = self.inference().model_stream_infer(call).await?.into_inner();
        while let Some(response) = responses.message().await? {
            if !response.error_message.is_empty() {
                return Err(Status::unknown(response.error_message));
            }
            if !each(reply(response.infer_response.unwrap_or_default())?) {
                break;
            }
        }
        Ok(())
    }

    pub async fn generate(&self, request: GenerateRequest) -> Result<Streaming<GenerateResponse>, Status> {
        Ok(GenerationServiceClient::new(self.channel.clone()).generate(request).await?.into_inner())
    }

    pub(super) fn inference(&self) -> GrpcInferenceServiceClient<Channel> {
        GrpcInferenceServiceClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }
}

fn message(to: &Destination, request: Request) -> ModelInferRequest {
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

impl From<SequenceId> for Choice {
    fn from(id: SequenceId) -> Self {
        match id {
            SequenceId::Number(number) => Self::Int64Param(number as i64),
            SequenceId::Text(text) => Self::StringParam(text),
        }
    }
}

fn reply(response: ModelInferResponse) -> Result<Reply, Status> {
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
