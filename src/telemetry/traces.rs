//! A span for each request, exported over OTLP when the standard `OTEL_` variables ask for it.

use std::collections::HashMap;
use std::env;
use std::fmt::Display;
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, Status, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{SdkTracerProvider, Tracer};
use percent_encoding::percent_decode_str;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use ureq::tls::{RootCerts, TlsConfig};

use crate::api::{Result, invalid, quoted};

pub(super) const REQUEST_SPAN: &str = "request";

/// A collector that is down must not hold up the end of a drain.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Names and ids come from clients, and thousands of spans wait to be exported.
const LONGEST_ATTRIBUTE_BYTES: usize = 256;

/// The caller's span.
pub struct ParentSpan(SpanContext);

impl ParentSpan {
    /// A malformed header is ignored, as the standard asks.
    pub fn parse(traceparent: &str, tracestate: Option<&str>) -> Option<Self> {
        let headers = [("traceparent", traceparent), ("tracestate", tracestate.unwrap_or_default())];
        let headers = HashMap::from(headers.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        Some(Self(context.span().span_context().clone())).filter(|parent| parent.0.is_valid())
    }
}

/// A client's name or id, as a span or a line of the log holds it.
pub fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_ATTRIBUTE_BYTES)]
}

/// The caller's, or else that of the request's own span if it is exported.
pub fn trace_id(span: &Span, parent: Option<&ParentSpan>) -> Option<String> {
    let context =
        parent.map_or_else(|| span.context().span().span_context().clone(), |parent| parent.0.clone());
    context.is_valid().then(|| context.trace_id().to_string())
}

pub fn request_span(model: &str, id: &str, parent: Option<&ParentSpan>) -> Span {
    let span = tracing::debug_span!(
        REQUEST_SPAN,
        model = shortened(model),
        id = shortened(id),
        trace_id = parent.map(|parent| display(parent.0.trace_id())),
        parent_id = parent.map(|parent| display(parent.0.span_id())),
        otel.kind = "server",
    );
    if let Some(parent) = parent.filter(|_| !span.is_disabled()) {
        // It fails when spans are only logged.
        _ = span.set_parent(Context::new().with_remote_span_context(parent.0.clone()));
    }
    span
}

pub fn mark_failed(span: &Span, error: impl Display) {
    if !span.is_disabled() {
        span.set_status(Status::error(error.to_string()));
    }
}

/// Sends spans from a thread of its own. Dropping it sends the rest.
pub struct Exporter {
    provider: SdkTracerProvider,
    /// Drives the connection to a gRPC collector, which must outlive the server's own runtime.
    runtime: Option<tokio::runtime::Runtime>,
}

impl Exporter {
    pub(super) fn from_environment() -> Result<Option<Self>> {
        let endpoint = otlp_variable("ENDPOINT");
        let wanted = match variable("OTEL_TRACES_EXPORTER") {
            Some(exporters) => exporters.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp")),
            None => endpoint.is_some(),
        };
        if !wanted || variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        let refuse =
            |error: &dyn Display| invalid!("cannot export traces: {error}; check the OTEL_ variables");
        let mut runtime = None;
        let exporter = match otlp_variable("PROTOCOL").map(|name| name.to_lowercase()).as_deref() {
            None | Some("http/protobuf") => {
                SpanExporter::builder().with_http().with_http_client(UreqClient::new()).build()
            }
            Some("grpc") => {
                let built =
                    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
                let _inside = runtime.insert(built.map_err(|error| refuse(&error))?).enter();
                let builder = SpanExporter::builder().with_tonic();
                match endpoint.filter(|endpoint| !endpoint.starts_with("http://")) {
                    Some(_) => builder.with_tls_config(ClientTlsConfig::new().with_native_roots()).build(),
                    None => builder.build(),
                }
            }
            Some(other) => {
                return Err(refuse(&format!(
                    "expected the protocol `grpc` or `http/protobuf`, got {}",
                    quoted(other)
                )));
            }
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(resource())
            .with_batch_exporter(exporter.map_err(|error| refuse(&error))?)
            .build();
        Ok(Some(Self { provider, runtime }))
    }

    pub(super) fn tracer(&self) -> Tracer {
        self.provider.tracer(env!("CARGO_PKG_NAME"))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if let Err(error) = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::warn!(%error, "the last spans were not exported");
        }
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Later attributes win. The SDK's own detector leaves percent escapes as they are, and lets
/// `OTEL_RESOURCE_ATTRIBUTES` override `OTEL_SERVICE_NAME`, both against the specification.
fn resource() -> Resource {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let given = EnvResourceDetector::new().detect();
    let given = given.iter().map(|(key, value)| KeyValue::new(decode(key.as_str()), decode(&value.as_str())));
    Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_service_name(env!("CARGO_PKG_NAME"))
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attributes(given.filter(|pair| !pair.value.as_str().is_empty()))
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

/// The standard treats an empty variable as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn otlp_variable(setting: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

/// The HTTP client that downloads already use, in place of the exporter's much larger default.
#[derive(Debug)]
struct UreqClient(ureq::Agent);

impl UreqClient {
    fn new() -> Self {
        let timeout = otlp_variable("TIMEOUT").and_then(|text| text.parse().ok()).map(Duration::from_millis);
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_global(Some(timeout.unwrap_or(DEFAULT_TIMEOUT)))
            .http_status_as_error(false);
        Self(config.build().new_agent())
    }
}

#[async_trait::async_trait]
impl HttpClient for UreqClient {
    /// It blocks, on the exporter's own thread.
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}
