//! The running totals behind `ModelStatistics`, for one version of a model.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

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

/// One lock rather than an atomic each: perf_analyzer aborts if it reads counts that disagree.
#[derive(Debug, Default)]
pub struct Statistics(Mutex<StatisticsSnapshot>);

impl Statistics {
    pub(super) fn succeeded(&self, rows: usize, total: Duration, timing: Timing) {
        let mut totals = self.0.lock();
        totals.successes += 1;
        totals.success_time += total;
        totals.rows += rows as u64;
        totals.timing += timing;
        totals.last_success = Some(SystemTime::now());
    }

    pub(super) fn failed(&self, total: Duration) {
        let mut totals = self.0.lock();
        totals.failures += 1;
        totals.failure_time += total;
    }

    pub fn ran_batch(&self) {
        self.0.lock().batches += 1;
    }

    pub fn read(&self) -> StatisticsSnapshot {
        *self.0.lock()
    }
}
