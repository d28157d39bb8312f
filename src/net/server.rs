//! The accept loop. Each connection has a task of its own, so a silent client holds up no other.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::BoxError;
use axum::http::{HeaderMap, Request, Response, Version, header};
use http_body_util::Either;
use hyper::body::{Body, Bytes, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::sync::watch;
use tower::ServiceExt;

use super::connection::Peer;
use super::connection_limit::{ConnectionLimit, ConnectionSlot};
use super::credentials::Credentials;
use super::headers;
use super::listener::Listener;
use super::message_budget::MessageBudget;
use super::protocol::OpenRequest;
use super::shutdown::{Phase, goaway_due, reached};
use crate::api::Result;
use crate::registry::Registry;
use crate::service::ClientConnection;

const MAX_STREAMS_PER_CONNECTION: u32 = 4096;
/// Streams that a client's protocol errors may cost over a connection's life. Each reset takes memory until the
/// client reads it.
const MAX_STREAM_ERRORS: usize = 65_536;
/// What HTTP/1 reads at once, and so the most that a request's head can have.
const HTTP1_BUFFER_BYTES: usize = 32 << 10;
const METRICS_HEAD_TIMEOUT: Duration = Duration::from_secs(60);

/// What all of a server's listeners share.
pub struct Frontend {
    pub credentials: Arc<Credentials>,
    pub connections: Arc<ConnectionLimit>,
    pub messages: Arc<MessageBudget>,
}

/// The connection that a call came on.
#[derive(Clone)]
pub struct Caller {
    peer: Peer,
    pub slot: Arc<ConnectionSlot>,
    pub client: Arc<ClientConnection>,
    /// Over HTTP/1, whatever reads the call's body or writes a long answer must keep a copy.
    _request: Option<Arc<OpenRequest>>,
}

impl Frontend {
    /// Every call but a probe must pass this. It decides on the headers, so a refused call's messages are never read.
    pub fn authorize(&self, caller: &Caller, headers: &HeaderMap) -> Result<()> {
        let authorization = headers::text(headers, "authorization");
        self.credentials.check(caller.peer, authorization)?;
        caller.slot.admit()
    }

    /// Serves until `phase` is `Closing`. Each connection holds a receiver of it for as long as it is open.
    pub async fn serve(&self, listener: Listener, handler: impl Handler, phase: watch::Receiver<Phase>) {
        let mut http = Builder::new(TokioExecutor::new());
        // Without vectored writes, hyper copies each answer into a buffer that no budget counts.
        http.http1().max_buf_size(HTTP1_BUFFER_BYTES).writev(true);
        http.http2()
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            // At h2's default, a client that cancels 21 new calls at once loses its connection.
            .max_pending_accept_reset_streams(MAX_STREAMS_PER_CONNECTION as usize)
            .max_local_error_reset_streams(MAX_STREAM_ERRORS)
            .initial_stream_window_size(self.messages.stream_window_bytes() as u32)
            .initial_connection_window_size(self.messages.connection_window_bytes() as u32);
        let head_timeout = self.messages.stall_timeout;
        accept(listener, (http, head_timeout), &self.connections, &self.credentials, handler, phase).await;
    }
}

/// Answers the calls of any connection.
pub trait Handler: Send + Sync + 'static {
    type Body: Body<Data = Bytes, Error: Into<BoxError> + Send> + Send;

    fn answer(
        &self,
        call: Request<Incoming>,
        caller: Caller,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
}

/// gRPC and plain HTTP on one address.
pub struct Transports<G, H> {
    pub grpc: G,
    pub http: H,
}

impl<G: Handler, H: Handler> Handler for Transports<G, H> {
    type Body = Either<G::Body, H::Body>;

    async fn answer(&self, call: Request<Incoming>, caller: Caller) -> Response<Self::Body> {
        if is_grpc(&call) {
            self.grpc.answer(call, caller).await.map(Either::Left)
        } else {
            // Boxed, so that a gRPC call does not carry the room for it.
            Box::pin(self.http.answer(call, caller)).await.map(Either::Right)
        }
    }
}

/// No web page can make such a call unasked: the type needs a preflight, and a browser's HTTP/2 needs a certificate.
fn is_grpc(call: &Request<Incoming>) -> bool {
    let subtype = headers::text(call.headers(), "content-type")
        .and_then(|named| named.strip_prefix("application/grpc"));
    call.version() == Version::HTTP_2
        && subtype.is_some_and(|rest| rest.is_empty() || rest.starts_with(['+', ';']))
}

impl Handler for axum::Router {
    type Body = axum::body::Body;

    async fn answer(&self, call: Request<Incoming>, _: Caller) -> Response<Self::Body> {
        let Ok(response) = self.clone().oneshot(call).await;
        response
    }
}

/// Serves `/metrics` for as long as the process lives.
pub async fn serve_metrics(listener: Listener, registry: Arc<Registry>) {
    const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let page = axum::routing::get(move || async move {
        ([(header::CONTENT_TYPE, OPENMETRICS)], registry.render_metrics())
    });
    let (http, routes) = (Builder::new(TokioExecutor::new()), axum::Router::new().route("/metrics", page));
    let (_for_ever, phase) = watch::channel(Phase::Serving);
    // No connection is ever admitted, so the newest stay and the rest are closed.
    accept(
        listener,
        (http, METRICS_HEAD_TIMEOUT),
        &ConnectionLimit::new(0),
        &Credentials::default(),
        routes,
        phase,
    )
    .await;
}

async fn accept(
    listener: Listener,
    (http, head_timeout): (Builder<TokioExecutor>, Duration),
    connections: &Arc<ConnectionLimit>,
    credentials: &Credentials,
    handler: impl Handler,
    mut phase: watch::Receiver<Phase>,
) {
    let (http, handler) = (Arc::new(http), Arc::new(handler));
    loop {
        let connection = tokio::select! {
            () = reached(&mut phase, Phase::Closing) => break,
            connection = listener.accept(head_timeout) => connection,
        };
        // A task keeps the room of its largest future for life, so those that end early are boxed.
        let (slot, handshake) = (connections.enter(), Box::pin(connection.secure(credentials.tls())));
        let (http, handler, mut phase) = (http.clone(), handler.clone(), phase.clone());
        tokio::spawn(async move {
            let serve = async {
                let connection = tokio::select! {
                    secured = handshake => secured?,
                    () = reached(&mut phase, Phase::Closing) => return Ok(()),
                };
                let client = Arc::new(ClientConnection { address: connection.address, ..Default::default() });
                let caller = Caller { peer: connection.peer, slot: slot.clone(), client, _request: None };
                let head_timer = connection.head_timer.clone();
                let service = service_fn(|call: Request<Incoming>| {
                    let _request =
                        (call.version() < Version::HTTP_2).then(|| Arc::new(head_timer.open_request()));
                    let (handler, caller) = (handler.clone(), Caller { _request, ..caller.clone() });
                    Box::pin(async move { Ok::<_, Infallible>(handler.answer(call, caller).await) })
                });
                let mut serving = pin!(http.serve_connection(TokioIo::new(connection), service));
                tokio::select! {
                    biased;
                    // First, so that a client hears of it before any refusal, and retries elsewhere.
                    () = goaway_due(&mut phase, &caller.client) => serving.as_mut().graceful_shutdown(),
                    served = &mut serving => return served,
                }
                tokio::select! {
                    served = serving => served,
                    () = reached(&mut phase, Phase::Closed) => {
                        if slot.is_sending() {
                            let peer = caller.client.address.map(tracing::field::display);
                            tracing::warn!(peer, "lost an answer that was being sent");
                        }
                        Ok(())
                    }
                }
            };
            tokio::select! {
                biased;
                () = slot.closed() => {}
                served = serve => served.unwrap_or_else(|error| tracing::debug!(%error, "a connection failed")),
            }
        });
    }
}
