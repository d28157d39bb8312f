//! Choosing the next token from a row of logits.

mod draw;
mod filter;
mod json;
mod logprobs;
mod params;
mod penalties;
mod sampler;
mod select;
#[cfg(test)]
mod tests;

pub use draw::choice_seed;
pub use logprobs::Logprob;
pub use params::{MAX_CHOICES, MAX_LOGPROBS, MAX_PROMPT_LOGPROBS, SamplingParams};
pub use sampler::{Draw, Finish, Sample, Sampler, Scratch};
