//! One model's requests and sequences, from arrival to their one way out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

use super::budget::{Grant, Holder, RowCounts};
use super::queue::{BatchQueue, QueueKey};
use super::sequences::{SequenceKey, Sequences};
use super::wait_list::{Ticket, WaitList};
use super::{Batch, BatchPart, Demand, NextStep, Rank, Refusal, RequestKey, Room, StateBudget};
use crate::api::SequenceId;

#[derive(Debug, Clone, Copy)]
pub struct Arrival<'a> {
    pub sequence: Option<&'a SequenceId>,
    /// Another sequence, which it reads when it opens. It takes its turn among that one's requests too, and keeps
    /// it until it is admitted: the state that it shares would otherwise be covered by no grant.
    pub source: Option<&'a SequenceId>,
    pub rank: Rank,
    /// It is refused unless its first step has begun by then.
    pub start_by: Option<Instant>,
}

/// A sequence's state, left with the scheduler until its next request.
pub struct IdleState<S> {
    pub state: S,
    pub rows: usize,
    pub bytes: usize,
    pub expires: Instant,
    /// It is not dropped when it expires, but only once its owner has stored it.
    pub is_durable: bool,
}

/// What the owner of a [`Scheduler`] must attend to.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<S> {
    /// The request's turn has come, and it now owns its sequence's state. Admit it or finish it.
    Open(RequestKey, Option<S>),
    /// Finish it.
    Refused(RequestKey, Refusal),
    /// The sequence sat idle too long, and is gone.
    Expired(SequenceId),
    /// So did this durable sequence. Store it, and then remove it.
    Idled(SequenceId, Room),
}

enum Phase {
    /// Behind an earlier request of its sequence, or not yet opened.
    Unopened,
    /// With the owner: just opened, or between two steps.
    Open,
    AwaitingRows(Demand, NextStep, Ticket),
    /// Its rows are promised to it, so that it never holds up other models while it waits for its own.
    AwaitingBytes(Demand, NextStep, Ticket),
    Queued(NextStep, QueueKey),
    /// Its rows up to `planned` are in a batch, or in the pieces of a split one.
    Running {
        work: NextStep,
        planned: usize,
    },
    Paused(NextStep),
    /// Its step did not fit. It goes on from `first_row` at its deadline, if not before.
    Deferred {
        work: NextStep,
        first_row: usize,
    },
}

struct RequestEntry<R> {
    payload: R,
    phase: Phase,
    sequence: Option<SequenceKey>,
    source: Option<SequenceKey>,
    /// How long its source may be idle once it has left that.
    source_lifetime: Option<Duration>,
    rank: Rank,
    /// A request of a sequence uses the sequence's grant instead.
    grant: Grant,
    /// What its step has turned out to need, once it has been deferred for rollouts.
    claimed_bytes: usize,
    started: bool,
    /// Before it has started, its `start_by`. Afterwards, when a pause becomes a stall or a deferral ends.
    deadline: Option<Instant>,
}

/// Owns each request's payload `R` and each idle sequence's state `S`, and knows nothing about either.
pub struct Scheduler<R, S> {
    requests: SlotMap<RequestKey, RequestEntry<R>>,
    sequences: Sequences<S>,
    /// Requests whose turn may have come. One that has been finished since, or must still wait, is skipped.
    opening: VecDeque<RequestKey>,
    awaiting_rows: WaitList<RequestKey>,
    /// By their tickets in the device's wait list.
    awaiting_bytes: BTreeMap<Ticket, RequestKey>,
    /// The deferred requests that wait for rollouts to end, oldest first.
    awaiting_rollouts: Vec<RequestKey>,
    queue: BatchQueue,
    /// The pieces of a batch that failed, next on top.
    retries: Vec<Batch>,
    deadlines: BTreeSet<(Instant, RequestKey)>,
    rows: RowCounts,
}

impl<R, S> Scheduler<R, S> {
    pub fn new() -> Self {
        Self {
            requests: SlotMap::with_key(),
            sequences: Sequences::new(),
            opening: VecDeque::new(),
            awaiting_rows: WaitList::default(),
            awaiting_bytes: BTreeMap::new(),
            awaiting_rollouts: Vec::new(),
            queue: BatchQueue::default(),
            retries: Vec::new(),
            deadlines: BTreeSet::new(),
            rows: RowCounts::default(),
        }
    }

    pub fn submit(&mut self, arrival: Arrival<'_>, payload: R) -> RequestKey {
        let key = self.requests.insert(RequestEntry {
            payload,
            phase: Phase::Unopened,
            sequence: None,
            source: None,
            source_lifetime: None,
            rank: arrival.rank,
            grant: Grant::default(),
            claimed_bytes: 0,
            started: false,
            deadline: None,
        });
        self.set_deadline(key, arrival.start_by);
        let request = &mut self.requests[key];
        [request.sequence, request.source] =
            [arrival.sequence, arrival.source].map(|id| Some(self.sequences.join(id?, key)));
        self.opening.push_back(key);
        key
    }

    /// The next thing to attend to. Call it until it gives `None`, acting on each answer, before `plan`.
    pub fn poll(&mut self, budget: &mut StateBudget, now: Instant) -> Option<Action<S>> {
        let has_expired =
            |is_durable| self.sequences.next_expiry(is_durable).is_some_and(|expires| expires <= now);
        if has_expired(false) {
            return self.evict_idle(budget).map(Action::Expired);
        } else if has_expired(true) {
            return self.take_durable().map(|(id, room)| Action::Idled(id, room));
        }
        // Opening comes first, so that an error can say where the request's sequence stands.
        while let Some(key) = self.opening.pop_front() {
            let is_first = |sequence| self.sequences.all[sequence].requests.front() == Some(&key);
            if let Some(request) = self.requests.get_mut(key)
                && matches!(request.phase, Phase::Unopened)
                && request.sequence.into_iter().chain(request.source).all(is_first)
            {
                request.phase = Phase::Open;
                let state = request.sequence.and_then(|sequence| self.sequences.all[sequence].state.take());
                return Some(Action::Open(key, state));
            }
        }
        while let Some(&(_, key)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now) {
            match &self.requests[key] {
                RequestEntry { phase: Phase::Deferred { .. }, .. } => self.end_deferral(key, budget, now),
                RequestEntry { started: true, .. } => return Some(Action::Refused(key, Refusal::Stalled)),
                _ => return Some(Action::Refused(key, Refusal::TimedOut)),
            }
        }
        for key in self.awaiting_rollouts.clone() {
            if budget.ends_deferral(self.requests[key].claimed_bytes) {
                self.end_deferral(key, budget, now);
            }
        }
        match self.serve_wait_lists(budget, now) {
            Err((key, refusal)) => Some(Action::Refused(key, refusal)),
            // A branch that has been admitted has let its source's next request open.
            Ok(()) if !self.opening.is_empty() => self.poll(budget, now),
            Ok(()) => None,
        }
    }

    /// An open request, and the state of its source if that has any.
    pub fn get_with_source(&mut self, key: RequestKey) -> (&mut R, Option<&S>) {
        let request = &mut self.requests[key];
        (&mut request.payload, request.source.and_then(|source| self.sequences.all[source].state.as_ref()))
    }

    /// The source's idle time will start again when the request leaves it.
    pub fn renew_source(&mut self, key: RequestKey, lifetime: Option<Duration>) {
        self.requests[key].source_lifetime = lifetime;
    }

    /// Takes a request that was refused from a wait list back to before [`Self::admit`].
    pub fn reopen(&mut self, key: RequestKey, budget: &mut StateBudget) {
        self.stop_waiting(key, budget);
        self.requests[key].phase = Phase::Open;
    }

    /// Lets an open request step as soon as there is room for it. If refused, it must be finished.
    pub fn admit(
        &mut self,
        key: RequestKey,
        demand: Demand,
        work: NextStep,
        budget: &mut StateBudget,
        now: Instant,
    ) -> Result<(), Refusal> {
        let own = *self.grant_of(key).1;
        let (rows_fit, bytes_fit) = self.fit(&demand, own, budget)?;
        if demand.rows > own.rows && !(rows_fit && self.awaiting_rows.is_empty()) {
            let ticket = self.awaiting_rows.join(self.requests[key].rank, key);
            self.requests[key].phase = Phase::AwaitingRows(demand, work, ticket);
        } else if bytes_fit && budget.may_pass(&demand, own) {
            self.grant_and_enqueue(key, &demand, work, budget, now);
        } else {
            self.await_bytes(key, demand, work, budget);
        }
        Ok(())
    }

    /// Why [`Self::admit`] would refuse an open request now, if it would.
    pub fn refusal(&mut self, key: RequestKey, demand: &Demand, budget: &StateBudget) -> Option<Refusal> {
        let own = *self.grant_of(key).1;
        self.fit(demand, own, budget).err()
    }

    /// Whether the rows fit now, and whether the bytes do.
    fn fit(&self, demand: &Demand, own: Grant, budget: &StateBudget) -> Result<(bool, bool), Refusal> {
        // What can never fit is told so, whatever else stands in its way.
        match (self.rows.fit(demand, own), budget.fits(demand, own)) {
            (Err(Refusal::RowsHeld), Err(Refusal::NeverBytes)) => Err(Refusal::NeverBytes),
            (rows_fit, bytes_fit) => Ok((rows_fit?, bytes_fit?)),
        }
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
            let Phase::Queued(work, _) = request.phase else { unreachable!("it came from the queue") };
            request.phase = Phase::Running { work, planned: part.rows.end };
            debug_assert!(request.deadline.is_none_or(|start_by| now < start_by), "it began too late");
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

    /// Sets aside the request of a part that did not run, to be tried again at `until`.
    pub fn defer(&mut self, part: &BatchPart, until: Option<Instant>) {
        let BatchPart { key, ref rows } = *part;
        let Phase::Running { work, .. } = self.requests[key].phase else { unreachable!("it was planned") };
        self.retries.iter_mut().for_each(|batch| batch.parts.retain(|part| part.key != key));
        self.requests[key].phase = Phase::Deferred { work, first_row: rows.start };
        self.set_deadline(key, until);
    }

    /// Defers a batch of one row until rollouts have freed the bytes that it lacked, and keeps new state out of them.
    /// False if no running rollout can free them.
    pub fn defer_for_rollouts(
        &mut self,
        batch: &Batch,
        shortfall_bytes: usize,
        until: Option<Instant>,
        budget: &mut StateBudget,
    ) -> bool {
        let key = batch.parts[0].key;
        let RequestEntry { grant, claimed_bytes, .. } = &mut self.requests[key];
        let Some(claim) = budget.claim_for(grant.bytes, shortfall_bytes) else { return false };
        budget.exchange_claim(mem::replace(claimed_bytes, claim), claim);
        budget.deferred_bytes += grant.bytes;
        self.awaiting_rollouts.push(key);
        self.defer(&batch.parts[0], until);
        true
    }

    pub fn succeeded(&mut self, batch: &Batch) {
        self.queue.limits.succeeded(&batch.class, batch.rows());
    }

    /// Records that a part has run. True when that completes its request's step: the request must
    /// then `proceed`, `pause` or be finished.
    pub fn advance(&mut self, part: &BatchPart, now: Instant) -> bool {
        let Phase::Running { work, planned } = self.requests[part.key].phase else {
            unreachable!("it was planned")
        };
        if part.rows.end == work.rows {
            self.requests[part.key].phase = Phase::Open;
            return true;
        }
        if part.rows.end == planned {
            self.enqueue(part.key, work, planned, now);
        }
        false
    }

    /// Records that a request's state has outgrown what it was admitted with. It must not be waiting for memory.
    pub fn grow(&mut self, key: RequestKey, state_bytes: usize, budget: &mut StateBudget) {
        let own = *self.grant_of(key).1;
        self.set_grant(key, Grant { bytes: own.bytes.max(state_bytes), ..own }, budget);
    }

    pub fn proceed(&mut self, key: RequestKey, work: NextStep, now: Instant) {
        self.enqueue(key, work, 0, now);
    }

    /// Holds a request's next step until `resume`. It is refused as stalled at `give_up`.
    pub fn pause(&mut self, key: RequestKey, work: NextStep, give_up: Instant) {
        self.requests[key].phase = Phase::Paused(work);
        self.set_deadline(key, Some(give_up));
    }

    /// In place of finishing a request that was refused as stalled.
    pub fn extend_pause(&mut self, key: RequestKey, give_up: Instant) {
        self.set_deadline(key, Some(give_up));
    }

    /// Does nothing unless the request is paused.
    pub fn resume(&mut self, key: RequestKey, now: Instant) {
        if let Some(&RequestEntry { phase: Phase::Paused(work), .. }) = self.requests.get(key) {
            self.set_deadline(key, None);
            self.proceed(key, work, now);
        }
    }

    /// The one way out, from any phase. If the request was opened, its sequence goes on with `idle` or else ends.
    pub fn finish(
        &mut self,
        key: RequestKey,
        idle: Option<IdleState<S>>,
        budget: &mut StateBudget,
        now: Instant,
    ) -> R {
        self.set_deadline(key, None);
        self.stop_waiting(key, budget);
        self.leave_source(key, now);
        let request = &self.requests[key];
        let sequence = request.sequence;
        budget.exchange_claim(request.claimed_bytes, 0);
        if !matches!(request.phase, Phase::Unopened) {
            let Grant { rows, step_bytes, .. } = *self.grant_of(key).1;
            // State that was loaded and never admitted is still in the host's memory.
            let kept = idle.as_ref().filter(|_| sequence.is_some() && rows > 0);
            let grant = kept.map(|idle| Grant { rows: idle.rows, bytes: idle.bytes, step_bytes });
            self.set_grant(key, grant.unwrap_or_default(), budget);
            if let Some(sequence) = sequence.map(|sequence| &mut self.sequences.all[sequence]) {
                sequence.is_durable = idle.as_ref().is_some_and(|idle| idle.is_durable);
                (sequence.state, sequence.expires) = idle.map(|idle| (idle.state, idle.expires)).unzip();
            }
        }
        self.opening.extend(sequence.and_then(|sequence| self.sequences.leave(sequence, key)));
        self.requests.remove(key).expect("a request finishes once").payload
    }

    /// Ends the idle sequence that is next to expire, due or not, of those that are not durable.
    pub fn evict_idle(&mut self, budget: &mut StateBudget) -> Option<SequenceId> {
        let (id, _) = self.sequences.pop_idle(false)?;
        self.remove(&id, budget);
        Some(id)
    }

    /// The durable sequence that has been idle longest. It is not named again until a request has used it.
    pub fn take_durable(&mut self) -> Option<(SequenceId, Room)> {
        self.sequences.pop_idle(true).map(|(id, Grant { rows, bytes, .. })| (id, Room { rows, bytes }))
    }

    /// Drops a sequence's state, which no request may be holding.
    pub fn remove(&mut self, id: &SequenceId, budget: &mut StateBudget) {
        let grant = self.sequences.clear(self.sequences.find(id).expect("it has state"));
        self.rows.held.clients -= grant.rows;
        budget.exchange(Holder::Client, grant, Grant::default());
    }

    /// Frees the room of an open request whose state has been dropped before it was admitted.
    pub fn revoke_grant(&mut self, key: RequestKey, budget: &mut StateBudget) {
        debug_assert!(matches!(self.requests[key].phase, Phase::Open));
        self.set_grant(key, Grant::default(), budget);
    }

    /// A sequence's state, unless a request is holding it.
    pub fn state_of(&self, id: &SequenceId) -> Option<&S> {
        self.sequences.all[self.sequences.find(id)?].state.as_ref()
    }

    /// The open request that holds a sequence's state.
    pub fn holder_of(&mut self, id: &SequenceId) -> Option<(RequestKey, &mut R)> {
        let sequence = self.sequences.find(id)?;
        let key = *self.sequences.all[sequence].requests.front()?;
        let request = &mut self.requests[key];
        let holds = request.sequence == Some(sequence) && !matches!(request.phase, Phase::Unopened);
        holds.then_some((key, &mut request.payload))
    }

    /// When `plan` will next give a batch, if nothing else happens.
    pub fn next_batch(&self, now: Instant) -> Option<Instant> {
        let mut retried = self.retries.iter().flat_map(|batch| &batch.parts);
        if retried.any(|part| self.requests.contains_key(part.key)) {
            Some(now)
        } else {
            self.queue.next_due(now)
        }
    }

    /// When `poll` will next have something to say, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadline = self.deadlines.first().map(|&(deadline, _)| deadline);
        let expiries = [false, true].map(|is_durable| self.sequences.next_expiry(is_durable));
        deadline.into_iter().chain(expiries.into_iter().flatten()).min()
    }

    pub fn get_mut(&mut self, key: RequestKey) -> Option<&mut R> {
        self.requests.get_mut(key).map(|request| &mut request.payload)
    }

    pub fn keys(&self) -> impl Iterator<Item = RequestKey> {
        self.requests.keys()
    }

    /// Rows that hold state.
    pub fn sequences_active(&self) -> usize {
        self.rows.total_held()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.sequences.all.is_empty()
    }

    /// Lets the source's later requests go on.
    fn leave_source(&mut self, key: RequestKey, now: Instant) {
        let request = &mut self.requests[key];
        let Some(source) = request.source.take() else { return };
        let sequence = &mut self.sequences.all[source];
        if let Some(lifetime) = request.source_lifetime.filter(|_| sequence.state.is_some()) {
            sequence.expires = Some(now + lifetime);
        }
        self.opening.extend(self.sequences.leave(source, key));
    }

    fn end_deferral(&mut self, key: RequestKey, budget: &mut StateBudget, now: Instant) {
        let Phase::Deferred { work, first_row } = self.requests[key].phase else {
            unreachable!("it was deferred")
        };
        self.stop_waiting(key, budget);
        self.set_deadline(key, None);
        self.enqueue(key, work, first_row, now);
    }

    /// Moves on whoever is at the head of a wait list and fits, until one must be refused.
    fn serve_wait_lists(
        &mut self,
        budget: &mut StateBudget,
        now: Instant,
    ) -> Result<(), (RequestKey, Refusal)> {
        loop {
            let next_for_bytes =
                budget.waiting.head().and_then(|(ticket, _)| self.awaiting_bytes.get(&ticket));
            if let Some(&key) = next_for_bytes
                && let (demand, work, own) = self.wanted_by(key)
                && budget.fits(&demand, own).map_err(|refusal| (key, refusal))?
            {
                self.stop_waiting(key, budget);
                self.grant_and_enqueue(key, &demand, work, budget, now);
            } else if let Some((_, &key)) = self.awaiting_rows.head()
                && let (demand, work, own) = self.wanted_by(key)
                && self.rows.fit(&demand, own).map_err(|refusal| (key, refusal))?
            {
                self.stop_waiting(key, budget);
                self.await_bytes(key, demand, work, budget);
            } else {
                return Ok(());
            }
        }
    }

    /// What a waiting request asked for, and what it holds.
    fn wanted_by(&mut self, key: RequestKey) -> (Demand, NextStep, Grant) {
        let (Phase::AwaitingRows(demand, work, _) | Phase::AwaitingBytes(demand, work, _)) =
            self.requests[key].phase
        else {
            unreachable!("it is on a wait list")
        };
        (demand, work, *self.grant_of(key).1)
    }

    fn await_bytes(&mut self, key: RequestKey, demand: Demand, work: NextStep, budget: &mut StateBudget) {
        let own = *self.grant_of(key).1;
        self.rows.promised += own.widened(&demand).rows - own.rows;
        let ticket = budget.join(self.requests[key].rank, &demand, own);
        self.awaiting_bytes.insert(ticket, key);
        self.requests[key].phase = Phase::AwaitingBytes(demand, work, ticket);
    }

    /// Takes a request out of the queue or wait list that it is in. The caller gives it another phase, or ends it.
    fn stop_waiting(&mut self, key: RequestKey, budget: &mut StateBudget) {
        match self.requests[key].phase {
            Phase::AwaitingRows(_, _, ticket) => self.awaiting_rows.leave(ticket),
            Phase::AwaitingBytes(demand, _, ticket) => {
                let own = *self.grant_of(key).1;
                self.rows.promised -= own.widened(&demand).rows - own.rows;
                self.awaiting_bytes.remove(&ticket);
                budget.leave(ticket);
            }
            Phase::Queued(_, queue_key) => self.queue.remove(queue_key),
            Phase::Deferred { .. } if self.awaiting_rollouts.contains(&key) => {
                self.awaiting_rollouts.retain(|&other| other != key);
                budget.deferred_bytes -= self.requests[key].grant.bytes;
            }
            _ => {}
        }
    }

    fn grant_and_enqueue(
        &mut self,
        key: RequestKey,
        demand: &Demand,
        work: NextStep,
        budget: &mut StateBudget,
        now: Instant,
    ) {
        let (grant, held_bytes) = (self.grant_of(key).1.widened(demand), budget.held_bytes());
        self.set_grant(key, grant, budget);
        debug_assert!(budget.held_bytes() == held_bytes || budget.has_room_for_every_step());
        self.leave_source(key, now);
        // Only a first step waits for its batch to fill, or a lone rollout would wait at every step.
        self.enqueue(key, work, 0, now + work.class.max_wait);
    }

    fn grant_of(&mut self, key: RequestKey) -> (Holder, &mut Grant) {
        let request = &mut self.requests[key];
        match request.sequence {
            Some(sequence) => (Holder::Client, &mut self.sequences.all[sequence].grant),
            None => (Holder::Rollout, &mut request.grant),
        }
    }

    fn set_grant(&mut self, key: RequestKey, grant: Grant, budget: &mut StateBudget) {
        let (holder, own) = self.grant_of(key);
        let before = mem::replace(own, grant);
        let rows = self.rows.held.of(holder);
        *rows = *rows - before.rows + grant.rows;
        budget.exchange(holder, before, grant);
    }

    fn enqueue(&mut self, key: RequestKey, work: NextStep, first_row: usize, due: Instant) {
        let request = &mut self.requests[key];
        let queue_key =
            self.queue.push(work.class, request.rank, BatchPart { key, rows: first_row..work.rows }, due);
        request.phase = Phase::Queued(work, queue_key);
    }

    fn set_deadline(&mut self, key: RequestKey, deadline: Option<Instant>) {
        if let Some(before) = mem::replace(&mut self.requests[key].deadline, deadline) {
            self.deadlines.remove(&(before, key));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    /// Checks every index against the requests themselves, and each grant against the bytes of state that
    /// it covers. Adds what the model holds to `recount`.
    #[cfg(test)]
    pub fn audit(
        &self,
        recount: &mut super::Recount,
        request_bytes: impl Fn(&R) -> usize,
        idle_bytes: impl Fn(&S) -> usize,
    ) {
        let keys = |wanted: fn(&RequestEntry<R>) -> bool| -> BTreeSet<_> {
            self.requests.iter().filter(|(_, request)| wanted(request)).map(|(key, _)| key).collect()
        };
        let mut queued = self.queue.audit();
        queued.sort();
        assert_eq!(Vec::from_iter(keys(|request| matches!(request.phase, Phase::Queued(..)))), queued);
        assert_eq!(
            keys(|request| request.deadline.is_some()),
            self.deadlines.iter().map(|entry| entry.1).collect()
        );
        let retried = self.retries.iter().flat_map(|batch| &batch.parts).map(|part| part.key);
        let retried = retried.filter(|&key| self.requests.contains_key(key));
        assert_eq!(keys(|request| matches!(request.phase, Phase::Running { .. })), retried.collect());
        self.sequences.audit();
        let deferred = keys(|request| matches!(request.phase, Phase::Deferred { .. }));
        for key in deferred.iter().chain(&self.awaiting_rollouts) {
            let can_wake = self.awaiting_rollouts.contains(key) || self.requests[*key].deadline.is_some();
            assert!(deferred.contains(key) && can_wake);
        }

        let (mut rows, mut awaiting_rows, mut awaiting_bytes) =
            (RowCounts::default(), BTreeSet::new(), BTreeMap::new());
        for (key, request) in &self.requests {
            let own = request.sequence.map_or(request.grant, |sequence| self.sequences.all[sequence].grant);
            match request.phase {
                Phase::AwaitingRows(_, _, ticket) => _ = awaiting_rows.insert(ticket),
                Phase::AwaitingBytes(demand, _, ticket) => {
                    awaiting_bytes.insert(ticket, key);
                    rows.promised += demand.rows.saturating_sub(own.rows);
                }
                _ => {}
            }
        }
        assert_eq!((awaiting_rows, &awaiting_bytes), (self.awaiting_rows.tickets(), &self.awaiting_bytes));
        recount.tickets.extend(awaiting_bytes.into_keys());
        recount.deferred_bytes +=
            self.awaiting_rollouts.iter().map(|&key| self.requests[key].grant.bytes).sum::<usize>();
        self.requests.values().for_each(|request| recount.claims.exchange(0, request.claimed_bytes));

        let rollouts = self.requests.values().filter(|request| request.sequence.is_none());
        let rollouts =
            rollouts.map(|request| (Holder::Rollout, request.grant, request_bytes(&request.payload)));
        let clients = self.sequences.all.values().map(|sequence| {
            let in_requests = sequence.requests.iter().map(|&key| request_bytes(&self.requests[key].payload));
            (Holder::Client, sequence.grant, sequence.state.iter().map(&idle_bytes).chain(in_requests).sum())
        });
        for (holder, grant, state_bytes) in rollouts.chain(clients) {
            assert!(
                state_bytes <= grant.bytes && (state_bytes == 0 || grant.rows > 0),
                "state without a grant"
            );
            *rows.held.of(holder) += grant.rows;
            recount.held.of(holder).exchange(Grant::default(), grant);
        }
        assert_eq!(rows, self.rows);
    }
}
