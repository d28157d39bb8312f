//! The worker as other threads see it.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crossbeam_channel::TrySendError;

use super::command::{Command, ExecutorAddress, Senders};
use super::executor::Clock;
use super::inbox::{ExecutorId, INBOX_JOBS, InboxItem};
use super::reply::{self, ReplyItem, ReplyReceiver, ReplySender};
use super::status::WorkerStatus;
use super::worker_loop::WorkerLoop;
use super::{Executor, Fatal, Loader, Permit, Trimmed, Wakeup, WorkerSettings};
use crate::api::{Error, Result};
use crate::telemetry::{Activity, WaitingGuard};
use crate::torch::Device;

pub struct Worker {
    senders: Arc<Senders>,
    status: Arc<WorkerStatus>,
    installed: AtomicU64,
    device: Device,
}

impl Worker {
    /// For threads that run programs: TorchScript recurses, and was written for a main thread's stack.
    pub const STACK_BYTES: usize = 8 << 20;

    /// A worker, and the loop that some thread must run for it.
    pub fn new(device: Device, settings: WorkerSettings, clock: Clock) -> (Self, WorkerLoop) {
        let (inbox, jobs) = crossbeam_channel::bounded(INBOX_JOBS);
        let (commands, commanded) = crossbeam_channel::unbounded();
        let (senders, status) = (Arc::new(Senders { inbox, commands }), Arc::<WorkerStatus>::default());
        let worker_loop = WorkerLoop::new(device, settings, jobs, commanded, status.clone(), clock);
        (Self { senders, status, installed: AtomicU64::new(0), device }, worker_loop)
    }

    /// Starts the device's thread. `on_exit` is called once, when every request has had its answer.
    pub(super) fn spawn(
        name: String,
        device: Device,
        settings: WorkerSettings,
        on_exit: impl FnOnce(Result<(), Fatal>) + Send + 'static,
    ) -> std::io::Result<Arc<Self>> {
        let (worker, mut worker_loop) = Self::new(device, settings, Instant::now);
        let status = worker.status.clone();
        *status.on_exit.lock() = Some(Box::new(on_exit));
        std::thread::Builder::new().name(name).stack_size(Self::STACK_BYTES).spawn(move || {
            let outcome = status.activity.run(|| catch_unwind(AssertUnwindSafe(|| worker_loop.run())));
            match outcome.unwrap_or_else(|_| Err(Fatal("the worker panicked".into()))) {
                Ok(()) => {
                    drop(worker_loop);
                    status.exit(Ok(()));
                }
                Err(fatal) => {
                    // Freeing a tensor on a poisoned GPU can abort the process, which is about to end anyway.
                    std::mem::forget(worker_loop);
                    status.fail(fatal);
                }
            }
        })?;
        Ok(Arc::new(worker))
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn install<E: Executor>(&self, mut executor: E) -> ExecutorHandle<E> {
        let id = ExecutorId(self.installed.fetch_add(1, Ordering::Relaxed));
        let senders = Arc::downgrade(&self.senders);
        executor.bind(Wakeup::new(move || {
            senders.upgrade().iter().for_each(|senders| senders.command(Command::Poll(id)))
        }));
        self.senders.command(Command::Install(id, Box::new(executor)));
        let address = ExecutorAddress { senders: self.senders.clone(), id };
        ExecutorHandle { address, status: self.status.clone(), jobs: PhantomData }
    }

    /// Fails every request, giving `reason`, and ends the thread once its current step is over.
    pub fn stop(&self, reason: &str) {
        self.senders.command(Command::Stop(reason.to_owned()));
    }

    /// From now on, durable sequences leave for their store as soon as they are idle.
    pub fn drain(&self) {
        self.senders.command(Command::Drain);
    }

    /// For another thread that has found the device poisoned. Every caller fails at once, whatever the worker is doing.
    pub fn fail(&self, fatal: Fatal) {
        self.status.fail(fatal);
    }

    /// After that, nothing on the device may be freed.
    pub fn has_failed(&self) -> bool {
        self.status.failure.get().is_some()
    }

    /// Gives cached memory back before the next step. A worker that stops first never calls `done`.
    pub fn trim(&self, done: impl FnOnce(Trimmed) + Send + 'static) {
        self.senders.command(Command::Trim(Box::new(done)));
    }

    /// To be held while a model loads, by one thread at a time.
    pub fn loader(&self) -> Loader {
        self.status.loads.loader(self.device, self.senders.inbox.clone())
    }

    pub fn is_running(&self) -> bool {
        !self.status.stopped.load(Ordering::Relaxed)
    }

    /// Whether any request or sequence is live.
    pub fn holds_work(&self) -> bool {
        self.status.holds_work.load(Ordering::Relaxed)
    }

    /// How many steps it has begun.
    pub fn steps(&self) -> u64 {
        self.status.steps.load(Ordering::Relaxed)
    }

    /// The step that it is running, if any.
    pub fn activity(&self) -> &Arc<Activity> {
        &self.status.activity
    }
}

/// The way in to one executor. Once this is dropped, the executor finishes its requests and goes.
pub struct ExecutorHandle<E: Executor> {
    address: ExecutorAddress,
    status: Arc<WorkerStatus>,
    jobs: PhantomData<fn(E::Job)>,
}

impl<E: Executor> ExecutorHandle<E> {
    pub fn submit<P: ReplyItem>(
        &self,
        permit: Permit,
        waiting: WaitingGuard,
        job: impl FnOnce(ReplySender<P>) -> E::Job,
    ) -> Result<ReplyReceiver<P>> {
        let ExecutorAddress { senders, id } = &self.address;
        let (replier, answers) = reply::channel(self.address.clone(), permit, waiting);
        if !self.status.accepted.lock().add(answers.request()) {
            return Err(Error::shutting_down());
        }
        match senders.inbox.try_send(InboxItem::Job(*id, Box::new(job(replier)))) {
            Ok(()) => Ok(answers),
            Err(TrySendError::Full(_)) => Err(Error::Unavailable(format!(
                "the queue is full: {INBOX_JOBS} requests arrived during one step"
            ))),
            Err(TrySendError::Disconnected(_)) => Err(Error::shutting_down()),
        }
    }
}

impl<E: Executor> Drop for ExecutorHandle<E> {
    fn drop(&mut self) {
        self.address.senders.command(Command::Retire(self.address.id));
    }
}
