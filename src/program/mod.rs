//! Step programs: a manifest and a compiled function, with the loop run around them.
//!
//! A `Version` is loaded from its `manifest` and tried out by `warmup`. A request is checked into a `plan` and becomes
//! a `rollout`, which the `executor` puts through one `step` after another. Its `answer` collects the outputs for each
//! `message`, within the `response_limits`. A `trial` is such a rollout with no executor and no client.
//!
//! A step takes its values from its `members`, has the device `evaluate` them, and commits the `results`. On a GPU it
//! may be a `graph_step` instead. `usage` keeps the memory that steps were measured to take.
//!
//! A rollout has the rows and members of its `extent`, each with its `state`. Between requests they are a `sequence`,
//! which may be `durable`. A `requested` output that is an expression has a `summary`, which has the device `reduce` it before each commit.

mod answer;
mod durable;
mod evaluate;
mod executor;
mod extent;
mod fingerprint;
mod graph_buffers;
mod graph_cache;
mod graph_step;
mod guards;
pub(crate) mod manifest;
mod members;
mod message;
mod noise;
pub(crate) mod plan;
mod reduce;
mod refusal;
mod reply;
mod requested;
mod response_limits;
mod results;
mod rollout;
mod sequence;
#[cfg(test)]
mod simulation;
mod spec;
mod state;
mod step;
mod summary;
mod task;
mod trial;
mod usage;
mod version;
mod warmup;

pub use durable::ServedVersions;
pub use executor::ProgramExecutor;
pub use manifest::FILE_NAME as MANIFEST_FILE;
pub use results::StepFailure;
pub use spec::{Init, Input, Manifest};
pub use task::{Job, Submission};
pub use trial::{NamedTensors, Trial, TrialFailure, TrialOptions, TrialOutputs};
pub use version::{RunSettings, Version};
pub use warmup::made_up_rows;
