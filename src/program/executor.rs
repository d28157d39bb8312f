//! Runs every version of one step model on the worker: the scheduler's decisions, carried out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::step::{self, Failure};
use super::task::{Job, Sequence, Task};
use super::version::Stage;
use crate::api::units::show_size;
use crate::api::{Error, Message, Result};
use crate::schedule::{Arrival, Batch, Due, Parked, Refusal, RequestKey, Scheduler};
use crate::telemetry::{ModelMetrics, Share, Timing};
use crate::torch::Row;
use crate::worker::{Context, Executor, Fatal, Outlook};

/// A load's warm-up may take all the memory for a moment, so a row that does not fit beside it is tried again.
/// Not for long: it holds up its model, and may never fit.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
const LOAD_PAUSE: Duration = Duration::from_millis(10);

pub struct ProgramExecutor {
    name: String,
    scheduler: Scheduler<Task, Sequence>,
    metrics: Arc<ModelMetrics>,
    sequences_active: Share,
    /// Since when one row has not fitted beside a load, and when to try it again.
    shortage: Option<(Instant, Instant)>,
}

impl Executor for ProgramExecutor {
    type Job = Job;

    fn submit(&mut self, job: Job, context: &mut Context) {
        let (sequence, request) = (job.submission.sequence.clone(), job.submission.request.as_ref().ok());
        let arrival = Arrival {
            sequence: sequence.as_ref(),
            rank: request.and_then(|request| request.priority).into(),
            start_by: request.and_then(|request| job.submission.arrived.checked_add(request.timeout?)),
        };
        let key = self.scheduler.submit(arrival, Task::new(job));
        self.task(key).replier.bind(key);
        self.notice(key, context);
    }

    fn notice(&mut self, key: RequestKey, context: &mut Context) {
        let Some(task) = self.scheduler.get_mut(key) else { return };
        if task.replier.is_closed() {
            self.cancel(key, context);
        } else if task.replier.has_room() {
            self.scheduler.resume(key, context.now);
        }
    }

    fn poll(&mut self, context: &mut Context) -> Outlook {
        while let Some(due) = self.scheduler.poll(&mut context.room, context.now) {
            match due {
                Due::Open(key, sequence) => {
                    if let Err(error) = self.open(key, sequence, context) {
                        self.finish(key, Err(error), context);
                    }
                }
                Due::Refused(key, refusal) => {
                    let error = self.explain(key, refusal, context);
                    self.finish(key, Err(error), context);
                }
                Due::Expired(id) => {
                    tracing::debug!(model = self.name, "{id} expired");
                    self.metrics.sequences_expired.inc();
                }
            }
        }
        self.publish();
        let scheduler = &self.scheduler;
        let not_before = self.shortage.map_or(context.now, |(_, retry_at)| retry_at);
        Outlook {
            next_step: scheduler.next_batch(context.now).map(|due| due.max(not_before)),
            next_deadline: scheduler.next_deadline(),
            empty: scheduler.is_empty(),
        }
    }

    fn step(&mut self, context: &mut Context) -> Result<(), Fatal> {
        let Some(batch) = self.scheduler.plan(context.now) else { return Ok(()) };
        if let Some(gone) = batch.parts.iter().find(|part| !self.task(part.key).replier.may_step()) {
            self.cancel(gone.key, context);
            self.scheduler.retry(batch);
            return Ok(());
        }
        let version = self.task(batch.parts[0].key).version().clone();
        let mut members = Vec::with_capacity(batch.parts.len());
        for part in &batch.parts {
            let task = self.task(part.key);
            task.first_step.get_or_insert(context.now);
            members
                .push((task.rollout.take().expect("a scheduled request has a rollout"), part.rows.clone()));
        }
        let (stage, began) = (members[0].0.stage, context.now);
        let outcome = step::run(&version, &mut members);
        context.now = Instant::now();
        for (part, (rollout, _)) in batch.parts.iter().zip(members) {
            self.task(part.key).rollout = Some(rollout);
        }
        let short_since = self.shortage.take().map_or(context.now, |(since, _)| since);
        if let Err(failure) = outcome {
            return self.recover(batch, failure, short_since, context);
        }

        if stage == Stage::Step {
            self.metrics.stepped(batch.rows(), context.now - began);
            version.statistics.ran_batch();
        }
        drop(version);
        self.scheduler.succeeded(&batch);
        for part in &batch.parts {
            if self.scheduler.advance(part, context.now)
                && let Some(outcome) = self.carry_on(part.key, context).transpose()
            {
                self.finish(part.key, outcome, context);
            }
        }
        Ok(())
    }

    fn drop_idle(&mut self, context: &mut Context) {
        while self.scheduler.evict_idle(&mut context.room).is_some() {}
    }

    fn abort(&mut self, reason: &str, context: &mut Context) {
        for key in self.scheduler.keys().collect::<Vec<_>>() {
            let error = Error::interrupted(self.task(key).committed(), reason.to_owned());
            self.finish(key, Err(error), context);
        }
    }
}

impl ProgramExecutor {
    pub fn new(name: String, metrics: Arc<ModelMetrics>) -> Self {
        let sequences_active = Share::of(metrics.sequences_active.clone());
        Self { name, scheduler: Scheduler::new(), metrics, sequences_active, shortage: None }
    }

    fn task(&mut self, key: RequestKey) -> &mut Task {
        self.scheduler.get_mut(key).expect("the scheduler names only live requests")
    }

    fn open(&mut self, key: RequestKey, sequence: Option<Sequence>, context: &mut Context) -> Result<()> {
        let task = self.task(key);
        task.open(sequence)?;
        let rollout = task.rollout.as_ref().expect("it has just been opened");
        let (demand, work) = (rollout.demand(task.version()), rollout.work(task.version())?);
        let admitted = self.scheduler.admit(key, demand, work, &mut context.room, context.now);
        admitted.map_err(|refusal| self.explain(key, refusal, context))
    }

    /// Emits what a completed step has made ready and lines up the next, or returns the last message.
    fn carry_on(&mut self, key: RequestKey, context: &mut Context) -> Result<Option<Message>> {
        let Task { submission, rollout, replier, previous, .. } = self.task(key);
        let (version, rollout) = (submission.version(), rollout.as_mut().expect("it has just stepped"));
        if rollout.committed {
            *previous = None;
        }
        let complete = rollout.finish_stage();
        if let Some(problem) = &rollout.answer.problem {
            return Err(problem.clone());
        }
        if complete {
            return rollout.take_message(version, true).map(Some);
        }
        replier
            .reserve(rollout.answer.allocated_bytes())
            .map_err(|full| Error::interrupted(rollout.committed, full))?;
        if rollout.answer.is_full() {
            rollout.emit(version, replier)?;
            context.traffic_at = context.now;
        }
        let work = rollout.work(version)?;
        if replier.has_room() {
            self.scheduler.proceed(key, work, context.now);
        } else {
            let give_up = context.now + version.manifest.stall_timeout;
            self.scheduler.pause(key, work, give_up);
        }
        Ok(None)
    }

    /// Nothing was committed, so smaller batches can start from the same state.
    fn recover(
        &mut self,
        batch: Batch,
        failure: Failure,
        short_since: Instant,
        context: &mut Context,
    ) -> Result<(), Fatal> {
        let key = batch.parts[0].key;
        if matches!(failure, Failure::OutOfMemory { .. }) {
            self.metrics.out_of_memory.inc();
        }
        let error = match failure {
            Failure::Broken(fault) => {
                return Err(Fatal(format!("the device failed in a step of `{}`: {fault}", self.name)));
            }
            Failure::OutOfMemory { .. } if batch.rows() > 1 => {
                tracing::debug!(model = self.name, rows = batch.rows(), "out of memory; halving the batch");
                self.scheduler.shrink(batch);
                return Ok(());
            }
            _ if batch.rows() > 1 => {
                self.scheduler.bisect(batch);
                return Ok(());
            }
            Failure::OutOfMemory { .. }
                if context.is_beside_a_load() && context.now - short_since < LOAD_PATIENCE =>
            {
                self.shortage = Some((short_since, context.now + LOAD_PAUSE));
                self.scheduler.retry(batch);
                return Ok(());
            }
            Failure::OutOfMemory { shortfall_bytes } => self.out_of_memory(key, shortfall_bytes, context),
            Failure::Mismatch { problem, .. } => Error::Internal(problem),
            Failure::Raised(fault) => {
                tracing::warn!(model = self.name, text = fault.full_text(), "the program raised");
                Error::Internal(format!("the program raised: {fault}"))
            }
        };
        self.finish(key, Err(error), context);
        Ok(())
    }

    /// One row alone did not fit. Whether it ever could depends on how much is others' for a while.
    fn out_of_memory(&mut self, key: RequestKey, shortfall_bytes: usize, context: &Context) -> Error {
        let task = self.task(key);
        let own_bytes: usize =
            task.rollout.iter().flat_map(|rollout| &rollout.rows).map(|row| row.state.bytes()).sum();
        let limit = show_size(task.version().site.device.memory().limit_bytes);
        let holder = if context.is_beside_a_load() {
            "a model that is loading holds"
        } else if Row::live_bytes().saturating_sub(own_bytes) > shortfall_bytes {
            "other sequences hold"
        } else {
            return Error::TooLarge(format!(
                "out of memory: a step of one row does not fit the {limit} of --memory"
            ));
        };
        let message = format!("out of memory: {holder} what a step needs of the {limit} of --memory");
        Error::interrupted(task.committed(), message)
    }

    fn explain(&mut self, key: RequestKey, refusal: Refusal, context: &Context) -> Error {
        let task = self.task(key);
        let manifest = &task.version().manifest;
        let demand = task.rollout.as_ref().map(|rollout| rollout.demand(task.version())).unwrap_or_default();
        let (needed, free) =
            (show_size(demand.state_bytes + demand.step_bytes), show_size(context.room.capacity_bytes));
        let most = manifest.max_sequences;
        match refusal {
            Refusal::TimedOut => Error::timed_out(),
            Refusal::Stalled => Error::Aborted(format!(
                "the client stayed behind for {:?} (stall_timeout)",
                manifest.stall_timeout
            )),
            Refusal::RowsHeld => Error::Unavailable(format!(
                "no room: client-driven sequences hold the {most} rows of max_sequences"
            )),
            Refusal::BytesHeld => Error::Unavailable(format!(
                "no room: it needs {needed}, and client-driven sequences hold what --memory allows"
            )),
            Refusal::NeverRows => {
                Error::TooLarge(format!("it has {} rows, and max_sequences is {most}", demand.rows))
            }
            Refusal::NeverBytes => {
                Error::TooLarge(format!("it needs {needed}, and --memory leaves {free} beside the weights"))
            }
        }
    }

    fn cancel(&mut self, key: RequestKey, context: &mut Context) {
        let error = self.task(key).replier.departure();
        self.finish(key, Err(error), context);
    }

    /// The one way out. Memory and metrics are settled before the client hears, so it never sees them stale.
    fn finish(&mut self, key: RequestKey, outcome: Result<Message>, context: &mut Context) {
        let task = self.task(key);
        let (rows, timing) = task
            .rollout
            .as_ref()
            .map_or((0, Timing::default()), |rollout| (rollout.plan.rows, rollout.timing));
        if let (Err(_), Some(rollout)) = (&outcome, &mut task.rollout)
            && rollout.plan.streams
            && rollout.answer.has_steps()
        {
            // Committed steps are the client's, even in a chunk that will never fill.
            _ = rollout.emit(task.submission.version(), &mut task.replier);
        }
        let (sequence, position) = task.close(outcome.is_ok());
        let parked = sequence.map(|sequence| Parked {
            bytes: sequence.seat_bytes,
            expires: context.now + sequence.version.manifest.idle_timeout,
            state: sequence,
        });
        let Task { submission, replier, first_step, .. } =
            self.scheduler.finish(key, parked, &mut context.room);
        self.publish();

        let (statistics, total) =
            (&submission.version().statistics, context.now.saturating_duration_since(submission.arrived));
        match &outcome {
            Ok(_) => {
                let queue =
                    first_step.map_or(total, |began| began.saturating_duration_since(submission.arrived));
                statistics.succeeded(rows, total, Timing { queue, ..timing });
                self.metrics.succeeded(total, queue);
            }
            Err(error) => {
                statistics.failed(total);
                self.metrics.failed(error);
            }
        }
        let outcome = outcome.map_err(|error| match (&submission.sequence, position) {
            (Some(id), Some(position)) => error.about(format_args!("{id} at position {position}")),
            (Some(id), None) => error.about(id),
            (None, _) => error,
        });
        let give_up = context.now + submission.version().manifest.stall_timeout;
        drop(submission);
        replier.finish(outcome, give_up);
    }

    fn publish(&mut self) {
        self.sequences_active.set(self.scheduler.sequences_active());
    }
}
