//! The services, and what each call passes through on its way to them.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{Request, Response, header};
use futures_util::StreamExt;
use tokio::time::timeout_at;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::CompressionEncoding::{Deflate, Gzip};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceExt;

use super::admin::Admin;
use super::health::Health;
use super::inference::Inference;
use super::proto::inference::grpc_inference_service_server::GrpcInferenceServiceServer;
use super::proto::v1::admin_service_server::AdminServiceServer;
use super::proto::v1::generation_service_server::GenerationServiceServer;
use super::seats::Caller;
use super::text::Generator;
use super::transit::{CONNECTION_WINDOW_BYTES, Method, STREAM_WINDOW_BYTES};
use super::{Credentials, Listener, Seats, Transit, deadline, gate, proto, status};
use crate::recording::Recorder;
use crate::registry::Registry;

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
    let (max_message_bytes, credentials) = (options.max_message_bytes, options.credentials.clone());
    let connections = listener.connections(seats, credentials.clone()).0.map(Ok::<_, Infallible>);
    let routes = routes(registry, options).prepare();
    let front = Arc::new(Front { credentials, transit, routes, max_message_bytes });
    let service = tower::service_fn(move |call| front.clone().answer(call));
    Server::builder()
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        // At h2's default, a client that cancels 21 new calls at once loses its connection.
        .http2_max_pending_accept_reset_streams(Some(MAX_STREAMS_PER_CONNECTION as usize))
        .http2_max_local_error_reset_streams(Some(MAX_STREAM_ERRORS))
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .serve_with_incoming_shutdown(service, connections, shutdown)
        .await
}

struct Front {
    credentials: Arc<Credentials>,
    transit: Arc<Transit>,
    routes: Routes,
    max_message_bytes: usize,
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
        let call = gate::admit(&self.credentials, &caller, call)?;
        let Some(method) = Method::of(call.uri().path()) else {
            let Ok(response) = self.routes.clone().oneshot(call).await;
            let status = Status::from_header_map(response.headers());
            return status.and_then(|status| status::recode(&status)).map_or(Ok(response), Err);
        };
        let call = call.map(|body| self.transit.receive(body, method, &caller.ticket));
        let Ok(response) = self.routes.clone().oneshot(call).await;
        let status = Status::from_header_map(response.headers());
        match status.and_then(|status| status::reword(&status, self.max_message_bytes)) {
            Some(reworded) => Err(reworded),
            None => Ok(response.map(|body| self.transit.send(body, method, caller.ticket))),
        }
    }
}

fn routes(registry: Arc<Registry>, options: Options) -> Routes {
    let health = Health { registry: registry.clone(), stuck_after: options.stuck_after };
    let inference =
        Inference { registry: registry.clone(), options: options.clone(), health: health.clone() };
    // Responses are bounded before their first step, and never compressed: tensors gain little by it.
    let inference = GrpcInferenceServiceServer::new(inference)
        .max_decoding_message_size(options.max_message_bytes)
        .accept_compressed(Gzip)
        .accept_compressed(Deflate);
    let generator = Generator { registry: registry.clone(), recorder: options.recorder.clone() };
    let generation = GenerationServiceServer::new(generator)
        .max_decoding_message_size(options.max_message_bytes)
        .accept_compressed(Gzip)
        .accept_compressed(Deflate);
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
