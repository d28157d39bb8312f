//! What the command-line tools and `replay` call a server with. It speaks to any server of the protocol.

mod connect;

use std::future::ready;

use connect::Channel;
pub use connect::{Access, ClientTls, is_not_listening};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::metadata::MetadataValue;
use tonic::{Request, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::net::Address;
use crate::wire::describe::LIVENESS;
use crate::wire::encode::FINAL_FLAG;
use crate::wire::proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use crate::wire::proto::inference::*;
use crate::wire::proto::v1::admin_service_client::AdminServiceClient;
use crate::wire::proto::v1::generation_service_client::GenerationServiceClient;
use crate::wire::proto::v1::*;

pub struct Client {
    channel: Channel,
}

impl Client {
    pub async fn connect(address: &Address, access: &Access) -> Result<Self, Status> {
        Ok(Self { channel: connect::connect(address, access).await? })
    }

    pub async fn is_healthy(&self, liveness: bool) -> Result<bool, Status> {
        let service = if liveness { LIVENESS } else { "" }.to_owned();
        let response = HealthClient::new(self.channel.clone()).check(HealthCheckRequest { service }).await?;
        Ok(response.get_ref().status() == ServingStatus::Serving)
    }

    pub async fn status(&self) -> Result<StatusResponse, Status> {
        Ok(AdminServiceClient::new(self.channel.clone()).status(StatusRequest {}).await?.into_inner())
    }

    /// Whether a stepserve is still starting, and has yet to load `model`, or all its models.
    pub async fn is_loading(&self, model: Option<&str>) -> Result<bool, Status> {
        let status = self.status().await?;
        Ok(status.state == "loading"
            && !status.models.iter().any(|loaded| Some(loaded.name.as_str()) == model))
    }

    pub async fn trim(&self) -> Result<TrimResponse, Status> {
        Ok(AdminServiceClient::new(self.channel.clone()).trim(TrimRequest {}).await?.into_inner())
    }

    pub async fn model_names(&self) -> Result<Vec<String>, Status> {
        let index = self.inference().repository_index(RepositoryIndexRequest::default()).await?.into_inner();
        let mut names: Vec<_> = index.models.into_iter().map(|model| model.name).collect();
        names.dedup();
        Ok(names)
    }

    pub async fn metadata(&self, name: &str, version: &str) -> Result<ModelMetadataResponse, Status> {
        let request = ModelMetadataRequest { name: name.into(), version: version.into() };
        Ok(self.inference().model_metadata(request).await?.into_inner())
    }

    pub async fn server_name(&self) -> Result<String, Status> {
        Ok(self.inference().server_metadata(ServerMetadataRequest {}).await?.into_inner().name)
    }

    /// Whether the connection was the cause of a failure, and still is.
    pub async fn is_unreachable(&self, failure: &Status) -> bool {
        // Only a status that the transport made has a source.
        let is_local = |status: &Status| std::error::Error::source(status).is_some();
        is_local(failure)
            && self.inference().server_live(ServerLiveRequest {}).await.is_err_and(|again| is_local(&again))
    }

    pub async fn infer(&self, request: ModelInferRequest) -> Result<ModelInferResponse, Status> {
        Ok(self.inference().model_infer(request).await?.into_inner())
    }

    /// The request gets a stream of its own, since a stream is all that the protocol can cancel, and only its end
    /// can carry a status code.
    pub async fn infer_streamed(
        &self,
        request: ModelInferRequest,
    ) -> Result<BoxStream<'static, Result<ModelInferResponse, Status>>, Status> {
        let mut call = Request::new(stream::iter([request]));
        call.metadata_mut().insert("triton_grpc_error", MetadataValue::from_static("true"));
        let mut is_first = true;
        let read = move |message: ModelStreamInferResponse| {
            if !message.error_message.is_empty() {
                return ready(Err(Status::unknown(message.error_message)));
            }
            let mut response = message.infer_response.unwrap_or_default();
            response.parameters.remove(FINAL_FLAG);
            // Triton closes a request with a message that holds nothing but that flag.
            let says_something = std::mem::take(&mut is_first) || !response.outputs.is_empty();
            ready(Ok(says_something.then_some(response)))
        };
        Ok(self.inference().model_stream_infer(call).await?.into_inner().try_filter_map(read).boxed())
    }

    pub async fn generate(&self, request: GenerateRequest) -> Result<Streaming<GenerateResponse>, Status> {
        Ok(GenerationServiceClient::new(self.channel.clone()).generate(request).await?.into_inner())
    }

    fn inference(&self) -> GrpcInferenceServiceClient<Channel> {
        GrpcInferenceServiceClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }
}
