//! The log's lines about requests: one for each under `--access-log`, and one for each that a stop loses.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::Span;
use tracing::field::display;

use super::client::ClientConnection;
use crate::api::{Error, SequenceId};
use crate::registry::Registry;
use crate::store::Key;
use crate::telemetry::logging::ACCESS;
use crate::telemetry::traces::{self, ParentSpan, shortened};

/// How long the requests of closed connections get to be dropped.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

/// Each open request's [`LogEntry`] holds it.
pub struct RequestLog {
    registry: Arc<Registry>,
    logs_access: bool,
    /// Why the server is failing what is left.
    stop_cause: OnceLock<&'static str>,
    /// By model.
    losses: Mutex<BTreeMap<String, Losses>>,
}

#[derive(Default)]
struct Losses {
    requests: usize,
    sequences: usize,
}

impl RequestLog {
    pub(super) fn new(registry: Arc<Registry>, logs_access: bool) -> Arc<Self> {
        Arc::new(Self { registry, logs_access, stop_cause: OnceLock::new(), losses: Mutex::default() })
    }

    /// For a call that failed before it had a request to show: it was not allowed, or could not be read.
    pub fn refused(&self, client: &ClientConnection, outcome: &str, error: &str) {
        if self.logs_access {
            tracing::info!(target: ACCESS, outcome, error, peer = client.address.map(display), "request");
        }
    }

    /// Logs each live sequence that is not durable as lost, and from now on each request that does not succeed. It needs nothing of
    /// the workers, which may be stuck.
    pub fn begin_stop(&self, cause: &'static str) {
        _ = self.stop_cause.set(cause);
        for model in self.registry.models() {
            let is_durable = |id: &SequenceId| {
                let key = || Key { model: model.name.as_str().into(), id: id.clone() };
                self.registry.store().is_some_and(|store| store.has_claim(&key()))
            };
            for sequence in model.live_sequences().into_iter().filter(|id| !is_durable(id)) {
                tracing::warn!(model = model.name, sequence = sequence.text(), cause, "lost a sequence");
                self.losses.lock().entry(model.name.clone()).or_default().sequences += 1;
            }
        }
    }

    /// Adds up each model's losses. The connections must have been closed.
    pub async fn end_stop(self: &Arc<Self>) {
        let began = Instant::now();
        while Arc::strong_count(self) > 1 && began.elapsed() < DROP_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for (model, Losses { requests, sequences }) in &*self.losses.lock() {
            tracing::warn!(model, requests, sequences, cause = self.stop_cause.get(), "lost work");
        }
    }
}

/// What is known of a request so far. Dropping it before [`Self::end`] logs the request as abandoned.
pub(super) struct LogEntry {
    /// `None` once the request has been logged.
    log: Option<Arc<RequestLog>>,
    pub model: String,
    pub version: Option<u64>,
    pub sequence: Option<SequenceId>,
    pub is_admitted: bool,
    pub responses: u64,
    pub client: Option<Arc<ClientConnection>>,
    pub deadline: Option<Instant>,
    id: String,
    trace_id: Option<String>,
    arrived: Instant,
}

impl LogEntry {
    pub fn new(
        log: &Arc<RequestLog>,
        model: &str,
        id: &str,
        span: &Span,
        parent: Option<&ParentSpan>,
    ) -> Self {
        Self {
            trace_id: log.logs_access.then(|| traces::trace_id(span, parent)).flatten(),
            log: Some(log.clone()),
            model: shortened(model).to_owned(),
            id: shortened(id).to_owned(),
            version: None,
            sequence: None,
            is_admitted: false,
            responses: 0,
            client: None,
            deadline: None,
            arrived: Instant::now(),
        }
    }

    pub fn end(&mut self, error: Option<&Error>) {
        self.write(error.map_or("ok", Error::label), error);
    }

    fn write(&mut self, outcome: &str, error: Option<&Error>) {
        let Some(log) = self.log.take() else { return };
        let is_stopping = || log.stop_cause.get().is_some() || log.registry.workers.has_failed();
        let is_lost = error.is_some() && self.is_admitted && is_stopping();
        if !(is_lost || log.logs_access) {
            return;
        }
        let Self { model, version, responses, trace_id, .. } = &*self;
        let (id, sequence) =
            (Some(&self.id).filter(|id| !id.is_empty()), self.sequence.as_ref().map(SequenceId::text));
        let (error, peer) =
            (error.map(Error::to_string), self.client.as_ref().and_then(|client| client.address));
        let (seconds, peer) = (self.arrived.elapsed().as_micros() as f64 / 1e6, peer.map(display));
        if log.logs_access {
            tracing::info!(
                target: ACCESS, model, version, id, sequence, outcome, error, responses, seconds, peer, trace_id, "request"
            );
        }
        if is_lost {
            tracing::warn!(model, version, id, sequence, error, responses, seconds, peer, "lost a request");
            log.losses.lock().entry(model.clone()).or_default().requests += 1;
        }
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        let Some(log) = &self.log else { return };
        let (outcome, cause) = match log.stop_cause.get() {
            Some(cause) => ("aborted", *cause),
            None if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) => {
                ("deadline_exceeded", "the call's deadline passed")
            }
            None => ("cancelled", "the call ended first"),
        };
        self.write(outcome, Some(&Error::Cancelled(cause.into())));
    }
}
