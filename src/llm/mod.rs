//! Language models, run natively from Hugging Face folders.
//!
//! `load` makes a `LanguageModel`, while any old version still holds its memory. `sizing` chooses the size of its KV
//! cache, and `reserved_memory` charges the device for it.
//!
//! A `request` is checked and tokenized off the worker, and becomes a `task` with a `choice` for each answer. The
//! `executor` puts their tokens through the `model`. `live` gives each row of logits to its choice, where `sampling` turns it
//! into a `GeneratedToken`, among those that any constraint's `masks` allow. `speculation` guesses at further tokens, so
//! that one step may give several.

mod choice;
mod executor;
mod lanes;
mod language_model;
mod live;
mod load;
mod masks;
pub(crate) mod model;
mod request;
mod reserved_memory;
pub(crate) mod sampling;
#[cfg(test)]
mod simulation;
mod sizing;
mod speculation;
mod task;
#[cfg(test)]
mod tests;

pub use choice::{GeneratedToken, PromptToken};
pub use executor::TextExecutor;
pub use language_model::{LanguageModel, has_gguf_extension, is_gguf, is_language_model};
pub use load::VersionLoader;
pub use masks::start_mask_threads;
pub use request::{Prompt, TextRequest};
pub use sampling::{Finish, Logprob, MAX_CHOICES, MAX_LOGPROBS, MAX_PROMPT_LOGPROBS, SamplingParams};
pub use sizing::{BackendChoice, TextSettings};
pub use task::{TextJob, TextSubmission};
