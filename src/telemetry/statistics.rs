//! The running totals behind `ModelStatistics`, for one version of a model.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::versions::VersionMetrics;

/// Where a request's time went. The whole time of each batch that it was in counts.
#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    pub queue: Duration,
    pub input: Duration,
    pub program: Duration,
    pub output: Duration,
}

impl std::ops::AddAssign for Timing {
    fn add_assign(&mut self, other: Self) {
        self.queue += other.queue;
        self.input += other.input;
        self.program += other.program;
        self.output += other.output;
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct StatisticsSnapshot {
    pub successes: u64,
    pub success_time: Duration,
    pub failures: u64,
    pub failure_time: Duration,
    /// This, `timing` and `last_success` cover only successful requests.
    pub rows: u64,
    pub timing: Timing,
    pub last_success: Option<SystemTime>,
    pub batches: u64,
}

#[derive(Debug, Default)]
pub struct Statistics {
    /// One lock rather than an atomic each: perf_analyzer aborts if it reads counts that disagree.
    totals: Mutex<StatisticsSnapshot>,
    metrics: OnceLock<Arc<VersionMetrics>>,
}

impl Statistics {
    /// From now on, what it counts shows in the version's metrics too.
    pub fn export_to(&self, metrics: Arc<VersionMetrics>) {
        _ = self.metrics.set(metrics);
    }

    pub(super) fn succeeded(&self, rows: usize, total: Duration, timing: Timing) {
        self.metrics.get().inspect(|metrics| metrics.succeeded(timing.queue, total));
        let mut totals = self.totals.lock();
        totals.successes += 1;
        totals.success_time += total;
        totals.rows += rows as u64;
        totals.timing += timing;
        totals.last_success = Some(SystemTime::now());
    }

    pub(super) fn failed(&self, outcome: &'static str, total: Duration) {
        self.metrics.get().inspect(|metrics| metrics.failed(outcome));
        let mut totals = self.totals.lock();
        totals.failures += 1;
        totals.failure_time += total;
    }

    pub(super) fn ran_batch(&self, time: Duration) {
        self.metrics.get().inspect(|metrics| metrics.step_seconds.observe(time.as_secs_f64()));
        self.totals.lock().batches += 1;
    }

    pub fn read(&self) -> StatisticsSnapshot {
        *self.totals.lock()
    }
}
