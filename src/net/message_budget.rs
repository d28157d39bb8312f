//! The bounds on large messages that are part way through the transport, in either direction.
//!
//! HTTP/2 cannot take back half a message. So when a client has stalled over one, and others need its room,
//! its connection is closed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;

use super::connection_limit::{ConnectionSlot, WINDOWS_IN_CONNECTION};
use crate::api::units::show_size;
use crate::api::{Delivery, Error, Result};
use crate::memory::{HostBudget, HostReservation};
use crate::service::wait;
use crate::worker::{Lease, Permit, QueueBudget};

/// HTTP/2's default of 64 KiB would cost a large tensor many round trips.
const STREAM_WINDOW_BYTES: std::ops::RangeInclusive<usize> = 256 << 10..=4 << 20;
/// A call that is not being read may hold a whole window, so a small host budget gets small windows.
const WINDOWS_IN_BUDGET: usize = 512;
/// A message up to this size needs no lease, so that a busy stream of them takes no lock.
pub const SMALL_BYTES: usize = 64 << 10;
/// A frame up to this size leaves uncounted.
const TINY_BYTES: usize = 4 << 10;

pub struct MessageBudget {
    /// Apart from the queue, whose refusal fails one request of a stream and names it by its id.
    arriving: Arc<QueueBudget>,
    queue: Arc<QueueBudget>,
    /// The answers of streams. It has no limit of its own: a stream takes the next only when it has sent one.
    leaving: Arc<QueueBudget>,
    pub stall_timeout: Duration,
    pub max_message_bytes: usize,
}

impl MessageBudget {
    pub fn new(queue: &Arc<QueueBudget>, max_message_bytes: usize, stall_timeout: Duration) -> Arc<Self> {
        let arriving = QueueBudget::within(queue.host(), queue.limit_bytes().max(max_message_bytes));
        let leaving = QueueBudget::within(queue.host(), usize::MAX);
        Arc::new(Self { arriving, queue: queue.clone(), leaving, stall_timeout, max_message_bytes })
    }

    pub fn host(&self) -> &Arc<HostBudget> {
        self.queue.host()
    }

    /// Whether a stream is still sending a large answer. The queue counts those of unary calls.
    pub fn is_sending(&self) -> bool {
        self.leaving.held_bytes() > 0
    }

    pub(super) fn stream_window_bytes(&self) -> usize {
        let share = self.host().limit_bytes() / WINDOWS_IN_BUDGET;
        share.clamp(*STREAM_WINDOW_BYTES.start(), *STREAM_WINDOW_BYTES.end())
    }

    pub(super) fn connection_window_bytes(&self) -> usize {
        self.stream_window_bytes() * WINDOWS_IN_CONNECTION
    }

    /// Finds room for a large message before it is read.
    ///
    /// A stream waits for as long as it takes, since a refusal would end all its other requests too.
    pub async fn admit(
        &self,
        memory: &HostReservation,
        size: usize,
        delivery: Delivery,
        slot: &Arc<ConnectionSlot>,
    ) -> Result<Lease> {
        let mut waiting = None;
        loop {
            // With as much again free, those that have arrived find room for their answers.
            let mut reserved = memory.grow_with_ticket(size, size, None);
            if let Err(full @ Error::Unavailable(_)) = reserved {
                waiting = Some(waiting.or_else(|| self.begin_wait(size, slot)).ok_or_else(|| full.clone())?);
                reserved = wait::in_line(memory, size, size, full).await;
            }
            let refusal = match reserved.map(|()| self.arriving.take(size)) {
                Ok(Some(permit)) => return Ok(self.lend(permit, slot)),
                Ok(None) => self.refusal(size),
                Err(refusal) => refusal,
            };
            memory.resize(0);
            if delivery == Delivery::Unary || !matches!(refusal, Error::Unavailable(_)) {
                return Err(refusal);
            }
            waiting = Some(waiting.or_else(|| self.begin_wait(size, slot)).ok_or(refusal)?);
            sleep(wait::RETRY_INTERVAL).await;
            while self.arriving.take(size).is_none() {
                sleep(wait::RETRY_INTERVAL).await;
            }
        }
    }

    /// Keeps a frame counted until its last byte has been written. A large unary answer counts in the queue.
    pub fn count_until_sent(&self, bytes: Bytes, delivery: Delivery, slot: &Arc<ConnectionSlot>) -> Bytes {
        let (size, queue_budget) =
            (bytes.len(), if delivery == Delivery::Unary { &self.queue } else { &self.leaving });
        if size <= TINY_BYTES {
            bytes
        } else if size <= SMALL_BYTES {
            Bytes::from_owner(CountedFrame {
                bytes,
                _room: (self.host().count(size), slot.unsent_frames.clone()),
            })
        } else {
            Bytes::from_owner(CountedFrame {
                bytes,
                _room: (
                    self.lend(queue_budget.count(QueueBudget::charge_for(size)), slot),
                    slot.unsent_frames.clone(),
                ),
            })
        }
    }

    pub fn too_large(&self, detail: &str) -> Error {
        let limit = show_size(self.max_message_bytes);
        Error::TooLarge(format!("the message is larger than the {limit} of --max-message ({detail})"))
    }

    /// While a call waits, its client sends as much as the window allows.
    fn begin_wait(
        &self,
        size: usize,
        slot: &ConnectionSlot,
    ) -> Option<(OwnedSemaphorePermit, HostReservation)> {
        let turn = slot.waiting_streams.clone().try_acquire_owned().ok()?;
        Some((turn, self.host().reserve_lasting(size.min(self.stream_window_bytes())).ok()?))
    }

    fn lend(&self, permit: Permit, slot: &Arc<ConnectionSlot>) -> Lease {
        let (slot, size) = (slot.clone(), permit.bytes());
        let Some(stalled) = Instant::now().checked_add(self.stall_timeout) else { return Arc::new(permit) };
        permit.revocable(stalled, move || {
            tracing::warn!(size = show_size(size), "closed a connection that had stalled in a message");
            slot.close();
        })
    }

    fn refusal(&self, size: usize) -> Error {
        Error::Unavailable(format!(
            "no room to receive a message of {}: others on their way in hold {} of {} (--max-queue, or \
             --max-message if that is more)",
            show_size(size),
            show_size(self.arriving.held_bytes()),
            show_size(self.arriving.limit_bytes())
        ))
    }
}

struct CountedFrame<R> {
    bytes: Bytes,
    _room: R,
}

impl<R> AsRef<[u8]> for CountedFrame<R> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
