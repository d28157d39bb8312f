//! The protocol's messages, in protobuf and JSON, to and from `api`. Nothing here waits or does I/O.

mod classify;
pub mod decode;
pub mod describe;
pub mod encode;
pub mod json;
mod messages;
pub mod names;
pub mod openai;
pub mod proto;
pub mod protobuf;
pub mod shared_memory;
pub mod status;
pub mod text;
mod warnings;

pub use proto::v1::recorded_request::Request as AnyRequest;
pub use proto::v1::recorded_response::Response as AnyResponse;
