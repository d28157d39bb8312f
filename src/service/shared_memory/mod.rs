//! Triton's system shared-memory extension: tensors that are in a client's file, and not in a message.
//!
//! Inputs are copied into the request before anything else looks at it, and outputs out of each response after
//! everything else has. So checks, workers and recordings see ordinary messages.

mod inputs;
mod outputs;
mod regions;

pub(super) use inputs::SharedInputs;
pub(super) use outputs::{SharedOutputs, Written};
pub use regions::Regions;
