//! The protocol's REST bodies, to and from its gRPC messages.

pub mod fields;
pub mod inputs;
pub mod request;
pub mod response;
mod values;
