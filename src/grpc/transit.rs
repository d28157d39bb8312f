//! The bound on large messages that are part way through the transport, in either direction.
//!
//! HTTP/2 cannot take back half a message. So when a client has stalled over one, and others need its room,
//! its connection is closed.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tonic::Status;
use tonic::body::Body;

use super::seats::Ticket;
use crate::api::Error;
use crate::api::units::show_size;
use crate::worker::{Intake, Permit};

/// HTTP/2's default of 64 KiB would cost a large tensor many round trips.
pub const STREAM_WINDOW_BYTES: u32 = 4 << 20;
pub const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
/// On one connection. More could fill its window, and so block the very message that they wait for.
pub const MAX_WAITING_STREAMS: usize = (CONNECTION_WINDOW_BYTES / STREAM_WINDOW_BYTES / 2) as usize;
/// A message up to this size is not counted, so that a busy stream of them takes no lock.
const SMALL_BYTES: usize = 64 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// A byte that says whether the message is compressed, and four for its length.
const PREFIX_BYTES: usize = 5;

/// A kind of call whose messages may be as large as `--max-message`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Unary,
    Generate,
    Stream,
}

impl Method {
    pub fn of(path: &str) -> Option<Self> {
        match path.strip_prefix("/inference.GRPCInferenceService/") {
            Some("ModelStreamInfer") => Some(Self::Stream),
            Some(_) => Some(Self::Unary),
            None => path.starts_with("/stepserve.v1.GenerationService/").then_some(Self::Generate),
        }
    }
}

pub struct Transit {
    /// Apart from the queue, whose refusal fails one request of a stream and names it by its id.
    arriving: Arc<Intake>,
    queue: Arc<Intake>,
    stall_timeout: Duration,
}

/// Gives its bytes back when dropped.
type Room = Arc<dyn Send + Sync>;

impl Transit {
    pub fn new(queue: &Arc<Intake>, max_message_bytes: usize, stall_timeout: Duration) -> Arc<Self> {
        let arriving = Intake::new(queue.limit_bytes().max(max_message_bytes));
        Arc::new(Self { arriving, queue: queue.clone(), stall_timeout })
    }

    /// Has each large message of a call find room before it is read.
    pub(super) fn receive(self: &Arc<Self>, body: Body, method: Method, ticket: &Arc<Ticket>) -> Body {
        let (transit, ticket) = (self.clone(), ticket.clone());
        let framing = Framing::default();
        Body::new(Arriving { body, method, transit, ticket, framing, room: None, waiting: None })
    }

    /// Keeps a large unary answer counted against the queue until its last byte has been written.
    pub(super) fn send(self: &Arc<Self>, body: Body, method: Method, ticket: Arc<Ticket>) -> Body {
        if method != Method::Unary {
            return body;
        }
        let transit = self.clone();
        let count = move |bytes: Bytes| match bytes.len() {
            0..=SMALL_BYTES => bytes,
            size => {
                Bytes::from_owner(Leaving { bytes, _room: transit.lend(transit.queue.count(size), &ticket) })
            }
        };
        Body::new(body.map_frame(move |frame| frame.map_data(&count)))
    }

    fn lend(&self, permit: Permit, ticket: &Arc<Ticket>) -> Room {
        let (ticket, size) = (ticket.clone(), permit.bytes());
        let Some(stalled) = Instant::now().checked_add(self.stall_timeout) else { return Arc::new(permit) };
        permit.revocable(stalled, move || {
            tracing::warn!(size = show_size(size), "closed a connection that had stalled in a message");
            ticket.close();
        })
    }
}

struct Leaving {
    bytes: Bytes,
    _room: Room,
}

impl AsRef<[u8]> for Leaving {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct Arriving {
    body: Body,
    method: Method,
    transit: Arc<Transit>,
    ticket: Arc<Ticket>,
    framing: Framing,
    room: Option<Room>,
    waiting: Option<(OwnedSemaphorePermit, Interval)>,
}

impl Arriving {
    /// A stream waits, since a refusal would end all its other requests too.
    fn poll_room(&mut self, context: &mut Context<'_>) -> Poll<Result<Room, Error>> {
        loop {
            if let Some((_, retry)) = &mut self.waiting {
                ready!(retry.poll_tick(context));
            }
            if let Some(permit) = self.transit.arriving.take(self.framing.size) {
                self.waiting = None;
                return Poll::Ready(Ok(self.transit.lend(permit, &self.ticket)));
            }
            if self.waiting.is_none() {
                let place = self.ticket.waiting_streams.clone().try_acquire_owned().ok();
                let place = place.filter(|_| self.method == Method::Stream).ok_or_else(|| self.refusal())?;
                let mut retry = interval(RETRY_INTERVAL);
                retry.set_missed_tick_behavior(MissedTickBehavior::Delay);
                self.waiting = Some((place, retry));
            }
        }
    }

    fn refusal(&self) -> Error {
        let arriving = &self.transit.arriving;
        let message = format!(
            "no room to receive a message of {}: others on their way in hold {} of {} (--max-queue, or \
             --max-message if that is more)",
            show_size(self.framing.size),
            show_size(arriving.held_bytes()),
            show_size(arriving.limit_bytes())
        );
        Error::interrupted(self.framing.has_ended_one, message)
    }
}

impl http_body::Body for Arriving {
    type Data = Bytes;
    type Error = Status;

    /// tonic asks for more only once it has handed on every whole message, and checked the next one's length.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        // Otherwise tonic would hold the message, uncounted and decompressed, until the client half-closed.
        if self.framing.has_ended_one && self.method != Method::Stream {
            return Poll::Ready(None);
        }
        if self.room.is_none() && self.framing.prefix_seen == PREFIX_BYTES && self.framing.size > SMALL_BYTES
        {
            self.room = Some(ready!(self.poll_room(context))?);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)?);
        if frame.as_ref().and_then(Frame::data_ref).is_some_and(|bytes| self.framing.pass(bytes)) {
            self.room = None;
        }
        Poll::Ready(frame.map(Ok))
    }
}

/// Where a call's bytes stand among its messages.
#[derive(Default, Debug, PartialEq, Eq)]
struct Framing {
    prefix_seen: usize,
    /// Of the current message, once its prefix is whole.
    size: usize,
    received: usize,
    has_ended_one: bool,
}

impl Framing {
    /// Takes the next bytes, and says whether they end a message.
    fn pass(&mut self, mut bytes: &[u8]) -> bool {
        let mut ends_one = false;
        while let [first, rest @ ..] = bytes {
            if self.prefix_seen < PREFIX_BYTES {
                self.size = if self.prefix_seen == 0 { 0 } else { self.size << 8 | usize::from(*first) };
                self.prefix_seen += 1;
                bytes = rest;
            } else {
                let taken = bytes.len().min(self.size - self.received);
                self.received += taken;
                bytes = &bytes[taken..];
            }
            if self.prefix_seen == PREFIX_BYTES && self.received == self.size {
                *self = Self { has_ended_one: true, ..Self::default() };
                ends_one = true;
            }
        }
        ends_one
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_told_apart_however_the_bytes_arrive() {
        let message = |size: u32| [&[1][..], &size.to_be_bytes(), &vec![7; size as usize]].concat();
        let bytes = [message(0), message(300), message(1), message(70_000)[..15].to_vec()].concat();
        for (piece, pieces_that_end_one) in [(1, 3), (4, 3), (200, 2), (1000, 1)] {
            let mut framing = Framing::default();
            assert_eq!(bytes.chunks(piece).filter(|piece| framing.pass(piece)).count(), pieces_that_end_one);
            assert_eq!(framing, Framing { prefix_seen: 5, size: 70_000, received: 10, has_ended_one: true });
        }
    }
}
