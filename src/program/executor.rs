//! Runs every version of one step model on the worker: the scheduler's decisions, carried out.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::durable::{Durable, Event, ServedVersions};
use super::members::Member;
use super::refusal::{explain, out_of_memory};
use super::reply::Reply;
use super::results::StepFailure;
use super::sequence::LiveSequence;
use super::spec::Stage;
use super::step::{self, Launched};
use super::task::{AwaitedAnswer, Job, Submission, Task};
use super::version::Version;
use crate::api::{Error, Message, Result};
use crate::schedule::{Action, Arrival, Batch, BatchPart, IdleState, Refusal, RequestKey, Room, Scheduler};
use crate::store::Store;
use crate::telemetry::{GaugeShare, ModelMetrics, Timing};
use crate::worker::reply::ReplySender;
use crate::worker::{Context, Executor, ExecutorStatus, Fatal, Launch, Wakeup};

/// Nothing tells the worker when a load or an answer gives memory back, so a request that lacks it asks this often.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// After this long beside a load, a request that can still be resent is refused: another replica may have room.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
/// How long a request waits for others' answers to be sent. The room may instead be held by a rollout of hours.
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
/// The host waits for a GPU at least once in this many steps, even if nobody reads their results. That keeps other
/// models' turns on time, and bounds the pinned buffers.
const MOST_QUEUED_STEPS: usize = 16;

/// A batch on the device. Its requests' rollouts are here, and not in their tasks.
struct RunningBatch {
    batch: Batch,
    version: Arc<Version>,
    members: Vec<Member>,
    began: Instant,
}

pub struct ProgramExecutor {
    name: String,
    scheduler: Scheduler<Task, LiveSequence>,
    /// `None` without a store.
    durable: Option<Durable>,
    metrics: Arc<ModelMetrics>,
    sequences_active: GaugeShare,
    /// The last batch was one row that did not fit, so all models have been asked to release memory.
    has_asked_for_memory: bool,
    in_flight: Option<(RunningBatch, Launched)>,
    /// Notices that came while a step was in flight.
    late_notices: Vec<RequestKey>,
    /// Steps that were committed without waiting for the device.
    queued_steps: usize,
    /// The versions that have stepped.
    versions: Vec<Weak<Version>>,
}

impl Executor for ProgramExecutor {
    type Job = Job;

    fn submit(&mut self, job: Job, context: &mut Context) {
        let (sequence, request) = (job.submission.sequence.clone(), job.submission.request.as_ref().ok());
        let source = job.submission.source().cloned();
        let arrival = Arrival {
            sequence: sequence.as_ref(),
            source: source.as_ref(),
            rank: request.and_then(|request| request.priority).into(),
            start_by: job.submission.start_by(),
        };
        let key = self.scheduler.submit(arrival, Task::new(job));
        self.task(key).replier.bind(key);
        self.notice(key, context);
    }

    fn bind(&mut self, wakeup: Wakeup) {
        if let Some(durable) = &mut self.durable {
            durable.bind(wakeup);
        }
    }

    fn notice(&mut self, key: RequestKey, context: &mut Context) {
        if self.in_flight.is_some() {
            return self.late_notices.push(key);
        }
        let Some(task) = self.scheduler.get_mut(key) else { return };
        if task.replier.is_closed() {
            self.cancel(key, context);
        } else if task.replier.has_room() {
            self.scheduler.resume(key, context.now);
        }
    }

    fn poll(&mut self, context: &mut Context) -> ExecutorStatus {
        loop {
            if let Some(action) = self.scheduler.poll(&mut context.budget, context.now) {
                self.act(action, context);
                continue;
            }
            let durable = self.durable.as_mut().filter(|_| self.in_flight.is_none());
            match durable.and_then(|durable| durable.poll(&mut self.scheduler, context)) {
                Some(Event::Open(key) | Event::Fail(key, _)) if self.scheduler.get_mut(key).is_none() => {}
                Some(Event::Open(key)) => self.open(key, context),
                Some(Event::Fail(key, error)) => self.finish(key, Err(error), context),
                None => break,
            }
        }
        context.wanted_bytes += self.durable.as_ref().map_or(0, |durable| durable.wanted_bytes);
        self.publish();
        let scheduler = &self.scheduler;
        let next_step = scheduler.next_batch(context.now);
        if self.in_flight.is_none() && next_step != Some(context.now) {
            self.versions().for_each(|version| version.store.compact());
        }
        let for_store = self.durable.as_ref().and_then(|durable| durable.next_deadline(context.now));
        ExecutorStatus {
            next_step,
            has_requests: scheduler.keys().next().is_some(),
            next_deadline: scheduler.next_deadline().into_iter().chain(for_store).min(),
            empty: scheduler.is_empty()
                && self.durable.as_ref().is_none_or(|durable| durable.is_empty(context)),
        }
    }

    fn launch(&mut self, context: &mut Context) -> Result<Launch, Fatal> {
        let Some(batch) = self.scheduler.plan(context.now) else { return Ok(Launch::Complete) };
        if let Some(gone) = batch.parts.iter().find(|part| !self.task(part.key).replier.may_step()) {
            self.cancel(gone.key, context);
            self.scheduler.retry(batch);
            return Ok(Launch::Complete);
        }
        if let Some(shortage) = batch.parts.iter().find_map(|part| self.lacks_answer_room(part.key)) {
            self.await_answer_room(batch, shortage, context);
            return Ok(Launch::Complete);
        }
        let version = self.task(batch.parts[0].key).version().clone();
        if !self.versions.iter().any(|known| known.as_ptr() == Arc::as_ptr(&version)) {
            self.versions.retain(|known| known.strong_count() > 0);
            self.versions.push(Arc::downgrade(&version));
        }
        let mut members = Vec::with_capacity(batch.parts.len());
        for part in &batch.parts {
            let task = self.task(part.key);
            task.first_step.get_or_insert(context.now);
            members
                .push((task.rollout.take().expect("a scheduled request has a rollout"), part.rows.clone()));
        }
        let step = RunningBatch { batch, version, members, began: context.now };
        match step::launch(&step.version, &step.members, Some(self.queued_steps)) {
            Err(failure) => {
                let batch = self.return_rollouts(step, context);
                self.recover(batch, failure, context)?;
            }
            Ok(launched) => match self.reserve_answers(&step, &launched, context) {
                Err(shortage) => {
                    self.queued_steps += 1;
                    drop(launched);
                    let batch = self.return_rollouts(step, context);
                    self.wait_for_queued_steps(shortage.0);
                    self.await_answer_room(batch, shortage, context);
                }
                Ok(()) if step.version.run_settings.device.is_cpu() => {
                    self.commit(step, launched, false, context)?
                }
                Ok(()) if launched.must_wait() || self.queued_steps + 1 >= MOST_QUEUED_STEPS => {
                    self.in_flight = Some((step, launched));
                    return Ok(Launch::InFlight);
                }
                Ok(()) => {
                    self.queued_steps += 1;
                    self.commit(step, launched, false, context)?;
                }
            },
        }
        Ok(Launch::Complete)
    }

    fn complete(&mut self, context: &mut Context) -> Result<(), Fatal> {
        let (step, launched) = self.in_flight.take().expect("a step is in flight");
        self.queued_steps = 0;
        self.commit(step, launched, true, context)?;
        std::mem::take(&mut self.late_notices).into_iter().for_each(|key| self.notice(key, context));
        Ok(())
    }

    fn release_memory(&mut self) {
        for key in self.scheduler.keys().collect::<Vec<_>>() {
            // Frees the padding of their batches, for which no request has reserved room.
            self.task(key).rollout.iter().flat_map(|rollout| &rollout.rows).for_each(|row| row.state.rest());
        }
        for version in self.versions() {
            // An error here shows again in the next step.
            _ = version.run_settings.device.synchronize();
            version.graphs.lock().release();
            version.store.compact();
        }
    }

    fn evict(&mut self, context: &mut Context) {
        if let Some(durable) = self.durable.as_mut().filter(|_| self.in_flight.is_none()) {
            let wanted = Room { rows: 0, bytes: context.wanted_bytes };
            context.wanted_bytes = durable.evict(&mut self.scheduler, wanted, context.now).bytes;
        }
    }

    fn drop_idle(&mut self, context: &mut Context) {
        if let Some(durable) = &mut self.durable {
            durable.retire();
        }
        while let Some(sequence) = self.scheduler.evict_idle(&mut context.budget) {
            let cause = "its model was unloaded";
            tracing::warn!(model = self.name, sequence = sequence.text(), cause, "lost a sequence");
        }
    }

    fn abort(&mut self, reason: &str, context: &mut Context) {
        for key in self.scheduler.keys().collect::<Vec<_>>() {
            let error = Error::stopping(self.task(key).committed(), reason);
            self.finish(key, Err(error), context);
        }
        if let Some(durable) = &mut self.durable {
            durable.abort(&mut self.scheduler, reason, context.now);
        }
    }

    #[cfg(test)]
    fn audit(&self, recount: &mut crate::schedule::Recount) {
        let idle_bytes = |sequence: &LiveSequence| {
            sequence.rows.iter().map(|row| row.state.footprint(sequence.extent)).sum()
        };
        let task_bytes = |task: &Task| {
            // Until it commits, a branch has only its source's memory.
            let has_own = task.committed() || task.submission.source().is_none();
            let rows = task.rollout.iter().filter(|_| has_own).map(|rollout| rollout.rows_footprint());
            rows.chain(task.previous.iter().map(idle_bytes)).sum()
        };
        self.scheduler.audit(recount, task_bytes, idle_bytes);
    }
}

impl ProgramExecutor {
    pub fn new(
        name: String,
        metrics: Arc<ModelMetrics>,
        store: Option<(Arc<Store>, ServedVersions)>,
    ) -> Self {
        let sequences_active = GaugeShare::of(metrics.sequences_active.clone());
        Self {
            durable: store.map(|(store, versions)| Durable::new(store, &name, versions, metrics.clone())),
            name,
            scheduler: Scheduler::new(),
            metrics,
            sequences_active,
            has_asked_for_memory: false,
            in_flight: None,
            late_notices: Vec::new(),
            queued_steps: 0,
            versions: Vec::new(),
        }
    }

    fn task(&mut self, key: RequestKey) -> &mut Task {
        self.scheduler.get_mut(key).expect("the scheduler names only live requests")
    }

    fn versions(&self) -> impl Iterator<Item = Arc<Version>> {
        self.versions.iter().filter_map(Weak::upgrade)
    }

    fn act(&mut self, action: Action<LiveSequence>, context: &mut Context) {
        match action {
            Action::Open(key, sequence) => {
                let task = self.task(key);
                (task.previous, task.holds_sequence) = (sequence, true);
                self.open(key, context);
            }
            Action::Refused(key, Refusal::Stalled)
                if let Some(give_up) = self.task(key).reprieve(context.now) =>
            {
                self.scheduler.extend_pause(key, give_up)
            }
            // Durable sequences may yet make room.
            Action::Refused(key, Refusal::RowsHeld | Refusal::BytesHeld) if self.durable.is_some() => {
                self.scheduler.reopen(key, &mut context.budget);
                self.open(key, context);
            }
            Action::Refused(key, refusal) => {
                let error = explain(self.task(key), refusal, context);
                self.finish(key, Err(error), context);
            }
            Action::Expired(id) => {
                tracing::debug!(model = self.name, "{id} expired");
                self.metrics.sequences_expired.inc();
            }
            Action::Idled(id, room) => {
                self.durable.as_mut().expect("it has a durable sequence").close(&id, room)
            }
        }
    }

    fn open(&mut self, key: RequestKey, context: &mut Context) {
        if let Err(error) = self.try_open(key, context) {
            self.finish(key, Err(error), context);
        }
    }

    /// Takes a request as far as it can go towards its first step. It comes here again after each wait for the store.
    fn try_open(&mut self, key: RequestKey, context: &mut Context) -> Result<()> {
        if self.task(key).rollout.is_none() {
            if let Some(durable) = &mut self.durable
                && !durable.look_up(key, &mut self.scheduler, context)?
            {
                return Ok(());
            }
            let (task, source) = self.scheduler.get_with_source(key);
            let lifetime = source.map(|source| source.version.manifest.idle_timeout);
            let opened = task.open(source, self.durable.is_some());
            self.scheduler.renew_source(key, lifetime);
            opened?;
        }
        let task = self.task(key);
        let (version, rollout) =
            (&task.submission.version, task.rollout.as_mut().expect("it has just been opened"));
        let needs = rollout.needs(version);
        rollout.limit_batches(version, &needs, context.budget.capacity_bytes);
        let work = rollout.work(version)?;
        if let Some(durable) = &mut self.durable
            && !durable.prepare(key, &needs, &mut self.scheduler, context)?
        {
            return Ok(());
        }
        // The estimate from other requests may make it wait, but only its least need may have it refused.
        let mut admit = |demand| self.scheduler.admit(key, demand, work, &mut context.budget, context.now);
        admit(needs.expected)
            .or_else(|_| admit(needs.least))
            .map_err(|refusal| explain(self.task(key), refusal, context))
    }

    /// Reserves for outputs with a free dimension, whose size is known only now. The error says who found no room.
    fn reserve_answers(
        &mut self,
        step: &RunningBatch,
        launched: &Launched,
        context: &mut Context,
    ) -> Result<(), (RequestKey, Error)> {
        let Version { manifest, run_settings, .. } = &*step.version;
        if manifest.step.outputs.iter().all(|output| output.signature.is_fixed()) {
            return Ok(());
        }
        for (part, (rollout, _)) in step.batch.parts.iter().zip(&step.members) {
            // Any step may prove to be a row's last.
            if rollout.stage == Stage::Step && (manifest.done.is_some() || rollout.is_scheduled(rollout.step))
            {
                let (bytes, task) = (
                    rollout.answer.bytes_with(&rollout.plan, manifest, launched.outputs()),
                    self.task(part.key),
                );
                if let Err(error) =
                    reserve(&task.replier, bytes, run_settings.max_message_bytes, rollout.committed)
                {
                    context.read_clock();
                    task.awaited_answer = Some(AwaitedAnswer { bytes, since: context.now });
                    return Err((part.key, error));
                }
            }
        }
        Ok(())
    }

    /// Asks again for the room that an answer lacked, so that its step is not run again in vain.
    fn lacks_answer_room(&mut self, key: RequestKey) -> Option<(RequestKey, Error)> {
        let task = self.task(key);
        match task.replier.reserve(task.awaited_answer?.bytes, task.committed()) {
            Ok(()) => task.awaited_answer = None,
            Err(error) => return Some((key, error)),
        }
        None
    }

    /// Sets aside the request whose answer has no room. The rest of the batch goes on.
    fn await_answer_room(&mut self, batch: Batch, (key, error): (RequestKey, Error), context: &mut Context) {
        let (task, now) = (self.task(key), context.now);
        let may_wait = !matches!(error, Error::TooLarge(_))
            && task.awaited_answer.is_some_and(|answer| now - answer.since < ANSWER_PATIENCE)
            && !task.has_timed_out(now);
        let part = batch.parts.iter().find(|part| part.key == key).expect("it is in the batch").clone();
        self.scheduler.retry(batch);
        self.retry_soon_or_fail(&part, may_wait, error, context);
    }

    /// Lets a row that did not fit alone wait for rollouts or a load to end, if that can help.
    fn await_step_memory(&mut self, batch: &Batch, shortfall_bytes: usize, context: &mut Context) {
        let (part, now, is_loading) = (&batch.parts[0], context.now, context.is_beside_a_load());
        let task = self.task(part.key);
        let (error, start_by) = (out_of_memory(task, shortfall_bytes, context), task.start_by());
        if task.has_timed_out(now) {
            let error = if matches!(error, Error::TooLarge(_)) { error } else { Error::timed_out() };
            return self.finish(part.key, Err(error), context);
        }
        if !is_loading
            && self.scheduler.defer_for_rollouts(batch, shortfall_bytes, start_by, &mut context.budget)
        {
            return;
        }
        let task = self.task(part.key);
        // A load that is waiting for room may not have been freed yet.
        let may_wait = (is_loading || context.budget.load_bytes > 0)
            && (task.committed() || now - *task.first_shortage.get_or_insert(now) < LOAD_PATIENCE);
        self.retry_soon_or_fail(part, may_wait, error, context);
    }

    fn retry_soon_or_fail(&mut self, part: &BatchPart, may_wait: bool, error: Error, context: &mut Context) {
        if may_wait {
            self.scheduler.defer(part, Some(context.now + RETRY_PAUSE));
        } else {
            self.finish(part.key, Err(error), context);
        }
    }

    /// Gives the rollouts back to their tasks.
    fn return_rollouts(&mut self, step: RunningBatch, context: &mut Context) -> Batch {
        context.read_clock();
        for (part, (rollout, _)) in step.batch.parts.iter().zip(step.members) {
            self.task(part.key).rollout = Some(rollout);
        }
        step.batch
    }

    fn commit(
        &mut self,
        mut step: RunningBatch,
        launched: Launched,
        wait: bool,
        context: &mut Context,
    ) -> Result<(), Fatal> {
        let (version, stage, began) = (step.version.clone(), step.members[0].0.stage, step.began);
        let outcome = launched.complete(&version, &mut step.members, wait);
        let batch = self.return_rollouts(step, context);
        match outcome {
            Err(failure) => return self.recover(batch, failure, context),
            // A load's tensors would be taken for the step's.
            Ok(Some(measured)) if !context.is_beside_a_load() => {
                let mut usage = version.usage.lock();
                usage.note_working(&measured);
                usage.note_retained(&measured, &self.name, version.number);
            }
            Ok(_) => {}
        }
        self.has_asked_for_memory = false;
        if stage == Stage::Step {
            self.metrics.stepped(&version.statistics, batch.rows(), context.now - began);
        }
        drop(version);
        self.scheduler.succeeded(&batch);
        for part in &batch.parts {
            if let Some((durable, task)) = self.durable.as_mut().zip(self.scheduler.get_mut(part.key)) {
                durable.note_commit(task, context.now);
            }
            if self.scheduler.advance(part, context.now)
                && let Some(outcome) = self.after_step(part.key, context).transpose()
            {
                self.finish(part.key, outcome, context);
            }
        }
        Ok(())
    }

    /// Emits what a completed step has made ready and lines up the next, or returns the last message.
    fn after_step(&mut self, key: RequestKey, context: &mut Context) -> Result<Option<Message>> {
        let Task { submission, rollout, replier, previous, .. } = self.task(key);
        let (version, rollout) = (&submission.version, rollout.as_mut().expect("it has just stepped"));
        if rollout.committed {
            *previous = None;
        }
        let complete = rollout.finish_stage(version);
        if complete {
            if let state_bytes @ 1.. = rollout.returned_state_bytes(version) {
                let bytes = state_bytes + rollout.answer.allocated_bytes();
                reserve(replier, bytes, version.run_settings.max_message_bytes, rollout.committed)?;
            }
            return rollout.take_message(version, true).map(Some);
        }
        replier.reserve(rollout.answer.allocated_bytes(), rollout.committed)?;
        if rollout.answer.is_full() {
            rollout.emit(version, replier)?;
            context.traffic_at = context.now;
        }
        let (work, grown_bytes) = (rollout.work(version)?, rollout.grown_state_bytes(version));
        if replier.has_room() {
            self.scheduler.proceed(key, work, context.now);
        } else {
            rollout.rows.iter().for_each(|row| row.state.rest());
            let give_up = context.now + version.manifest.stall_timeout;
            self.scheduler.pause(key, work, give_up);
        }
        if let Some(bytes) = grown_bytes {
            self.scheduler.grow(key, bytes, &mut context.budget);
        }
        Ok(None)
    }

    /// Retries a failed batch in smaller ones, which is safe since nothing was committed, or ends its one request.
    fn recover(&mut self, batch: Batch, failure: StepFailure, context: &mut Context) -> Result<(), Fatal> {
        let (key, has_asked_for_memory) =
            (batch.parts[0].key, std::mem::take(&mut self.has_asked_for_memory));
        if matches!(failure, StepFailure::OutOfMemory { .. }) {
            self.metrics.out_of_memory.inc();
        }
        match failure {
            StepFailure::Broken(fault) => {
                return Err(Fatal(format!("the device failed in a step of `{}`: {fault}", self.name)));
            }
            StepFailure::Refused { member, error } => {
                let key = batch.parts[member].key;
                self.scheduler.retry(batch);
                self.finish(key, Err(error), context);
            }
            StepFailure::OutOfMemory { .. } if batch.rows() > 1 => {
                tracing::debug!(model = self.name, rows = batch.rows(), "out of memory; halving the batch");
                self.scheduler.shrink(batch);
            }
            _ if batch.rows() > 1 => self.scheduler.bisect(batch),
            StepFailure::OutOfMemory { .. } if !has_asked_for_memory => {
                (context.wants_memory, self.has_asked_for_memory) = (true, true);
                self.scheduler.retry(batch);
            }
            StepFailure::OutOfMemory { shortfall_bytes } => {
                self.await_step_memory(&batch, shortfall_bytes, context)
            }
            StepFailure::Mismatch { problem, .. } => self.finish(key, Err(Error::Internal(problem)), context),
            StepFailure::Raised(fault) => {
                let version = self.task(key).version().number;
                tracing::warn!(model = self.name, version, text = fault.full_text(), "the program raised");
                self.finish(key, Err(Error::Internal(format!("the program raised: {fault}"))), context);
            }
        }
        Ok(())
    }

    fn cancel(&mut self, key: RequestKey, context: &mut Context) {
        let error = self.task(key).replier.cancellation_error();
        self.finish(key, Err(error), context);
    }

    /// The one way out.
    fn finish(&mut self, key: RequestKey, mut outcome: Result<Message>, context: &mut Context) {
        // Its version may now be freed, on any thread.
        self.wait_for_queued_steps(key);
        let task = self.scheduler.get_mut(key).expect("a request finishes once");
        let (rows, timing) = task
            .rollout
            .as_ref()
            .map_or((0, Timing::default()), |rollout| (rollout.rows.len(), rollout.timing));
        if let (Err(_), Some(rollout)) = (&outcome, &mut task.rollout)
            && rollout.plan.streams
            && rollout.answer.steps() > 0
        {
            // Committed steps are the client's, even in a chunk that will never fill.
            _ = rollout.emit(&task.submission.version, &mut task.replier);
        }
        if let Ok(Message { sequence_status: Some(status), .. }) = &mut outcome {
            status.is_durable = task.is_durable && !status.lifetime.is_zero();
        }
        let needs_store = outcome.is_ok() && task.needs_store();
        let streams = task.rollout.as_ref().is_some_and(|rollout| rollout.plan.streams);
        let mut closed = task.close(outcome.is_ok());
        closed.sequence.take_if(|_| task.store.may_be_behind);
        let held_id = task.submission.sequence.as_ref().filter(|_| task.holds_sequence);
        let claimed_id = self.durable.as_ref().and(held_id).cloned();
        if let Some((durable, id)) = self.durable.as_ref().zip(held_id) {
            durable.drop_unclaimed(id, &mut closed.sequence);
        }
        let is_durable = closed.sequence.as_ref().is_some_and(|sequence| sequence.is_durable);
        let idle = closed.sequence.take().map(|sequence| IdleState {
            rows: sequence.rows.len(),
            bytes: sequence.granted_bytes,
            expires: context.now + sequence.version.manifest.idle_timeout,
            is_durable,
            state: sequence,
        });
        let Task { submission: Submission { sequence, version, arrived, .. }, replier, first_step, .. } =
            { self.scheduler.finish(key, idle, &mut context.budget, context.now) };
        self.publish();

        let timing =
            Timing { queue: first_step.unwrap_or(context.now).saturating_duration_since(arrived), ..timing };
        let sequence = sequence.map(|id| (id, closed.position));
        let reply =
            Reply { replier, outcome, version, sequence, arrived, rows, timing, streams, needs_store };
        let ready = match self.durable.as_mut().zip(claimed_id) {
            Some((durable, id)) => durable.finish(&id, &closed, is_durable, reply, context.now),
            None => Some(reply),
        };
        ready.into_iter().for_each(|reply| reply.send(&self.metrics, context.now));
    }

    fn wait_for_queued_steps(&mut self, key: RequestKey) {
        if std::mem::take(&mut self.queued_steps) > 0 {
            // An error here shows again in the next step.
            _ = self.task(key).version().run_settings.device.synchronize();
        }
    }

    fn publish(&mut self) {
        self.sequences_active.set(self.scheduler.sequences_active());
    }
}

/// An answer that is too large for a message is left to be refused as such.
fn reserve(replier: &ReplySender, bytes: usize, max_message_bytes: usize, committed: bool) -> Result<()> {
    if bytes > max_message_bytes {
        return Ok(());
    }
    replier.reserve(bytes, committed)
}
