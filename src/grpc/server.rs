//! The services, and what each call passes through on its way to them.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::http::request::Parts;
use axum::http::{Request, Response, header};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::timeout_at;
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceExt;

use super::admin::Admin;
use super::call::Call;
use super::health::Health;
use super::inference::Inference;
use super::proto::inference::grpc_inference_service_server::GrpcInferenceServiceServer;
use super::proto::v1::GenerateRequest;
use super::proto::v1::admin_service_server::AdminServiceServer;
use super::proto::v1::generation_service_server::GenerationServiceServer;
use super::receive::{Reader, Received};
use super::seats::Caller;
use super::send::Writer;
use super::stream::Responses;
use super::tap::Tap;
use super::text::Generator;
use super::trace::Trace;
use super::transit::Method;
use super::{Credentials, Listener, Seats, Transit, deadline, gate, proto, status};
use crate::api::Delivery;
use crate::recording::Recorder;
use crate::registry::Registry;

const INFERENCE: &str = "/inference.GRPCInferenceService/";
const GENERATION: &str = "/stepserve.v1.GenerationService/";
/// What HTTP/2 and this server keep for a call that lasts.
const STREAM_BYTES: usize = 16 << 10;
const TIMER_TICK: Duration = Duration::from_millis(1);
/// For services whose requests hold a name at most. Anyone may ask for health, and a watch keeps its name.
const MAX_SMALL_REQUEST_BYTES: usize = 1024;
const MAX_STREAMS_PER_CONNECTION: u32 = 4096;
/// Streams that a client's protocol errors may cost over a connection's life. tonic's default is no bound,
/// though each reset takes memory until the client reads it.
const MAX_STREAM_ERRORS: usize = 65_536;

#[derive(Clone)]
pub struct Options {
    pub max_message_bytes: usize,
    pub admin: bool,
    pub stuck_after: Duration,
    pub credentials: Arc<Credentials>,
    pub recorder: Option<Arc<Recorder>>,
}

/// The bounds that all of a server's listeners share.
#[derive(Clone)]
pub struct Transport {
    pub seats: Arc<Seats>,
    pub transit: Arc<Transit>,
}

/// Serves gRPC until `shutdown`, and then until the open connections have closed.
pub async fn serve(
    listener: Listener,
    Transport { seats, transit }: Transport,
    registry: Arc<Registry>,
    options: Options,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<(), tonic::transport::Error> {
    let connections = listener.connections(seats, options.credentials.clone()).0.map(Ok::<_, Infallible>);
    let routes = routes(registry.clone(), options.clone()).prepare();
    let windows =
        [transit.stream_window_bytes(), transit.connection_window_bytes()].map(|bytes| bytes as u32);
    let front = Arc::new(Front { registry, options, transit, routes });
    let service = tower::service_fn(move |call| front.clone().answer(call));
    Server::builder()
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        // At h2's default, a client that cancels 21 new calls at once loses its connection.
        .http2_max_pending_accept_reset_streams(Some(MAX_STREAMS_PER_CONNECTION as usize))
        .http2_max_local_error_reset_streams(Some(MAX_STREAM_ERRORS))
        .initial_stream_window_size(windows[0])
        .initial_connection_window_size(windows[1])
        .serve_with_incoming_shutdown(service, connections, shutdown)
        .await
}

struct Front {
    registry: Arc<Registry>,
    options: Options,
    transit: Arc<Transit>,
    routes: Routes,
}

impl Front {
    fn answer(
        self: Arc<Self>,
        call: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, Infallible>> {
        // tonic sets its own timer after this returns, so ours fires first.
        let deadline = deadline::of(call.headers());
        async move {
            let answer = self.route(call);
            let outcome = match deadline {
                Some(deadline) => timeout_at(deadline - TIMER_TICK, answer)
                    .await
                    .unwrap_or_else(|_| Err(status::deadline_exceeded())),
                None => answer.await,
            };
            Ok(outcome.unwrap_or_else(Status::into_http))
        }
    }

    async fn route(&self, mut call: Request<Body>) -> Result<Response<Body>, Status> {
        let caller: Caller = call.extensions_mut().remove().expect("tonic gives each call its connection's");
        let call = gate::admit(&self.options.credentials, &caller, call)?;
        let path = call.uri().path();
        let (name, generates) = (path.strip_prefix(INFERENCE), path.starts_with(GENERATION));
        if name.is_none() && !generates || gate::is_probe(path) {
            return self.pass_on(call).await;
        }
        let infers = name == Some("ModelInfer");
        let method = if name == Some("ModelStreamInfer") { Method::Stream } else { Method::Unary };
        caller.ticket.count_connection(self.transit.host())?;
        let (head, body) = call.into_parts();
        let (limit, transit) = (self.options.max_message_bytes, self.transit.clone());
        let reader = Reader::new((&head.headers, body), method, limit, transit, caller.ticket.clone())?;
        let writer = Writer::new(self.transit.clone(), caller.ticket);
        if method == Method::Stream {
            let memory = self.transit.host().reserve_lasting(STREAM_BYTES)?;
            let (registry, headers) = (self.registry.clone(), MetadataMap::from_headers(head.headers));
            return Ok(writer.stream(Responses::new(registry, &self.options, &headers, reader, memory)));
        }
        let received = reader.only().await?;
        if !infers {
            return Box::pin(self.pass_on_received(head, received, generates)).await;
        }
        let (trace, tap) =
            (Trace::of(&MetadataMap::from_headers(head.headers)), Tap::single(&self.options.recorder));
        let mut call =
            Call::start(&self.registry, received.decode(Method::Unary).await?, Delivery::Unary, &trace, &tap)
                .await?;
        let event = poll_fn(|context| call.poll_event(context)).await;
        writer.unary(call.respond(event)?)
    }

    /// Has tonic answer a call whose message has been read. It makes a copy of its own.
    async fn pass_on_received(
        &self,
        mut head: Parts,
        received: Received<Bytes>,
        generates: bool,
    ) -> Result<Response<Body>, Status> {
        let Received { message, size, memory: _memory, .. } = match generates {
            true => received.reserve_decoded::<GenerateRequest>(1, Method::Unary).await?,
            false => received.reserve_decoded::<()>(1, Method::Unary).await?,
        };
        head.headers.remove("grpc-encoding");
        let prefix = Bytes::from([&[0][..], &(size as u32).to_be_bytes()].concat());
        let body = axum::body::Body::from_stream(stream::iter([prefix, message].map(Ok::<_, Infallible>)));
        self.pass_on(Request::from_parts(head, Body::new(body))).await
    }

    async fn pass_on(&self, call: Request<Body>) -> Result<Response<Body>, Status> {
        let Ok(response) = self.routes.clone().oneshot(call).await;
        let status = Status::from_header_map(response.headers());
        status.and_then(|status| status::recode(&status)).map_or(Ok(response), Err)
    }
}

fn routes(registry: Arc<Registry>, options: Options) -> Routes {
    let health = Health { registry: registry.clone(), stuck_after: options.stuck_after };
    let inference =
        Inference { registry: registry.clone(), options: options.clone(), health: health.clone() };
    // Responses are bounded before their first step, and never compressed: tensors gain little by it.
    let inference =
        GrpcInferenceServiceServer::new(inference).max_decoding_message_size(options.max_message_bytes);
    let generator = Generator { registry: registry.clone(), recorder: options.recorder.clone() };
    let generation =
        GenerationServiceServer::new(generator).max_decoding_message_size(options.max_message_bytes);
    let admin = AdminServiceServer::new(Admin::new(registry, &options));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let compiled = "the descriptors were compiled with the server";
    Routes::new(inference)
        .add_service(generation)
        .add_service(admin.max_decoding_message_size(MAX_SMALL_REQUEST_BYTES))
        .add_service(HealthServer::new(health).max_decoding_message_size(MAX_SMALL_REQUEST_BYTES))
        .add_service(
            reflection().build_v1().expect(compiled).max_decoding_message_size(MAX_SMALL_REQUEST_BYTES),
        )
        .add_service(
            reflection().build_v1alpha().expect(compiled).max_decoding_message_size(MAX_SMALL_REQUEST_BYTES),
        )
}

/// Serves `/metrics` for as long as the process lives.
pub async fn serve_metrics(listener: Listener, registry: Arc<Registry>) -> io::Result<()> {
    const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let page = axum::routing::get(move || async move {
        ([(header::CONTENT_TYPE, OPENMETRICS)], registry.metrics.render())
    });
    // With no seats, the newest connections stay and the rest are closed.
    let connections = listener.connections(Seats::new(0), Arc::default());
    axum::serve(connections, axum::Router::new().route("/metrics", page)).await
}
