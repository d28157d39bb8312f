//! The bound on connections.
//!
//! A connection is pending until its first call that needs credentials. It is then admitted, and counts against
//! `--max-connections`. When too many are open, the oldest pending one is closed. So a probe on a new connection
//! always gets in, and neither strangers nor silent connections can keep a client out.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::api::{Error, Result};
use crate::memory::{HostBudget, HostReservation};

/// Connections beyond the limit: probes, and clients that have yet to hear their refusal.
const SPARE_CONNECTIONS: usize = 64;
/// HTTP/2's buffers and tables.
const CONNECTION_BYTES: usize = 32 << 10;
/// A connection's HTTP/2 window is this many times a stream's.
pub const WINDOWS_IN_CONNECTION: usize = 16;
/// On one connection. More could fill its window, and so block the very message that they wait for.
const MAX_WAITING_STREAMS: usize = WINDOWS_IN_CONNECTION / 2;

pub struct ConnectionLimit {
    limit: usize,
    open: Mutex<OpenConnections>,
}

#[derive(Default)]
struct OpenConnections {
    admitted: usize,
    /// By order of arrival.
    pending: BTreeMap<u64, Weak<ConnectionSlot>>,
    arrived: u64,
}

/// One connection's share of the limit, which it gives up when dropped.
pub struct ConnectionSlot {
    connections: Arc<ConnectionLimit>,
    number: u64,
    admitted: AtomicBool,
    closed: Notify,
    memory: OnceLock<HostReservation>,
    /// A permit for each of its streams that may wait for room for a message.
    pub(super) waiting_streams: Arc<Semaphore>,
    /// Each counted frame of an answer holds a copy until it has been written.
    pub(super) unsent_frames: Arc<()>,
}

impl ConnectionLimit {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, open: Mutex::default() })
    }

    pub(super) fn enter(self: &Arc<Self>) -> Arc<ConnectionSlot> {
        let mut open = self.open.lock();
        open.arrived += 1;
        let slot = Arc::new(ConnectionSlot {
            connections: self.clone(),
            number: open.arrived,
            admitted: AtomicBool::new(false),
            closed: Notify::new(),
            memory: OnceLock::new(),
            waiting_streams: Arc::new(Semaphore::new(MAX_WAITING_STREAMS)),
            unsent_frames: Arc::default(),
        });
        open.pending.insert(slot.number, Arc::downgrade(&slot));
        let crowded = open.admitted + open.pending.len() > self.limit.saturating_add(SPARE_CONNECTIONS);
        let oldest = if crowded { open.pending.pop_first() } else { None };
        // Dropping a slot takes the lock.
        drop(open);
        if let Some(oldest) = oldest.and_then(|(_, oldest)| oldest.upgrade()) {
            oldest.close();
        }
        slot
    }
}

impl ConnectionSlot {
    pub(super) fn admit(&self) -> Result<()> {
        if self.admitted.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (mut open, limit) = (self.connections.open.lock(), self.connections.limit);
        if open.admitted < limit && open.pending.remove(&self.number).is_some() {
            open.admitted += 1;
            self.admitted.store(true, Ordering::Relaxed);
        }
        let refusal = || format!("the server has all the {limit} connections that --max-connections allows");
        self.admitted.load(Ordering::Relaxed).then_some(()).ok_or_else(|| Error::Unavailable(refusal()))
    }

    /// Has the host budget cover the connection from now on.
    pub fn reserve_buffers(&self, host: &Arc<HostBudget>) -> Result<()> {
        if self.memory.get().is_none() {
            _ = self.memory.set(host.reserve_lasting(CONNECTION_BYTES)?);
        }
        Ok(())
    }

    /// Ends the connection and all its calls, even if its client neither reads nor writes.
    pub(super) fn close(&self) {
        self.closed.notify_one();
    }

    pub(super) fn is_sending(&self) -> bool {
        Arc::strong_count(&self.unsent_frames) > 1
    }

    pub(super) async fn closed(&self) {
        self.closed.notified().await;
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let mut open = self.connections.open.lock();
        open.pending.remove(&self.number);
        open.admitted -= usize::from(*self.admitted.get_mut());
    }
}
