//! When a connection is told to go away.
//!
//! Behind a balancer of connections, GOAWAY sends a client to another replica. That is right for every client but
//! one whose sequence is still here.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::service::ClientConnection;

/// A connection that is made during a drain is a probe's, or comes for a sequence. Told to go at once, it could never
/// make its call.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// Listeners stay open. A connection gets GOAWAY once it has no live sequence.
    Draining,
    /// Listeners close, and every connection gets GOAWAY.
    Closing,
    /// Connections are dropped, with their calls.
    Closed,
}

pub(super) async fn reached(phase: &mut watch::Receiver<Phase>, awaited: Phase) {
    _ = phase.wait_for(|&phase| phase >= awaited).await;
}

/// Resolves when the connection should get GOAWAY.
pub(super) async fn goaway_due(phase: &mut watch::Receiver<Phase>, client: &ClientConnection) {
    let came_in_drain = *phase.borrow() >= Phase::Draining;
    reached(phase, Phase::Draining).await;
    let is_free = async {
        if came_in_drain {
            _ = timeout(FIRST_CALL_TIMEOUT, client.turned_away.notified()).await;
        }
        client.sequences.none().await;
    };
    // Boxed, so that a connection does not keep the room for it all its life.
    Box::pin(async {
        tokio::select! {
            () = is_free => {}
            () = reached(phase, Phase::Closing) => {}
        }
    })
    .await;
}
