//! Connections: accepting them, TLS, credentials, and the limits on their number and on their messages.

mod address;
mod authority;
mod compression;
mod connection;
mod connection_limit;
mod credential_file;
mod credentials;
pub mod headers;
mod listener;
mod message_budget;
mod protocol;
mod server;
mod shutdown;

pub use address::Address;
pub use compression::Compression;
pub use connection_limit::{ConnectionLimit, ConnectionSlot};
pub use credential_file::CredentialFile;
pub use credentials::{CredentialFiles, Credentials};
pub use listener::{Listener, Reach};
pub use message_budget::{MessageBudget, SMALL_BYTES};
pub use server::{Caller, Frontend, Handler, Transports, serve_metrics};
pub use shutdown::Phase;
