//! The loop of the device's thread: take in what has arrived, choose a model, run one of its steps.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::active_set::{ActiveSet, Activity};
use super::command::{Command, OnTrimmed};
use super::executor::{AnyExecutor, Clock};
use super::inbox::{ExecutorId, InboxItem};
use super::status::WorkerStatus;
use super::thread_policy::ThreadPolicy;
use super::{Context, Fatal, Launch, Trimmed};
use crate::schedule::{DeviceTime, FairShare};
use crate::sys::{resident_bytes, team_core_time, thread_time};
use crate::torch::Device;

/// Under `--low-memory`, a pause this long counts as idle. A client's own round trip is shorter.
const TRIM_AFTER: Duration = Duration::from_millis(50);
/// Messages are freed once their clients have read them, which the worker does not hear of.
const TRIM_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// The front end counts as busy for this long after a request or a message.
const BUSY_AFTER_TRAFFIC: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Copy, Default)]
pub struct WorkerSettings {
    pub low_memory: bool,
    /// There are so few cores that compute threads and the front end take them from each other.
    pub crowded: bool,
    /// A model may use fewer threads while other processes share the cores.
    pub adapts_threads: bool,
}

/// How one turn of the loop ended.
pub enum Turn {
    Stepped,
    /// Nothing can step before this time, unless something arrives.
    IdleUntil(Option<Instant>),
    Stopped,
}

struct InstalledExecutor {
    executor: Box<dyn AnyExecutor>,
    device_time: DeviceTime,
    can_step: bool,
    in_flight: bool,
    /// It held a request or a sequence when it was last polled.
    holds_work: bool,
    thread_policy: ThreadPolicy,
    /// Its handle is gone, so it goes too once it is empty.
    retired: bool,
}

pub struct WorkerLoop {
    device: Device,
    settings: WorkerSettings,
    inbox: Receiver<InboxItem>,
    commands: Receiver<Command>,
    status: Arc<WorkerStatus>,
    executors: ActiveSet<InstalledExecutor>,
    executors_with_work: usize,
    fair_share: FairShare,
    context: Context,
    /// When to empty the allocator's cache, if no step comes first.
    trim_at: Option<Instant>,
    /// They wait here while a step is in flight.
    trims: Vec<OnTrimmed>,
    stop_reason: Option<String>,
    /// What ended the last sleep. It is the first of the inbox.
    woken_by: Option<InboxItem>,
}

impl WorkerLoop {
    pub(super) fn new(
        device: Device,
        settings: WorkerSettings,
        inbox: Receiver<InboxItem>,
        commands: Receiver<Command>,
        status: Arc<WorkerStatus>,
        clock: Clock,
    ) -> Self {
        let context = Context::new(status.loads.clone(), clock);
        Self {
            device,
            settings,
            inbox,
            commands,
            status,
            executors: ActiveSet::new(),
            executors_with_work: 0,
            fair_share: FairShare::default(),
            context,
            trim_at: None,
            trims: Vec::new(),
            stop_reason: None,
            woken_by: None,
        }
    }

    pub(super) fn run(&mut self) -> Result<(), Fatal> {
        self.device.attach_worker().map_err(|fault| Fatal(fault.to_string()))?;
        loop {
            match self.turn()? {
                Turn::Stepped => {}
                Turn::IdleUntil(wake) => self.sleep(wake),
                Turn::Stopped => return Ok(()),
            }
        }
    }

    /// Runs at most one step, and never sleeps.
    pub fn turn(&mut self) -> Result<Turn, Fatal> {
        if let Some(fatal) = self.status.failure.get() {
            return Err(fatal.clone());
        }
        self.receive();
        while let Some(done) = self.trims.pop() {
            done(self.trim());
        }
        self.measure_capacity();
        let wake = self.poll();
        if let Some(reason) = &self.stop_reason {
            self.executors
                .activate_all()
                .for_each(|installed| installed.executor.abort(reason, &mut self.context));
            return Ok(Turn::Stopped);
        }
        Ok(if self.step()? { Turn::Stepped } else { Turn::IdleUntil(wake) })
    }

    #[cfg(test)]
    pub fn audit(&self) {
        let mut recount = Default::default();
        self.executors.all().for_each(|installed| installed.executor.audit(&mut recount));
        self.context.budget.audit(recount);
    }

    /// Takes what is there now and no more, so that a flood of arrivals cannot hold up the next step.
    fn receive(&mut self) {
        self.context.read_clock();
        // Counted before commands are read, because an executor is installed before any job is sent to it.
        let queued = self.inbox.len();
        self.run_commands();
        for _ in 0..queued + usize::from(self.woken_by.is_some()) {
            match self.woken_by.take().or_else(|| self.inbox.try_recv().ok()) {
                Some(InboxItem::Job(id, job)) => {
                    let installed =
                        self.executors.activate(id).expect("an executor outlives the jobs sent to it");
                    installed.executor.submit_any(job, &mut self.context);
                    self.context.traffic_at = self.context.now;
                }
                Some(InboxItem::Wake) | None => {}
            }
        }
    }

    fn run_commands(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            self.expect_idle();
            match command {
                Command::Install(id, executor) => {
                    let installed = InstalledExecutor {
                        executor,
                        device_time: DeviceTime::default(),
                        can_step: false,
                        in_flight: false,
                        holds_work: false,
                        thread_policy: ThreadPolicy::new(self.device.threads()),
                        retired: false,
                    };
                    self.executors.insert(id, installed);
                }
                Command::Retire(id) => {
                    self.executors.activate(id).expect("a handle retires once").retired = true
                }
                Command::Notice(id, key) => {
                    if let Some(installed) = self.executors.activate(id) {
                        installed.executor.notice(key, &mut self.context);
                    }
                }
                Command::Poll(id) => _ = self.executors.activate(id),
                Command::Drain => {
                    self.context.is_draining = true;
                    _ = self.executors.activate_all();
                }
                Command::Trim(done) => self.trims.push(done),
                Command::Stop(reason) => self.stop_reason = Some(reason),
            }
        }
    }

    /// Polls the executors that have a request, a notice or a due deadline. Returns when to poll again.
    fn poll(&mut self) -> Option<Instant> {
        let context = &mut self.context;
        let (mut wake, changes) = (None, context.budget.changes());
        context.wanted_bytes = 0;
        self.executors.review(context.now, |installed| {
            if installed.retired {
                installed.executor.drop_idle(context);
            }
            let status = installed.executor.poll(context);
            installed.can_step = status.next_step.is_some_and(|due| due <= context.now);
            self.executors_with_work -= usize::from(installed.holds_work);
            installed.holds_work = !status.empty;
            self.executors_with_work += usize::from(installed.holds_work);
            let due = status.next_step.into_iter().chain(status.next_deadline).min();
            match (status.has_requests || installed.in_flight, installed.retired) {
                (false, false) => return Activity::IdleUntil(due),
                // Jobs for a retired executor may still be in the inbox.
                (false, true) if status.empty && self.inbox.is_empty() => return Activity::Remove,
                _ => wake = wake.into_iter().chain(due).min(),
            }
            Activity::Active
        });
        if context.wanted_bytes > 0 {
            self.executors.activate_all().for_each(|installed| installed.executor.evict(context));
        }
        self.status.holds_work.store(self.executors_with_work > 0, Ordering::Relaxed);
        context.loads.set_loadable_bytes(context.budget.loadable_bytes());
        if context.budget.changes() != changes {
            // A model may have freed what one that was polled before it is waiting for.
            wake = Some(context.now);
            self.expect_idle();
        }
        wake.into_iter().chain(self.executors.next_deadline()).min()
    }

    /// Between steps, whatever is active and not state is weights, or belongs to a load and may come back.
    fn measure_capacity(&mut self) {
        let context = &mut self.context;
        context.load_epoch = context.loads.epoch();
        context.budget.load_bytes = context.loads.claimed_bytes();
        let (loaded_bytes, capacity_bytes) =
            (self.device.ledger().loaded_bytes(), self.device.capacity_bytes());
        // A load that is waiting for room may not have been freed yet.
        let may_return = context.is_beside_a_load() || context.budget.load_bytes > 0;
        if capacity_bytes > context.budget.capacity_bytes || !may_return {
            context.budget.capacity_bytes = capacity_bytes;
            context.loads.set_known_bytes(loaded_bytes);
        }
    }

    /// False when no model has anything to run.
    fn step(&mut self) -> Result<bool, Fatal> {
        let ready = self.executors.active().filter(|(_, installed)| installed.can_step);
        let Some(id) = self.fair_share.pick(ready.map(|(id, installed)| (installed.device_time, id))) else {
            return Ok(false);
        };
        let began = self.context.now;
        let beside_traffic = self.settings.crowded && began - self.context.traffic_at < BUSY_AFTER_TRAFFIC;
        let cpu_before = beside_traffic.then(thread_time);
        let threads = stepping(&mut self.executors, id).thread_policy.threads(beside_traffic);
        self.device.use_threads(threads);

        self.status.steps.fetch_add(1, Ordering::Relaxed);
        self.status.activity.begin(began);
        self.launch_and_complete(id)?;
        self.context.read_clock();
        self.status.activity.end(self.context.now);

        let (installed, took) = (stepping(&mut self.executors, id), self.context.now - began);
        // On a GPU, a step's time says nothing about the host's threads.
        if self.settings.adapts_threads && self.device.is_cpu() {
            installed.thread_policy.stepped(threads, took, self.context.now, team_core_time);
        }
        if let Some(before) = cpu_before {
            installed.thread_policy.stepped_beside_traffic(threads, thread_time() - before);
        }
        self.fair_share.charge(&mut installed.device_time, took);
        if std::mem::take(&mut self.context.wants_memory) {
            self.release_memory();
        }
        self.expect_idle();
        Ok(true)
    }

    /// While the device works, the host takes in and opens the requests that have arrived.
    fn launch_and_complete(&mut self, id: ExecutorId) -> Result<(), Fatal> {
        let installed = stepping(&mut self.executors, id);
        if installed.executor.launch(&mut self.context)? == Launch::Complete {
            return Ok(());
        }
        installed.in_flight = true;
        if !self.inbox.is_empty() {
            self.receive();
            self.poll();
        }
        let installed = stepping(&mut self.executors, id);
        installed.in_flight = false;
        installed.executor.complete(&mut self.context)
    }

    fn release_memory(&mut self) {
        self.executors.activate_all().for_each(|installed| installed.executor.release_memory());
    }

    fn trim(&mut self) -> Trimmed {
        let device = self.device;
        let read = || (device.memory().reserved_bytes, resident_bytes());
        let (before, began) = (read(), Instant::now());
        self.release_memory();
        device.trim();
        let (took, after) = (began.elapsed(), read());
        // Or the next step would be charged for it.
        self.context.read_clock();
        Trimmed { reserved_bytes: [before.0, after.0], resident_bytes: [before.1, after.1], took }
    }

    fn expect_idle(&mut self) {
        self.trim_at = self.settings.low_memory.then(|| self.context.now + TRIM_AFTER);
    }

    /// Waits for the inbox, but not past `wake`.
    fn sleep(&mut self, wake: Option<Instant>) {
        if self.trim_at.is_some_and(|due| due <= self.context.now) {
            self.device.trim();
            self.trim_at = Some(Instant::now() + TRIM_AGAIN_AFTER);
        }
        let received = match wake.into_iter().chain(self.trim_at).min() {
            Some(deadline) => self.inbox.recv_deadline(deadline),
            None => self.inbox.recv().map_err(RecvTimeoutError::from),
        };
        if matches!(received, Err(RecvTimeoutError::Disconnected)) {
            self.stop_reason = Some("the server is shutting down".into());
        }
        self.woken_by = received.ok();
    }
}

fn stepping(executors: &mut ActiveSet<InstalledExecutor>, id: ExecutorId) -> &mut InstalledExecutor {
    executors.activate(id).expect("an executor stays until its step is complete")
}

impl Drop for WorkerLoop {
    fn drop(&mut self) {
        self.status.stopped.store(true, Ordering::Relaxed);
        // Dropping a job answers it.
        self.inbox.try_iter().for_each(drop);
        self.commands.try_iter().for_each(drop);
    }
}
