//! The accept loop. Each connection has a task of its own, so a silent client holds up no other.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use axum::http::{HeaderMap, Request, Response, header};
use hyper::body::{Body, Bytes, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::sync::watch;
use tower::ServiceExt;

use super::connection::Peer;
use super::connection_limit::{ConnectionLimit, ConnectionSlot};
use super::credentials::Credentials;
use super::listener::Listener;
use super::message_budget::MessageBudget;
use crate::api::Result;
use crate::registry::Registry;

const MAX_STREAMS_PER_CONNECTION: u32 = 4096;
/// Streams that a client's protocol errors may cost over a connection's life. Each reset takes memory until the
/// client reads it.
const MAX_STREAM_ERRORS: usize = 65_536;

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
}

impl Frontend {
    /// Every call but a probe must pass this. It decides on the headers, so a refused call's messages are never read.
    pub fn authorize(&self, caller: &Caller, headers: &HeaderMap) -> Result<()> {
        let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        self.credentials.check(caller.peer, authorization)?;
        caller.slot.admit()
    }

    /// Serves HTTP/2 until `shutdown`, and then until the open connections have closed.
    pub async fn serve(&self, listener: Listener, handler: impl Handler, shutdown: impl Future<Output = ()>) {
        let mut http = Builder::new(TokioExecutor::new()).http2_only();
        http.http2()
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            // At h2's default, a client that cancels 21 new calls at once loses its connection.
            .max_pending_accept_reset_streams(MAX_STREAMS_PER_CONNECTION as usize)
            .max_local_error_reset_streams(MAX_STREAM_ERRORS)
            .initial_stream_window_size(self.messages.stream_window_bytes() as u32)
            .initial_connection_window_size(self.messages.connection_window_bytes() as u32);
        accept(listener, http, &self.connections, &self.credentials, handler, shutdown).await;
    }
}

/// Answers the calls of any connection.
pub trait Handler: Send + Sync + 'static {
    type Body: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send;

    fn answer(
        &self,
        call: Request<Incoming>,
        caller: Caller,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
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
        ([(header::CONTENT_TYPE, OPENMETRICS)], registry.metrics.render())
    });
    let (http, routes) = (Builder::new(TokioExecutor::new()), axum::Router::new().route("/metrics", page));
    // No connection is ever admitted, so the newest stay and the rest are closed.
    accept(listener, http, &ConnectionLimit::new(0), &Credentials::default(), routes, pending()).await;
}

async fn accept(
    listener: Listener,
    http: Builder<TokioExecutor>,
    connections: &Arc<ConnectionLimit>,
    credentials: &Credentials,
    handler: impl Handler,
    shutdown: impl Future<Output = ()>,
) {
    let (http, handler, mut shutdown) = (Arc::new(http), Arc::new(handler), pin!(shutdown));
    let close = watch::Sender::new(());
    loop {
        let connection = tokio::select! {
            () = &mut shutdown => break,
            connection = listener.accept() => connection,
        };
        // A task keeps the room of its largest future for life, so those that end early are boxed.
        let (slot, handshake) = (connections.enter(), Box::pin(connection.secure(credentials.tls())));
        let (http, handler, mut closing) = (http.clone(), handler.clone(), close.subscribe());
        tokio::spawn(async move {
            let serve = async {
                let connection = tokio::select! {
                    secured = handshake => secured?,
                    _ = closing.changed() => return Ok(()),
                };
                let caller = Caller { peer: connection.peer, slot: slot.clone() };
                let service = service_fn(|call| {
                    let (handler, caller) = (handler.clone(), caller.clone());
                    Box::pin(async move { Ok::<_, Infallible>(handler.answer(call, caller).await) })
                });
                let mut serving = pin!(http.serve_connection(TokioIo::new(connection), service));
                tokio::select! {
                    biased;
                    served = &mut serving => return served,
                    _ = closing.changed() => serving.as_mut().graceful_shutdown(),
                }
                serving.await
            };
            tokio::select! {
                biased;
                () = slot.closed() => {}
                served = serve => served.unwrap_or_else(|error| tracing::debug!(%error, "a connection failed")),
            }
        });
    }
    drop(listener);
    close.send_replace(());
    close.closed().await;
}
