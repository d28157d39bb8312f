//! Drives two models on one cramped device with a seeded storm: arrivals, cancels, timeouts, slow
//! readers, rows that raise and batches that run out of memory. The books are audited at every turn.
//! Then does the same with clients that never let up, none of which may starve.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroU64;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::budget::{ByHolder, Grant, GrantedBytes, Holder, StepSizes};
use super::*;
use crate::api::SequenceId;

const MAX_SEQUENCES: usize = 6;
/// Of the device's 100, so that some are below the quarter that is always kept, and some far above.
const STEP_BYTES: [usize; 4] = [1, 12, 30, 60];
const TICK: Duration = Duration::from_millis(1);

/// A sequence's state. `_alive` is counted, to catch state that outlives its grant.
struct State {
    position: u64,
    _alive: Rc<()>,
}

struct Job {
    serial: u64,
    sequence: Option<SequenceId>,
    starts: bool,
    ends: bool,
    start_by: Option<Instant>,
    class: BatchClass,
    steps: u64,
    step_bytes: usize,
    /// Steps that each row has run.
    ran: Vec<u64>,
    /// The row that raises, and at which step.
    poison: Option<(usize, u64)>,
    /// Messages that its reader will take before it stops reading.
    credit: u64,
    state: Option<State>,
    planned: bool,
}

/// What a client asks for.
#[derive(Debug, Clone, Copy)]
struct Habit {
    model: usize,
    priority: u64,
    rows: usize,
    steps: u64,
    /// Also sets the size of a row.
    class: u64,
    step_bytes: usize,
}

impl Job {
    fn work(&self) -> NextStep {
        NextStep { class: self.class, rows: self.ran.len() }
    }

    fn raises(&self, row: usize) -> bool {
        self.poison == Some((row, self.ran[row]))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Completed,
    Cancelled,
    UnknownSequence,
    Raised,
    OutOfMemory,
    TimedOut,
    Stalled,
    Held,
    Never,
}

struct Model {
    scheduler: Scheduler<Job, State>,
    used: DeviceTime,
    /// What clients know: where each live sequence stands, and the last request that it opened.
    positions: HashMap<SequenceId, u64>,
    last_opened: HashMap<SequenceId, u64>,
}

struct Simulator {
    rng: Rng,
    now: Instant,
    budget: StateBudget,
    fair_share: FairShare,
    models: [Model; 2],
    alive: Rc<()>,
    /// Batches with more rows than this run out of memory.
    memory_rows: usize,
    submitted: u64,
    ended: BTreeMap<u64, Outcome>,
}

impl Simulator {
    fn new(seed: u64) -> Self {
        let model = || Model {
            scheduler: Scheduler::new(),
            used: DeviceTime::default(),
            positions: HashMap::new(),
            last_opened: HashMap::new(),
        };
        Self {
            rng: Rng::with_seed(seed),
            now: Instant::now(),
            budget: StateBudget { capacity_bytes: 100, ..StateBudget::default() },
            fair_share: FairShare::default(),
            models: [model(), model()],
            alive: Rc::new(()),
            memory_rows: usize::MAX,
            submitted: 0,
            ended: BTreeMap::new(),
        }
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn arrive(&mut self, model: usize) {
        let number = self.rng.usize(..8);
        let sequence = self.one_in(2).then_some(SequenceId::Number(number as i128));
        let rows = if sequence.is_some() { 1 } else { self.rng.usize(1..=MAX_SEQUENCES + 1) };
        let (steps, class, priority) = (self.rng.u64(1..6), self.rng.u64(..3), self.rng.u64(..3));
        let step_bytes = STEP_BYTES[number % STEP_BYTES.len()];
        let habit = Habit { model, priority, rows, steps, class, step_bytes };
        let job = Job {
            sequence,
            starts: self.one_in(3),
            ends: self.one_in(6),
            start_by: self.one_in(5).then(|| self.now + TICK * self.rng.u32(..10)),
            poison: self.one_in(8).then(|| (self.rng.usize(..rows), self.rng.u64(..steps))),
            credit: if self.one_in(6) { 1 } else { u64::MAX },
            ..self.rollout(habit)
        };
        self.submit(habit, job);
    }

    /// One that nothing goes wrong with.
    fn rollout(&mut self, Habit { rows, steps, class, step_bytes, .. }: Habit) -> Job {
        self.submitted += 1;
        Job {
            serial: self.submitted,
            sequence: None,
            starts: false,
            ends: false,
            start_by: None,
            class: BatchClass { id: class, max_batch: 4, max_wait: TICK * class as u32 },
            steps,
            step_bytes,
            ran: vec![0; rows],
            poison: None,
            credit: u64::MAX,
            state: None,
            planned: false,
        }
    }

    fn submit(&mut self, Habit { model, priority, .. }: Habit, job: Job) {
        let (sequence, rank) = (job.sequence.clone(), NonZeroU64::new(priority).into());
        let arrival = Arrival { sequence: sequence.as_ref(), rank, start_by: job.start_by };
        self.models[model].scheduler.submit(arrival, job);
    }

    fn disturb(&mut self) {
        let model = self.rng.usize(..2);
        if self.one_in(3) {
            self.arrive(model);
        }
        if self.one_in(50) {
            self.memory_rows = self.rng.usize(..8);
        }
        let keys: Vec<_> = self.models[model].scheduler.keys().collect();
        let Some(key) = self.rng.choice(keys) else { return };
        if self.one_in(25) {
            self.finish(model, key, Outcome::Cancelled);
        } else if self.one_in(3) {
            let scheduler = &mut self.models[model].scheduler;
            let job = scheduler.get_mut(key).unwrap();
            job.credit = job.credit.max(1);
            scheduler.resume(key, self.now);
        }
    }

    fn attend(&mut self, model: usize) {
        while let Some(due) = self.models[model].scheduler.poll(&mut self.budget, self.now) {
            match due {
                Action::Open(key, state) => self.open(model, key, state),
                Action::Refused(key, refusal) => self.refuse(model, key, refusal),
                Action::Expired(id) => {
                    assert!(self.models[model].positions.remove(&id).is_some(), "expired twice")
                }
            }
        }
    }

    fn open(&mut self, index: usize, key: RequestKey, state: Option<State>) {
        let model = &mut self.models[index];
        let job = model.scheduler.get_mut(key).unwrap();
        job.state = state;
        if let Some(id) = &job.sequence {
            assert_eq!(job.state.as_ref().map(|state| state.position), model.positions.get(id).copied());
            assert!(model.last_opened.insert(id.clone(), job.serial) < Some(job.serial), "out of order");
            if job.state.is_none() && !job.starts {
                return self.finish(index, key, Outcome::UnknownSequence);
            }
        }
        let work = job.work();
        let rows = if job.sequence.is_none() && job.steps == 1 { 0 } else { work.rows };
        let state_bytes = rows * (4 + 7 * work.class.id as usize);
        let demand = Demand { rows, state_bytes, step_bytes: job.step_bytes, max_sequences: MAX_SEQUENCES };
        if let Err(refusal) = model.scheduler.admit(key, demand, work, &mut self.budget, self.now) {
            self.refuse(index, key, refusal);
        }
    }

    fn refuse(&mut self, model: usize, key: RequestKey, refusal: Refusal) {
        let job = self.models[model].scheduler.get(key).unwrap();
        assert_eq!(job.planned, refusal == Refusal::Stalled, "only a stall ends work that has begun");
        let outcome = match refusal {
            Refusal::TimedOut => Outcome::TimedOut,
            Refusal::Stalled => Outcome::Stalled,
            Refusal::RowsHeld | Refusal::BytesHeld => Outcome::Held,
            Refusal::NeverRows | Refusal::NeverBytes => Outcome::Never,
        };
        self.finish(model, key, outcome);
    }

    fn finish(&mut self, model: usize, key: RequestKey, outcome: Outcome) {
        let model = &mut self.models[model];
        let job = model.scheduler.get_mut(key).unwrap();
        let mut state = job.state.take();
        if job.ends && outcome == Outcome::Completed && state.take().is_some() {
            model.positions.remove(job.sequence.as_ref().unwrap());
        }
        let idle = state.map(|state| IdleState { state, bytes: 4, expires: self.now + TICK * 40 });
        let job = model.scheduler.finish(key, idle, &mut self.budget);
        assert_eq!(self.ended.insert(job.serial, outcome), None, "ended twice");
    }

    fn step(&mut self, index: usize) {
        let scheduler = &mut self.models[index].scheduler;
        let Some(batch) = scheduler.plan(self.now) else { return };
        assert!((1..=batch.class.max_batch).contains(&batch.rows()));
        let mut raised = false;
        for part in &batch.parts {
            let job = scheduler.get_mut(part.key).unwrap();
            assert_eq!(job.class, batch.class);
            assert!(job.credit > 0, "stepped for a reader that has stopped");
            assert!(job.planned || job.start_by.is_none_or(|start_by| self.now < start_by), "began too late");
            assert!(
                self.budget.held_bytes() + job.step_bytes <= self.budget.capacity_bytes,
                "no room for its step"
            );
            job.planned = true;
            raised |= part.rows.clone().any(|row| job.raises(row));
        }
        match (batch.rows(), batch.rows() > self.memory_rows, raised) {
            (_, false, false) => self.commit(index, &batch),
            (1, true, _) => self.lack_memory(index, &batch),
            (1, false, true) => self.finish(index, batch.parts[0].key, Outcome::Raised),
            (_, true, _) => scheduler.shrink(batch),
            (_, false, true) => scheduler.bisect(batch),
        }
    }

    fn lack_memory(&mut self, index: usize, batch: &Batch) {
        let (until, shortfall_bytes) = (self.one_in(3).then(|| self.now + TICK * 5), self.rng.usize(..20));
        let (is_beside_a_load, scheduler) = (self.rng.bool(), &mut self.models[index].scheduler);
        if until.is_some() && is_beside_a_load {
            scheduler.defer(&batch.parts[0], until);
        } else if !scheduler.defer_for_rollouts(batch, shortfall_bytes, until, &mut self.budget) {
            self.finish(index, batch.parts[0].key, Outcome::OutOfMemory);
        }
    }

    fn commit(&mut self, index: usize, batch: &Batch) {
        self.models[index].scheduler.succeeded(batch);
        for part in &batch.parts {
            let model = &mut self.models[index];
            let complete = model.scheduler.advance(part, self.now);
            let job = model.scheduler.get_mut(part.key).unwrap();
            job.ran[part.rows.clone()].iter_mut().for_each(|steps| *steps += 1);
            let (ahead, behind) = (job.ran[0], job.ran[job.ran.len() - 1]);
            assert!(job.ran.is_sorted_by(|a, b| a >= b) && ahead - behind <= 1, "rows left lockstep");
            assert_eq!(complete, ahead == behind);
            if let Some(id) = &job.sequence {
                let fresh = job.starts && ahead == 1;
                let position = if fresh { 1 } else { job.state.as_ref().unwrap().position + 1 };
                job.state = Some(State { position, _alive: self.alive.clone() });
                model.positions.insert(id.clone(), position);
            }
            if complete {
                job.credit -= 1;
                let work = job.work();
                match (ahead == job.steps, job.credit) {
                    (true, _) => self.finish(index, part.key, Outcome::Completed),
                    (false, 0) => model.scheduler.pause(part.key, work, self.now + TICK * 15),
                    (false, _) => model.scheduler.proceed(part.key, work, self.now),
                }
            }
        }
    }

    fn audit(&self) {
        let (mut held, mut waiting) = (ByHolder::<GrantedBytes>::default(), BTreeSet::new());
        for model in &self.models {
            let (grants, tickets) = model.scheduler.audit();
            assert!(model.scheduler.sequences_active() <= MAX_SEQUENCES);
            let clients = grants.iter().filter(|(holder, grant)| *holder == Holder::Client && grant.rows > 0);
            assert!(model.positions.len() <= clients.count(), "state without a seat");
            for (holder, grant) in grants {
                let has_room = self.budget.held_bytes() + grant.step_bytes <= self.budget.capacity_bytes;
                assert!(has_room, "no room to step");
                held.of(holder).exchange(Grant::default(), grant);
            }
            waiting.extend(tickets);
        }
        assert_eq!((&held, waiting), (&self.budget.held, self.budget.waiting.tickets()));
        let live: usize = self.models.iter().map(|model| model.positions.len()).sum();
        assert_eq!(Rc::strong_count(&self.alive) - 1, live);
    }

    /// One turn of a worker. False when it would sleep for ever.
    fn turn(&mut self) -> bool {
        while {
            let before = self.budget.changes();
            (0..2).for_each(|model| self.attend(model));
            self.budget.changes() != before
        } {}
        self.audit();
        let now = self.now;
        let ready = (0..2).filter(|&model| self.models[model].scheduler.next_batch(now) == Some(now));
        if let Some(model) = self.fair_share.pick(ready.map(|model| (self.models[model].used, model))) {
            self.step(model);
            self.fair_share.charge(&mut self.models[model].used, TICK);
            self.now += TICK;
            self.audit();
            return true;
        }
        let schedulers = self.models.iter().map(|model| &model.scheduler);
        let wake = schedulers
            .flat_map(|scheduler| [scheduler.next_batch(now), scheduler.next_deadline()])
            .flatten()
            .min();
        assert!(wake.is_none_or(|wake| wake > now), "a wake-up in the past would spin");
        self.now = wake.map_or(now, |wake| wake.min(now + TICK * 2));
        wake.is_some()
    }

    fn run(mut self) -> BTreeSet<Outcome> {
        for _ in 0..1500 {
            self.disturb();
            self.turn();
        }
        assert!((0..100_000).any(|_| !self.turn()), "never came to rest");
        assert!(self.models.iter().all(|model| model.scheduler.is_empty() && model.positions.is_empty()));
        assert_eq!((&self.budget.held, self.budget.deferred_bytes), (&ByHolder::default(), 0));
        assert_eq!(self.budget.claims, StepSizes::default());
        assert_eq!(self.ended.len() as u64, self.submitted);
        self.ended.into_values().collect()
    }

    /// Each client sends its request again as soon as it has its answer. Returns the most turns that one took.
    fn run_steady_clients(mut self, fair_share: usize) -> usize {
        let mut habit = || Habit {
            model: self.rng.usize(..2),
            priority: self.rng.u64(..3),
            rows: self.rng.usize(1..=2),
            steps: self.rng.u64(1..4),
            class: 0,
            step_bytes: STEP_BYTES[self.rng.usize(..STEP_BYTES.len())],
        };
        let large = Habit { rows: 5, steps: 2, class: 2, step_bytes: 1, ..habit() };
        let mut clients: Vec<_> =
            [large].into_iter().chain((0..7).map(|_| habit())).map(|habit| (habit, None)).collect();
        let mut longest = 0;
        for turn in 0..fair_share {
            for (habit, sent) in &mut clients {
                if sent.is_none_or(|(serial, _)| self.ended.contains_key(&serial)) {
                    let job = self.rollout(*habit);
                    *sent = Some((job.serial, turn));
                    self.submit(*habit, job);
                }
                longest = longest.max(sent.map_or(0, |(_, since)| turn - since));
            }
            assert!(self.turn(), "asleep with requests waiting");
        }
        assert!(self.ended.values().all(|&outcome| outcome == Outcome::Completed));
        longest
    }
}

#[test]
fn books_balance_and_every_request_ends_once_under_any_storm() {
    let mut seen = BTreeSet::new();
    for seed in 0..300 {
        let outcomes = std::panic::catch_unwind(|| Simulator::new(seed).run());
        seen.extend(outcomes.unwrap_or_else(|_| panic!("failed with seed {seed}")));
    }
    assert_eq!(seen.len(), Outcome::Never as usize + 1, "the storm reached only {seen:?}");
}

#[test]
fn no_size_priority_or_model_starves_among_clients_that_never_let_up() {
    for seed in 0..50 {
        let longest = Simulator::new(seed).run_steady_clients(3000);
        assert!(longest < 1000, "a request took {longest} turns with seed {seed}");
    }
}
