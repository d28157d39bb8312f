//! One request and its response, as a route sees them.

use std::sync::Arc;

use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use hyper::body::Incoming;
use serde::Serialize;
use tokio::task::yield_now;

use super::failure::Failure;
use super::receive::RequestBody;
use super::{Response, send};
use crate::api::{Delivery, Error, Result};
use crate::net::{Caller, Frontend, SMALL_BYTES, headers};
use crate::service::{Origin, Received, Service, wait};
use crate::wire::json::measure::{self, Parsed};

/// A byte of JSON takes about as long to read or write as so many of protobuf.
pub const JSON_COST: usize = 32;

pub struct Exchange {
    pub head: Parts,
    pub service: Arc<Service>,
    pub frontend: Arc<Frontend>,
    pub caller: Caller,
    body: RequestBody,
    /// From then on, the service logs what becomes of the request.
    has_call: bool,
}

impl Exchange {
    pub fn new(
        call: Request<Incoming>,
        caller: Caller,
        service: Arc<Service>,
        frontend: Arc<Frontend>,
    ) -> Self {
        let (head, body) = call.into_parts();
        let body = RequestBody::new(&head, body, caller.clone());
        Self { head, service, frontend, caller, body, has_call: false }
    }

    /// Reads a JSON body, bounds it, and has `parse` make a message of it, on another thread if it is large.
    /// The body is empty if there is none.
    pub async fn json<T: Send + 'static>(
        &mut self,
        parse: impl FnOnce(&[u8]) -> Result<T> + Send + 'static,
    ) -> Result<Received<T>, Failure> {
        let body = self.body().await?;
        Ok(parse_body(body.size, body, Parsed::Tree, move |body| parse(&body)).await?)
    }

    /// Whole and decompressed.
    pub async fn body(&mut self) -> Result<Received<Bytes>, Failure> {
        self.body.read(&self.head, &self.frontend.messages).await
    }

    /// For the calls that a route is about to start. A client that disconnects drops them, which cancels them.
    pub fn origin(&mut self, delivery: Delivery) -> Origin {
        let parent = headers::parent_span(&self.head.headers);
        self.has_call = true;
        Origin { client: Some(self.caller.client.clone()), ..Origin::new(delivery, parent) }
    }

    /// Gives a line in the access log to a request for a model that never reached the service.
    pub fn log_refusal(&self, error: &Error) {
        if !self.has_call {
            self.service.log.refused(&self.caller.client, error.label(), &error.to_string());
        }
    }

    /// Keeps bytes of an answer counted until they have been sent.
    pub fn counter(&self, delivery: Delivery) -> impl Fn(Bytes) -> Bytes + Send + use<> {
        let (budget, caller) = (self.frontend.messages.clone(), self.caller.clone());
        move |bytes| budget.count_until_sent(bytes, delivery, &caller.slot)
    }

    /// Counts each piece likewise. Writing a large one takes a while, so probes and other calls get a turn after it.
    pub fn pieces<S: Stream<Item = Bytes> + Send>(
        &self,
        pieces: S,
        delivery: Delivery,
    ) -> impl Stream<Item = Bytes> + Send + use<S> {
        pieces.map(self.counter(delivery)).then(|piece| async move {
            if piece.len() > SMALL_BYTES {
                yield_now().await;
            }
            piece
        })
    }

    pub fn json_response(&self, body: &impl Serialize) -> Response {
        self.written_response(serde_json::to_string(body).expect("its keys are strings"))
    }

    /// For a body that is JSON already.
    pub fn written_response(&self, body: String) -> Response {
        send::with_type(send::JSON, self.counter(Delivery::Unary)(body.into()).into())
    }

    /// Server-sent events, as from [`send::event`]. Each is taken only when the client has read enough of the last.
    pub fn events(&self, events: impl Stream<Item = Bytes> + Send + 'static) -> Response {
        let mut response = send::streamed("text/event-stream", self.pieces(events, Delivery::Stream));
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // Or nginx holds them back.
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
        response
    }
}

/// For a body that begins with `json_bytes` of JSON.
pub async fn parse_body<T: Send + 'static>(
    json_bytes: usize,
    body: Received<Bytes>,
    parsed: Parsed,
    parse: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
) -> Result<Received<T>> {
    let measure = move || (measure::parsing_bytes(&body.message[..json_bytes], parsed), body);
    let (parsing_bytes, body) = wait::offload(json_bytes, measure).await?;
    let Received { message, size, memory, lease } = body;
    // Binary tensors are copied if they are the lesser part of the body.
    let copied_bytes = (size - json_bytes).min(json_bytes * 8);
    let needed = size + parsing_bytes? + copied_bytes;
    if needed > SMALL_BYTES {
        wait::for_memory(&memory, needed).await?;
    }
    let parse = move || Ok(Received { message: parse(message)?, size, memory, lease });
    wait::offload(json_bytes * JSON_COST, parse).await?
}
