//! A rollout run on the caller's thread, for a warm-up or an audit.
//!
//! It goes through the same plan, rollout and step as a client's request.

use super::members::Member;
use super::plan::Plan;
use super::results::StepFailure;
use super::rollout::Rollout;
use super::spec::{Function, Stage};
use super::state::new_rows;
use super::step;
use super::version::Version;
use crate::api::{Delivery, Request, Result, StepOptions, Tensor};
use crate::torch::{Fault, FaultReason, Program};

/// Values by name, each leading with the row axis.
pub type NamedTensors = Vec<(String, Tensor)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrialOutputs {
    Nothing,
    /// What a client gets unless it names outputs.
    Usual,
    Everything,
}

#[derive(Clone, Copy)]
pub struct TrialOptions {
    pub rows: usize,
    pub steps: u64,
    pub seed: u64,
    pub returned: TrialOutputs,
}

pub struct TrialFailure {
    pub(super) stage: Stage,
    pub failure: StepFailure,
}

impl TrialFailure {
    pub(super) fn reason(&self) -> Option<FaultReason> {
        if let StepFailure::Raised(fault) = &self.failure { Some(fault.reason()) } else { None }
    }

    /// Whether a package may have refused the batch for having one row, which `min_rows` cures.
    pub(super) fn needs_two_rows(&self) -> bool {
        self.reason() == Some(FaultReason::DimensionTooSmall)
    }
}

pub struct Trial<'a> {
    version: &'a Version,
    members: [Member; 1],
}

impl<'a> Trial<'a> {
    pub fn begin(version: &'a Version, inputs: NamedTensors, options: TrialOptions) -> Result<Self> {
        let named =
            version.manifest.step.outputs.iter().filter(|_| options.returned == TrialOutputs::Everything);
        let request = Request {
            delivery: Delivery::Stream,
            inputs,
            outputs: named.map(|output| output.signature.name.clone()).collect(),
            priority: None,
            timeout: None,
            options: StepOptions::default(),
        };
        let mut plan = Plan::for_trial(&version.manifest, &request, options.rows, options.steps)?;
        plan.wanted.retain(|_| options.returned != TrialOutputs::Nothing);
        let rows = new_rows(plan.extent, options.seed);
        let rollout = Box::new(Rollout::new(plan, version, rows, 0, options.seed));
        rollout.work(version)?;
        Ok(Self { version, members: [(rollout, 0..options.rows)] })
    }

    /// Zero once it has ended.
    pub fn live_rows(&self) -> usize {
        self.members[0].1.len()
    }

    /// Whether the start program is what runs next.
    pub fn is_starting(&self) -> bool {
        self.members[0].0.stage == Stage::Start
    }

    /// The program that runs next, and its description.
    pub fn function(&self) -> (&'a Program, &'a Function) {
        self.version.function(self.members[0].0.stage)
    }

    /// New copies of what that program will be given.
    pub fn arguments(&mut self) -> Result<Vec<tch::Tensor>, Fault> {
        step::arguments(self.version, &self.members)
    }

    /// Runs the next program. A step's outputs must be taken before the next, if it returns any.
    pub fn advance(&mut self) -> Result<(), TrialFailure> {
        let outcome = step::launch(self.version, &self.members, None)
            .and_then(|launched| launched.complete(self.version, &mut self.members, true));
        let (rollout, live) = &mut self.members[0];
        if let Some(usage) = outcome.map_err(|failure| TrialFailure { stage: rollout.stage, failure })? {
            self.version.usage.lock().note_working(&usage);
        }
        // Made-up values may well end a sequence, or stray out of range. That is no fault of the model's.
        let ended = rollout.finish_stage(self.version) || rollout.work(self.version).is_err();
        *live = 0..if ended { 0 } else { rollout.live.len() };
        Ok(())
    }

    pub fn take_outputs(&mut self) -> Result<NamedTensors> {
        Ok(self.members[0].0.take_message(self.version, false)?.outputs)
    }
}
