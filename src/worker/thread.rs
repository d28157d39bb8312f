//! The loop of the device's thread: take in what has arrived, choose a model, run one of its steps.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::executor::AnyJob;
use super::handle::{ExecutorId, Mail, OnTrimmed, Order, Pulse, Settings, Trimmed};
use super::roster::{Roster, Verdict};
use super::thread_policy::ThreadPolicy;
use super::{Context, Executor, Fatal, Launch};
use crate::schedule::{Account, Room, Turns};
use crate::torch::{Device, resident_bytes, team_core_time, thread_time};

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
    in_flight: bool,
    /// It held a request or a sequence when it was last polled.
    holds_work: bool,
    thread_policy: ThreadPolicy,
    /// Its port is gone, so it goes too once it is empty.
    retired: bool,
}

pub(super) struct Thread {
    device: Device,
    settings: Settings,
    inbox: Receiver<Mail>,
    orders: Receiver<Order>,
    pulse: Arc<Pulse>,
    tenants: Roster<Tenant>,
    tenants_with_work: usize,
    turns: Turns,
    context: Context,
    /// When to empty the allocator's cache, if no step comes first.
    trim_at: Option<Instant>,
    /// They wait here while a step is in flight.
    trims: Vec<OnTrimmed>,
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
        let (room, mark) = (Room::default(), loads.mark());
        Self {
            device,
            settings,
            inbox,
            orders,
            pulse,
            tenants: Roster::new(),
            tenants_with_work: 0,
            turns: Turns::default(),
            context: Context { room, now, traffic_at: now, wants_memory: false, mark, loads },
            trim_at: None,
            trims: Vec::new(),
            stop_reason: None,
        }
    }

    pub fn run(&mut self) -> Result<(), Fatal> {
        self.device.attach_worker().map_err(|fault| Fatal(fault.to_string()))?;
        let mut woken_by = None;
        loop {
            if let Some(fatal) = self.pulse.failure.get() {
                return Err(fatal.clone());
            }
            self.receive(woken_by.take());
            while let Some(done) = self.trims.pop() {
                done(self.trim());
            }
            self.measure_room();
            let wake = self.poll();
            if let Some(reason) = &self.stop_reason {
                self.tenants
                    .activate_all()
                    .for_each(|tenant| tenant.executor.abort(reason, &mut self.context));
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
                    let tenant = self.tenants.activate(id).expect("an executor outlives the jobs sent to it");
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
                        in_flight: false,
                        holds_work: false,
                        thread_policy: ThreadPolicy::new(self.device.threads()),
                        retired: false,
                    };
                    self.tenants.insert(id, tenant);
                }
                Order::Retire(id) => self.tenants.activate(id).expect("a port retires once").retired = true,
                Order::Notice(id, key) => {
                    if let Some(tenant) = self.tenants.activate(id) {
                        tenant.executor.notice(key, &mut self.context);
                    }
                }
                Order::Trim(done) => self.trims.push(done),
                Order::Stop(reason) => self.stop_reason = Some(reason),
            }
        }
    }

    /// Polls the executors that have a request, news or a due deadline, and returns when one next needs that.
    fn poll(&mut self) -> Option<Instant> {
        let context = &mut self.context;
        let (mut wake, changes) = (None, context.room.changes());
        self.tenants.review(context.now, |tenant| {
            if tenant.retired {
                tenant.executor.drop_idle(context);
            }
            let outlook = tenant.executor.poll(context);
            tenant.can_step = outlook.next_step.is_some_and(|due| due <= context.now);
            self.tenants_with_work -= usize::from(tenant.holds_work);
            tenant.holds_work = !outlook.empty;
            self.tenants_with_work += usize::from(tenant.holds_work);
            let due = outlook.next_step.into_iter().chain(outlook.next_deadline).min();
            match (outlook.has_requests || tenant.in_flight, tenant.retired) {
                (false, false) => return Verdict::IdleUntil(due),
                // Jobs for a retired executor may still be in the inbox.
                (false, true) if outlook.empty && self.inbox.is_empty() => return Verdict::Remove,
                _ => wake = wake.into_iter().chain(due).min(),
            }
            Verdict::Active
        });
        self.pulse.holds_work.store(self.tenants_with_work > 0, Ordering::Relaxed);
        context.loads.set_loadable_bytes(context.room.loadable_bytes());
        if context.room.changes() != changes {
            // One model may have given up the room, or the turn, that another, polled before it, is waiting for.
            wake = Some(context.now);
            self.expect_idle();
        }
        wake.into_iter().chain(self.tenants.next_deadline()).min()
    }

    /// Between steps, whatever is active and not state is weights, or belongs to a load and may come back.
    fn measure_room(&mut self) {
        let context = &mut self.context;
        context.mark = context.loads.mark();
        context.room.load_bytes = context.loads.claimed_bytes();
        let (loaded_bytes, capacity_bytes) =
            (self.device.ledger().loaded_bytes(), self.device.capacity_bytes());
        // A load that is waiting for room may not have been freed yet.
        let may_return = context.is_beside_a_load() || context.room.load_bytes > 0;
        if capacity_bytes > context.room.capacity_bytes || !may_return {
            context.room.capacity_bytes = capacity_bytes;
            context.loads.set_known_bytes(loaded_bytes);
        }
    }

    /// False when no model has anything to run.
    fn step(&mut self) -> Result<bool, Fatal> {
        let ready = self.tenants.active().filter(|(_, tenant)| tenant.can_step);
        let Some(id) = self.turns.pick(ready.map(|(id, tenant)| (tenant.account, id))) else {
            return Ok(false);
        };
        let began = self.context.now;
        let beside_traffic = self.settings.crowded && began - self.context.traffic_at < BUSY_AFTER_TRAFFIC;
        let cpu_before = beside_traffic.then(thread_time);
        let threads = stepping(&mut self.tenants, id).thread_policy.threads(beside_traffic);
        self.device.use_threads(threads);

        self.pulse.steps.fetch_add(1, Ordering::Relaxed);
        *self.pulse.step_began.lock() = Some(began);
        self.launch_and_complete(id)?;
        *self.pulse.step_began.lock() = None;

        self.context.now = Instant::now();
        let (tenant, took) = (stepping(&mut self.tenants, id), self.context.now - began);
        // On a GPU, a step's time says nothing about the host's threads.
        if self.settings.adapts_threads && self.device.is_cpu() {
            tenant.thread_policy.stepped(threads, took, self.context.now, team_core_time);
        }
        if let Some(before) = cpu_before {
            tenant.thread_policy.stepped_beside_traffic(threads, thread_time() - before);
        }
        self.turns.charge(&mut tenant.account, took);
        if std::mem::take(&mut self.context.wants_memory) {
            self.release_memory();
        }
        self.expect_idle();
        Ok(true)
    }

    /// While the device works, the host takes in and opens the requests that have arrived.
    fn launch_and_complete(&mut self, id: ExecutorId) -> Result<(), Fatal> {
        let tenant = stepping(&mut self.tenants, id);
        if tenant.executor.launch(&mut self.context)? == Launch::Complete {
            return Ok(());
        }
        tenant.in_flight = true;
        if !self.inbox.is_empty() {
            self.receive(None);
            self.poll();
        }
        let tenant = stepping(&mut self.tenants, id);
        tenant.in_flight = false;
        tenant.executor.complete(&mut self.context)
    }

    fn release_memory(&mut self) {
        self.tenants.activate_all().for_each(|tenant| tenant.executor.release_memory());
    }

    fn trim(&mut self) -> Trimmed {
        let device = self.device;
        let read = || (device.memory().reserved_bytes, resident_bytes());
        let (before, began) = (read(), Instant::now());
        self.release_memory();
        device.trim();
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

fn stepping(tenants: &mut Roster<Tenant>, id: ExecutorId) -> &mut Tenant {
    tenants.activate(id).expect("an executor stays until its step is complete")
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.pulse.stopped.store(true, Ordering::Relaxed);
        // Dropping a job answers it.
        self.inbox.try_iter().for_each(drop);
        self.orders.try_iter().for_each(drop);
    }
}
