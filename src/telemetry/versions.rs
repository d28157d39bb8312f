//! Metrics by version. They are public, and docs/monitoring.md lists them.
//!
//! A version's series go when it is freed, so a server that takes a new version every day does not pile them up.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::histogram::Histogram;

use super::families::seconds_histogram;

/// Shared by a version's reloads.
#[derive(Debug)]
pub struct VersionMetrics {
    pub model: String,
    pub version: u64,
    totals: Mutex<RequestTotals>,
    request_seconds: Histogram,
    queue_seconds: Histogram,
    pub(super) step_seconds: Histogram,
}

#[derive(Debug, Clone, Default)]
pub struct RequestTotals {
    pub successes: u64,
    /// By outcome.
    pub failures: BTreeMap<&'static str, u64>,
    /// Both times are sums over the successes.
    pub queue_time: Duration,
    pub request_time: Duration,
}

impl RequestTotals {
    pub fn outcomes(&self) -> impl Iterator<Item = (&'static str, u64)> {
        [("ok", self.successes)].into_iter().chain(self.failures.clone())
    }
}

impl VersionMetrics {
    pub(super) fn succeeded(&self, queue_time: Duration, request_time: Duration) {
        self.queue_seconds.observe(queue_time.as_secs_f64());
        self.request_seconds.observe(request_time.as_secs_f64());
        let mut totals = self.totals.lock();
        totals.successes += 1;
        totals.queue_time += queue_time;
        totals.request_time += request_time;
    }

    pub(super) fn failed(&self, outcome: &'static str) {
        *self.totals.lock().failures.entry(outcome).or_default() += 1;
    }

    pub fn totals(&self) -> RequestTotals {
        self.totals.lock().clone()
    }

    fn labels(&self) -> Vec<(&'static str, String)> {
        vec![("model", self.model.clone()), ("version", self.version.to_string())]
    }
}

#[derive(Debug, Default)]
pub struct Versions(Mutex<BTreeMap<(String, u64), Weak<VersionMetrics>>>);

impl Versions {
    pub fn of(&self, model: &str, version: u64) -> Arc<VersionMetrics> {
        let mut all = self.0.lock();
        all.retain(|_, metrics| metrics.strong_count() > 0);
        let known = all.entry((model.to_owned(), version)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let metrics = Arc::new(VersionMetrics {
                model: model.to_owned(),
                version,
                totals: Mutex::default(),
                request_seconds: seconds_histogram(),
                queue_seconds: seconds_histogram(),
                step_seconds: seconds_histogram(),
            });
            *known = Arc::downgrade(&metrics);
            metrics
        })
    }

    /// Those that are served, and those that a live sequence or request still holds.
    pub fn loaded(&self) -> Vec<Arc<VersionMetrics>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl Collector for Versions {
    fn encode(&self, mut to: DescriptorEncoder) -> fmt::Result {
        let versions = self.loaded();
        let help = "Requests ended, by version and outcome";
        let mut family = to.encode_descriptor("version_requests", help, None, MetricType::Counter)?;
        for version in &versions {
            for (outcome, count) in version.totals().outcomes() {
                let labels = [version.labels(), vec![("outcome", outcome.to_owned())]].concat();
                ConstCounter::new(count).encode(family.encode_family(&labels)?)?;
            }
        }
        let mut histograms = |name, help, pick: fn(&VersionMetrics) -> &Histogram| {
            let mut family = to.encode_descriptor(name, help, None, MetricType::Histogram)?;
            versions
                .iter()
                .try_for_each(|version| pick(version).encode(family.encode_family(&version.labels())?))
        };
        histograms("version_request_duration_seconds", "Time to success, by version", |of| {
            &of.request_seconds
        })?;
        histograms("version_queue_duration_seconds", "Time to the first step, by version", |of| {
            &of.queue_seconds
        })?;
        histograms("version_step_duration_seconds", "Time of a batch, by version", |of| &of.step_seconds)
    }
}
