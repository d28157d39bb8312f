//! A fork-join pool for jobs of tens of microseconds.
//!
//! Each thread starts on its own run of a job's tasks, which keeps its reads sequential, and then takes from
//! the others' runs. A helper takes part only if it arrives while tasks are left: one that is asleep or has
//! lost its core delays nobody.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Covers the gap between two jobs of a step. After it a waiting thread offers its core to others.
const SPIN: Duration = Duration::from_micros(20);
/// Covers the gap between two steps. After it a helper sleeps.
const STAY_AWAKE: Duration = Duration::from_micros(500);

// `Shared::state` packs the job's number, whether helpers may still join it, and how many are working on it.
const WORKERS_MASK: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

pub struct ThreadPool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

struct Shared {
    state: AtomicU64,
    /// Valid while the job is open or has workers.
    job: AtomicPtr<Job<'static>>,
    /// The next task of each thread's run.
    cursors: Box<[Cursor]>,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

/// Alone on its cache lines, so that claiming from one's own run is cheap.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

impl ThreadPool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let threads = threads.clamp(1, WORKERS_MASK as usize);
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: AtomicPtr::default(),
            cursors: (0..threads).map(|_| Cursor::default()).collect(),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let mut pool = Self { shared, helpers: Vec::new() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            pool.helpers.push(builder.spawn(move || shared.help(index))?);
        }
        Ok(pool)
    }

    /// Calls `run` exactly once with each of `0..tasks`, and returns when all have finished.
    pub fn run(&mut self, tasks: usize, run: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(run);
        }
        let shared = &*self.shared;
        let job = Job { tasks, run: &run };
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(shared.run_start(&job, thread), Relaxed);
        }
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(NEXT_JOB | OPEN, Release);
        for helper in &self.helpers {
            // Only an atomic swap, unless the helper sleeps.
            helper.thread().unpark();
        }

        shared.work(&job, 0);

        shared.state.fetch_and(!OPEN, Relaxed);
        let since = Instant::now();
        while shared.state.load(Acquire) & WORKERS_MASK != 0 {
            pause(since.elapsed());
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Relaxed);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            // A helper catches its tasks' panics, so there is no error to report.
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn run_start(&self, job: &Job, thread: usize) -> usize {
        job.tasks * thread / self.cursors.len()
    }

    /// Runs tasks until none is unclaimed. Never unwinds: the job must outlive every thread's use of it.
    fn work(&self, job: &Job, thread: usize) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (thread..self.cursors.len()).chain(0..thread) {
                let (cursor, end) = (&self.cursors[owner].0, self.run_start(job, owner + 1));
                while let task = cursor.fetch_add(1, Relaxed)
                    && task < end
                {
                    (job.run)(task);
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    /// The loop of a helper thread.
    fn help(&self, thread: usize) {
        let mut last_job = 0;
        let mut idle_since = Instant::now();
        while !self.stopping.load(Relaxed) {
            let state = self.state.load(Relaxed);
            if state / NEXT_JOB == last_job {
                match idle_since.elapsed() {
                    idle if idle < STAY_AWAKE => pause(idle),
                    _ => thread::park(),
                }
                continue;
            }
            if state & OPEN != 0 {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_err() {
                    continue;
                }
                // SAFETY: we joined while the job was open, so `run` has published it, and keeps it alive until
                // we leave.
                self.work(unsafe { &*self.job.load(Relaxed) }, thread);
                self.state.fetch_sub(1, Release);
            }
            last_job = state / NEXT_JOB;
            idle_since = Instant::now();
        }
    }
}

fn pause(waited: Duration) {
    if waited < SPIN { std::hint::spin_loop() } else { thread::yield_now() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_helpers_are_awake_or_asleep() {
        let mut pool = ThreadPool::new(4).unwrap();
        for round in 0..3000 {
            let runs: Vec<_> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), |task| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "round {round}");
            if round % 500 == 0 {
                thread::sleep(2 * STAY_AWAKE);
            }
        }
    }

    #[test]
    fn sleeping_helper_wakes_for_a_job() {
        let mut pool = ThreadPool::new(2).unwrap();
        thread::sleep(4 * STAY_AWAKE);
        let both = std::sync::Barrier::new(2);
        pool.run(2, |_| _ = both.wait());
    }

    #[test]
    fn panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let mut pool = ThreadPool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, 7)))).is_err());
        pool.run(8, |_| {});
    }
}
