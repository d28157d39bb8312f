//! Responses, from their bodies.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderValue, header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use serde::Serialize;

use super::Response;

pub const JSON: &str = "application/json";

pub fn with_type(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    // A body may quote its request, and must never be taken for a page.
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// For a body that is too small to count. `Exchange::json_response` takes any.
pub fn json(body: &impl Serialize) -> Response {
    with_type(JSON, serde_json::to_vec(body).expect("its keys are strings").into())
}

pub fn streamed(content_type: &'static str, pieces: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    with_type(content_type, Body::from_stream(pieces.map(Ok::<_, Infallible>)))
}

/// One server-sent event. JSON as serde writes it has no line break.
pub fn event(data: &impl Serialize) -> Bytes {
    let mut event = b"data: ".to_vec();
    serde_json::to_writer(&mut event, data).expect("its keys are strings");
    event.extend(b"\n\n");
    event.into()
}
