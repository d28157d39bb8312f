//! Sends each call to what answers it.
//!
//! Requests for a model are read and answered by `receive` and `send`, which keep tensors out of tonic's buffers.
//! tonic answers every other call.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::request::Parts;
use axum::http::{Request, Response};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceExt;

use super::deadline;
use super::health::Health;
use super::receive::Reader;
use super::send::Writer;
use crate::api::{Delivery, quoted};
use crate::net::{Caller, Frontend, Handler, headers};
use crate::service::{Call, ClientConnection, OrderedCalls, Origin, Service};
use crate::wire::proto::DESCRIPTORS;
use crate::wire::proto::inference::grpc_inference_service_server::GrpcInferenceServiceServer;
use crate::wire::proto::v1::admin_service_server::AdminServiceServer;
use crate::wire::protobuf::RequestType;
use crate::wire::status;

/// What HTTP/2 and this server keep for a stream of requests.
const STREAM_BYTES: usize = 16 << 10;
/// For services whose requests hold a name at most. Anyone may ask for health, and a watch keeps its name.
const MAX_SMALL_REQUEST_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// `grpc.health.v1`.
    Health,
    /// The inference protocol's own health calls.
    Probe,
    Infer,
    StreamInfer,
    Generate,
    /// The protocol's other calls, whose requests may be large.
    Repository,
    /// Administration, reflection, and whatever is unknown.
    Other,
}

impl Method {
    fn of(path: &str) -> Self {
        match path.rsplit_once('/').unwrap_or_default() {
            ("/grpc.health.v1.Health", _) => Self::Health,
            ("/inference.GRPCInferenceService", name) => match name {
                "ServerLive" | "ServerReady" => Self::Probe,
                "ModelInfer" => Self::Infer,
                "ModelStreamInfer" => Self::StreamInfer,
                _ => Self::Repository,
            },
            ("/stepserve.v1.GenerationService", "Generate") => Self::Generate,
            _ => Self::Other,
        }
    }
}

pub struct Router {
    service: Arc<Service>,
    frontend: Arc<Frontend>,
    tonic_routes: Routes,
}

impl Handler for Router {
    type Body = Body;

    async fn answer(&self, call: Request<Incoming>, caller: Caller) -> Response<Body> {
        let (head, body) = call.into_parts();
        let deadline = headers::text(&head.headers, "grpc-timeout").and_then(deadline::after);
        let answer = self.route(head, body, caller, deadline);
        let outcome = match deadline {
            Some(deadline) => {
                timeout_at(deadline, answer).await.unwrap_or_else(|_| Err(deadline::exceeded()))
            }
            None => answer.await,
        };
        outcome.unwrap_or_else(Status::into_http)
    }
}

impl Router {
    pub fn new(service: Arc<Service>, frontend: Arc<Frontend>) -> Self {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let (compiled, small) = ("the descriptors were compiled with the server", MAX_SMALL_REQUEST_BYTES);
        let inference = GrpcInferenceServiceServer::from_arc(service.clone());
        let tonic_routes =
            Routes::new(inference.max_decoding_message_size(frontend.messages.max_message_bytes))
                .add_service(AdminServiceServer::from_arc(service.clone()).max_decoding_message_size(small))
                .add_service(HealthServer::new(Health(service.clone())).max_decoding_message_size(small))
                .add_service(reflection().build_v1().expect(compiled).max_decoding_message_size(small))
                .add_service(reflection().build_v1alpha().expect(compiled).max_decoding_message_size(small))
                .prepare();
        Self { service, frontend, tonic_routes }
    }

    async fn route(
        &self,
        mut head: Parts,
        body: Incoming,
        caller: Caller,
        deadline: Option<Instant>,
    ) -> Result<Response<Body>, Status> {
        let (method, body) = (Method::of(head.uri.path()), Body::new(body));
        let (messages, headers, client) = (&self.frontend.messages, &head.headers, &caller.client);
        // A request that has been read is the service's to log.
        let log_refusal = |status: &Status| {
            if matches!(method, Method::Infer | Method::StreamInfer | Method::Generate) {
                log_unread(&self.service, client, status);
            }
        };
        match method {
            Method::Health => return self.pass_to_tonic(head, body).await,
            // Their requests are empty, but tonic would read a stranger's up to `--max-message`.
            Method::Probe => return self.pass_to_tonic(head, framed(Bytes::new())).await,
            _ => self.frontend.authorize(&caller, headers).map_err(Status::from).inspect_err(log_refusal)?,
        }
        if method == Method::Other {
            return self.pass_to_tonic(head, body).await;
        }

        let reader = caller.slot.reserve_buffers(messages.host()).map_err(Status::from);
        let reader = reader.and_then(|()| Reader::new(headers, body, messages.clone(), caller.slot.clone()));
        let (reader, writer) = (reader.inspect_err(log_refusal)?, Writer::new(messages.clone(), caller.slot));
        let origin = |delivery| Origin {
            client: Some(client.clone()),
            deadline: deadline.map(Instant::into_std),
            ..Origin::new(delivery, headers::parent_span(headers))
        };
        match method {
            Method::Infer => {
                let received = reader.request(RequestType::Infer).await.inspect_err(log_refusal)?;
                let call = Call::start(&self.service, received, &origin(Delivery::Unary)).await?;
                writer.unary(call.responses().next().await.expect("a call ends with a response or an error")?)
            }
            Method::Generate => {
                let received = reader.request(RequestType::Generate).await.inspect_err(log_refusal)?;
                let mut call = Call::start(&self.service, received, &origin(Delivery::Stream)).await?;
                // A client's retry policy applies only to a call that has had no response headers.
                call.queued().await?;
                Ok(writer.stream(deadline::limit(call.responses().err_into(), deadline)))
            }
            Method::StreamInfer => {
                let memory = messages
                    .host()
                    .reserve_lasting(STREAM_BYTES)
                    .map_err(Status::from)
                    .inspect_err(log_refusal)?;
                let fail_fast = headers::text(headers, "triton_grpc_error")
                    .is_some_and(|value| value.eq_ignore_ascii_case("true"));
                let (service, client) = (self.service.clone(), client.clone());
                let requests =
                    reader.requests().inspect_err(move |status| log_unread(&service, &client, status));
                let mut calls = OrderedCalls::new(
                    self.service.clone(),
                    requests.boxed(),
                    origin(Delivery::Stream),
                    fail_fast,
                );
                Box::pin(calls.first_queued()).await?;
                let calls = calls.inspect(move |_| _ = &memory);
                Ok(writer.stream(deadline::limit(calls, deadline)))
            }
            _ => {
                let (message, _memory) = Box::pin(reader.bytes_for_tonic()).await?;
                head.headers.remove("grpc-encoding");
                self.pass_to_tonic(head, framed(message)).await
            }
        }
    }

    async fn pass_to_tonic(&self, head: Parts, body: Body) -> Result<Response<Body>, Status> {
        let uri = head.uri.clone();
        let Ok(response) = self.tonic_routes.clone().oneshot(Request::from_parts(head, body)).await;
        match Status::from_header_map(response.headers()) {
            // tonic's code for a message that is too large. gRPC prescribes another.
            Some(status) if status.code() == Code::OutOfRange => {
                Err(Status::resource_exhausted(status.message()))
            }
            Some(status) if status.code() == Code::Unimplemented && status.message().is_empty() => Err(
                Status::unimplemented(format!("stepserve does not offer the call {}", quoted(uri.path()))),
            ),
            _ => Ok(response),
        }
    }
}

/// A client that cancels an idle stream has lost no request.
fn log_unread(service: &Service, client: &ClientConnection, status: &Status) {
    if status.code() != Code::Cancelled {
        service.log.refused(client, &status::label(status.code()), status.message());
    }
}

/// The body of a call with this one message, uncompressed.
fn framed(message: Bytes) -> Body {
    let prefix = Bytes::from([&[0][..], &(message.len() as u32).to_be_bytes()].concat());
    Body::new(axum::body::Body::from_stream(stream::iter([prefix, message].map(Ok::<_, Infallible>))))
}
