//! Reads a request's body into memory that the host budget has room for, from a client that keeps up.

use std::time::Duration;

use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout};

use super::failure::Failure;
use crate::api::{Delivery, Error, Result, invalid};
use crate::net::{Caller, Compression, MessageBudget, SMALL_BYTES};
use crate::service::Received;

/// A body may fall `--stall-timeout` behind this pace.
const LEAST_BYTES_PER_SECOND: f64 = 16_384.0;
/// How long the rest of a refused body is thrown away before its sender is cut off.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub struct RequestBody {
    /// `None` once there is nothing to wait for.
    body: Option<Incoming>,
    /// The client sends nothing until it is asked to.
    awaits_continue: bool,
    caller: Caller,
}

impl RequestBody {
    pub fn new(head: &Parts, body: Incoming, caller: Caller) -> Self {
        Self {
            body: (!body.is_end_stream()).then_some(body),
            awaits_continue: head.headers.contains_key(header::EXPECT),
            caller,
        }
    }

    pub async fn read(&mut self, head: &Parts, budget: &MessageBudget) -> Result<Received<Bytes>, Failure> {
        let encoding = head.headers.get(header::CONTENT_ENCODING);
        let compression = encoding
            .map_or(Ok(None), |name| Compression::named(name.as_bytes()))
            .map_err(|error| Failure { status: StatusCode::UNSUPPORTED_MEDIA_TYPE, error })?;
        let received = self.read_all(budget).await?;
        Ok(match compression.filter(|_| received.size > 0) {
            Some(compression) => Box::pin(compression.decompress(received, budget, Delivery::Unary)).await?,
            None => received,
        })
    }

    async fn read_all(&mut self, budget: &MessageBudget) -> Result<Received<Bytes>> {
        let announced = self.body.as_ref().and_then(|body| body.size_hint().exact()).unwrap_or(0) as usize;
        let limit = budget.max_message_bytes;
        if announced > limit {
            return Err(budget.too_large(&format!("it has {announced} bytes")));
        }
        let (memory, mut lease, mut data) = (budget.host().empty(), None, Vec::new());
        let (mut piece, mut patience) = (Bytes::new(), budget.stall_timeout);
        loop {
            let needed = announced.max(data.len() + piece.len());
            if needed > limit {
                return Err(budget.too_large(&format!("it has at least {needed} bytes")));
            }
            if needed > data.capacity() {
                // Only a body of unknown length comes here twice.
                let room = needed.max(limit.min(data.capacity() * 2));
                if room > SMALL_BYTES {
                    drop(lease);
                    lease = Some(
                        Box::pin(budget.admit(&memory, room, Delivery::Unary, &self.caller.slot)).await?,
                    );
                } else {
                    memory.grow_to(room)?;
                }
                data.reserve_exact(room - data.len());
            }
            data.extend_from_slice(&piece);
            let Some(next) = self.next_piece(&mut patience, budget.stall_timeout).await? else { break };
            piece = next;
        }
        data.shrink_to_fit();
        memory.resize(data.len());
        Ok(Received { size: data.len(), message: data.into(), memory, lease })
    }

    /// Waiting spends `patience`, and bytes earn it back, up to `most`.
    async fn next_piece(&mut self, patience: &mut Duration, most: Duration) -> Result<Option<Bytes>> {
        let Some(mut body) = self.body.take() else { return Ok(None) };
        self.awaits_continue = false;
        let began = Instant::now();
        let too_slow = |_| {
            Error::Cancelled(format!(
                "the body fell {most:?} (--stall-timeout) behind {LEAST_BYTES_PER_SECOND} bytes a second"
            ))
        };
        let Some(frame) = timeout(*patience, body.frame()).await.map_err(too_slow)? else { return Ok(None) };
        let frame = frame.map_err(|error| invalid!("the body is cut short or malformed: {error}"))?;
        let piece = frame.into_data().unwrap_or_default();
        let earned = Duration::from_secs_f64(piece.len() as f64 / LEAST_BYTES_PER_SECOND);
        *patience = patience.saturating_sub(began.elapsed()).saturating_add(earned).min(most);
        self.body = Some(body);
        Ok(Some(piece))
    }
}

impl Drop for RequestBody {
    /// Many clients read no answer until they have sent everything. Were they cut off, they would report a broken pipe
    /// or a reset stream, and not why they were refused.
    fn drop(&mut self) {
        let Some(mut body) = self.body.take().filter(|_| !self.awaits_continue) else {
            return;
        };
        let caller = self.caller.clone();
        tokio::spawn(timeout(DISCARD_TIMEOUT, async move {
            while let Some(Ok(_)) = body.frame().await {}
            drop(caller);
        }));
    }
}
