//! The channel that carries one request's answer out of the worker.
//!
//! Sending never blocks. The bound is kept by the sender, which asks for room before each step and
//! is paused when there is none. The other direction carries two facts: the client has gone, and
//! the client has caught up.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::command::ExecutorAddress;
use super::queue_budget::Discardable;
use super::{Permit, QueueBudget};
use crate::api::{Error, Message, Result};
use crate::schedule::RequestKey;
use crate::telemetry::WaitingGuard;

/// A request pauses with this much unread, and goes on when half of it has been taken.
pub const WINDOW_BYTES: usize = 256 << 10;
/// A message's own bookkeeping.
pub const MESSAGE_OVERHEAD_BYTES: usize = 512;

/// What the channel carries, when it is not an error.
pub trait ReplyItem: Send + 'static {
    fn is_last(&self) -> bool;
    fn bytes(&self) -> usize;
}

impl ReplyItem for Message {
    fn is_last(&self) -> bool {
        self.last
    }

    fn bytes(&self) -> usize {
        self.outputs.iter().map(|(name, tensor)| name.len() + tensor.data().len()).sum()
    }
}

struct Channel<P> {
    /// Outside the lock, because it is read before every step.
    closed: AtomicBool,
    state: Mutex<ChannelState<P>>,
    address: ExecutorAddress,
    /// Held until the request has ended and its reader has gone.
    permit: Permit,
}

impl<P: ReplyItem> Discardable for Channel<P> {
    fn discard(self: Arc<Self>) {
        let mut state = self.state.lock();
        if let Some(give_up) = state.hold.reprieve(Instant::now(), state.stall_timeout) {
            drop(state);
            return self.permit.expire(give_up, Arc::<Self>::downgrade(&self));
        }
        if let Some(last) = state.events.pop_back() {
            let unread = || {
                Error::Aborted(
                    "the answer went unread past the stall timeout, and others needed its room".into(),
                )
            };
            let failure = Err(last.err().unwrap_or_else(unread));
            state.unread_bytes = charged_bytes(&failure);
            state.events = [failure].into();
        }
        self.permit.release();
    }
}

/// A request, for failing it without its `ReplySender`.
pub(super) trait AcceptedRequest: Send + Sync {
    fn fail(&self);
}

impl<P: ReplyItem> AcceptedRequest for Channel<P> {
    fn fail(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.ended, true) {
            let failure = Err(worker_stopped());
            state.unread_bytes += charged_bytes(&failure);
            state.events.push_back(failure);
            state.waiting = None;
            state.reader.take().into_iter().for_each(Waker::wake);
        }
    }
}

fn worker_stopped() -> Error {
    Error::Internal("the worker has stopped; see the server's log".into())
}

/// When a stream's client was last known to be reading. `None` while it is waiting for the server.
pub type LastRead = Arc<Mutex<Option<Instant>>>;

/// Whether a stream has kept an answer from its client, behind those of earlier requests.
enum Hold {
    Never,
    Now(LastRead),
    Until(Instant),
}

impl Hold {
    /// Time in a hold is not the client's fault, as long as it reads what it is sent.
    fn reprieve(&self, now: Instant, stall_timeout: Duration) -> Option<Instant> {
        let since = match self {
            Self::Never => return None,
            Self::Now(last_read) => last_read.lock().unwrap_or(now),
            Self::Until(released) => *released,
        };
        Some(since + stall_timeout).filter(|&give_up| give_up > now)
    }
}

struct ChannelState<P> {
    events: VecDeque<Result<P>>,
    unread_bytes: usize,
    reader: Option<Waker>,
    key: Option<RequestKey>,
    /// Present until the request begins, is withdrawn or ends.
    waiting: Option<WaitingGuard>,
    withdrawn: bool,
    paused: bool,
    ended: bool,
    hold: Hold,
    /// Set with the last event.
    stall_timeout: Duration,
}

pub(super) fn channel<P: ReplyItem>(
    address: ExecutorAddress,
    permit: Permit,
    waiting: WaitingGuard,
) -> (ReplySender<P>, ReplyReceiver<P>) {
    let state = Mutex::new(ChannelState {
        events: VecDeque::new(),
        unread_bytes: 0,
        reader: None,
        key: None,
        waiting: Some(waiting),
        withdrawn: false,
        paused: false,
        ended: false,
        hold: Hold::Never,
        stall_timeout: Duration::ZERO,
    });
    let channel = Arc::new(Channel { closed: AtomicBool::new(false), state, address, permit });
    (
        ReplySender { channel: channel.clone(), begun: false, ended: false, full: false },
        ReplyReceiver(channel),
    )
}

fn charged_bytes(event: &Result<impl ReplyItem>) -> usize {
    MESSAGE_OVERHEAD_BYTES + event.as_ref().map_or(0, ReplyItem::bytes)
}

/// The worker's end. Dropping it early fails the request, so none is ever left unanswered.
pub struct ReplySender<P: ReplyItem = Message> {
    channel: Arc<Channel<P>>,
    begun: bool,
    ended: bool,
    /// The window was full after the last send.
    full: bool,
}

impl<P: ReplyItem> ReplySender<P> {
    /// Says under which key to notify the executor. Check [`ReplySender::is_closed`] afterwards.
    pub fn bind(&self, key: RequestKey) {
        self.channel.state.lock().key = Some(key);
    }

    pub fn is_closed(&self) -> bool {
        self.channel.closed.load(Ordering::Relaxed)
    }

    /// Why the request is no longer wanted.
    pub fn cancellation_error(&self) -> Error {
        if self.channel.state.lock().withdrawn {
            Error::timed_out()
        } else {
            Error::Cancelled("the client has gone".into())
        }
    }

    /// Whether the request is still wanted. After the first true answer, it cannot be withdrawn as timed out.
    pub fn may_step(&mut self) -> bool {
        if !self.begun {
            self.begun = self.channel.state.lock().waiting.take().is_some();
        }
        self.begun && !self.is_closed()
    }

    /// False means pause: the executor gets a notice when the reader has caught up.
    pub fn has_room(&mut self) -> bool {
        if self.full {
            self.full = self.channel.state.lock().paused;
        }
        !self.full
    }

    /// Charges `--max-queue` and the host budget for an answer whose size was not known on admission. If they are
    /// full, the error is `Unavailable`, or `Aborted` once the request has `committed` a step.
    pub fn reserve(&self, bytes: usize, committed: bool) -> Result<()> {
        self.channel.permit.cover_answer(bytes).map_err(|error| match error {
            Error::Unavailable(full) => Error::interrupted(committed, full),
            other => other,
        })
    }

    /// A later time at which its reader would count as stalled, if the answer has been held back from that reader.
    pub fn reprieve(&self, now: Instant, stall_timeout: Duration) -> Option<Instant> {
        self.channel.state.lock().hold.reprieve(now, stall_timeout)
    }

    /// Sends the last event. What is still unread after `stall_timeout` stays only until its room is needed.
    pub fn finish(mut self, event: Result<P>, now: Instant, stall_timeout: Duration) {
        self.channel.state.lock().stall_timeout = stall_timeout;
        // The inputs are gone, and a large request's are worth giving back before its answer has been read.
        let (permit, bytes) = (&self.channel.permit, charged_bytes(&event));
        if bytes > permit.bytes() || permit.bytes() > 2 * WINDOW_BYTES {
            let unread_bytes = self.channel.state.lock().unread_bytes;
            permit.settle(QueueBudget::charge_for(unread_bytes + bytes));
        }
        self.send(event);
        self.channel.permit.expire(now + stall_timeout, Arc::<Channel<P>>::downgrade(&self.channel));
    }

    pub fn send(&mut self, event: Result<P>) {
        debug_assert!(!self.ended, "a request ends once");
        self.ended = !event.as_ref().is_ok_and(|item| !item.is_last());
        let mut state = self.channel.state.lock();
        state.unread_bytes += charged_bytes(&event);
        state.events.push_back(event);
        state.waiting = None;
        state.ended = self.ended;
        state.paused |= !self.ended && state.unread_bytes >= WINDOW_BYTES;
        self.full = state.paused;
        let reader = state.reader.take();
        drop(state);
        if let Some(reader) = reader {
            reader.wake();
        }
    }
}

impl<P: ReplyItem> Drop for ReplySender<P> {
    fn drop(&mut self) {
        if !self.ended {
            self.send(Err(worker_stopped()));
        }
    }
}

/// The client's end. Dropping it cancels the request.
pub struct ReplyReceiver<P = Message>(Arc<Channel<P>>);

impl<P: ReplyItem> ReplyReceiver<P> {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<P>> {
        let mut state = self.0.state.lock();
        let Some(event) = state.events.pop_front() else {
            state.reader = Some(context.waker().clone());
            return Poll::Pending;
        };
        state.unread_bytes -= charged_bytes(&event);
        if state.paused && state.unread_bytes <= WINDOW_BYTES / 2 {
            state.paused = false;
            self.0.address.notify(state.key);
        }
        Poll::Ready(event)
    }

    pub(super) fn request(&self) -> Weak<dyn AcceptedRequest> {
        Arc::<Channel<P>>::downgrade(&self.0)
    }

    /// Says that its stream will not read it until [`Self::release`].
    pub fn hold(&self, last_read: LastRead) {
        self.0.state.lock().hold = Hold::Now(last_read);
    }

    pub fn release(&self) {
        self.0.state.lock().hold = Hold::Until(Instant::now());
    }

    /// Takes the request back if it has not begun. This lets a timeout fire while the worker is busy.
    pub fn withdraw(&mut self) -> bool {
        let mut state = self.0.state.lock();
        state.withdrawn |= state.waiting.take().is_some();
        state.withdrawn
    }

    /// What the request counts for against `--max-queue`.
    pub fn held_bytes(&self) -> usize {
        self.0.permit.bytes()
    }
}

impl<P> Drop for ReplyReceiver<P> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        // Under the lock, so that either `bind` comes first and the notice has a key, or it sees this.
        self.0.closed.store(true, Ordering::Relaxed);
        state.waiting = None;
        if state.ended {
            // The worker may not have dropped its end yet, and this client's next request needs the room.
            self.0.permit.release();
        } else {
            self.0.address.notify(state.key);
        }
    }
}
