//! The scheduler's policies, one at a time.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use super::limits::RAISE_AFTER_BATCHES;
use super::queue::RESCUE_AFTER_BATCHES;
use super::wait_list::MOST_PASSES;
use super::*;
use crate::api::SequenceId;

const NANOSECOND: Duration = Duration::from_nanos(1);
const CLASS: BatchClass = BatchClass { id: 0, max_batch: 9, max_wait: Duration::ZERO };

struct Bench {
    scheduler: Scheduler<NextStep, ()>,
    budget: StateBudget,
    now: Instant,
    class: BatchClass,
    max_sequences: usize,
}

impl Bench {
    fn new(max_batch: usize) -> Self {
        Self {
            scheduler: Scheduler::new(),
            budget: StateBudget { capacity_bytes: 1000, ..StateBudget::default() },
            now: Instant::now(),
            class: BatchClass { max_batch, ..CLASS },
            max_sequences: 100,
        }
    }

    fn try_add(&mut self, arrival: Arrival<'_>, rows: usize) -> Result<RequestKey, Refusal> {
        let work = NextStep { class: self.class, rows };
        let key = self.scheduler.submit(arrival, work);
        assert!(matches!(self.poll(), Some(Action::Open(opened, _)) if opened == key));
        let demand = Demand { rows, state_bytes: rows, step_bytes: 1, max_sequences: self.max_sequences };
        self.scheduler.admit(key, demand, work, &mut self.budget, self.now).map(|()| key)
    }

    fn add(&mut self, priority: u64, rows: usize) -> RequestKey {
        self.try_add(Arrival { rank: NonZeroU64::new(priority).into(), ..arrival(None) }, rows).unwrap()
    }

    fn poll(&mut self) -> Option<Action<()>> {
        self.scheduler.poll(&mut self.budget, self.now)
    }

    /// Runs a batch of rollouts that never end, and returns who was in it.
    fn step(&mut self) -> Vec<RequestKey> {
        assert_eq!(self.poll(), None);
        let Some(batch) = self.scheduler.plan(self.now) else { return Vec::new() };
        self.scheduler.succeeded(&batch);
        for part in &batch.parts {
            if self.scheduler.advance(part, self.now) {
                let work = *self.scheduler.get_mut(part.key).unwrap();
                self.scheduler.proceed(part.key, work, self.now);
            }
        }
        batch.parts.iter().map(|part| part.key).collect()
    }
}

fn arrival(sequence: Option<&SequenceId>) -> Arrival<'_> {
    Arrival { sequence, source: None, rank: None.into(), start_by: None }
}

#[test]
fn newcomer_waits_one_round_behind_endless_rollouts() {
    let mut bench = Bench::new(1);
    let rollout = bench.add(0, 50);
    bench.step();
    let newcomer = bench.add(0, 1);
    assert_eq!([bench.step(), bench.step()], [[rollout], [newcomer]]);
}

#[test]
fn priority_one_goes_first_and_the_default_last() {
    let mut bench = Bench::new(3);
    let [default, low, high] = [0, 7, 1].map(|priority| bench.add(priority, 1));
    assert_eq!(bench.step(), [high, low, default]);
}

#[test]
fn urgent_rollout_slows_other_requests_but_cannot_starve_them() {
    let mut bench = Bench::new(1);
    let [_, patient] = [1, 0].map(|priority| bench.add(priority, 1));
    let rounds = 10 * (RESCUE_AFTER_BATCHES + 1);
    assert_eq!((0..rounds).filter(|_| bench.step() == [patient]).count(), 10);
}

#[test]
fn only_equal_classes_share_a_batch() {
    let mut bench = Bench::new(4);
    let [first, other, second] = [0, 1, 0].map(|id| {
        bench.class.id = id;
        bench.add(0, 1)
    });
    assert_eq!([bench.step(), bench.step()], [vec![first, second], vec![other]]);
}

#[test]
fn partial_batch_waits_for_max_wait_once() {
    let mut bench = Bench::new(4);
    bench.class.max_wait = Duration::from_millis(5);
    let alone = bench.add(0, 1);
    let due = bench.now + bench.class.max_wait;
    assert_eq!(bench.scheduler.next_batch(bench.now), Some(due));
    bench.now = due - NANOSECOND;
    assert_eq!(bench.step(), []);
    bench.now = due;
    assert_eq!([bench.step(), bench.step()], [[alone], [alone]]);
}

#[test]
fn full_batch_does_not_wait() {
    let mut bench = Bench::new(2);
    bench.class.max_wait = Duration::from_secs(1);
    let keys = [bench.add(0, 1), bench.add(0, 1)];
    assert_eq!(bench.step(), keys);
}

#[test]
fn queue_timeout_fires_on_the_tick() {
    let mut bench = Bench::new(1);
    let start_by = bench.now + Duration::from_millis(100);
    let key = bench.try_add(Arrival { start_by: Some(start_by), ..arrival(None) }, 1).unwrap();
    assert_eq!(bench.scheduler.next_deadline(), Some(start_by));
    bench.now = start_by - NANOSECOND;
    assert_eq!(bench.poll(), None);
    bench.now = start_by;
    assert_eq!(bench.poll(), Some(Action::Refused(key, Refusal::TimedOut)));
}

#[test]
fn new_row_waits_for_a_rollout_but_not_for_a_client() {
    let mut bench = Bench::new(4);
    bench.max_sequences = 1;
    let rollout = bench.add(0, 1);
    let client = bench.try_add(arrival(Some(&SequenceId::Number(7))), 1).unwrap();
    assert_eq!(bench.step(), [rollout]);
    bench.scheduler.finish(rollout, None, &mut bench.budget, bench.now);
    assert_eq!(bench.step(), [client]);
    assert_eq!(bench.try_add(arrival(None), 1), Err(Refusal::RowsHeld));
    assert_eq!(bench.try_add(arrival(None), 2), Err(Refusal::NeverRows));
}

#[test]
fn batch_limit_halves_when_memory_runs_out_and_creeps_back() {
    let mut bench = Bench::new(8);
    (0..8).for_each(|_| _ = bench.add(0, 1));
    let batch = bench.scheduler.plan(bench.now).unwrap();
    bench.scheduler.shrink(batch);
    for rows in 4..=8 {
        for _ in 0..RAISE_AFTER_BATCHES {
            assert_eq!(bench.step().len(), rows);
        }
    }
}

#[test]
fn retry_whose_requests_have_all_ended_does_not_wake_the_worker() {
    let mut bench = Bench::new(1);
    let key = bench.add(0, 1);
    let batch = bench.scheduler.plan(bench.now).unwrap();
    bench.scheduler.retry(batch);
    assert_eq!(bench.scheduler.next_batch(bench.now), Some(bench.now));
    bench.scheduler.finish(key, None, &mut bench.budget, bench.now);
    assert_eq!(bench.scheduler.next_batch(bench.now), None);
}

/// Two models on a device of 100 bytes, each of which may hold three rows.
struct Device {
    models: [Scheduler<(), ()>; 2],
    budget: StateBudget,
    now: Instant,
}

type Call = (usize, RequestKey);

impl Device {
    fn new() -> Self {
        let budget = StateBudget { capacity_bytes: 100, ..StateBudget::default() };
        Self { models: [Scheduler::new(), Scheduler::new()], budget, now: Instant::now() }
    }

    fn ask(
        &mut self,
        model: usize,
        arrival: Arrival<'_>,
        [state_bytes, step_bytes]: [usize; 2],
    ) -> Result<Call, Refusal> {
        let (scheduler, budget) = (&mut self.models[model], &mut self.budget);
        let key = scheduler.submit(arrival, ());
        assert!(matches!(scheduler.poll(budget, self.now), Some(Action::Open(opened, _)) if opened == key));
        let demand = Demand { rows: state_bytes.min(1), state_bytes, step_bytes, max_sequences: 3 };
        let work = NextStep { class: CLASS, rows: 1 };
        let admitted = scheduler.admit(key, demand, work, budget, self.now);
        admitted.map(|()| (model, key)).inspect_err(|_| scheduler.finish(key, None, budget, self.now))
    }

    fn rollout(&mut self, model: usize, priority: u64, bytes: [usize; 2]) -> Call {
        self.ask(model, Arrival { rank: NonZeroU64::new(priority).into(), ..arrival(None) }, bytes).unwrap()
    }

    /// One request of a sequence, which is then left idle.
    fn drive(&mut self, model: usize, id: i128, bytes: [usize; 2]) {
        let call = self.ask(model, arrival(Some(&SequenceId::Number(id))), bytes).unwrap();
        assert_eq!(self.admitted(), [call]);
        let idle = IdleState {
            state: (),
            rows: 1,
            is_durable: false,
            bytes: bytes[0],
            expires: self.now + NANOSECOND,
        };
        self.models[model].finish(call.1, Some(idle), &mut self.budget, self.now);
    }

    fn finish(&mut self, (model, key): Call) {
        self.models[model].finish(key, None, &mut self.budget, self.now);
    }

    /// Defers a running request whose step was `shortfall_bytes` short.
    fn defer(&mut self, (model, key): Call, shortfall_bytes: usize) -> bool {
        let batch = Batch { class: CLASS, parts: vec![BatchPart { key, rows: 0..1 }] };
        self.models[model].defer_for_rollouts(&batch, shortfall_bytes, None, &mut self.budget)
    }

    /// Those that have been let in since the last call.
    fn admitted(&mut self) -> Vec<Call> {
        while {
            let before = self.budget.changes();
            self.models.iter_mut().for_each(|model| assert_eq!(model.poll(&mut self.budget, self.now), None));
            self.budget.changes() != before
        } {}
        let batches = (0..2).filter_map(|model| Some((model, self.models[model].plan(self.now)?)));
        batches
            .flat_map(|(model, batch)| batch.parts.into_iter().map(move |part| (model, part.key)))
            .collect()
    }
}

#[test]
fn newcomer_leaves_room_for_the_step_of_another_models_rollout() {
    let mut device = Device::new();
    let [hungry, small, waiting] =
        [(0, [10, 60]), (1, [30, 1]), (1, [1, 1])].map(|(model, bytes)| device.rollout(model, 0, bytes));
    assert_eq!(device.admitted(), [hungry, small]);
    device.finish(hungry);
    assert_eq!(device.admitted(), [waiting]);
}

#[test]
fn idle_sequence_keeps_room_for_its_next_step() {
    let mut device = Device::new();
    device.drive(0, 1, [10, 60]);
    assert_eq!(device.ask(1, arrival(None), [31, 1]), Err(Refusal::BytesHeld));
    device.drive(1, 1, [30, 1]);
    device.drive(0, 1, [10, 60]);
}

#[test]
fn lone_step_waits_for_its_working_memory_and_then_keeps_it() {
    let mut device = Device::new();
    let [first, lone, second] =
        [(0, [50, 1]), (1, [0, 60]), (0, [50, 1])].map(|(model, bytes)| device.rollout(model, 0, bytes));
    assert_eq!(device.admitted(), [first]);
    device.finish(first);
    assert_eq!(device.admitted(), [lone]);
    device.finish(lone);
    assert_eq!(device.admitted(), [second]);
}

#[test]
fn sequence_whose_step_has_outgrown_the_room_may_try_but_a_lone_step_is_refused() {
    let mut device = Device::new();
    device.drive(0, 1, [10, 1]);
    device.drive(0, 2, [50, 1]);
    assert_eq!(device.ask(1, arrival(None), [0, 50]), Err(Refusal::BytesHeld));
    device.drive(0, 1, [10, 50]);
}

#[test]
fn only_steps_that_cannot_delay_a_waiting_request_pass_it() {
    let mut device = Device::new();
    device.drive(1, 1, [5, 5]);
    let [running, large] = [[20, 1], [70, 1]].map(|bytes| device.rollout(0, 0, bytes));
    let [_small_rollout, _hungry_step, step] =
        [[1, 1], [0, 26], [0, 25]].map(|bytes| device.rollout(1, 0, bytes));
    assert_eq!(device.admitted(), [running, step]);
    device.drive(1, 1, [5, 5]);
    device.finish(running);
    assert_eq!(device.admitted(), [large]);
}

#[test]
fn model_that_waits_for_its_own_rows_holds_up_no_other() {
    let mut device = Device::new();
    let [a, b, c, _waiting] = [[1, 1], [1, 1], [1, 1], [90, 1]].map(|bytes| device.rollout(0, 1, bytes));
    let other = device.rollout(1, 0, [1, 1]);
    assert_eq!(device.admitted(), [a, b, c, other]);
}

#[test]
fn urgent_requests_pass_a_waiting_one_only_so_often() {
    let mut device = Device::new();
    let mut running = device.rollout(1, 1, [60, 1]);
    let patient = device.rollout(0, 0, [60, 1]);
    assert_eq!(device.admitted(), [running]);
    for passes in 0..=MOST_PASSES {
        let urgent = device.rollout(1, 1, [60, 1]);
        device.finish(std::mem::replace(&mut running, urgent));
        assert_eq!(device.admitted(), [if passes < MOST_PASSES { urgent } else { patient }]);
    }
}

#[test]
fn deferred_step_gets_the_bytes_that_rollouts_leave_ahead_of_newcomers() {
    let mut device = Device::new();
    let [short, a, b] = [0, 1, 1].map(|model| device.rollout(model, 0, [20, 1]));
    assert_eq!(device.admitted(), [short, a, b]);
    assert!(device.defer(short, 30));
    let newcomer = device.rollout(1, 0, [15, 1]);
    device.finish(a);
    assert_eq!(device.admitted(), []);
    device.finish(b);
    assert_eq!(device.admitted(), [short]);
    device.finish(short);
    assert_eq!(device.admitted(), [newcomer]);
}

#[test]
fn step_is_deferred_only_if_running_rollouts_can_make_room_for_it() {
    let mut device = Device::new();
    device.drive(0, 1, [30, 1]);
    let [first, second] = [0, 1].map(|model| device.rollout(model, 0, [20, 1]));
    assert_eq!(device.admitted(), [first, second]);
    assert!(!device.defer(first, 21) && device.defer(first, 20));
    assert!(!device.defer(second, 1));
    device.finish(second);
    assert_eq!(device.admitted(), [first]);
}

#[test]
fn newcomer_waits_for_the_bytes_that_a_load_has_claimed() {
    let mut device = Device::new();
    assert_eq!(device.budget.loadable_bytes(), usize::MAX);
    let running = device.rollout(0, 0, [30, 10]);
    assert_eq!(device.budget.loadable_bytes(), 60);
    device.budget.load_bytes = 65;
    let [stateless, waiting] = [[0, 10], [30, 10]].map(|bytes| device.rollout(1, 0, bytes));
    assert_eq!(device.admitted(), [running, stateless]);
    device.budget.load_bytes = 0;
    assert_eq!(device.admitted(), [waiting]);
}

#[test]
fn room_that_a_sequences_deferral_claims_is_waited_for_and_comes_back() {
    let mut device = Device::new();
    let (id, rollout) = (SequenceId::Number(1), device.rollout(1, 0, [40, 1]));
    let call = device.ask(0, arrival(Some(&id)), [10, 1]).unwrap();
    assert_eq!(device.admitted(), [call, rollout]);
    assert!(device.defer(call, 30));
    let waiting = device.rollout(1, 0, [60, 1]);
    let idle =
        IdleState { state: (), rows: 1, is_durable: false, bytes: 10, expires: device.now + NANOSECOND };
    device.models[0].finish(call.1, Some(idle), &mut device.budget, device.now);
    device.finish(rollout);
    assert_eq!(device.admitted(), [waiting]);
}
