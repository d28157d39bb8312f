//! A language model's two forms on the wire: `Generate`, and the tensors of Triton's vLLM backend.

mod encoder;
pub mod generate;
pub mod inputs;
mod outputs;
mod tensors;
mod tools;

pub use encoder::{Encoder, Form};
pub use tensors::{PLATFORM, info};
pub use tools::CallReader;
