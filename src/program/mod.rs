//! Step programs: a manifest and a compiled function, with the loop run around them.
//!
//! A `Version` is loaded from its `manifest` and tried out by `warmup`. A request is checked into a
//! `plan` and becomes a `rollout`, which the `executor` puts through one `step` after another while
//! its `answer` collects the outputs. A `trial` is such a rollout with no executor and no client.

mod answer;
mod executor;
pub(crate) mod manifest;
mod noise;
pub(crate) mod plan;
mod rollout;
mod spec;
mod step;
mod task;
mod trial;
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
