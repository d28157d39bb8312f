//! One model's requests and sequences, from arrival to their one way out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use slotmap::SlotMap;

use super::queue::{Part, Place, Queue};
use super::room::{Holder, Ledger, Seat};
use super::sequences::{SequenceKey, Sequences};
use super::{Batch, Demand, Rank, RequestKey, Room, Work};
use crate::api::SequenceId;

#[derive(Debug, Clone, Copy)]
pub struct Arrival<'a> {
    pub sequence: Option<&'a SequenceId>,
    pub rank: Rank,
    /// It is refused unless its first step has begun by then.
    pub start_by: Option<Instant>,
}

/// A sequence's state, left with the scheduler until its next request.
pub struct Parked<S> {
    pub state: S,
    pub bytes: usize,
    pub expires: Instant,
}

/// What the owner of a [`Scheduler`] must attend to.
#[derive(Debug, PartialEq, Eq)]
pub enum Due<S> {
    /// The request's turn has come, and it now owns its sequence's state. Admit it or finish it.
    Open(RequestKey, Option<S>),
    /// Finish it.
    Refused(RequestKey, Refusal),
    /// The sequence sat idle too long, and is gone.
    Expired(SequenceId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    TimedOut,
    Stalled,
    /// Client-driven sequences hold the rows, or the bytes, that it needs.
    RowsHeld,
    BytesHeld,
    /// It needs more than there is.
    NeverRows,
    NeverBytes,
}

enum Stage {
    /// Behind an earlier request of its sequence, or not yet opened.
    Unopened,
    /// With the owner: just opened, or between two steps.
    Open,
    Seating(Demand, Work),
    Queued(Work, Place),
    /// Its rows up to `planned` are in a batch, or in the pieces of a split one.
    Running {
        work: Work,
        planned: usize,
    },
    Paused(Work),
}

struct Request<R> {
    payload: R,
    stage: Stage,
    sequence: Option<SequenceKey>,
    /// Its rank, then its order of arrival.
    precedence: (Rank, u64),
    /// A request of a sequence uses the sequence's seat instead.
    seat: Seat,
    started: bool,
    /// Before it has started, its `start_by`. Afterwards, when a pause becomes a stall.
    deadline: Option<Instant>,
}

/// Owns each request's payload `R` and each idle sequence's state `S`, and knows nothing about either.
pub struct Scheduler<R, S> {
    requests: SlotMap<RequestKey, Request<R>>,
    sequences: Sequences<S>,
    /// Requests whose turn has come. One that has been finished since is skipped.
    opening: VecDeque<RequestKey>,
    seating: BTreeMap<(Rank, u64), RequestKey>,
    queue: Queue,
    /// The pieces of a batch that failed, next on top.
    retries: Vec<Batch>,
    deadlines: BTreeSet<(Instant, RequestKey)>,
    held: Ledger,
    arrivals: u64,
}

impl<R, S> Scheduler<R, S> {
    pub fn new() -> Self {
        Self {
            requests: SlotMap::with_key(),
            sequences: Sequences::new(),
            opening: VecDeque::new(),
            seating: BTreeMap::new(),
            queue: Queue::default(),
            retries: Vec::new(),
            deadlines: BTreeSet::new(),
            held: Ledger::default(),
            arrivals: 0,
        }
    }

    pub fn submit(&mut self, arrival: Arrival<'_>, payload: R) -> RequestKey {
        self.arrivals += 1;
        let key = self.requests.insert(Request {
            payload,
            stage: Stage::Unopened,
            sequence: None,
            precedence: (arrival.rank, self.arrivals),
            seat: Seat::default(),
            started: false,
            deadline: None,
        });
        self.set_deadline(key, arrival.start_by);
        let sequence = arrival.sequence.map(|id| self.sequences.join(id, key));
        self.requests[key].sequence = sequence;
        if sequence.is_none_or(|sequence| self.sequences.all[sequence].requests.len() == 1) {
            self.opening.push_back(key);
        }
        key
    }

    /// The next thing to attend to. Call it until it gives `None`, acting on each answer, before `plan`.
    pub fn poll(&mut self, room: &mut Room, now: Instant) -> Option<Due<S>> {
        if self.sequences.next_expiry().is_some_and(|expires| expires <= now) {
            return self.evict_idle(room).map(Due::Expired);
        }
        // Opening comes first, so that an error can say where the request's sequence stands.
        while let Some(key) = self.opening.pop_front() {
            if let Some(request) = self.requests.get_mut(key) {
                request.stage = Stage::Open;
                let state = request.sequence.and_then(|sequence| self.sequences.all[sequence].state.take());
                return Some(Due::Open(key, state));
            }
        }
        if let Some(&(_, key)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now) {
            return Some(Due::Refused(
                key,
                if self.requests[key].started { Refusal::Stalled } else { Refusal::TimedOut },
            ));
        }
        // Strictly in order: letting small requests past would starve a large one.
        while let Some((_, &key)) = self.seating.first_key_value() {
            let Stage::Seating(demand, work) = self.requests[key].stage else {
                unreachable!("it waits for a seat")
            };
            let own = *self.seat_of(key).1;
            match room.fits(&self.held, &demand, own) {
                Ok(true) => _ = self.seating.pop_first(),
                Ok(false) => break,
                Err(refusal) => return Some(Due::Refused(key, refusal)),
            }
            self.seat(key, &demand, work, room, now);
        }
        None
    }

    /// Lets an open request step as soon as there is room for it. If refused, it must be finished.
    pub fn admit(
        &mut self,
        key: RequestKey,
        demand: Demand,
        work: Work,
        room: &mut Room,
        now: Instant,
    ) -> Result<(), Refusal> {
        let own = *self.seat_of(key).1;
        let fits = room.fits(&self.held, &demand, own)?;
        let needs_room = demand.rows > own.rows || demand.state_bytes > own.bytes;
        if needs_room && !(fits && self.seating.is_empty()) {
            self.requests[key].stage = Stage::Seating(demand, work);
            self.seating.insert(self.requests[key].precedence, key);
        } else {
            self.seat(key, &demand, work, room, now);
        }
        Ok(())
    }

    /// The next batch. Follow it with `advance` for each part, or with `retry`, or finish its requests.
    pub fn plan(&mut self, now: Instant) -> Option<Batch> {
        while let Some(mut batch) = self.retries.pop() {
            batch.parts.retain(|part| self.requests.contains_key(part.key));
            let rest = batch.split_off(self.queue.limits.of(&batch.class));
            self.retries.extend((!rest.parts.is_empty()).then_some(rest));
            if !batch.parts.is_empty() {
                return Some(batch);
            }
        }
        let batch = self.queue.pop(now)?;
        for part in &batch.parts {
            let request = &mut self.requests[part.key];
            let Stage::Queued(work, _) = request.stage else { unreachable!("it came from the queue") };
            request.stage = Stage::Running { work, planned: part.rows.end };
            request.started = true;
            self.set_deadline(part.key, None);
        }
        Some(batch)
    }

    /// Hands back a batch that did not run, to be planned again without those finished meanwhile.
    pub fn retry(&mut self, batch: Batch) {
        self.retries.push(batch);
    }

    /// Retries a batch of several rows in halves, to close in on the rows that made it raise.
    pub fn bisect(&mut self, mut batch: Batch) {
        let second = batch.split_off(batch.rows() / 2);
        self.retries.extend([second, batch]);
    }

    /// Retries a batch of several rows in smaller ones, and keeps its class's batches smaller for a while.
    pub fn shrink(&mut self, batch: Batch) {
        self.queue.limits.ran_out(batch.class, batch.rows());
        self.retry(batch);
    }

    pub fn succeeded(&mut self, batch: &Batch) {
        self.queue.limits.succeeded(&batch.class, batch.rows());
    }

    /// Records that a part has run. True when that completes its request's step: the request must
    /// then `proceed`, `pause` or be finished.
    pub fn advance(&mut self, part: &Part, now: Instant) -> bool {
        let Stage::Running { work, planned } = self.requests[part.key].stage else {
            unreachable!("it was planned")
        };
        if part.rows.end == work.rows {
            self.requests[part.key].stage = Stage::Open;
            return true;
        }
        if part.rows.end == planned {
            self.enqueue(part.key, work, planned, now);
        }
        false
    }

    pub fn proceed(&mut self, key: RequestKey, work: Work, now: Instant) {
        self.enqueue(key, work, 0, now);
    }

    /// Holds a request's next step until `resume`. It is refused as stalled at `give_up`.
    pub fn pause(&mut self, key: RequestKey, work: Work, give_up: Instant) {
        self.requests[key].stage = Stage::Paused(work);
        self.set_deadline(key, Some(give_up));
    }

    /// Does nothing unless the request is paused.
    pub fn resume(&mut self, key: RequestKey, now: Instant) {
        if let Some(&Request { stage: Stage::Paused(work), .. }) = self.requests.get(key) {
            self.set_deadline(key, None);
            self.proceed(key, work, now);
        }
    }

    /// The one way out, from any stage. An opened request parks its sequence's state or ends the sequence.
    pub fn finish(&mut self, key: RequestKey, parked: Option<Parked<S>>, room: &mut Room) -> R {
        self.set_deadline(key, None);
        let request = &self.requests[key];
        match request.stage {
            Stage::Seating(..) => _ = self.seating.remove(&request.precedence),
            Stage::Queued(_, place) => self.queue.remove(place),
            _ => {}
        }
        let sequence = request.sequence;
        if !matches!(request.stage, Stage::Unopened) {
            let kept = parked.as_ref().filter(|_| sequence.is_some());
            self.hold(
                key,
                kept.map_or(Seat::default(), |parked| Seat { rows: 1, bytes: parked.bytes }),
                room,
            );
            if let Some(sequence) = sequence.map(|sequence| &mut self.sequences.all[sequence]) {
                (sequence.state, sequence.expires) =
                    parked.map(|parked| (parked.state, parked.expires)).unzip();
            }
        }
        self.opening.extend(sequence.and_then(|sequence| self.sequences.leave(sequence, key)));
        self.requests.remove(key).expect("a request finishes once").payload
    }

    /// Ends the idle sequence that is next to expire, due or not.
    pub fn evict_idle(&mut self, room: &mut Room) -> Option<SequenceId> {
        let (id, seat) = self.sequences.pop_idle()?;
        self.held.clients -= seat;
        room.held.clients -= seat;
        Some(id)
    }

    /// When `plan` will next give a batch, if nothing else happens.
    pub fn next_batch(&self, now: Instant) -> Option<Instant> {
        if self.retries.is_empty() { self.queue.next_due(now) } else { Some(now) }
    }

    /// When `poll` will next have something to say, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadline = self.deadlines.first().map(|&(deadline, _)| deadline);
        deadline.into_iter().chain(self.sequences.next_expiry()).min()
    }

    #[cfg(test)]
    pub fn get(&self, key: RequestKey) -> Option<&R> {
        self.requests.get(key).map(|request| &request.payload)
    }

    pub fn get_mut(&mut self, key: RequestKey) -> Option<&mut R> {
        self.requests.get_mut(key).map(|request| &mut request.payload)
    }

    pub fn keys(&self) -> impl Iterator<Item = RequestKey> {
        self.requests.keys()
    }

    /// Rows that hold state.
    pub fn sequences_active(&self) -> usize {
        self.held.total().rows
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.sequences.all.is_empty()
    }

    fn seat(&mut self, key: RequestKey, demand: &Demand, work: Work, room: &mut Room, now: Instant) {
        // A sequence keeps its old state until the request commits, so its seat cannot shrink yet.
        let own = *self.seat_of(key).1;
        self.hold(
            key,
            Seat { rows: demand.rows.max(own.rows), bytes: demand.state_bytes.max(own.bytes) },
            room,
        );
        // Only a first step waits for company: a lone rollout would pay for it at every step.
        self.enqueue(key, work, 0, now + work.class.max_wait);
    }

    fn seat_of(&mut self, key: RequestKey) -> (Holder, &mut Seat) {
        let request = &mut self.requests[key];
        match request.sequence {
            Some(sequence) => (Holder::Client, &mut self.sequences.all[sequence].seat),
            None => (Holder::Rollout, &mut request.seat),
        }
    }

    fn hold(&mut self, key: RequestKey, seat: Seat, room: &mut Room) {
        let (holder, own) = self.seat_of(key);
        let before = mem::replace(own, seat);
        for ledger in [&mut self.held, &mut room.held] {
            *ledger.of(holder) -= before;
            *ledger.of(holder) += seat;
        }
    }

    fn enqueue(&mut self, key: RequestKey, work: Work, first_row: usize, due: Instant) {
        let request = &mut self.requests[key];
        let place =
            self.queue.push(work.class, request.precedence.0, Part { key, rows: first_row..work.rows }, due);
        request.stage = Stage::Queued(work, place);
    }

    fn set_deadline(&mut self, key: RequestKey, deadline: Option<Instant>) {
        if let Some(before) = mem::replace(&mut self.requests[key].deadline, deadline) {
            self.deadlines.remove(&(before, key));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    /// Checks every index against the requests themselves, and returns what the model holds.
    #[cfg(test)]
    pub(super) fn audit(&self) -> &Ledger {
        let keys = |wanted: fn(&Request<R>) -> bool| -> BTreeSet<_> {
            self.requests.iter().filter(|(_, request)| wanted(request)).map(|(key, _)| key).collect()
        };
        let queued = self.queue.audit();
        assert_eq!(queued.len(), keys(|request| matches!(request.stage, Stage::Queued(..))).len());
        assert_eq!(keys(|request| matches!(request.stage, Stage::Queued(..))), queued.into_iter().collect());
        assert_eq!(
            keys(|request| matches!(request.stage, Stage::Seating(..))),
            self.seating.values().copied().collect()
        );
        assert_eq!(
            keys(|request| request.deadline.is_some()),
            self.deadlines.iter().map(|entry| entry.1).collect()
        );
        let retried = self.retries.iter().flat_map(|batch| &batch.parts).map(|part| part.key);
        let retried = retried.filter(|&key| self.requests.contains_key(key));
        assert_eq!(keys(|request| matches!(request.stage, Stage::Running { .. })), retried.collect());
        self.sequences.audit();

        let mut held = Ledger::default();
        self.requests.values().for_each(|request| held.rollouts += request.seat);
        self.sequences.all.values().for_each(|sequence| held.clients += sequence.seat);
        assert_eq!(held, self.held);
        &self.held
    }
}
