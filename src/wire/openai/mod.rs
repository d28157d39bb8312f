//! OpenAI's API, and vLLM's additions to it, to and from the messages of `Generate`.
//!
//! [`Request::parse`] reads a body, and an [`Answer`] writes the responses as events or as one body.

mod answer;
mod choice;
mod constraint;
mod keys;
mod logprobs;
mod messages;
pub mod models;
mod offsets;
mod refusal;
mod request;
mod sampling;
pub mod tokenize;
mod tools;
mod unsupported;
mod write;

pub use answer::{Answer, check_size};
pub use refusal::Refusal;
pub use request::{Request, Requests, Route};
