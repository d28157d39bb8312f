//! Connections: accepting them, TLS, credentials, and the limits on their number and on their messages.

mod address;
mod authority;
mod connection;
mod connection_limit;
mod credential_file;
mod credentials;
mod listener;
mod message_budget;
mod server;
mod shutdown;

pub use address::Address;
pub use connection_limit::{ConnectionLimit, ConnectionSlot};
pub use credential_file::CredentialFile;
pub use credentials::{CredentialFiles, Credentials};
pub use listener::Listener;
pub use message_budget::{MessageBudget, SMALL_BYTES};
pub use server::{Caller, Frontend, Handler, serve_metrics};
pub use shutdown::Phase;
