//! The protocol's REST bodies, to and from its gRPC messages.

pub mod body;
pub mod describe;
pub mod fields;
pub mod inputs;
pub mod measure;
pub mod pieces;
pub mod regions;
pub mod request;
pub mod response;
mod values;
