//! The distribution of a duration, in memory that does not depend on the count.

use std::time::Duration;

use hdrhistogram::Histogram;

const NANOS_PER_SECOND: f64 = 1e9;

#[derive(Clone)]
pub struct Distribution {
    nanos: Histogram<u64>,
    /// Kept exactly, so that no percentile is rounded past a time that was measured.
    least: Duration,
    most: Duration,
    total_seconds: f64,
}

impl Default for Distribution {
    fn default() -> Self {
        Self::with_digits(3)
    }
}

impl Distribution {
    pub fn with_digits(significant: u8) -> Self {
        let nanos = Histogram::new(significant).expect("a histogram takes up to five digits");
        Self { nanos, least: Duration::MAX, most: Duration::ZERO, total_seconds: 0.0 }
    }

    pub fn add(&mut self, time: Duration) {
        let nanos = time.as_nanos().min(1 << 60) as u64;
        self.nanos.record(nanos).expect("the histogram grows to fit");
        (self.least, self.most) = (self.least.min(time), self.most.max(time));
        self.total_seconds += time.as_secs_f64();
    }

    pub fn merge(&mut self, other: &Self) {
        self.nanos.add(&other.nanos).expect("the histogram grows to fit");
        (self.least, self.most) = (self.least.min(other.least), self.most.max(other.most));
        self.total_seconds += other.total_seconds;
    }

    pub fn count(&self) -> u64 {
        self.nanos.len()
    }

    /// In seconds, by nearest rank. 0 gives the least and 1 the most.
    pub fn quantile(&self, quantile: f64) -> f64 {
        self.within_bounds(if quantile > 0.0 { self.nanos.value_at_quantile(quantile) } else { 0 })
    }

    /// The figures that every form of the summary shows, in seconds and in the order of `FIGURE_NAMES`.
    pub fn figures(&self) -> Option<[f64; 5]> {
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0].map(|quantile| self.quantile(quantile));
        (self.count() > 0).then(|| [self.total_seconds / self.count() as f64, p50, p90, p99, max])
    }

    /// Seconds, and how often they were measured.
    pub fn values(&self) -> impl Iterator<Item = (f64, u64)> {
        self.nanos
            .iter_recorded()
            .map(|step| (self.within_bounds(step.value_iterated_to()), step.count_at_value()))
    }

    fn within_bounds(&self, nanos: u64) -> f64 {
        (nanos as f64 / NANOS_PER_SECOND).max(self.least.as_secs_f64()).min(self.most.as_secs_f64())
    }
}

pub const FIGURE_NAMES: [&str; 5] = ["mean", "p50", "p90", "p99", "max"];
