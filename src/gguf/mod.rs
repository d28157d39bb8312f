//! The header of a GGUF file: its metadata, and where its tensors lie. What they mean is for `text` and `llm`.

mod header;
mod reader;
mod tensor;
#[cfg(any(test, fuzzing))]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod value;

pub use header::Header;
pub use tensor::TensorInfo;
pub use value::{FromValue, Strings, Value};
