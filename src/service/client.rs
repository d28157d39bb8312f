//! What the service knows of the connection that a request came on.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::registry::SequenceCount;

#[derive(Default)]
pub struct ClientConnection {
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    /// The live sequences of which it has carried a request.
    pub sequences: Arc<SequenceCount>,
    /// Notified when one of its requests is refused because the server is stopping.
    pub turned_away: Notify,
}
