//! What the worker asks of a model.

use std::sync::Arc;
use std::time::Instant;

use super::inbox::AnyJob;
use super::loads::{LoadEpoch, Loads};
use super::wakeup::Wakeup;
use crate::schedule::{RequestKey, StateBudget};

/// What executors on one device share.
pub struct Context {
    pub budget: StateBudget,
    pub now: Instant,
    /// When a request last arrived or a message left, either of which keeps the front end busy.
    pub traffic_at: Instant,
    /// Set by an executor whose step did not fit. Before the next step, all are asked to release memory.
    pub wants_memory: bool,
    /// What waiting requests need durable sequences to give up. Executors add to it when they are polled.
    pub wanted_bytes: usize,
    pub is_draining: bool,
    pub(super) loads: Arc<Loads>,
    /// Taken at the start of each turn.
    pub(super) load_epoch: LoadEpoch,
    clock: Clock,
}

/// `Instant::now`, except in a simulation.
pub type Clock = fn() -> Instant;

impl Context {
    pub(super) fn new(loads: Arc<Loads>, clock: Clock) -> Self {
        let (budget, now, load_epoch) = (StateBudget::default(), clock(), loads.epoch());
        Self {
            budget,
            now,
            traffic_at: now,
            wants_memory: false,
            wanted_bytes: 0,
            is_draining: false,
            loads,
            load_epoch,
            clock,
        }
    }

    /// Brings `now` up to date, after something that took time.
    pub fn read_clock(&mut self) {
        self.now = (self.clock)();
    }

    /// Whether a model has been loading during this turn, so that a lack of memory may pass.
    pub fn is_beside_a_load(&self) -> bool {
        self.loads.any_since(self.load_epoch)
    }
}

/// The device can no longer be trusted. The worker fails every request and stops.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Fatal(pub String);

/// When an executor next needs the worker.
#[derive(Debug, Clone, Copy)]
pub struct ExecutorStatus {
    /// When it can step. A time that is not after `Context::now` means at once.
    pub next_step: Option<Instant>,
    /// When it must be polled again, even if nothing arrives.
    pub next_deadline: Option<Instant>,
    /// It holds a request. Without one it is polled only after a job or a notice, or at its next deadline.
    pub has_requests: bool,
    /// It holds no request and no sequence.
    pub empty: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Launch {
    /// Nothing is left to do for this step.
    Complete,
    /// The device is at work on it. No other step is launched before `complete` has been called.
    InFlight,
}

/// One model's requests, state and batching. Every call comes from the worker's thread, and only `launch`
/// and `complete` may take long.
pub trait Executor: Send + 'static {
    /// A validated request, with its [`ReplySender`](super::reply::ReplySender).
    type Job: Send
    where
        Self: Sized;

    fn submit(&mut self, job: Self::Job, context: &mut Context)
    where
        Self: Sized;

    /// Gives it the means to be polled when work on another thread is over.
    fn bind(&mut self, _: Wakeup) {}

    /// The client of this request has gone, or has caught up on its reading. The key may be stale.
    fn notice(&mut self, key: RequestKey, context: &mut Context);

    /// Attends to arrivals and deadlines.
    fn poll(&mut self, context: &mut Context) -> ExecutorStatus;

    /// Plans one batch and gives it to the device. `submit`, `notice` and `poll` may come while it is in flight.
    fn launch(&mut self, context: &mut Context) -> Result<Launch, Fatal>;

    /// Waits for the step in flight, commits it and emits its answers.
    fn complete(&mut self, _: &mut Context) -> Result<(), Fatal> {
        Ok(())
    }

    /// Frees what it keeps only to be quicker. No step is in flight.
    fn release_memory(&mut self) {}

    /// Begins to move durable sequences out of memory, and takes their bytes off `Context::wanted_bytes`.
    fn evict(&mut self, _: &mut Context) {}

    /// Ends the sequences that no request is using: nobody can reach them any more.
    fn drop_idle(&mut self, context: &mut Context);

    /// Fails every request, giving `reason`.
    fn abort(&mut self, reason: &str, context: &mut Context);

    /// Checks its own books, and adds up what it holds of the device's budget.
    #[cfg(test)]
    fn audit(&self, _: &mut crate::schedule::Recount) {}
}

/// Lets the worker hold executors with different jobs in one list. `Self: Sized` keeps `Job` out of the trait object.
pub(super) trait AnyExecutor: Executor {
    fn submit_any(&mut self, job: AnyJob, context: &mut Context);
}

impl<E: Executor> AnyExecutor for E {
    fn submit_any(&mut self, job: AnyJob, context: &mut Context) {
        self.submit(*job.downcast().expect("a handle takes only its own executor's jobs"), context);
    }
}
