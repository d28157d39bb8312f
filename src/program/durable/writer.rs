//! The sequences that an executor has claimed: when each is written, and who waits for that.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use super::mailbox::Mailbox;
use super::snapshot;
use crate::api::{Error, Result, SequenceId};
use crate::program::reply::Reply;
use crate::program::sequence::LiveSequence;
use crate::program::task::Task;
use crate::schedule::{RequestKey, Room, Scheduler};
use crate::store::{Claim, Key, Ownership, Snapshot, Store};
use crate::telemetry::ModelMetrics;
use crate::worker::Context;

/// Past either bound, further writes wait. Each holds a copy of its sequence's state.
const MOST_WRITES: usize = 64;
const MOST_WRITING_BYTES: usize = 64 << 20;
/// After a write has failed, those that nobody waits for pause this long.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Nothing says when the host's budget has room again.
const MEMORY_PAUSE: Duration = Duration::from_millis(20);
/// The answers that wait for a write may be what holds the room.
const MEMORY_PATIENCE: Duration = Duration::from_secs(10);
/// The writer's two queues: for writes that a client waits for, and for the others.
const AWAITED: usize = 0;
const BACKGROUND: usize = 1;
/// Clients choose the ids, so what is remembered for a store that is down has a bound.
const MOST_DISCARDS: usize = 10_000;

pub type Requests = Scheduler<Task, LiveSequence>;

/// What the executor must do for a request that was waiting for the store.
pub enum Event {
    Open(RequestKey),
    Fail(RequestKey, Error),
}

/// What a write is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    Checkpoint,
    /// Once it is written, the sequence gives up this room.
    Close(Room),
    /// The claim was never used, and the stored state stays as it was found.
    Release,
    End,
}

impl Goal {
    fn has_state(self) -> bool {
        matches!(self, Self::Checkpoint | Self::Close(_))
    }
}

struct Held {
    /// `None` for an id that a plain sequence has taken, whose stored state is to be deleted if there is any.
    claim: Option<Arc<Claim>>,
    goal: Goal,
    /// Since its last snapshot was taken.
    has_changed: bool,
    written: Instant,
    /// State that was stored after this is another replica's, and is not deleted.
    taken: SystemTime,
    /// It has a place in that queue of the writer's.
    has_timer: bool,
    is_queued: [bool; 2],
    /// Since when the host has had no room for its snapshot.
    lacks_memory: Option<Instant>,
    /// Answers that wait for the next write.
    replies: Vec<Reply>,
    /// The write under way, and the answers that wait for it.
    writing: Option<(Goal, Vec<Reply>)>,
    /// Requests that wait to see whether it has left memory.
    blocked: Vec<RequestKey>,
}

pub struct Written {
    id: SequenceId,
    /// Tells one claim on an id from a later one.
    claim: Option<Arc<Claim>>,
    bytes: usize,
    outcome: Result<Ownership>,
}

pub struct Writer {
    pub store: Arc<Store>,
    model: Arc<str>,
    pub metrics: Arc<ModelMetrics>,
    held: HashMap<SequenceId, Held>,
    /// When each that has changed is due for a checkpoint, soonest first.
    timers: VecDeque<(Instant, SequenceId)>,
    /// Those to be written now. The two take turns.
    queues: [VecDeque<SequenceId>; 2],
    last_queue: usize,
    pub mailbox: Mailbox<Written>,
    writing_bytes: usize,
    /// What those that are closing will give up.
    closing: Room,
    discards: usize,
    paused_until: Option<Instant>,
    /// The store failed the latest write.
    has_failed: bool,
    pub events: VecDeque<Event>,
}

impl Writer {
    pub fn new(store: Arc<Store>, model: &str, metrics: Arc<ModelMetrics>) -> Self {
        Self {
            store,
            model: model.into(),
            metrics,
            held: HashMap::new(),
            timers: VecDeque::new(),
            queues: Default::default(),
            last_queue: BACKGROUND,
            mailbox: Mailbox::new(),
            writing_bytes: 0,
            closing: Room::default(),
            discards: 0,
            paused_until: None,
            has_failed: false,
            events: VecDeque::new(),
        }
    }

    pub fn key(&self, id: &SequenceId) -> Key {
        Key { model: self.model.clone(), id: id.clone() }
    }

    /// A drain does not wait to retry deletions, which get a last try in [`Self::abort`].
    pub fn is_empty(&self, is_draining: bool) -> bool {
        self.claims() == 0 && self.mailbox.pending() == 0 && (is_draining || self.discards == 0)
    }

    /// Whether writes are being tried in vain.
    pub fn is_failing(&self) -> bool {
        self.has_failed && (self.queues.iter().any(|queue| !queue.is_empty()) || self.mailbox.pending() > 0)
    }

    pub fn claims(&self) -> usize {
        self.held.len() - self.discards
    }

    /// The claim on a sequence that has not ended.
    pub fn claim(&self, id: &SequenceId) -> Option<&Arc<Claim>> {
        self.held.get(id).filter(|held| held.goal.has_state())?.claim.as_ref()
    }

    pub fn hold(&mut self, id: &SequenceId, claim: Option<Claim>, now: Instant) {
        let held = Held {
            goal: if claim.is_some() { Goal::Checkpoint } else { Goal::End },
            claim: claim.map(Arc::new),
            has_changed: false,
            written: now,
            has_timer: false,
            is_queued: [false; 2],
            lacks_memory: None,
            taken: SystemTime::now(),
            replies: Vec::new(),
            writing: None,
            blocked: Vec::new(),
        };
        self.discards += usize::from(held.claim.is_none());
        assert!(
            self.held.insert(id.clone(), held).is_none(),
            "a request waits until an earlier claim has gone"
        );
    }

    /// Whether a request must wait, because the store is being told that the sequence has left memory or ended.
    /// If that is only planned, a request for the sequence itself calls it off.
    pub fn blocks(&mut self, id: &SequenceId, key: RequestKey, is_own: bool, now: Instant) -> bool {
        let Some(held) = self.held.get_mut(id) else { return false };
        if !held.goal.has_state() || held.writing.as_ref().is_some_and(|(goal, _)| *goal != Goal::Checkpoint)
        {
            held.blocked.push(key);
            if held.writing.is_none() {
                self.enqueue(id);
            }
            return true;
        }
        // A sequence that is only read must not expire in the store.
        if now - held.written > self.store.settings.ttl / 2 {
            self.note_change(id, now);
        }
        if is_own {
            self.set_goal(id, Goal::Checkpoint);
        }
        false
    }

    pub fn note_change(&mut self, id: &SequenceId, now: Instant) {
        let Some(held) = self.held.get_mut(id) else { return };
        held.has_changed = true;
        if !mem::replace(&mut held.has_timer, true) {
            self.timers.push_back((now + self.store.settings.checkpoint_every, id.clone()));
        }
    }

    /// Writes a checkpoint now if one is needed. The `reply` is given back if it has nothing to wait for.
    pub fn checkpoint(&mut self, id: &SequenceId, reply: Reply) -> Option<Reply> {
        match self.held.get_mut(id) {
            Some(held @ Held { has_changed: true, .. }) => held.replies.push(reply),
            Some(Held { writing: Some((_, replies)), .. }) => replies.push(reply),
            _ => return Some(reply),
        }
        self.enqueue(id);
        None
    }

    /// Deletes what is stored under an id. The `reply` waits for the first try if this executor has the claim.
    pub fn end(&mut self, id: &SequenceId, reply: Reply, now: Instant) -> Option<Reply> {
        let reply = if self.claim(id).is_some() {
            self.set_goal(id, Goal::End);
            self.held.get_mut(id).expect("it has a claim").replies.push(reply);
            None
        } else if let Some(held) = self.held.get_mut(id) {
            (held.taken, held.goal) = (SystemTime::now(), Goal::End);
            return Some(reply);
        } else if self.discards < MOST_DISCARDS {
            self.hold(id, None, now);
            Some(reply)
        } else {
            self.metrics.store_write_failures.inc();
            return Some(reply);
        };
        self.enqueue(id);
        reply
    }

    /// Gives up the claim of a request that ended before it committed anything.
    pub fn abandon(&mut self, id: &SequenceId) {
        if self.held[id].has_changed {
            self.held.remove(id);
        } else {
            self.set_goal(id, Goal::Release);
            self.enqueue(id);
        }
    }

    /// Begins to move an idle sequence out of memory.
    pub fn close(&mut self, id: &SequenceId, room: Room) {
        if self.claim(id).is_some() {
            self.set_goal(id, Goal::Close(room));
            self.enqueue(id);
        }
    }

    /// Closes the sequences that have been idle longest, until those that are closing will give up `wanted`. Returns
    /// what is still wanted.
    pub fn evict(&mut self, requests: &mut Requests, wanted: Room) -> Room {
        while wanted.less(self.closing) != Room::default()
            && let Some((id, room)) = requests.take_durable()
        {
            self.close(&id, room);
        }
        wanted.less(self.closing)
    }

    /// Takes in the writes that are over, and begins those that are due. No step may be in flight.
    pub fn poll(&mut self, requests: &mut Requests, context: &mut Context) {
        while let Some(written) = self.mailbox.take() {
            self.conclude(written, requests, context);
        }
        while let Some((_, id)) = self.timers.pop_front_if(|(due, _)| *due <= context.now) {
            if let Some(held) = self.held.get_mut(&id) {
                held.has_timer = false;
                self.enqueue(&id);
            }
        }
        self.begin_writes(requests, context.now);
    }

    pub fn begin_writes(&mut self, requests: &mut Requests, now: Instant) {
        self.paused_until.take_if(|until| *until <= now);
        while self.mailbox.pending() < MOST_WRITES
            && self.writing_bytes < MOST_WRITING_BYTES
            && let Some((queue, id)) = self.dequeue()
        {
            let Some(held) = self.held.get_mut(&id) else { continue };
            if mem::take(&mut held.is_queued[queue]) && !self.write(&id, requests, now) {
                self.enqueue(&id);
                self.paused_until = Some(now + MEMORY_PAUSE);
                break;
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.front().map(|&(due, _)| due).into_iter().chain(self.paused_until).min()
    }

    /// The worker is stopping, and has no request left. Every sequence is written one last time.
    pub fn abort(&mut self, requests: &mut Requests, reason: &str, now: Instant) {
        let ((written, results), mut writing_bytes) = (mpsc::channel(), 0);
        for (id, mut held) in mem::take(&mut self.held) {
            for reply in held.take_replies() {
                reply.stored(Err(Error::stopping(true, reason))).send(&self.metrics, now);
            }
            while writing_bytes >= MOST_WRITING_BYTES {
                writing_bytes -= results.recv().expect("a sender is here");
            }
            let sequence = requests.state_of(&id).map(LiveSequence::view).filter(|_| held.goal.has_state());
            let bytes = sequence.as_ref().map_or(0, snapshot::bytes);
            writing_bytes += bytes;
            let snapshot = sequence.map(|sequence| snapshot::take(&sequence, true));
            let write = write(self.store.clone(), self.key(&id), &held, snapshot);
            let (model, written) = (self.model.clone(), written.clone());
            self.store.spawn(async move {
                if let Err(error) = write.await {
                    tracing::warn!(model = &*model, sequence = id.text(), %error, "cannot write a sequence to the store");
                }
                _ = written.send(bytes);
            });
        }
    }

    /// Another replica has the sequence, so this copy goes, and a request that is using it fails.
    pub fn lose(&mut self, id: &SequenceId, requests: &mut Requests, context: &mut Context) {
        self.metrics.claims_lost.inc();
        tracing::info!(model = &*self.model, sequence = id.text(), "another replica has taken a sequence");
        let taken =
            || "another replica has taken the sequence, and this one's later steps are void".to_owned();
        for reply in self.release(id, requests, context) {
            reply.fail(Error::Aborted(taken())).send(&self.metrics, context.now);
        }
        if let Some((key, task)) =
            requests.holder_of(id).filter(|(_, task)| task.is_durable && task.rollout.is_some())
        {
            self.events.push_back(Event::Fail(key, Error::interrupted(task.committed(), taken())));
        }
    }

    /// Gives up the claim and the copy in memory. Returns the answers that were still waiting.
    fn release(&mut self, id: &SequenceId, requests: &mut Requests, context: &mut Context) -> Vec<Reply> {
        self.set_goal(id, Goal::Checkpoint);
        let mut held = self.held.remove(id).expect("it is held");
        self.discards -= usize::from(held.claim.is_none());
        self.events.extend(held.blocked.drain(..).map(Event::Open));
        if let Some((key, task)) = requests.holder_of(id) {
            // Room with no claim behind it would look like a plain sequence's, which is not worth waiting for.
            if task.previous.take_if(|previous| previous.is_durable).is_some() && task.rollout.is_none() {
                requests.revoke_grant(key, &mut context.budget);
            }
        } else if requests.state_of(id).is_some_and(|sequence| sequence.is_durable) {
            requests.remove(id, &mut context.budget);
        }
        held.take_replies()
    }

    fn set_goal(&mut self, id: &SequenceId, goal: Goal) {
        let room = |goal| if let Goal::Close(room) = goal { room } else { Room::default() };
        let before = mem::replace(&mut self.held.get_mut(id).expect("it is held").goal, goal);
        self.closing = self.closing.less(room(before)).plus(room(goal));
    }

    fn enqueue(&mut self, id: &SequenceId) {
        let held = self.held.get_mut(id).expect("it is held");
        let queue = if held.is_awaited() { AWAITED } else { BACKGROUND };
        if !mem::replace(&mut held.is_queued[queue], true) {
            self.queues[queue].push_back(id.clone());
        }
    }

    fn dequeue(&mut self) -> Option<(usize, SequenceId)> {
        let queue = [1 - self.last_queue, self.last_queue].into_iter().find(|&queue| {
            !self.queues[queue].is_empty() && (queue == AWAITED || self.paused_until.is_none())
        })?;
        self.last_queue = queue;
        Some((queue, self.queues[queue].pop_front()?))
    }

    /// Begins a write, if the sequence needs one. False if the host has no room for its snapshot now.
    fn write(&mut self, id: &SequenceId, requests: &mut Requests, now: Instant) -> bool {
        let key = self.key(id);
        let held = self.held.get_mut(id).expect("it is held");
        // It is queued again when the write under way is over.
        if held.writing.is_some() || !held.needs_write() {
            return true;
        }
        let (memory, mut snapshot) = (self.store.settings.host.empty(), None::<Result<Snapshot>>);
        if held.goal.has_state() {
            let sequence = match requests.holder_of(id) {
                Some((_, task)) => task.durable_state(),
                None => requests.state_of(id).map(LiveSequence::view),
            };
            // A start that has not committed has nothing to write. One that is not durable will end the claim.
            let Some(sequence) = sequence else { return true };
            snapshot = match memory.grow_to(snapshot::bytes(&sequence)) {
                Err(Error::Unavailable(_))
                    if now - *held.lacks_memory.get_or_insert(now) < MEMORY_PATIENCE =>
                {
                    return false;
                }
                reserved => {
                    Some(reserved.and_then(|()| snapshot::take(&sequence, held.goal != Goal::Checkpoint)))
                }
            };
        }
        (held.lacks_memory, held.has_changed, held.written) = (None, false, now);
        held.writing = Some((held.goal, mem::take(&mut held.replies)));
        let (id, claim, bytes) = (id.clone(), held.claim.clone(), memory.bytes());
        let write = write(self.store.clone(), key, held, snapshot);
        self.writing_bytes += bytes;
        self.mailbox.start(&self.store, async move {
            let outcome = write.await;
            drop(memory);
            Written { id, claim, bytes, outcome }
        });
        true
    }

    fn conclude(&mut self, written: Written, requests: &mut Requests, context: &mut Context) {
        let (Written { id, claim, bytes, outcome }, now) = (written, context.now);
        self.writing_bytes -= bytes;
        let is_same =
            |held: &&mut Held| held.claim.as_ref().map(Arc::as_ptr) == claim.as_ref().map(Arc::as_ptr);
        let Some(held) = self.held.get_mut(&id).filter(is_same) else { return };
        if outcome == Ok(Ownership::Lost) {
            return self.lose(&id, requests, context);
        }
        let ((goal, replies), outcome) =
            (held.writing.take().expect("it was being written"), outcome.map(drop));
        match &outcome {
            Ok(()) => {
                self.metrics.store_writes.inc_by(claim.is_some().into());
                if mem::take(&mut self.has_failed) {
                    tracing::info!(model = &*self.model, "writing to the store again");
                }
                // A plain sequence may have taken the id during a release.
                if goal != Goal::Checkpoint && (goal, held.goal) != (Goal::Release, Goal::End) {
                    self.release(&id, requests, context);
                } else if held.is_awaited() || held.goal != Goal::Checkpoint {
                    self.enqueue(&id);
                } else if held.has_changed {
                    self.note_change(&id, now);
                }
            }
            Err(error) => {
                self.metrics.store_write_failures.inc();
                let is_stores_fault = matches!(error, Error::Unavailable(_));
                if !is_stores_fault || !mem::replace(&mut self.has_failed, true) {
                    tracing::warn!(model = &*self.model, sequence = id.text(), %error, "cannot write a sequence to the store");
                }
                // A sequence that could not be closed is still here, and its requests can go on.
                let event = |key| {
                    if held.goal.has_state() { Event::Open(key) } else { Event::Fail(key, error.clone()) }
                };
                self.events.extend(mem::take(&mut held.blocked).into_iter().map(event));
                if is_stores_fault || !held.goal.has_state() || held.is_awaited() {
                    (held.has_changed, self.paused_until) = (true, Some(now + RETRY_PAUSE));
                    self.enqueue(&id);
                } else {
                    self.set_goal(&id, Goal::Checkpoint);
                    self.note_change(&id, now);
                }
            }
        }
        replies.into_iter().for_each(|reply| reply.stored(outcome.clone()).send(&self.metrics, now));
    }
}

/// Stores a snapshot, or with none releases the claim or ends the sequence.
fn write(
    store: Arc<Store>,
    key: Key,
    held: &Held,
    snapshot: Option<Result<Snapshot>>,
) -> impl Future<Output = Result<Ownership>> + use<> {
    let (claim, taken, goal) = (held.claim.clone(), held.taken, held.goal);
    async move {
        match (claim, snapshot) {
            (Some(claim), Some(snapshot)) => claim.save(snapshot?).await,
            (Some(claim), None) if goal == Goal::Release => claim.release().await,
            (Some(claim), None) => claim.end().await,
            (None, _) => Claim::discard(store, key, taken).await,
        }
    }
}

impl Held {
    /// Every answer that waits, oldest first.
    fn take_replies(&mut self) -> Vec<Reply> {
        let writing = self.writing.take().into_iter().flat_map(|(_, replies)| replies);
        writing.chain(self.replies.drain(..)).collect()
    }

    fn needs_write(&self) -> bool {
        self.has_changed || self.goal != Goal::Checkpoint
    }

    fn is_awaited(&self) -> bool {
        !self.replies.is_empty() || !self.blocked.is_empty()
    }
}
