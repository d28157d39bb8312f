//! One request as the executor holds it, and how it takes up and hands back its sequence.

use std::any::Any;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::plan::Plan;
use super::response_limits;
use super::rollout::{Rollout, RowState};
use super::version::Version;
use crate::api::{Error, Request, Result, SequenceId, draw_seed, invalid};
use crate::worker::reply::ReplySender;

/// A request, checked on the caller's thread so that the worker need not.
///
/// One that fails the check still goes to the worker if it names a sequence. That sequence may be on an older version,
/// which accepts it. If not, the error must come in order and say where the sequence stands.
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
        let plan = request
            .as_ref()
            .map_err(Error::clone)
            .and_then(|request| plan_for(&version, request, sequence.is_some()));
        match plan {
            Err(error) if sequence.is_none() => Err(error),
            plan => Ok(Self { sequence, arrived, request, version, pinned, plan: Some(plan), route: None }),
        }
    }

    /// When its `timeout` passes.
    pub(super) fn start_by(&self) -> Option<Instant> {
        self.arrived.checked_add(self.request.as_ref().ok()?.timeout?)
    }

    pub fn begins_sequence(&self) -> bool {
        self.sequence.is_none() || self.request.as_ref().is_ok_and(|request| request.options.sequence_start)
    }

    /// Host memory that it holds until it is answered.
    pub fn held_bytes(&self) -> usize {
        let sent =
            self.request.iter().flat_map(|request| &request.inputs).map(|(_, tensor)| tensor.data().len());
        self.plan.iter().flatten().map(|plan| plan.held_bytes).sum::<usize>().max(sent.sum())
    }
}

fn plan_for(version: &Version, request: &Request, in_sequence: bool) -> Result<Plan> {
    let manifest = &version.manifest;
    let plan = Plan::new(manifest, version.run_settings.max_message_bytes, request, in_sequence)?;
    response_limits::check_request(&plan, manifest)?;
    Ok(Plan { checks_steps: response_limits::needs_step_checks(&plan, manifest), ..plan })
}

pub struct Job {
    pub submission: Submission,
    pub replier: ReplySender,
}

/// A client-driven sequence between requests.
pub struct LiveSequence {
    pub version: Arc<Version>,
    pub state: RowState,
    /// The room that it keeps, which covers inputs that still stand at their `init`.
    pub granted_bytes: usize,
    position: u64,
    seed: u64,
    _route: Option<Arc<dyn Any + Send + Sync>>,
}

pub struct Task {
    pub submission: Submission,
    pub replier: ReplySender,
    /// Absent until it is opened, and while a step has it.
    pub rollout: Option<Box<Rollout>>,
    /// The sequence as it was. A restart keeps it until its own first step commits.
    pub previous: Option<LiveSequence>,
    pub first_step: Option<Instant>,
    /// When a step of it first lacked memory beside a load.
    pub first_shortage: Option<Instant>,
    pub awaited_answer: Option<AwaitedAnswer>,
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

    /// Begins the rollout, from the sequence as its earlier requests left it.
    pub fn open(&mut self, sequence: Option<LiveSequence>) -> Result<()> {
        self.previous = sequence;
        let plan = self.settle_plan()?;
        let options = &plan.options;
        let stands_at =
            self.previous.as_ref().map_or(options.position.unwrap_or(0), |previous| previous.position);
        if let Some(expected) = options.expect_position.filter(|&expected| expected != stands_at) {
            return Err(Error::WrongPosition(format!(
                "`expect_position` is {expected}, but it stands at {stands_at}"
            )));
        }
        let origin = if plan.starts { options.position.unwrap_or(0) } else { stands_at };
        if origin.checked_add(plan.steps).is_none_or(|end| end > i64::MAX as u64) {
            return Err(invalid!(
                "{} steps from `position` {origin} would pass the largest int64",
                plan.steps
            ));
        }
        let continued = self.previous.take_if(|_| !plan.starts);
        let seed = continued.as_ref().map(|live| live.seed).or(options.seed).unwrap_or_else(draw_seed);
        let mut rollout = Rollout::new(plan, origin, seed);
        if let Some(live) = continued {
            rollout.rows[0].state = live.state;
        }
        self.rollout = Some(Box::new(rollout));
        Ok(())
    }

    /// The request's plan for the version that will run it: a live sequence stays on its own.
    fn settle_plan(&mut self) -> Result<Plan> {
        let begins = self.submission.begins_sequence();
        let Submission { request, version, pinned, plan, .. } = &mut self.submission;
        let request = request.as_ref().map_err(Error::clone)?;
        let plan = plan.take().expect("a request is opened once");
        match &self.previous {
            _ if begins => plan,
            None => Err(Error::UnknownSequence(
                "it is unknown, or has ended or expired; begin it with `sequence_start`".into(),
            )),
            Some(live) if let Some(named) = pinned.filter(|&named| named != live.version.number) => {
                Err(invalid!(
                    "it began on version {}, and cannot go on with version {named}",
                    live.version.number
                ))
            }
            Some(live) if Arc::ptr_eq(&live.version, version) => plan,
            Some(live) => {
                *version = live.version.clone();
                plan_for(version, request, true)
            }
        }
    }

    pub fn committed(&self) -> bool {
        self.rollout.as_ref().is_some_and(|rollout| rollout.committed)
    }

    /// Frees the request's state, and returns what is left of its sequence and where that stands.
    pub fn close(&mut self, succeeded: bool) -> (Option<LiveSequence>, Option<u64>) {
        let previous = self.previous.take();
        let rollout = self.rollout.take().filter(|rollout| rollout.plan.in_sequence);
        let Some(mut rollout) = rollout.filter(|rollout| rollout.committed || !rollout.plan.starts) else {
            let position = previous.as_ref().map(|previous| previous.position);
            return (previous, position);
        };
        let position = rollout.position(0);
        let ended = rollout.ends_sequence(succeeded);
        let granted_bytes =
            rollout.needs(self.version()).least.state_bytes.max(rollout.rows[0].state.footprint());
        let state = mem::take(&mut rollout.rows[0].state);
        state.rest();
        (
            (!ended).then(|| LiveSequence {
                version: self.version().clone(),
                state,
                granted_bytes,
                position,
                seed: rollout.seed,
                _route: self.submission.route.clone(),
            }),
            Some(position),
        )
    }
}
