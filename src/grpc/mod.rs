//! gRPC over HTTP/2: framing, deadlines and routes. What a call does is the `service`'s business.

mod admin;
mod deadline;
mod health;
mod inference;
mod receive;
mod router;
mod send;

pub use router::Router;

/// Before each message: a byte that says whether it is compressed, and four for its length.
const PREFIX_BYTES: usize = 5;
