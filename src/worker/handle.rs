//! The worker as other threads see it.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, TrySendError};
use parking_lot::Mutex;

use super::callers::Callers;
use super::executor::{AnyJob, Erased};
use super::loads::{Loader, Loads};
use super::reply::{self, Answers, Parcel, Replier};
use super::thread::Thread;
use super::{Executor, Fatal, Permit};
use crate::api::{Error, Result};
use crate::schedule::RequestKey;
use crate::telemetry::Waiting;
use crate::torch::Device;

/// Jobs that can arrive during one step. Their bytes are bounded by the `Intake`.
const INBOX_JOBS: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ExecutorId(u64);

pub(super) enum Mail {
    Job(ExecutorId, AnyJob),
    /// There is something in the channel of orders.
    Wake,
}

pub(super) type OnTrimmed = Box<dyn FnOnce(Trimmed) + Send>;
type OnExit = Box<dyn FnOnce(Result<(), Fatal>) + Send>;

/// What must never be refused. There are at most a few for each accepted request or model.
pub(super) enum Order {
    Install(ExecutorId, Box<dyn Executor<Job = AnyJob>>),
    Retire(ExecutorId),
    Notice(ExecutorId, RequestKey),
    Trim(OnTrimmed),
    Stop(String),
}

/// What the worker's thread and others tell each other without having to queue.
#[derive(Default)]
pub(super) struct Pulse {
    pub step_began: Mutex<Option<Instant>>,
    pub holds_work: AtomicBool,
    pub steps: AtomicU64,
    pub stopped: AtomicBool,
    pub loads: Arc<Loads>,
    pub failure: OnceLock<Fatal>,
    callers: Mutex<Callers>,
    on_exit: Mutex<Option<OnExit>>,
}

impl Pulse {
    fn fail(&self, fatal: Fatal) {
        let first = self.failure.get_or_init(|| fatal);
        self.stopped.store(true, Ordering::Relaxed);
        self.callers.lock().fail_all();
        self.exit(Err(first.clone()));
    }

    fn exit(&self, outcome: Result<(), Fatal>) {
        if let Some(on_exit) = self.on_exit.lock().take() {
            on_exit(outcome);
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub low_memory: bool,
    /// There are so few cores that compute threads and the front end take them from each other.
    pub crowded: bool,
    /// A model may use fewer threads while other processes share the cores.
    pub adapts_threads: bool,
}

/// Memory before and after a trim, in that order, and how long it held the worker.
#[derive(Debug, Clone, Copy)]
pub struct Trimmed {
    pub reserved_bytes: [usize; 2],
    pub resident_bytes: [usize; 2],
    pub took: Duration,
}

impl Trimmed {
    /// Together with another device's trim that came after it. The two share the process's resident memory.
    pub fn then(self, later: Self) -> Self {
        Self {
            reserved_bytes: [0, 1].map(|index| self.reserved_bytes[index] + later.reserved_bytes[index]),
            resident_bytes: [self.resident_bytes[0], later.resident_bytes[1]],
            took: self.took.max(later.took),
        }
    }
}

pub struct Worker {
    inbox: Sender<Mail>,
    orders: Sender<Order>,
    pulse: Arc<Pulse>,
    installed: AtomicU64,
    device: Device,
}

impl Worker {
    /// For threads that run programs: TorchScript recurses, and was written for a main thread's stack.
    pub const STACK_BYTES: usize = 8 << 20;

    /// Starts the device's thread. `on_exit` is called once, when every request has had its answer.
    pub(super) fn spawn(
        name: String,
        device: Device,
        settings: Settings,
        on_exit: impl FnOnce(Result<(), Fatal>) + Send + 'static,
    ) -> std::io::Result<Arc<Self>> {
        let (inbox, mail) = crossbeam_channel::bounded(INBOX_JOBS);
        let (orders, ordered) = crossbeam_channel::unbounded();
        let pulse = Arc::new(Pulse { on_exit: Mutex::new(Some(Box::new(on_exit))), ..Pulse::default() });
        let (mut thread, its_pulse) =
            (Thread::new(device, settings, mail, ordered, pulse.clone()), pulse.clone());
        std::thread::Builder::new().name(name).stack_size(Self::STACK_BYTES).spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| thread.run()));
            match outcome.unwrap_or_else(|_| Err(Fatal("the worker panicked".into()))) {
                Ok(()) => {
                    drop(thread);
                    its_pulse.exit(Ok(()));
                }
                Err(fatal) => {
                    // Freeing a tensor on a poisoned GPU can abort the process, which is about to end anyway.
                    std::mem::forget(thread);
                    its_pulse.fail(fatal);
                }
            }
        })?;
        Ok(Arc::new(Self { inbox, orders, pulse, installed: AtomicU64::new(0), device }))
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn install<E: Executor>(self: &Arc<Self>, executor: E) -> Port<E> {
        let id = ExecutorId(self.installed.fetch_add(1, Ordering::Relaxed));
        self.order(Order::Install(id, Box::new(Erased(executor))));
        Port { address: Address { worker: self.clone(), id }, jobs: PhantomData }
    }

    /// Fails every request, giving `reason`, and ends the thread once its current step is over.
    pub fn stop(&self, reason: &str) {
        self.order(Order::Stop(reason.to_owned()));
    }

    /// For another thread that has found the device poisoned. Every caller fails at once, whatever the worker is doing.
    pub fn fail(&self, fatal: Fatal) {
        self.pulse.fail(fatal);
    }

    /// After that, nothing on the device may be freed.
    pub fn has_failed(&self) -> bool {
        self.pulse.failure.get().is_some()
    }

    /// Gives cached memory back before the next step. A worker that stops first never calls `done`.
    pub fn trim(&self, done: impl FnOnce(Trimmed) + Send + 'static) {
        self.order(Order::Trim(Box::new(done)));
    }

    /// To be held while a model loads, by one thread at a time.
    pub fn loader(&self) -> Loader {
        self.pulse.loads.join(self.device, self.inbox.clone())
    }

    pub fn is_running(&self) -> bool {
        !self.pulse.stopped.load(Ordering::Relaxed)
    }

    /// Whether any request or sequence is live.
    pub fn holds_work(&self) -> bool {
        self.pulse.holds_work.load(Ordering::Relaxed)
    }

    /// How many steps it has begun.
    pub fn steps(&self) -> u64 {
        self.pulse.steps.load(Ordering::Relaxed)
    }

    /// How long the current step has taken so far.
    pub fn step_age(&self) -> Duration {
        self.pulse.step_began.lock().map_or(Duration::ZERO, |began| began.elapsed())
    }

    fn order(&self, order: Order) {
        // Neither can be lost: a worker with a full inbox is awake, and one that has gone needs no orders.
        _ = self.orders.send(order);
        _ = self.inbox.try_send(Mail::Wake);
    }
}

#[derive(Clone)]
pub(super) struct Address {
    worker: Arc<Worker>,
    id: ExecutorId,
}

impl Address {
    /// A request without a key is still in the inbox, and will be looked at when it comes out.
    pub fn notify(&self, key: Option<RequestKey>) {
        if let Some(key) = key {
            self.worker.order(Order::Notice(self.id, key));
        }
    }
}

/// The way in to one executor. Once this is dropped, the executor finishes its requests and goes.
pub struct Port<E: Executor> {
    address: Address,
    jobs: PhantomData<fn(E::Job)>,
}

impl<E: Executor> Port<E> {
    pub fn submit<P: Parcel>(
        &self,
        permit: Permit,
        waiting: Waiting,
        job: impl FnOnce(Replier<P>) -> E::Job,
    ) -> Result<Answers<P>> {
        let Address { worker, id } = &self.address;
        let (replier, answers) = reply::channel(self.address.clone(), permit, waiting);
        let shutting_down = || Error::Unavailable("the server is shutting down".into());
        if !worker.pulse.callers.lock().add(answers.caller()) {
            return Err(shutting_down());
        }
        match worker.inbox.try_send(Mail::Job(*id, Box::new(job(replier)))) {
            Ok(()) => Ok(answers),
            Err(TrySendError::Full(_)) => Err(Error::Unavailable(format!(
                "the queue is full: {INBOX_JOBS} requests arrived during one step"
            ))),
            Err(TrySendError::Disconnected(_)) => Err(shutting_down()),
        }
    }
}

impl<E: Executor> Drop for Port<E> {
    fn drop(&mut self) {
        self.address.worker.order(Order::Retire(self.address.id));
    }
}
