//! HTTP/1.1 and HTTP/2 calls that are not gRPC. What a call does is the `service`'s business.

mod exchange;
mod failure;
mod guard;
mod openai;
mod receive;
mod rest;
mod router;
mod send;
mod shared_memory;

pub use guard::{AllowedHost, AllowedOrigin, Guard};
pub use router::Router;

type Response = axum::response::Response;
