//! Which version of HTTP a connection speaks, and how long an HTTP/1 request's head may take.
//!
//! hyper's own limit on a head also counts the idle time before it, and a sequence may need its connection kept.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Sleep, sleep};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// However short the timeout, a new connection has this long to show its protocol.
const LEAST_FIRST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Protocol {
    /// So many bytes have come, and they begin HTTP/2's preface.
    Unknown(usize),
    Http1,
    Http2,
}

impl Protocol {
    /// Takes the client's next bytes.
    pub fn after(self, bytes: &[u8]) -> Self {
        let Self::Unknown(seen) = self else { return self };
        match &HTTP2_PREFACE[seen..] {
            rest if bytes.starts_with(rest) => Self::Http2,
            rest if rest.starts_with(bytes) => Self::Unknown(seen + bytes.len()),
            _ => Self::Http1,
        }
    }
}

/// It runs while a connection's protocol is unknown, and from the first byte of each HTTP/1 request to its head's last.
pub struct HeadTimer {
    timeout: Duration,
    state: Mutex<State>,
}

struct State {
    open_requests: usize,
    deadline: Option<Pin<Box<Sleep>>>,
}

/// While it lives, the bytes that arrive are its body's.
pub struct OpenRequest(Arc<HeadTimer>);

impl HeadTimer {
    pub fn start(timeout: Duration) -> Arc<Self> {
        let deadline = Some(Box::pin(sleep(timeout.max(LEAST_FIRST_TIMEOUT))));
        Arc::new(Self { timeout, state: Mutex::new(State { open_requests: 0, deadline }) })
    }

    pub fn note_bytes(&self) {
        let mut state = self.state.lock();
        if state.open_requests == 0 {
            state.deadline.get_or_insert_with(|| Box::pin(sleep(self.timeout)));
        }
    }

    pub fn stop(&self) {
        self.state.lock().deadline = None;
    }

    pub fn open_request(self: &Arc<Self>) -> OpenRequest {
        let mut state = self.state.lock();
        *state = State { open_requests: state.open_requests + 1, deadline: None };
        OpenRequest(self.clone())
    }

    /// If not, the task is woken when it does.
    pub fn has_expired(&self, context: &mut Context<'_>) -> bool {
        self.state.lock().deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(context).is_ready())
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.state.lock().open_requests -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_protocol_is_known_however_the_bytes_arrive() {
        let http2 = [HTTP2_PREFACE, b"\0\0\0\x04"].concat();
        for piece in [1, 2, 7, 100] {
            let of = |bytes: &[u8]| bytes.chunks(piece).fold(Protocol::Unknown(0), Protocol::after);
            assert_eq!(of(&http2), Protocol::Http2);
            assert_eq!(of(b"POST /v2 HTTP/1.1\r\n"), Protocol::Http1);
            assert_eq!(of(b"PRI "), Protocol::Unknown(4));
        }
    }
}
