//! The bound on connections.
//!
//! A connection stands until its first call that needs credentials, and then takes one of `--max-connections`
//! seats. When too many are open, the one that has stood longest is closed. So a probe on a new connection
//! always gets in, and neither strangers nor silent connections can keep a client out.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Semaphore;
use tonic::transport::server::Connected;

use super::connection::{Connection, Peer};
use super::transit::MAX_WAITING_STREAMS;
use crate::api::{Error, Result};
use crate::memory::{HostBudget, HostReservation};

/// Connections beyond the seats: probes, and clients that have yet to hear their refusal.
const STANDING_ROOM: usize = 64;
/// HTTP/2's buffers and tables.
const CONNECTION_BYTES: usize = 32 << 10;

pub struct Seats {
    limit: usize,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    seated: usize,
    /// By order of arrival.
    standing: BTreeMap<u64, Weak<Ticket>>,
    arrived: u64,
}

/// One connection's place, which it gives up when dropped.
pub struct Ticket {
    seats: Arc<Seats>,
    number: u64,
    seated: AtomicBool,
    closed: AtomicBool,
    task: AtomicWaker,
    memory: OnceLock<HostReservation>,
    /// A permit for each of its streams that may wait for room for a message.
    pub waiting_streams: Arc<Semaphore>,
}

impl Seats {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, open: Mutex::default() })
    }

    pub(super) fn enter(self: &Arc<Self>) -> Arc<Ticket> {
        let mut open = self.open.lock();
        open.arrived += 1;
        let ticket = Arc::new(Ticket {
            seats: self.clone(),
            number: open.arrived,
            seated: AtomicBool::new(false),
            closed: AtomicBool::new(false),
            task: AtomicWaker::new(),
            memory: OnceLock::new(),
            waiting_streams: Arc::new(Semaphore::new(MAX_WAITING_STREAMS)),
        });
        open.standing.insert(ticket.number, Arc::downgrade(&ticket));
        let crowded = open.seated + open.standing.len() > self.limit.saturating_add(STANDING_ROOM);
        let oldest = if crowded { open.standing.pop_first() } else { None };
        // Dropping a ticket takes the lock.
        drop(open);
        if let Some(oldest) = oldest.and_then(|(_, oldest)| oldest.upgrade()) {
            oldest.close();
        }
        ticket
    }
}

impl Ticket {
    pub fn take_seat(&self) -> Result<()> {
        if self.seated.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (mut open, limit) = (self.seats.open.lock(), self.seats.limit);
        if open.seated < limit && open.standing.remove(&self.number).is_some() {
            open.seated += 1;
            self.seated.store(true, Ordering::Relaxed);
        }
        let refusal = || format!("the server has all the {limit} connections that --max-connections allows");
        self.seated.load(Ordering::Relaxed).then_some(()).ok_or_else(|| Error::Unavailable(refusal()))
    }

    /// Has the host budget cover the connection from now on.
    pub fn count_connection(&self, host: &Arc<HostBudget>) -> Result<()> {
        if self.memory.get().is_none() {
            _ = self.memory.set(host.reserve_lasting(CONNECTION_BYTES)?);
        }
        Ok(())
    }

    /// Ends the connection and all its calls, even if its client neither reads nor writes.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.task.wake();
    }

    pub fn poll_closed(&self, context: &Context<'_>) -> Poll<io::Error> {
        self.task.register(context.waker());
        if self.closed.load(Ordering::Relaxed) {
            return Poll::Ready(io::Error::new(io::ErrorKind::ConnectionAborted, "others needed its room"));
        }
        Poll::Pending
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut open = self.seats.open.lock();
        open.standing.remove(&self.number);
        open.seated -= usize::from(*self.seated.get_mut());
    }
}

/// A connection that fails once its ticket is closed.
pub struct Ticketed {
    pub connection: Connection,
    pub ticket: Arc<Ticket>,
}

/// Each call carries its connection's.
#[derive(Clone)]
pub struct Caller {
    pub peer: Peer,
    pub ticket: Arc<Ticket>,
}

impl Connected for Ticketed {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        Caller { peer: self.connection.connect_info(), ticket: self.ticket.clone() }
    }
}

impl Ticketed {
    fn open(&mut self, context: &Context<'_>) -> io::Result<Pin<&mut Connection>> {
        match self.ticket.poll_closed(context) {
            Poll::Ready(error) => Err(error),
            Poll::Pending => Ok(Pin::new(&mut self.connection)),
        }
    }
}

impl AsyncRead for Ticketed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.open(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Ticketed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.open(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open(context)?.poll_shutdown(context)
    }
}
