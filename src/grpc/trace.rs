//! A request's span, and its place in the caller's trace.

use std::fmt::Display;

use tonic::metadata::MetadataMap;
use tracing::Span;

use crate::telemetry::traces::{self, Parent};

/// A call's W3C `traceparent` header.
pub struct Trace(Option<Parent>);

impl Trace {
    pub fn of(headers: &MetadataMap) -> Self {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        Self(header("traceparent").and_then(|parent| Parent::parse(parent, header("tracestate"))))
    }

    pub fn span(&self, model: &str, id: &str) -> Span {
        traces::request_span(model, id, self.0.as_ref())
    }
}

pub fn succeeded(span: &Span) {
    tracing::debug!(parent: span, "request succeeded");
}

pub fn failed(span: &Span, error: impl Display) {
    tracing::debug!(parent: span, %error, "request failed");
    traces::mark_failed(span, error);
}
