//! One request as the executor holds it, and how it takes up and hands back its sequence.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use super::extent::Extent;
use super::guards;
use super::plan::Plan;
use super::response_limits;
use super::rollout::Rollout;
use super::sequence::{LiveSequence, SequenceView};
use super::state::{RowState, new_rows};
use super::version::Version;
use crate::api::{Error, Request, Result, SequenceId, draw_seed, invalid};
use crate::store::StoredState;
use crate::worker::reply::ReplySender;

/// A request, checked on the caller's thread so that the worker need not.
///
/// One that fails the check still goes to the worker if it names a sequence. That sequence may have members, or be on
/// an older version, and so accept it. If not, the error must come in order and say where the sequence stands.
pub struct Submission {
    pub(super) sequence: Option<SequenceId>,
    pub(super) arrived: Instant,
    pub(super) request: Result<Request>,
    pub(super) version: Arc<Version>,
    /// The version that the client named. Only a live sequence can still have one that was unloaded.
    pinned: Option<u64>,
    plan: Option<Result<Plan>>,
    /// Held for as long as its sequence lives, so that the registry knows where that is.
    pub route: Option<Arc<dyn Any + Send + Sync>>,
}

impl Submission {
    pub fn new(
        version: Arc<Version>,
        pinned: Option<u64>,
        sequence: Option<SequenceId>,
        request: Result<Request>,
    ) -> Result<Self> {
        let arrived = Instant::now();
        let source = request.as_ref().ok().and_then(|request| request.options.from_sequence.clone());
        let is_own_source = source.is_some() && source == sequence;
        let request = match request {
            Ok(_) if is_own_source => {
                Err(invalid!("parameter `from_sequence`: a branch cannot take its source's id"))
            }
            request => request,
        };
        let plan = request
            .as_ref()
            .map_err(Error::clone)
            .and_then(|request| plan_for(&version, request, sequence.is_some(), None));
        match plan {
            Err(error) if sequence.is_none() && source.is_none() => Err(error),
            plan => Ok(Self { sequence, arrived, request, version, pinned, plan: Some(plan), route: None }),
        }
    }

    /// The sequence that it branches from.
    pub fn source(&self) -> Option<&SequenceId> {
        self.request.as_ref().ok()?.options.from_sequence.as_ref()
    }

    /// When its `timeout` passes.
    pub(super) fn start_by(&self) -> Option<Instant> {
        self.arrived.checked_add(self.request.as_ref().ok()?.timeout?)
    }

    pub fn begins_sequence(&self) -> bool {
        self.sequence.is_none() || self.request.as_ref().is_ok_and(|request| request.options.sequence_start)
    }

    /// Whether it asks, or its manifest does, for its new sequence to be durable.
    pub(super) fn starts_durable(&self) -> bool {
        self.request.as_ref().is_ok_and(|Request { options, .. }| {
            options.sequence_start && options.durable.unwrap_or(self.version.manifest.durable.is_some())
        })
    }

    /// Host memory that it holds until it is answered.
    pub fn held_bytes(&self) -> usize {
        let planned: usize = self.plan.iter().flatten().map(|plan| plan.held_bytes).sum();
        planned.max(self.request.as_ref().map_or(0, sent_bytes))
    }
}

fn sent_bytes(request: &Request) -> usize {
    request.inputs.iter().map(|(_, tensor)| tensor.data().len()).sum()
}

fn plan_for(
    version: &Version,
    request: &Request,
    in_sequence: bool,
    earlier: Option<Extent>,
) -> Result<Plan> {
    let manifest = &version.manifest;
    let plan = Plan::new(manifest, version.run_settings.max_message_bytes, request, in_sequence, earlier)?;
    response_limits::check_request(&plan, manifest)?;
    Ok(Plan { checks_steps: response_limits::needs_step_checks(&plan, manifest), ..plan })
}

pub struct Job {
    pub submission: Submission,
    pub replier: ReplySender,
}

pub struct Task {
    pub submission: Submission,
    pub replier: ReplySender,
    /// Absent until it is opened, and while a step has it.
    pub rollout: Option<Box<Rollout>>,
    /// The sequence as it was. A restart keeps it until its own first step commits.
    pub previous: Option<LiveSequence>,
    /// Its turn in its sequence has come.
    pub holds_sequence: bool,
    /// Known once it has opened.
    pub is_durable: bool,
    pub store: StoreProgress,
    pub first_step: Option<Instant>,
    /// When a step of it first lacked memory beside a load.
    pub first_shortage: Option<Instant>,
    pub awaited_answer: Option<AwaitedAnswer>,
}

/// What a request has learned from the store.
#[derive(Default)]
pub struct StoreProgress {
    /// Each for its own sequence, and then for its source.
    pub confirmed: [bool; 2],
    pub loaded: [bool; 2],
    /// Where `previous` was loaded from, until it is claimed.
    pub resumed: Option<Box<StoredState>>,
    /// A source that is not in memory.
    pub source: Option<Box<LiveSequence>>,
    /// It restarts a sequence whose old state the store has, and a crash must not bring that back.
    pub replaces_stored: bool,
    /// It has waited in vain for durable sequences to make room.
    pub has_given_up: bool,
    /// `previous` is a checkpoint whose position the client has not stated, so it must not outlive the request.
    pub may_be_behind: bool,
    /// Tells a claim that is under way whether the request still exists.
    pub life: Option<Arc<()>>,
    /// Counts it among its model's and the store's reads.
    pub read: Option<[Arc<()>; 2]>,
}

/// What a request has left of its sequence.
#[derive(Default)]
pub struct Closed {
    pub sequence: Option<LiveSequence>,
    pub position: Option<u64>,
    pub has_changed: bool,
    /// It has begun a sequence that is not durable.
    pub has_started_plain: bool,
}

/// An answer whose size showed only in its step, and which found no room then.
#[derive(Clone, Copy)]
pub struct AwaitedAnswer {
    pub bytes: usize,
    pub since: Instant,
}

impl Task {
    pub fn new(Job { submission, replier }: Job) -> Self {
        Self {
            submission,
            replier,
            rollout: None,
            previous: None,
            holds_sequence: false,
            is_durable: false,
            store: StoreProgress::default(),
            first_step: None,
            first_shortage: None,
            awaited_answer: None,
        }
    }

    /// When its `timeout` passes, unless it has committed a step.
    pub fn start_by(&self) -> Option<Instant> {
        self.submission.start_by().filter(|_| !self.committed())
    }

    pub fn has_timed_out(&self, now: Instant) -> bool {
        self.start_by().is_some_and(|start_by| start_by <= now)
    }

    /// A later time to give up on its reader, if its stream has been holding its answer back.
    pub fn reprieve(&self, now: Instant) -> Option<Instant> {
        self.replier.reprieve(now, self.version().manifest.stall_timeout)
    }

    pub fn version(&self) -> &Arc<Version> {
        &self.submission.version
    }

    /// Begins the rollout, from the sequence as its earlier requests left it, or from the `source` of a branch.
    pub fn open(&mut self, source: Option<&LiveSequence>, has_store: bool) -> Result<()> {
        let stored_source = self.store.source.take();
        let source = source.or(stored_source.as_deref());
        let plan = self.settle_plan(source)?;
        let options = &plan.options;
        let was_durable = self.previous.as_ref().is_some_and(|previous| previous.is_durable);
        self.is_durable =
            if plan.continues() { was_durable } else { has_store && self.submission.starts_durable() };
        self.store.replaces_stored = was_durable && options.sequence_start;
        if options.durable == Some(true) && !has_store {
            return Err(invalid!("parameter `durable`: the server has no --state-dir"));
        } else if options.checkpoint && !self.is_durable {
            return Err(invalid!(
                "parameter `checkpoint`: the sequence is not durable; start it with `durable`"
            ));
        }
        let earlier = source.or(self.previous.as_ref());
        let stands_at = earlier.map_or(options.position.unwrap_or(0), |earlier| earlier.position);
        if let Some(expected) = options.expect_position.filter(|&expected| expected != stands_at) {
            let subject = if source.is_some() { "its source" } else { "it" };
            return Err(Error::Precondition(format!(
                "`expect_position` is {expected}, but {subject} stands at {stands_at}"
            )));
        }
        let origin = if plan.starts { options.position.unwrap_or(0) } else { stands_at };
        if origin.checked_add(plan.steps).is_none_or(|end| end > i64::MAX as u64) {
            return Err(invalid!(
                "{} steps from `position` {origin} would pass the largest int64",
                plan.steps
            ));
        }
        let has_done_rows = |earlier: &LiveSequence| earlier.rows.iter().any(|row| row.done);
        if !plan.starts && plan.returns_state() && earlier.is_some_and(has_done_rows) {
            return Err(guards::partly_done());
        }
        let (rows, seed) = match (source, self.previous.take_if(|_| plan.continues())) {
            (Some(source), _) => {
                (source.branch(plan.extent, options.seed), options.seed.unwrap_or(source.seed))
            }
            (None, Some(continued)) => (continued.rows, continued.seed),
            (None, None) => {
                let seed = options.seed.unwrap_or_else(draw_seed);
                (new_rows(plan.extent, seed), seed)
            }
        };
        self.rollout = Some(Box::new(Rollout::new(plan, self.version(), rows, origin, seed)));
        Ok(())
    }

    /// The request's plan for the version, rows and members of the sequence that it continues or branches from.
    fn settle_plan(&mut self, source: Option<&LiveSequence>) -> Result<Plan> {
        let begins = self.submission.begins_sequence();
        let Submission { sequence, request, version, pinned, plan, .. } = &mut self.submission;
        let request = request.as_ref().map_err(Error::clone)?;
        let plan = plan.take().expect("a request is opened once");
        let earlier = match &request.options.from_sequence {
            Some(id) => source.ok_or_else(|| {
                Error::UnknownSequence(format!(
                    "parameter `from_sequence`: {id} is unknown, or has ended or expired"
                ))
            })?,
            None if begins => return plan,
            None => self.previous.as_ref().ok_or_else(|| {
                Error::UnknownSequence(
                    "it is unknown, or has ended or expired; begin it with `sequence_start`".into(),
                )
            })?,
        };
        if let Some(named) = pinned.filter(|&named| named != earlier.version.number) {
            let subject = if source.is_some() { "its source" } else { "it" };
            return Err(invalid!(
                "{subject} began on version {}, and cannot go on with version {named}",
                earlier.version.number
            ));
        }
        if Arc::ptr_eq(&earlier.version, version)
            && plan.as_ref().is_ok_and(|plan| plan.extent == earlier.extent)
        {
            return plan;
        }
        *version = earlier.version.clone();
        let plan = plan_for(version, request, sequence.is_some(), Some(earlier.extent))?;
        self.replier.reserve(plan.held_bytes.saturating_sub(sent_bytes(request)), false)?;
        Ok(plan)
    }

    pub fn committed(&self) -> bool {
        self.rollout.as_ref().is_some_and(|rollout| rollout.committed)
    }

    pub fn has_changed_sequence(&self) -> bool {
        self.rollout.as_ref().is_some_and(|rollout| rollout.committed && rollout.plan.changes_sequence())
    }

    /// Whether its answer must wait until its sequence is stored.
    pub fn needs_store(&self) -> bool {
        self.rollout
            .as_ref()
            .is_some_and(|rollout| rollout.plan.options.checkpoint || self.store.replaces_stored)
    }

    /// Its sequence after the last whole step, if that is durable.
    pub fn durable_state(&self) -> Option<SequenceView<'_>> {
        match self.rollout.as_ref().filter(|rollout| rollout.committed || rollout.plan.continues()) {
            Some(rollout) => self.is_durable.then(|| SequenceView {
                version: self.version(),
                extent: rollout.plan.extent,
                rows: rollout.undo.as_ref().unwrap_or(&rollout.rows),
                position: rollout.origin + rollout.step,
                seed: rollout.seed,
            }),
            None => self.previous.as_ref().filter(|previous| previous.is_durable).map(LiveSequence::view),
        }
    }

    /// Frees the request's state.
    pub fn close(&mut self, succeeded: bool) -> Closed {
        let (previous, has_changed) = (self.previous.take(), self.has_changed_sequence());
        let rollout = self.rollout.take().filter(|rollout| rollout.plan.in_sequence);
        let Some(mut rollout) = rollout.filter(|rollout| rollout.committed || rollout.plan.continues())
        else {
            let position = previous.as_ref().map(|previous| previous.position);
            return Closed { sequence: previous, position, ..Closed::default() };
        };
        if let Some(rows) = rollout.undo.take() {
            rollout.rows = rows;
        }
        let position = rollout.origin + rollout.step;
        let has_started_plain = rollout.plan.options.sequence_start && !self.is_durable;
        let closed = Closed { sequence: None, position: Some(position), has_changed, has_started_plain };
        if rollout.ends_sequence(succeeded) {
            return closed;
        }
        let version = self.version().clone();
        for row in &mut rollout.rows {
            row.steps_run = 0;
            if row.done {
                row.state = RowState::default();
            }
            for (index, _) in
                version.manifest.step.inputs.iter().enumerate().filter(|(_, input)| input.required)
            {
                *row.state.slot(index) = None;
            }
            row.state.rest();
        }
        let sequence = LiveSequence {
            granted_bytes: rollout.needs(&version).rows_bytes.max(rollout.rows_footprint()),
            version,
            extent: rollout.plan.extent,
            rows: rollout.rows,
            position,
            seed: rollout.seed,
            is_durable: self.is_durable,
            _route: self.submission.route.clone(),
        };
        Closed { sequence: Some(sequence), ..closed }
    }
}
