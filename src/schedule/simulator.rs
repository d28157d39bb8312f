//! Drives two models on one cramped device with a seeded storm: arrivals, cancels, timeouts, slow
//! readers, rows that raise and batches that run out of memory. The books are audited at every turn.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroU64;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::room::Ledger;
use super::*;
use crate::api::SequenceId;

const MAX_SEQUENCES: usize = 6;
const TICK: Duration = Duration::from_millis(1);

/// A sequence's state. `_alive` is counted, to catch state that outlives its seat.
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
    class: Class,
    steps: u64,
    /// Steps that each row has run.
    ran: Vec<u64>,
    /// The row that raises, and at which step.
    poison: Option<(usize, u64)>,
    /// Messages that its reader will take before it stops reading.
    credit: u64,
    state: Option<State>,
    planned: bool,
}

impl Job {
    fn work(&self) -> Work {
        Work { class: self.class, rows: self.ran.len() }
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
    account: Account,
    /// What clients know: where each live sequence stands, and the last request that it opened.
    positions: HashMap<SequenceId, u64>,
    last_opened: HashMap<SequenceId, u64>,
}

struct Simulator {
    rng: Rng,
    now: Instant,
    room: Room,
    turns: Turns,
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
            account: Account::default(),
            positions: HashMap::new(),
            last_opened: HashMap::new(),
        };
        Self {
            rng: Rng::with_seed(seed),
            now: Instant::now(),
            room: Room { capacity_bytes: 100, ..Room::default() },
            turns: Turns::default(),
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
        self.submitted += 1;
        let sequence = self.one_in(2).then(|| SequenceId::Number(self.rng.i128(..).rem_euclid(8)));
        let rows = if sequence.is_some() { 1 } else { self.rng.usize(1..=MAX_SEQUENCES + 1) };
        let steps = self.rng.u64(1..6);
        let id = self.rng.u64(..3);
        let job = Job {
            serial: self.submitted,
            sequence: sequence.clone(),
            starts: self.one_in(3),
            ends: self.one_in(6),
            start_by: self.one_in(5).then(|| self.now + TICK * self.rng.u32(..10)),
            class: Class { id, max_batch: 4, max_wait: TICK * id as u32 },
            steps,
            ran: vec![0; rows],
            poison: self.one_in(8).then(|| (self.rng.usize(..rows), self.rng.u64(..steps))),
            credit: if self.one_in(6) { 1 } else { u64::MAX },
            state: None,
            planned: false,
        };
        let rank = NonZeroU64::new(self.rng.u64(..3)).into();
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
        while let Some(due) = self.models[model].scheduler.poll(&mut self.room, self.now) {
            match due {
                Due::Open(key, state) => self.open(model, key, state),
                Due::Refused(key, refusal) => self.refuse(model, key, refusal),
                Due::Expired(id) => {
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
        let demand = Demand { rows, state_bytes, step_bytes: 12, max_sequences: MAX_SEQUENCES };
        if let Err(refusal) = model.scheduler.admit(key, demand, work, &mut self.room, self.now) {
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
        let parked = state.map(|state| Parked { state, bytes: 4, expires: self.now + TICK * 40 });
        let job = model.scheduler.finish(key, parked, &mut self.room);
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
            job.planned = true;
            raised |= part.rows.clone().any(|row| job.raises(row));
        }
        match (batch.rows(), batch.rows() > self.memory_rows, raised) {
            (_, false, false) => self.commit(index, &batch),
            (1, true, _) => self.finish(index, batch.parts[0].key, Outcome::OutOfMemory),
            (1, false, true) => self.finish(index, batch.parts[0].key, Outcome::Raised),
            (_, true, _) => scheduler.shrink(batch),
            (_, false, true) => scheduler.bisect(batch),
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
        let mut held = Ledger::default();
        for model in &self.models {
            let ledger = model.scheduler.audit();
            assert!(ledger.total().rows <= MAX_SEQUENCES);
            assert!(model.positions.len() <= ledger.clients.rows, "state without a seat");
            held.rollouts += ledger.rollouts;
            held.clients += ledger.clients;
        }
        assert_eq!(held, self.room.held);
        assert!(held.total().bytes <= self.room.capacity_bytes);
        let live: usize = self.models.iter().map(|model| model.positions.len()).sum();
        assert_eq!(Rc::strong_count(&self.alive) - 1, live);
    }

    /// One turn of a worker. False when it would sleep for ever.
    fn turn(&mut self) -> bool {
        // Twice, because room that the second model frees may be what the first waits for.
        [0, 1, 0, 1].into_iter().for_each(|model| self.attend(model));
        self.audit();
        let now = self.now;
        let ready = (0..2).filter(|&model| self.models[model].scheduler.next_batch(now) == Some(now));
        if let Some(model) = self.turns.pick(ready.map(|model| (self.models[model].account, model))) {
            self.step(model);
            self.turns.charge(&mut self.models[model].account, TICK);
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
        assert_eq!(self.room.held, Ledger::default());
        assert_eq!(self.ended.len() as u64, self.submitted);
        self.ended.into_values().collect()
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
