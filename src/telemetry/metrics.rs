//! Prometheus metrics. Their names are public: docs/monitoring.md lists them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::families::{Counters, Gauges, Histograms, Labels, add, histograms, seconds_histogram};
use super::statistics::{Statistics, Timing};
use super::text::{TextFamilies, TextMetrics};
use super::versions::Versions;
use crate::api::Error;
use crate::sys;
use crate::torch::Device;

/// One model's metrics, looked up once so that a step only adds to them.
pub struct ModelMetrics {
    pub sequences_active: Gauge,
    pub requests_waiting: Gauge,
    pub steps: Counter,
    pub rows: Counter,
    pub sequences_expired: Counter,
    pub out_of_memory: Counter,
    pub store_writes: Counter,
    pub store_write_failures: Counter,
    pub store_loads: Counter,
    pub claims_lost: Counter,
    batch_size: Histogram,
    step_seconds: Histogram,
    queue_seconds: Histogram,
    request_seconds: Histogram,
    succeeded: Counter,
    requests: Counters,
    labels: Labels,
}

impl ModelMetrics {
    /// Counts a batch, here and in its version's `statistics`.
    pub fn stepped(&self, statistics: &Statistics, rows: usize, time: Duration) {
        statistics.ran_batch(time);
        self.steps.inc();
        self.rows.inc_by(rows as u64);
        self.batch_size.observe(rows as f64);
        self.step_seconds.observe(time.as_secs_f64());
    }

    /// Counts a request that has ended after `total`, here and in its version's `statistics`. A success comes with
    /// its number of rows.
    pub fn count_request(
        &self,
        statistics: &Statistics,
        outcome: Result<(usize, Timing), &Error>,
        total: Duration,
    ) {
        match outcome {
            Ok((rows, timing)) => {
                statistics.succeeded(rows, total, timing);
                self.succeeded.inc();
                self.request_seconds.observe(total.as_secs_f64());
                self.queue_seconds.observe(timing.queue.as_secs_f64());
            }
            Err(error) => {
                statistics.failed(error.label(), total);
                self.requests.get_or_create(&with_outcome(&self.labels, error.label())).inc();
            }
        }
    }

    /// Counts a request as waiting until the result is dropped.
    pub fn wait(&self) -> WaitingGuard {
        self.requests_waiting.inc();
        WaitingGuard(self.requests_waiting.clone())
    }
}

#[derive(Clone)]
pub struct RecordingMetrics {
    pub active: Gauge,
    pub bytes: Counter,
    pub dropped: Counter,
}

/// Counts one request in `requests_waiting` until it is dropped.
pub struct WaitingGuard(Gauge);

impl Drop for WaitingGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn with_outcome(labels: &Labels, outcome: &str) -> Labels {
    labels.iter().cloned().chain([("outcome", outcome.to_owned())]).collect()
}

pub struct Metrics {
    pub recording: RecordingMetrics,
    pub versions: Arc<Versions>,
    /// Locked for the whole of a scrape, which rewrites the figures that are read on demand.
    registry: Mutex<Registry>,
    memory: [Gauges; 4],
    model_memory: Gauges,
    version_memory: Gauges,
    resident_memory: Gauge,
    busy_seconds: Family<Labels, Counter<f64, AtomicU64>>,
    sequences_active: Gauges,
    requests_waiting: Gauges,
    steps: Counters,
    rows: Counters,
    sequences_expired: Counters,
    out_of_memory: Counters,
    store_writes: Counters,
    store_write_failures: Counters,
    store_loads: Counters,
    claims_lost: Counters,
    requests: Counters,
    loads: Counters,
    batch_size: Histograms,
    step_seconds: Histograms,
    queue_seconds: Histograms,
    request_seconds: Histograms,
    text: TextFamilies,
    models: Mutex<HashMap<String, Arc<ModelMetrics>>>,
}

impl Default for Metrics {
    fn default() -> Self {
        let sizes = || Histogram::new(exponential_buckets(1.0, 2.0, 11));
        let (seconds, versions) = (seconds_histogram, Arc::<Versions>::default());
        let mut registry = Registry::with_prefix("stepserve");
        let to = &mut registry;
        to.register_collector(Box::new(versions.clone()));
        let limit: Gauge = add(to, "process_memory_limit_bytes", "The memory that the process may use");
        limit.set(sys::Limits::detect().memory_bytes.try_into().unwrap_or(i64::MAX));
        Self {
            versions,
            resident_memory: add(to, "process_resident_memory_bytes", "The memory that the process holds"),
            busy_seconds: add(to, "device_busy_seconds", "Time that a device has spent in steps"),
            version_memory: add(to, "version_memory_bytes", "Bytes that a version holds, by purpose"),
            memory: [
                add(to, "memory_active_bytes", "Bytes in live tensors"),
                add(to, "memory_peak_bytes", "The most bytes that live tensors have held"),
                add(to, "memory_reserved_bytes", "Bytes that the allocator holds, in use or cached"),
                add(to, "memory_limit_bytes", "The budget for tensors"),
            ],
            model_memory: add(to, "model_memory_bytes", "Bytes that a model holds, by purpose"),
            sequences_active: add(to, "sequences_active", "Rows that hold state"),
            requests_waiting: add(to, "requests_waiting", "Requests yet to begin their first step"),
            steps: add(to, "steps", "Batches run"),
            rows: add(to, "rows", "Rows in the batches run"),
            sequences_expired: add(to, "sequences_expired", "Sequences ended by idle_timeout"),
            out_of_memory: add(to, "out_of_memory", "Batches that ran out of memory"),
            store_writes: add(to, "store_writes", "Snapshots and tombstones written to --state-dir"),
            store_write_failures: add(to, "store_write_failures", "Writes to --state-dir that failed"),
            store_loads: add(to, "store_loads", "Snapshots loaded from --state-dir"),
            claims_lost: add(to, "claims_lost", "Durable sequences that another replica has taken"),
            requests: add(to, "requests", "Requests ended, by outcome"),
            loads: add(to, "loads", "Loads and reloads of a model, by outcome"),
            batch_size: histograms(to, "batch_size", "Rows in a step", sizes),
            step_seconds: histograms(
                to,
                "step_duration_seconds",
                "Time to gather, run and commit a batch",
                seconds,
            ),
            queue_seconds: histograms(
                to,
                "queue_duration_seconds",
                "Time from arrival to the first step",
                seconds,
            ),
            request_seconds: histograms(
                to,
                "request_duration_seconds",
                "Time from arrival to success",
                seconds,
            ),
            text: TextFamilies::new(to),
            recording: RecordingMetrics {
                active: add(to, "recording_active", "1 while --record is writing"),
                bytes: add(to, "recording_bytes", "Bytes of messages recorded"),
                dropped: add(to, "recording_dropped", "Requests and responses left out of the recording"),
            },
            models: Mutex::default(),
            registry: Mutex::new(registry),
        }
    }
}

impl Metrics {
    /// The same for every version and reload of a model.
    pub fn of_model(&self, name: &str) -> Arc<ModelMetrics> {
        let labels = vec![("model", name.to_owned())];
        let new = || ModelMetrics {
            sequences_active: self.sequences_active.get_or_create_owned(&labels),
            requests_waiting: self.requests_waiting.get_or_create_owned(&labels),
            steps: self.steps.get_or_create_owned(&labels),
            rows: self.rows.get_or_create_owned(&labels),
            sequences_expired: self.sequences_expired.get_or_create_owned(&labels),
            out_of_memory: self.out_of_memory.get_or_create_owned(&labels),
            store_writes: self.store_writes.get_or_create_owned(&labels),
            store_write_failures: self.store_write_failures.get_or_create_owned(&labels),
            store_loads: self.store_loads.get_or_create_owned(&labels),
            claims_lost: self.claims_lost.get_or_create_owned(&labels),
            batch_size: self.batch_size.get_or_create_owned(&labels),
            step_seconds: self.step_seconds.get_or_create_owned(&labels),
            queue_seconds: self.queue_seconds.get_or_create_owned(&labels),
            request_seconds: self.request_seconds.get_or_create_owned(&labels),
            succeeded: self.requests.get_or_create_owned(&with_outcome(&labels, "ok")),
            requests: self.requests.clone(),
            labels: labels.clone(),
        };
        self.models.lock().entry(name.to_owned()).or_insert_with(|| Arc::new(new())).clone()
    }

    /// Counts a load, which failed if there is an `error`.
    pub fn loaded(&self, name: &str, error: Option<&Error>) {
        let labels = with_outcome(&vec![("model", name.to_owned())], error.map_or("ok", Error::label));
        self.loads.get_or_create(&labels).inc();
    }

    pub fn of_language_model(&self, name: &str) -> TextMetrics {
        let shared = self.of_model(name);
        self.text.of_model(&shared.labels, shared.sequences_active.clone())
    }

    /// Every metric as OpenMetrics text, with memory read just now. Each device comes with its time in steps.
    pub fn render(&self, devices: impl Iterator<Item = (Device, Duration)>) -> String {
        let registry = self.registry.lock();
        self.resident_memory.set(sys::resident_bytes() as i64);
        self.version_memory.clear();
        for (device, busy) in devices {
            self.read_memory(device);
            // A step's end is timed just before it is noted, and a counter that fell would be taken for a restart.
            let counter = self.busy_seconds.get_or_create_owned(&vec![("device", device.to_string())]);
            counter.inner().fetch_max(busy.as_secs_f64().to_bits(), Ordering::Relaxed);
        }
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("writing to a string cannot fail");
        page
    }

    fn read_memory(&self, device: Device) {
        let (memory, label) = (device.memory(), ("device", device.to_string()));
        let figures = [memory.active_bytes, memory.peak_bytes, memory.reserved_bytes, memory.limit_bytes];
        for (gauge, bytes) in self.memory.iter().zip(figures) {
            gauge.get_or_create(&vec![label.clone()]).set(bytes as i64);
        }
        for (model, purpose, bytes) in device.ledger().balances() {
            let labels = vec![("model", model), label.clone(), ("purpose", purpose.name().to_owned())];
            self.model_memory.get_or_create(&labels).set(bytes as i64);
        }
        for (model, version, purpose, bytes) in device.ledger().version_balances() {
            let (version, purpose) = (version.to_string(), purpose.name().to_owned());
            let labels = vec![("model", model), ("version", version), label.clone(), ("purpose", purpose)];
            self.version_memory.get_or_create(&labels).set(bytes as i64);
        }
    }
}
