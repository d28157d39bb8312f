//! Listeners, and the services behind them.

use std::convert::Infallible;
use std::path::PathBuf;

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs, io};

use axum::http::{Request, header};
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use tokio::net::{TcpListener, UnixListener};
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tonic::Status;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceExt;

use super::admin::Admin;
use super::connection::Connection;
use super::health::Health;
use super::inference::Inference;
use super::proto::inference::grpc_inference_service_server::GrpcInferenceServiceServer;
use super::proto::v1::admin_service_server::AdminServiceServer;
use super::proto::v1::generation_service_server::GenerationServiceServer;
use super::stream::parse_timeout;
use super::text::Generator;
use super::{Credentials, gate, proto, status};
use crate::recording::Recorder;
use crate::registry::Registry;

const TIMER_TICK: Duration = Duration::from_millis(1);
/// Anyone may ask for health, and a watch keeps the name that it was sent.
const MAX_HEALTH_REQUEST_BYTES: usize = 1024;
const MAX_STREAMS_PER_CONNECTION: u32 = 4096;
/// HTTP/2's default of 64 KiB would cost a large tensor many round trips.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;

#[derive(Clone)]
pub struct Options {
    pub max_message_bytes: usize,
    pub admin: bool,
    pub stuck_after: Duration,
    pub credentials: Arc<Credentials>,
    pub recorder: Option<Arc<Recorder>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    /// `HOST:PORT`.
    Tcp(String),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) =
            text.strip_prefix("unix://").or(text.strip_prefix("unix:")).filter(|path| !path.is_empty())
        {
            return Ok(Self::Unix(path.into()));
        }
        let text = text.strip_prefix("http://").unwrap_or(text);
        match text.rsplit_once(':') {
            Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(text.into()))
            }
            _ => Err("expected HOST:PORT, such as 127.0.0.1:8001, or unix:PATH"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => f.write_str(address),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// Also returns the address with the port that was given for a port of 0.
    pub async fn bind(address: &Address) -> io::Result<(Self, Address)> {
        match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                let bound = Address::Tcp(listener.local_addr()?.to_string());
                Ok((Self::Tcp(listener), bound))
            }
            Address::Unix(path) => {
                // A socket that nobody answers on was left by a server that has gone.
                let is_socket = fs::metadata(path)
                    .is_ok_and(|file| std::os::unix::fs::FileTypeExt::is_socket(&file.file_type()));
                let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
                if is_socket && tokio::net::UnixStream::connect(path).await.is_err_and(refused) {
                    fs::remove_file(path)?;
                }
                Ok((Self::Unix(UnixListener::bind(path)?), address.clone()))
            }
        }
    }

    /// Handshakes run side by side, so that a silent client holds up no other.
    fn connections(self, credentials: Arc<Credentials>) -> BoxStream<'static, io::Result<Connection>> {
        let accepted = match self {
            Self::Tcp(listener) => TcpListenerStream::new(listener).map_ok(Connection::tcp).boxed(),
            Self::Unix(listener) => UnixListenerStream::new(listener).map_ok(Connection::unix).boxed(),
        };
        let accepted = accepted.filter_map(async |connection| {
            if let Err(error) = &connection {
                tracing::warn!(%error, "cannot accept a connection");
                // With no file descriptor left, it would fail again at once.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            connection.ok()
        });
        let secured =
            accepted.map(move |connection| connection.secure(credentials.tls())).buffer_unordered(usize::MAX);
        let logged = secured.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed"));
        logged.filter(|connection| std::future::ready(connection.is_ok())).boxed()
    }
}

/// Serves gRPC until `shutdown`, and then until the open connections have closed.
pub async fn serve(
    listener: Listener,
    registry: Arc<Registry>,
    options: Options,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<(), tonic::transport::Error> {
    let (limit, credentials) = (options.max_message_bytes, options.credentials.clone());
    let connections = listener.connections(credentials.clone());
    let routes = routes(registry, options).prepare();
    let service = tower::service_fn(move |call: Request<Body>| {
        // tonic's own timer would answer `CANCELLED`. This one is set first, and so fires first.
        let timeout =
            call.headers().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
        let deadline =
            timeout.and_then(|timeout| Instant::now().checked_add(timeout.saturating_sub(TIMER_TICK)));
        let admitted = gate::admit(&credentials, call).map(|call| routes.clone().oneshot(call));
        async move {
            let response = match (admitted, deadline) {
                (Ok(answer), None) => answer.await?,
                (Ok(answer), Some(deadline)) => timeout_at(deadline, answer)
                    .await
                    .unwrap_or_else(|_| Ok(status::deadline_exceeded().into_http()))?,
                (Err(refusal), _) => refusal.into_http(),
            };
            let status = Status::from_header_map(response.headers());
            let reworded = status.and_then(|status| status::reword(&status, limit));
            Ok::<_, Infallible>(reworded.map_or(response, Status::into_http))
        }
    });
    Server::builder()
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .serve_with_incoming_shutdown(service, connections, shutdown)
        .await
}

fn routes(registry: Arc<Registry>, options: Options) -> Routes {
    let health = Health { registry: registry.clone(), stuck_after: options.stuck_after };
    // Responses are bounded before their first step, and never compressed: tensors gain little by it.
    let inference = GrpcInferenceServiceServer::new(Inference {
        registry: registry.clone(),
        options: options.clone(),
        health: health.clone(),
    })
    .max_decoding_message_size(options.max_message_bytes)
    .accept_compressed(CompressionEncoding::Gzip)
    .accept_compressed(CompressionEncoding::Deflate);
    let generator = Generator { registry: registry.clone(), recorder: options.recorder.clone() };
    let generation =
        GenerationServiceServer::new(generator).max_decoding_message_size(options.max_message_bytes);
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Routes::new(inference)
        .add_service(generation)
        .add_service(AdminServiceServer::new(Admin::new(registry, &options)))
        .add_service(HealthServer::new(health).max_decoding_message_size(MAX_HEALTH_REQUEST_BYTES))
        .add_service(reflection().build_v1().expect("the descriptors were compiled with the server"))
        .add_service(reflection().build_v1alpha().expect("the descriptors were compiled with the server"))
}

/// Serves `/metrics` for as long as the process lives.
pub async fn serve_metrics(listener: Listener, registry: Arc<Registry>) -> io::Result<()> {
    const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let page = axum::routing::get(move || async move {
        ([(header::CONTENT_TYPE, OPENMETRICS)], registry.metrics.render())
    });
    let routes = axum::Router::new().route("/metrics", page);
    match listener {
        Listener::Tcp(listener) => axum::serve(listener, routes).await,
        Listener::Unix(listener) => axum::serve(listener, routes).await,
    }
}
