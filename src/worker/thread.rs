//! The loop of the device's thread: take in what has arrived, choose a model, run one of its steps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::executor::AnyJob;
use super::handle::{ExecutorId, Mail, Order, Pulse, Settings, Trimmed};
use super::heft::Heft;
use super::{Context, Executor, Fatal, Launch};
use crate::schedule::{Account, Room, Turns};
use crate::torch::{Device, resident_bytes, thread_time};

/// Under `--low-memory`, a pause this long counts as idle. A client's own round trip is shorter.
const TRIM_AFTER: Duration = Duration::from_millis(50);
/// Messages are freed once their clients have read them, which the worker does not hear of.
const TRIM_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// The front end counts as busy for this long after a request or a message.
const BUSY_AFTER_TRAFFIC: Duration = Duration::from_millis(2);

struct Tenant {
    executor: Box<dyn Executor<Job = AnyJob>>,
    account: Account,
    can_step: bool,
    heft: Heft,
    /// Its port is gone, so it goes too once it is empty.
    retired: bool,
}

pub(super) struct Thread {
    device: Device,
    settings: Settings,
    inbox: Receiver<Mail>,
    orders: Receiver<Order>,
    pulse: Arc<Pulse>,
    tenants: BTreeMap<ExecutorId, Tenant>,
    turns: Turns,
    context: Context,
    /// When to empty the allocator's cache, if no step comes first.
    trim_at: Option<Instant>,
    stop_reason: Option<String>,
}

impl Thread {
    pub fn new(
        device: Device,
        settings: Settings,
        inbox: Receiver<Mail>,
        orders: Receiver<Order>,
        pulse: Arc<Pulse>,
    ) -> Self {
        let (now, loads) = (Instant::now(), pulse.loads.clone());
        let context = Context {
            room: Room::default(),
            now,
            traffic_at: now,
            wants_memory: false,
            mark: loads.mark(),
            loads,
        };
        let (tenants, turns) = Default::default();
        Self {
            device,
            settings,
            inbox,
            orders,
            pulse,
            tenants,
            turns,
            context,
            trim_at: None,
            stop_reason: None,
        }
    }

    /// After an error or a panic, dropping `self` fails the requests that it still holds.
    pub fn run(mut self) -> Result<(), Fatal> {
        self.device.attach_worker().map_err(|fault| Fatal(fault.to_string()))?;
        let mut woken_by = None;
        loop {
            self.receive(woken_by.take());
            let wake = self.poll();
            if let Some(reason) = &self.stop_reason {
                self.tenants.values_mut().for_each(|tenant| tenant.executor.abort(reason, &mut self.context));
                return Ok(());
            }
            if !self.step()? {
                woken_by = self.sleep(wake);
            }
        }
    }

    /// Takes what is there now and no more, so that a flood of arrivals cannot hold up the next step.
    fn receive(&mut self, mut first: Option<Mail>) {
        self.context.now = Instant::now();
        // Counted before orders are read, because an executor is installed before any job is sent to it.
        let queued = self.inbox.len();
        self.obey();
        for _ in 0..queued + usize::from(first.is_some()) {
            match first.take().or_else(|| self.inbox.try_recv().ok()) {
                Some(Mail::Job(id, job)) => {
                    let tenant = self.tenants.get_mut(&id).expect("an executor outlives the jobs sent to it");
                    tenant.executor.submit(job, &mut self.context);
                    self.context.traffic_at = self.context.now;
                }
                Some(Mail::Wake) | None => {}
            }
        }
    }

    fn obey(&mut self) {
        while let Ok(order) = self.orders.try_recv() {
            self.expect_idle();
            match order {
                Order::Install(id, executor) => {
                    let tenant = Tenant {
                        executor,
                        account: Account::default(),
                        can_step: false,
                        heft: Heft::default(),
                        retired: false,
                    };
                    self.tenants.insert(id, tenant);
                }
                Order::Retire(id) => self.tenants.get_mut(&id).expect("a port retires once").retired = true,
                Order::Notice(id, key) => {
                    if let Some(tenant) = self.tenants.get_mut(&id) {
                        tenant.executor.notice(key, &mut self.context);
                    }
                }
                Order::Trim(done) => done(self.trim()),
                Order::Stop(reason) => self.stop_reason = Some(reason),
            }
        }
    }

    /// Lets each executor attend to its deadlines, and returns the soonest time that one needs again.
    fn poll(&mut self) -> Option<Instant> {
        self.measure_room();
        let context = &mut self.context;
        let (mut wake, mut holds_work) = (None, false);
        let held_bytes = context.room.held_bytes();
        self.tenants.retain(|_, tenant| {
            if tenant.retired {
                tenant.executor.drop_idle(context);
            }
            let outlook = tenant.executor.poll(context);
            tenant.can_step = outlook.next_step.is_some_and(|due| due <= context.now);
            wake = [wake, outlook.next_step, outlook.next_deadline].into_iter().flatten().min();
            holds_work |= !outlook.empty;
            // Jobs for a retired executor may still be in the inbox.
            !(tenant.retired && outlook.empty && self.inbox.is_empty())
        });
        self.pulse.holds_work.store(holds_work, Ordering::Relaxed);
        if context.room.held_bytes() < held_bytes {
            // One model may have freed the room that another, polled before it, is waiting for.
            wake = Some(context.now);
            self.expect_idle();
        }
        wake
    }

    /// Between steps, whatever is active and not state is weights, or belongs to a load and may come back.
    fn measure_room(&mut self) {
        let context = &mut self.context;
        context.mark = context.loads.mark();
        let least_bytes = if context.is_beside_a_load() { context.room.capacity_bytes } else { 0 };
        context.room.capacity_bytes = self.device.capacity_bytes().max(least_bytes);
    }

    /// False when no model has anything to run.
    fn step(&mut self) -> Result<bool, Fatal> {
        let ready = self.tenants.values_mut().filter(|tenant| tenant.can_step);
        let Some(tenant) = self.turns.pick(ready.map(|tenant| (tenant.account, tenant))) else {
            return Ok(false);
        };
        let began = self.context.now;
        let cores_are_wanted = self.settings.crowded && began - self.context.traffic_at < BUSY_AFTER_TRAFFIC;
        let cpu_before = cores_are_wanted.then(thread_time);
        let threads = if cores_are_wanted && tenant.heft.is_light() { 1 } else { self.device.threads() };
        self.device.use_threads(threads);
        *self.pulse.step_began.lock() = Some(began);
        let outcome = match tenant.executor.launch(&mut self.context) {
            Ok(Launch::InFlight) => tenant.executor.complete(&mut self.context),
            launched => launched.map(drop),
        };
        *self.pulse.step_began.lock() = None;
        self.context.now = Instant::now();
        if let Some(before) = cpu_before {
            tenant.heft.stepped(threads, thread_time() - before);
        }
        self.turns.charge(&mut tenant.account, self.context.now - began);
        if std::mem::take(&mut self.context.wants_memory) {
            self.release_memory();
        }
        self.expect_idle();
        outcome.map(|()| true)
    }

    fn release_memory(&mut self) {
        self.tenants.values_mut().for_each(|tenant| tenant.executor.release_memory());
    }

    fn trim(&mut self) -> Trimmed {
        self.release_memory();
        let read = || (self.device.memory().reserved_bytes, resident_bytes());
        let (before, began) = (read(), Instant::now());
        self.device.trim();
        let (took, after) = (began.elapsed(), read());
        // Or the next step would be charged for it.
        self.context.now = Instant::now();
        Trimmed { reserved_bytes: [before.0, after.0], resident_bytes: [before.1, after.1], took }
    }

    fn expect_idle(&mut self) {
        self.trim_at = self.settings.low_memory.then(|| self.context.now + TRIM_AFTER);
    }

    /// Waits for mail, but not past `wake`.
    fn sleep(&mut self, wake: Option<Instant>) -> Option<Mail> {
        if self.trim_at.is_some_and(|due| due <= self.context.now) {
            self.device.trim();
            self.trim_at = Some(Instant::now() + TRIM_AGAIN_AFTER);
        }
        let mail = match wake.into_iter().chain(self.trim_at).min() {
            Some(deadline) => self.inbox.recv_deadline(deadline),
            None => self.inbox.recv().map_err(RecvTimeoutError::from),
        };
        if matches!(mail, Err(RecvTimeoutError::Disconnected)) {
            self.stop_reason = Some("the server is shutting down".into());
        }
        mail.ok()
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.pulse.stopped.store(true, Ordering::Relaxed);
        // Dropping a job answers it.
        self.inbox.try_iter().for_each(drop);
        self.orders.try_iter().for_each(drop);
    }
}
