//! What a replay talks to: a server of the protocol, or this process's own services with no wire between.

use std::future::ready;
use std::sync::Arc;
use std::task::{self, Poll};

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Request, Response, Status};

use super::admin::Admin;
use super::call::Call;
use super::client::Client;
use super::proto::inference::*;
use super::proto::v1::admin_service_server::AdminService;
use super::proto::v1::generation_service_server::GenerationService;
use super::proto::v1::{GenerateRequest, StatusRequest, StatusResponse};
use super::receive::Received;
use super::tap::Tap;
use super::text::Generator;
use super::trace::Trace;
use super::{AnyRequest, AnyResponse, Options, describe, encode};
use crate::api::Delivery;
use crate::registry::Registry;

/// One request's responses, which end at the first error. Dropping them cancels it.
pub type Answer<'a> = BoxStream<'a, Result<AnyResponse, Status>>;

pub enum Responder {
    Remote(Box<Client>),
    Local(Arc<Registry>, Options),
}

impl Responder {
    pub fn send(&self, request: AnyRequest, delivery: Delivery) -> Answer<'_> {
        match (self, request, delivery) {
            (Self::Local(registry, _), AnyRequest::Infer(request), _) => {
                stream::once(call(registry, request, delivery)).try_flatten().boxed()
            }
            (Self::Remote(client), AnyRequest::Infer(request), Delivery::Unary) => {
                let response = async move { client.inference().model_infer(request).await };
                stream::once(response).map_ok(|response| AnyResponse::Infer(response.into_inner())).boxed()
            }
            (Self::Remote(client), AnyRequest::Infer(request), Delivery::Stream) => {
                stream::once(on_own_stream(client, request)).try_flatten().boxed()
            }
            (_, AnyRequest::Generate(request), _) => {
                stream::once(self.generate(request)).try_flatten().boxed()
            }
        }
    }

    async fn generate(&self, request: GenerateRequest) -> Result<Answer<'static>, Status> {
        let responses = match self {
            Self::Remote(client) => client.generate(request).await?.boxed(),
            Self::Local(registry, _) => {
                let generator = Generator { registry: registry.clone(), recorder: None };
                generator.generate(Request::new(request)).await?.into_inner()
            }
        };
        Ok(responses.map_ok(AnyResponse::Generate).boxed())
    }

    /// Whether a failure means that the server has gone or is going, and says nothing of the request.
    pub async fn is_gone(&self, failure: &Status) -> bool {
        let is_leaving = ["the server is draining", "the server is shutting down"]
            .map(|words| failure.message().contains(words));
        if matches!(failure.code(), Code::Unavailable | Code::Aborted) && is_leaving.contains(&true) {
            return true;
        }
        // Only a status that the transport made has a source.
        let is_ours = |status: &Status| std::error::Error::source(status).is_some();
        let Self::Remote(client) = self else { return false };
        is_ours(failure)
            && client.inference().server_live(ServerLiveRequest {}).await.is_err_and(|again| is_ours(&again))
    }

    pub async fn is_stepserve(&self) -> bool {
        let Self::Remote(client) = self else { return true };
        let metadata = client.inference().server_metadata(ServerMetadataRequest {}).await;
        metadata.is_ok_and(|metadata| metadata.get_ref().name == env!("CARGO_PKG_NAME"))
    }

    /// Those that are ready.
    pub async fn models(&self) -> Result<Vec<ModelMetadataResponse>, Status> {
        match self {
            Self::Local(registry, _) => {
                registry.models().map(|model| Ok(describe::metadata(&model, model.version("")?))).collect()
            }
            Self::Remote(client) => {
                let mut models = Vec::new();
                for name in client.model_names().await? {
                    let request = ModelMetadataRequest { name, version: String::new() };
                    models.extend(client.inference().model_metadata(request).await.map(Response::into_inner));
                }
                Ok(models)
            }
        }
    }

    pub async fn status(&self) -> Result<StatusResponse, Status> {
        match self {
            Self::Remote(client) => client.status().await,
            Self::Local(registry, options) => {
                let admin = Admin::new(registry.clone(), options);
                admin.status(Request::new(StatusRequest {})).await.map(Response::into_inner)
            }
        }
    }
}

async fn call(
    registry: &Arc<Registry>,
    message: ModelInferRequest,
    delivery: Delivery,
) -> Result<Answer<'static>, Status> {
    let trace = Trace::of(&MetadataMap::new());
    // A replay answers no probes, so it checks requests of any size where they are.
    let received = Received { message, size: 0, memory: registry.intake.host().empty(), lease: None };
    let mut open = Some(Call::start(registry, received, delivery, &trace, &Tap::default()).await?);
    let responses = stream::poll_fn(move |context| {
        let Some(call) = &mut open else { return Poll::Ready(None) };
        let event = task::ready!(call.poll_event(context));
        let goes_on = event.as_ref().is_ok_and(|message| !message.last);
        let response = call.respond(event);
        open.take_if(|_| !goes_on);
        Poll::Ready(Some(response.map(AnyResponse::Infer).map_err(Status::from)))
    });
    Ok(responses.boxed())
}

/// A stream is all that the protocol can cancel, and only its end can carry a status code.
async fn on_own_stream(client: &Client, request: ModelInferRequest) -> Result<Answer<'static>, Status> {
    let mut call = Request::new(stream::iter([request]));
    call.metadata_mut().insert("triton_grpc_error", MetadataValue::from_static("true"));
    let mut is_first = true;
    let read = move |message: ModelStreamInferResponse| {
        if !message.error_message.is_empty() {
            return ready(Err(Status::unknown(message.error_message)));
        }
        let mut response = message.infer_response.unwrap_or_default();
        response.parameters.remove(encode::FINAL_FLAG);
        // Triton closes a request with a message that holds nothing but that flag.
        let says_something = std::mem::take(&mut is_first) || !response.outputs.is_empty();
        ready(Ok(says_something.then_some(AnyResponse::Infer(response))))
    };
    Ok(client.inference().model_stream_infer(call).await?.into_inner().try_filter_map(read).boxed())
}
