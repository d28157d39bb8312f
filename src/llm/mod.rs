//! Language models, run natively from Hugging Face folders.
//!
//! `load` makes a `LanguageModel`, while any old version still holds its memory. `sizing` chooses the size of its KV
//! cache, and `reserved_memory` charges the device for it.
//!
//! A `request` is checked and tokenized off the worker, and becomes a `task`. The `executor` puts the tasks'
//! tokens through the `model`, and `sampling` turns each row of logits into the next `GeneratedToken` of an answer.

mod executor;
mod language_model;
mod load;
pub(crate) mod model;
mod request;
mod reserved_memory;
pub(crate) mod sampling;
#[cfg(test)]
mod simulation;
mod sizing;
mod task;
#[cfg(test)]
mod tests;

pub use executor::TextExecutor;
pub use language_model::{LanguageModel, is_language_model};
pub use load::VersionLoader;
pub use request::{Prompt, TextRequest};
pub use sampling::{Finish, Logprob, SamplingParams};
pub use sizing::{BackendChoice, TextSettings};
pub use task::{GeneratedToken, TextJob, TextSubmission};
