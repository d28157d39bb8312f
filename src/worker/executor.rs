//! What the worker asks of a model.

use std::any::Any;
use std::time::Instant;

use super::loads::{Loads, Mark};
use crate::schedule::{RequestKey, Room};

/// What executors on one device share.
pub struct Context {
    pub room: Room,
    pub now: Instant,
    /// When a request last arrived or a message left, either of which keeps the front end busy.
    pub traffic_at: Instant,
    pub(super) loads: Loads,
    /// Taken at the start of each turn.
    pub(super) mark: Mark,
}

impl Context {
    /// Whether a model has been loading during this turn, so that a lack of memory may pass.
    pub fn is_beside_a_load(&self) -> bool {
        self.loads.any_since(self.mark)
    }
}

/// The device can no longer be trusted. The worker fails every request and stops.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fatal(pub String);

/// When an executor next needs the worker.
#[derive(Debug, Clone, Copy)]
pub struct Outlook {
    /// When it can step. A time that is not after `Context::now` means at once.
    pub next_step: Option<Instant>,
    /// When it must be polled again, even if nothing arrives.
    pub next_deadline: Option<Instant>,
    /// It holds no request and no sequence.
    pub empty: bool,
}

/// One model's requests, state and batching. Every call comes from the worker's thread, and only `step`
/// may take long.
pub trait Executor: Send + 'static {
    /// A validated request, with its [`Replier`](super::reply::Replier).
    type Job: Send;

    fn submit(&mut self, job: Self::Job, context: &mut Context);

    /// The client of this request has gone, or has caught up on its reading. The key may be stale.
    fn notice(&mut self, key: RequestKey, context: &mut Context);

    /// Attends to arrivals and deadlines.
    fn poll(&mut self, context: &mut Context) -> Outlook;

    /// Plans, runs, commits and emits one batch.
    fn step(&mut self, context: &mut Context) -> Result<(), Fatal>;

    /// Ends the sequences that no request is using: nobody can reach them any more.
    fn drop_idle(&mut self, context: &mut Context);

    /// Fails every request, giving `reason`.
    fn abort(&mut self, reason: &str, context: &mut Context);
}

/// A job on its way through the inbox, which all kinds of executor share.
pub(super) type AnyJob = Box<dyn Any + Send>;

/// Lets the worker hold executors with different jobs in one list.
pub(super) struct Erased<E>(pub E);

impl<E: Executor> Executor for Erased<E> {
    type Job = AnyJob;

    fn submit(&mut self, job: AnyJob, context: &mut Context) {
        self.0.submit(*job.downcast().expect("a port takes only its own executor's jobs"), context);
    }

    fn notice(&mut self, key: RequestKey, context: &mut Context) {
        self.0.notice(key, context);
    }

    fn poll(&mut self, context: &mut Context) -> Outlook {
        self.0.poll(context)
    }

    fn step(&mut self, context: &mut Context) -> Result<(), Fatal> {
        self.0.step(context)
    }

    fn drop_idle(&mut self, context: &mut Context) {
        self.0.drop_idle(context);
    }

    fn abort(&mut self, reason: &str, context: &mut Context) {
        self.0.abort(reason, context);
    }
}
