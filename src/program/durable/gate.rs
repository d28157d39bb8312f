//! What a request waits for before its first step: that its sequences are confirmed or loaded, that durable sequences
//! make room for it, and that its own is claimed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mailbox::Mailbox;
use super::writer::{Event, Requests, Writer};
use super::{ServedVersions, snapshot};
use crate::api::units::show_size;
use crate::api::{Error, Result, SequenceId};
use crate::program::reply::Reply;
use crate::program::rollout::Demands;
use crate::program::sequence::LiveSequence;
use crate::program::task::{Closed, Task};
use crate::schedule::{Demand, Refusal, RequestKey, Room};
use crate::store::{Claim, Ownership, Store, Stored, StoredState};
use crate::telemetry::ModelMetrics;
use crate::worker::{Context, Wakeup};

/// How long a request waits for durable sequences to leave memory, and how often it looks.
const ROOM_PATIENCE: Duration = Duration::from_secs(30);
const ROOM_PAUSE: Duration = Duration::from_millis(10);

/// Which of a request's sequences is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Own,
    Source,
}

enum Answer {
    Confirmed(Role, Arc<Claim>, Result<Ownership>),
    Loaded(Role, Result<Stored>),
    /// With whether the id had state. `None` if another replica was quicker.
    Claimed(Result<Option<(Claim, bool)>>),
}

pub struct Durable {
    writer: Writer,
    versions: ServedVersions,
    mailbox: Mailbox<(RequestKey, SequenceId, Answer)>,
    /// The ids with a claim under way, which may outlive its request, and the later requests that wait for it.
    claiming: HashMap<SequenceId, Vec<RequestKey>>,
    /// Requests that wait for durable sequences to leave memory, oldest first.
    awaiting_room: VecDeque<(RequestKey, Demand, Instant)>,
    /// What they need of the device, which any model's sequences may give up.
    pub wanted_bytes: usize,
    /// Like [`Store::reads`], for this model alone.
    reads: Arc<()>,
    is_retired: bool,
}

impl Durable {
    pub fn new(store: Arc<Store>, model: &str, versions: ServedVersions, metrics: Arc<ModelMetrics>) -> Self {
        Self {
            writer: Writer::new(store, model, metrics),
            versions,
            mailbox: Mailbox::new(),
            claiming: HashMap::new(),
            awaiting_room: VecDeque::new(),
            wanted_bytes: 0,
            reads: Arc::default(),
            is_retired: false,
        }
    }

    pub fn bind(&mut self, wakeup: Wakeup) {
        (self.mailbox.wakeup, self.writer.mailbox.wakeup) = (wakeup.clone(), wakeup);
    }

    /// Whether a request can open. If not, an [`Event`] will say when to ask again.
    pub fn look_up(&mut self, key: RequestKey, requests: &mut Requests, context: &Context) -> Result<bool> {
        let (task, source) = requests.get_with_source(key);
        let Ok(request) = &task.submission.request else { return Ok(true) };
        let (options, branches) = (&request.options, task.submission.source().is_some());
        let sequences = [
            (Role::Own, task.submission.sequence.as_ref(), task.previous.as_ref()),
            (Role::Source, task.submission.source(), source),
        ];
        for (role, id, copy) in sequences.into_iter().filter_map(|(role, id, copy)| Some((role, id?, copy))) {
            if let Some(waiting) = self.claiming.get_mut(id) {
                waiting.push(key);
                return Ok(false);
            }
            let is_own = role == Role::Own;
            let expected = options.expect_position.filter(|_| is_own != branches);
            let needs_state = !is_own || !options.sequence_start || expected.is_some();
            let uses_store = copy.is_some_and(|copy| copy.is_durable)
                || copy.is_none() && needs_state
                || is_own && task.submission.starts_durable();
            if !uses_store {
                continue;
            }
            if self.writer.blocks(id, key, is_own, context.now) {
                return Ok(false);
            }
            let (progress, store, id) = (&task.store, self.writer.store.clone(), id.clone());
            match (copy, self.writer.claim(&id).cloned()) {
                (Some(copy), Some(claim))
                    if expected != Some(copy.position) && !progress.confirmed[role as usize] =>
                {
                    self.ask(key, id, async move {
                        Answer::Confirmed(role, claim.clone(), claim.confirm().await)
                    });
                }
                (None, _) if needs_state && !progress.loaded[role as usize] => {
                    if context.is_draining {
                        // Another replica can take it up.
                        return Err(Error::draining());
                    }
                    let load = store.load(self.writer.key(&id));
                    self.ask(key, id, async move { Answer::Loaded(role, load.await) });
                }
                _ => continue,
            }
            return Ok(false);
        }
        let steps = options.steps != Some(0) || !request.inputs.is_empty();
        let is_unasked = !options.sequence_start && options.expect_position.is_none();
        let checkpoint = task.store.resumed.as_deref().filter(|stored| !stored.snapshot.is_closed);
        match checkpoint.filter(|_| is_unasked).map(|stored| stored.snapshot.position) {
            Some(position) if steps => Err(Error::Precondition(format!(
                "the store has a checkpoint at position {position}, and a client may have seen later steps; to go on \
                 from there, send `expect_position = {position}`"
            ))),
            position => {
                task.store.may_be_behind = position.is_some();
                Ok(true)
            }
        }
    }

    /// Whether an open request can be admitted. If not, an [`Event`] will say when to ask again.
    pub fn prepare(
        &mut self,
        key: RequestKey,
        needs: &Demands,
        requests: &mut Requests,
        context: &Context,
    ) -> Result<bool> {
        let demand = needs.least;
        let refusal = requests.refusal(key, &demand, &context.budget);
        let task = requests.get_mut(key).expect("it is open");
        let largest = self.writer.store.settings.host.largest_bytes();
        let options = &task.rollout.as_ref().expect("it is open").plan.options;
        if task.is_durable
            && options.sequence_start
            && !options.sequence_end
            && needs.snapshot_bytes > largest
        {
            return Err(Error::TooLarge(format!(
                "it cannot be durable: a snapshot takes {}, and the host budget allows {}; raise the \
                 memory limit, or start it with `durable = false`",
                show_size(needs.snapshot_bytes),
                show_size(largest),
            )));
        }
        task.store.read = None;
        if self.is_worth_waiting(task, refusal) && !task.store.has_given_up {
            self.awaiting_room.push_back((key, demand, context.now + ROOM_PATIENCE));
            return Ok(false);
        }
        let plan = &task.rollout.as_ref().expect("it is open").plan;
        let is_unclaimed = |id: &SequenceId| task.is_durable && self.writer.claim(id).is_none();
        let Some(id) = task.submission.sequence.clone().filter(is_unclaimed) else { return Ok(true) };
        // A request that is refused claims nothing.
        if refusal.is_some() || !plan.changes_sequence() {
            task.store.read = Some([self.reads.clone(), self.writer.store.reads.clone()]);
            return Ok(true);
        }
        // The scheduler is about to refuse one whose time has passed.
        if task.has_timed_out(context.now) || self.writer.blocks(&id, key, true, context.now) {
            return Ok(false);
        }
        self.claiming.insert(id.clone(), Vec::new());
        let (store, name) = (self.writer.store.clone(), self.writer.key(&id));
        match task.store.resumed.as_ref().filter(|_| plan.continues()) {
            Some(stored) => {
                let claim = Claim::resume(store, name, stored);
                self.ask(key, id, async { Answer::Claimed(claim.await.map(|claim| Some((claim?, false)))) });
            }
            None => {
                let claim =
                    Claim::take_over(store, name, Arc::downgrade(task.store.life.insert(Arc::new(()))));
                self.ask(key, id, async { Answer::Claimed(claim.await.map(Some)) })
            }
        }
        Ok(false)
    }

    /// A request has committed a step, or its inputs.
    pub fn note_commit(&mut self, task: &Task, now: Instant) {
        if let Some(id) =
            task.submission.sequence.as_ref().filter(|_| task.is_durable && task.has_changed_sequence())
        {
            self.writer.note_change(id, now);
        }
    }

    /// Drops a copy that was only read, or whose claim is lost.
    pub fn drop_unclaimed(&self, id: &SequenceId, sequence: &mut Option<LiveSequence>) {
        sequence.take_if(|sequence| sequence.is_durable && self.writer.claim(id).is_none());
    }

    /// Takes note of how a request has left its sequence, which may still be there and `is_durable`. The `reply` is
    /// given back unless it waits for a write.
    pub fn finish(
        &mut self,
        id: &SequenceId,
        closed: &Closed,
        is_durable: bool,
        reply: Reply,
        now: Instant,
    ) -> Option<Reply> {
        let has_claim = self.writer.claim(id).is_some();
        if has_claim && closed.has_changed && !is_durable || closed.has_started_plain {
            self.writer.end(id, reply, now)
        } else if is_durable && reply.needs_store {
            self.writer.checkpoint(id, reply)
        } else {
            if has_claim && !is_durable {
                self.writer.abandon(id);
            }
            Some(reply)
        }
    }

    /// The next thing for the executor to do. No step may be in flight.
    pub fn poll(&mut self, requests: &mut Requests, context: &mut Context) -> Option<Event> {
        while self.writer.events.is_empty()
            && let Some((key, id, answer)) = self.mailbox.take()
        {
            let outcome = self.take_answer(key, &id, answer, requests, context);
            self.writer
                .events
                .push_back(outcome.map_or_else(|error| Event::Fail(key, error), |()| Event::Open(key)));
        }
        if self.writer.events.is_empty() {
            if context.is_draining || self.is_retired {
                self.writer.evict(requests, Room::ALL);
            }
            self.review_room(requests, context);
            self.writer.poll(requests, context);
        }
        self.writer.events.pop_front()
    }

    /// Its model has been unloaded, so its sequences leave as soon as they are idle.
    pub fn retire(&mut self) {
        self.is_retired = true;
    }

    pub fn close(&mut self, id: &SequenceId, room: Room) {
        self.writer.close(id, room);
    }

    /// Begins to move idle sequences out of memory. Returns what is still wanted.
    pub fn evict(&mut self, requests: &mut Requests, wanted: Room, now: Instant) -> Room {
        let left = self.writer.evict(requests, wanted);
        self.writer.begin_writes(requests, now);
        left
    }

    pub fn abort(&mut self, requests: &mut Requests, reason: &str, now: Instant) {
        self.writer.abort(requests, reason, now);
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let for_room = (!self.awaiting_room.is_empty()).then(|| now + ROOM_PAUSE);
        self.writer.next_deadline().into_iter().chain(for_room).min()
    }

    pub fn is_empty(&self, context: &Context) -> bool {
        self.claiming.is_empty() && self.writer.is_empty(context.is_draining)
    }

    fn ask(
        &mut self,
        key: RequestKey,
        id: SequenceId,
        answer: impl Future<Output = Answer> + Send + 'static,
    ) {
        self.mailbox.start(&self.writer.store, async move { (key, id, answer.await) });
    }

    /// Its request may have ended meanwhile.
    fn take_answer(
        &mut self,
        key: RequestKey,
        id: &SequenceId,
        answer: Answer,
        requests: &mut Requests,
        context: &mut Context,
    ) -> Result<()> {
        if let Answer::Confirmed(_, claim, Ok(Ownership::Lost)) = &answer
            && self.writer.claim(id).is_some_and(|held| Arc::ptr_eq(held, claim))
        {
            self.writer.lose(id, requests, context);
        }
        if let Answer::Claimed(_) = answer {
            self.writer.events.extend(self.claiming.remove(id).into_iter().flatten().map(Event::Open));
        }
        let Some(task) = requests.get_mut(key) else {
            if let Answer::Claimed(Ok(Some((claim, _)))) = answer {
                self.writer.hold(id, Some(claim), context.now);
                self.writer.abandon(id);
            }
            return Ok(());
        };
        match answer {
            Answer::Confirmed(role, _, outcome) => {
                _ = outcome.map_err(|error| {
                    error.about("without a matching `expect_position`, the store must be asked")
                })?;
                task.store.confirmed[role as usize] = true;
            }
            Answer::Loaded(role, stored) => {
                task.store.loaded[role as usize] = true;
                let about_source = |error: Error| {
                    error.about_any((role == Role::Source).then(|| format!("its source, {id}")))
                };
                match stored.and_then(|stored| self.restore(stored, task)).map_err(about_source)? {
                    Some((copy, stored)) if role == Role::Own => {
                        (task.previous, task.store.resumed) = (Some(copy), Some(stored.into()))
                    }
                    Some((copy, _)) => task.store.source = Some(copy.into()),
                    None => {}
                }
            }
            Answer::Claimed(claimed) => match claimed? {
                Some((claim, had_state)) => {
                    self.writer.hold(id, Some(claim), context.now);
                    // The copy that a start has compared with `expect_position` may be older than the claim.
                    let starts = task.store.resumed.take().is_some() && task.submission.begins_sequence();
                    task.previous.take_if(|_| starts);
                    task.store.replaces_stored |= had_state;
                }
                None => return Err(Error::Unavailable("another replica has just claimed it".into())),
            },
        }
        Ok(())
    }

    fn restore(&self, stored: Stored, task: &Task) -> Result<Option<(LiveSequence, StoredState)>> {
        let mut stored = match stored {
            Stored::Nothing => return Ok(None),
            Stored::Unsaved => {
                let problem = "a replica has begun it, and has stored no checkpoint; begin it again with `sequence_start`";
                return Err(Error::UnknownSequence(problem.into()));
            }
            Stored::State(stored) => stored,
        };
        let number = stored.snapshot.version;
        let version = self.versions.lock().get(&number).and_then(|version| version.upgrade());
        let version = version
            .ok_or_else(|| stored.refusal(&format!("it is of version {number}, which is not loaded")))?;
        if version.run_settings.device.is_cpu() != task.version().run_settings.device.is_cpu() {
            return Err(stored.refusal(&format!(
                "its version {number} is on another device; name that version in the request"
            )));
        }
        let copy =
            snapshot::restore(&stored.snapshot, version).map_err(|problem| stored.refusal(&problem))?;
        stored.snapshot.tensors.clear();
        self.writer.metrics.store_loads.inc();
        Ok(Some((copy, stored)))
    }

    fn is_worth_waiting(&self, task: &Task, refusal: Option<Refusal>) -> bool {
        let ids = || task.submission.sequence.iter().chain(task.submission.source());
        let own = || ids().filter_map(|id| self.writer.claim(id)).count();
        let (store, any) = (&self.writer.store, |reads| Arc::strong_count(reads) > 1);
        match refusal {
            _ if self.writer.is_failing() => false,
            Some(Refusal::RowsHeld) => self.writer.claims() > own() || any(&self.reads),
            Some(Refusal::BytesHeld) => store.claims() > own() || any(&store.reads),
            _ => false,
        }
    }

    /// Lets the oldest waiting request go on if it can, and otherwise asks for the room that they all need.
    fn review_room(&mut self, requests: &mut Requests, context: &Context) {
        self.wanted_bytes = 0;
        self.awaiting_room.retain(|&(key, ..)| requests.get_mut(key).is_some());
        let Some(&(key, demand, give_up)) = self.awaiting_room.front() else { return };
        let refusal = requests.refusal(key, &demand, &context.budget);
        let task = requests.get_mut(key).expect("it is waiting");
        if give_up <= context.now || !self.is_worth_waiting(task, refusal) {
            task.store.has_given_up = refusal.is_some();
            self.awaiting_room.pop_front();
            return self.writer.events.push_back(Event::Open(key));
        }
        let demands = self.awaiting_room.iter().map(|(_, demand, _)| demand);
        if refusal == Some(Refusal::RowsHeld) {
            let rows = demands.map(|demand| demand.rows).sum();
            self.writer.evict(requests, Room { rows, bytes: 0 });
        } else {
            self.wanted_bytes = demands.map(|demand| demand.state_bytes.max(1)).sum::<usize>();
        }
    }
}
