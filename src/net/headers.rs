//! What both transports read from a call's headers.

use axum::http::HeaderMap;

use crate::telemetry::traces::ParentSpan;

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub fn parent_span(headers: &HeaderMap) -> Option<ParentSpan> {
    ParentSpan::parse(text(headers, "traceparent")?, text(headers, "tracestate"))
}
