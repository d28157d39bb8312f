//! Step programs: a manifest and a compiled function, with the loop run around them.
//!
//! A `Version` is loaded from its `manifest` and tried out by `warmup`. A request is checked into a
//! `plan` and becomes a `rollout`, which the `executor` puts through one `step` after another while
//! its `answer` collects the outputs. A `trial` is such a rollout with no executor and no client.
//!
//! A step takes its values from its `members` and has the device `evaluate` them. On a GPU, `graphs` chooses the steps
//! that are `captured`. `usage` keeps what steps were measured to take.

mod answer;
mod captured;
mod evaluate;
mod executor;
mod graphs;
pub(crate) mod manifest;
mod members;
mod noise;
pub(crate) mod plan;
mod refusal;
mod rollout;
mod spec;
mod step;
mod task;
mod trial;
mod usage;
mod version;
mod warmup;

pub use executor::ProgramExecutor;
pub use manifest::FILE_NAME as MANIFEST_FILE;
pub use spec::{Init, Input, Manifest};
pub use step::Failure;
pub use task::{Job, Submission};
pub use trial::{Course, Named, Returned, Setback, Trial};
pub use version::{Site, Version};
pub use warmup::made_up_rows;
