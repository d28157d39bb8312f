//! What all metrics are built from. A family is one named metric, with a value for each set of labels.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub type Labels = Vec<(&'static str, String)>;
pub type Counters = Family<Labels, Counter>;
pub type Gauges = Family<Labels, Gauge>;
pub type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// Registers a counter or a gauge, or a family of them.
pub fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub fn histograms(registry: &mut Registry, name: &str, help: &str, new: fn() -> Histogram) -> Histograms {
    let family = Histograms::new_with_constructor(new);
    registry.register(name, help, family.clone());
    family
}

/// From 50 microseconds to 105 seconds.
pub fn seconds_histogram() -> Histogram {
    Histogram::new(exponential_buckets(5e-5, 2.0, 22))
}

/// One executor's part of a gauge. After a reload, the old executor counts too until its requests end.
pub struct GaugeShare {
    gauge: Gauge,
    own: i64,
}

impl GaugeShare {
    pub fn of(gauge: Gauge) -> Self {
        Self { gauge, own: 0 }
    }

    pub fn set(&mut self, value: usize) {
        self.gauge.inc_by(value as i64 - self.own);
        self.own = value as i64;
    }
}

impl Drop for GaugeShare {
    fn drop(&mut self) {
        self.set(0);
    }
}
