//! The wire: services, conversion to and from `api`, and the one mapping from errors to statuses.

mod admin;
mod authority;
mod call;
mod classify;
pub mod client;
pub(crate) mod codec;
mod connection;
mod credentials;
mod deadline;
pub(crate) mod decode;
mod describe;
mod dial;
mod encode;
mod gate;
mod health;
mod inference;
mod listener;
mod messages;
mod receive;
mod responder;
mod seats;
mod send;
mod server;
mod status;
mod stream;
mod tap;
pub(crate) mod text;
mod trace;
mod transit;
mod wait;

pub use credentials::{CredentialFiles, Credentials};
pub use dial::{Access, ClientTls};
pub use listener::{Address, Listener};
pub use proto::v1::recorded_request::Request as AnyRequest;
pub use proto::v1::recorded_response::Response as AnyResponse;
pub use responder::Responder;
pub use seats::Seats;
pub use server::{Options, Transport, serve, serve_metrics};
pub use transit::Transit;

#[allow(clippy::all, dead_code)]
pub mod proto {
    pub mod inference {
        tonic::include_proto!("inference");
    }
    // As deep as its package, since the generated code finds `inference` by a relative path.
    pub mod stepserve {
        pub mod v1 {
            tonic::include_proto!("stepserve.v1");
        }
    }
    pub use stepserve::v1;
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
