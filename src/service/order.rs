//! Many requests on one stream, answered in the order that the protocol promises.
//!
//! The response stream reads the requests itself, with no task between. So a client that stops
//! reading stops being read, and dropping the stream cancels all that it carries.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::stream::{BoxStream, FuturesUnordered, Stream, StreamExt, try_unfold};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::time::timeout;

use super::Service;
use super::call::{Call, Origin, Received, Response, is_end};
use crate::api::{Error, Result, SequenceId};
use crate::wire::proto::inference::ModelStreamInferResponse;
use crate::wire::{AnyResponse, encode};
use crate::worker::reply::LastRead;

/// Past either bound, or a quarter of `--max-queue`, further requests wait in the transport.
const MAX_OPEN_REQUESTS: usize = 4096;
const MAX_OPEN_BYTES: usize = 256 << 20;
/// Short, since a client may wait for the response's headers before it sends anything.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_millis(100);

/// Requests that must be answered in the order sent. One request may be in both kinds.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Lane {
    WithoutSteps,
    Sequence(String, SequenceId),
}

struct OpenCall {
    /// Here while it waits for earlier requests. Afterwards it is among those being answered.
    held: Option<Box<Call>>,
    waits_for: usize,
    followers: SmallVec<[u64; 2]>,
    lanes: SmallVec<[Lane; 2]>,
    bytes: usize,
}

/// Resolves to a call's next response, and gives the call back.
struct NextResponse(u64, Option<Box<Call>>);

impl Future for NextResponse {
    type Output = (u64, Box<Call>, Result<Response>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let response = ready!(self.1.as_mut().expect("not polled once ready").poll_response(context));
        Poll::Ready((self.0, self.1.take().expect("it was just polled"), response))
    }
}

/// `E` is the transport's error, which ends the stream.
pub struct OrderedCalls<E> {
    /// Each is queued or refused before the next is read. `None` once the client has sent its last.
    calls: Option<BoxStream<'static, Result<Box<Call>, E>>>,
    most_open_bytes: usize,
    /// The first request that fails ends the stream with its error.
    fail_fast: bool,
    open: FxHashMap<u64, OpenCall>,
    open_bytes: usize,
    last_in_lane: HashMap<Lane, u64>,
    answering: FuturesUnordered<NextResponse>,
    received: u64,
    last_read: LastRead,
}

impl<E: From<Error> + Send + 'static> OrderedCalls<E> {
    /// `requests` must all be `ModelInferRequest`s.
    pub fn new(
        service: Arc<Service>,
        requests: BoxStream<'static, Result<Received, E>>,
        origin: Origin,
        fail_fast: bool,
    ) -> Self {
        let most_open_bytes = MAX_OPEN_BYTES.min(service.registry.queue_budget.limit_bytes() / 4);
        let stream = service.number_stream();
        let source = Box::new((requests, service, Origin { stream, ..origin }));
        let calls = try_unfold(source, |mut source| async move {
            let (requests, service, origin) = &mut *source;
            let Some(received) = requests.next().await.transpose()? else { return Ok(None) };
            // Boxed, so that an idle stream does not keep the room for it.
            let call = Box::pin(Call::start(service, received, origin)).await?;
            Ok(Some((call, source)))
        });
        Self {
            calls: Some(calls.boxed()),
            most_open_bytes,
            fail_fast,
            open: FxHashMap::default(),
            open_bytes: 0,
            last_in_lane: HashMap::new(),
            answering: FuturesUnordered::new(),
            received: 0,
            last_read: LastRead::default(),
        }
    }

    /// Gives the error that ends the stream at once, if its first request is refused. A client's retry policy applies
    /// only to a call that has had no response headers.
    pub async fn first_queued(&mut self) -> Result<(), E> {
        let Some(calls) = self.calls.as_mut().filter(|_| self.fail_fast) else { return Ok(()) };
        match timeout(FIRST_REQUEST_TIMEOUT, calls.next()).await.map(Option::transpose) {
            Ok(Ok(Some(mut call))) => {
                call.queued().now_or_never().transpose()?;
                self.accept(call);
            }
            Ok(Ok(None)) => self.calls = None,
            Ok(Err(error)) => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    fn read_requests(&mut self, context: &mut Context<'_>) -> Result<(), E> {
        while self.open.len() < MAX_OPEN_REQUESTS
            && self.open_bytes <= self.most_open_bytes
            && let Some(calls) = &mut self.calls
            && let Poll::Ready(next) = calls.poll_next_unpin(context)
        {
            match next.transpose()? {
                Some(call) => self.accept(call),
                None => self.calls = None,
            }
        }
        Ok(())
    }

    fn accept(&mut self, call: Box<Call>) {
        self.received += 1;
        let number = self.received;
        let sequence = call.sequence().cloned().map(|id| Lane::Sequence(call.envelope.model.clone(), id));
        let lanes: SmallVec<_> =
            call.in_stream_order.then_some(Lane::WithoutSteps).into_iter().chain(sequence).collect();
        let mut open = OpenCall {
            bytes: call.held_bytes(),
            held: Some(call),
            waits_for: 0,
            followers: SmallVec::new(),
            lanes,
        };
        for lane in &open.lanes {
            if let Some(earlier) = self.last_in_lane.insert(lane.clone(), number) {
                self.open.get_mut(&earlier).expect("a lane names an open request").followers.push(number);
                open.waits_for += 1;
            }
        }
        if open.waits_for == 0 {
            self.answering.push(NextResponse(number, open.held.take()));
        }
        open.held
            .as_ref()
            .and_then(|call| call.answers())
            .inspect(|answers| answers.hold(self.last_read.clone()));
        self.open_bytes += open.bytes;
        self.open.insert(number, open);
    }

    fn close(&mut self, number: u64) {
        let closed = self.open.remove(&number).expect("a request closes once");
        self.open_bytes -= closed.bytes;
        for lane in &closed.lanes {
            if self.last_in_lane.get(lane) == Some(&number) {
                self.last_in_lane.remove(lane);
            }
        }
        for follower in closed.followers {
            let open = self.open.get_mut(&follower).expect("a follower is still waiting");
            open.waits_for -= 1;
            if open.waits_for == 0 {
                open.held.as_ref().and_then(|call| call.answers()).inspect(|answers| answers.release());
                self.answering.push(NextResponse(follower, open.held.take()));
            }
        }
    }
}

impl<E: From<Error> + Send + 'static> Stream for OrderedCalls<E> {
    type Item = Result<ModelStreamInferResponse, E>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.read_requests(context)?;
        let holds_any = self.open.len() > self.answering.len();
        let next = self.answering.poll_next_unpin(context);
        if holds_any {
            *self.last_read.lock() = next.is_ready().then(Instant::now);
        }
        let Some((number, call, response)) = ready!(next) else {
            return if self.calls.is_some() { Poll::Pending } else { Poll::Ready(None) };
        };
        let last = is_end(&response);
        let response = match response.map(|response| response.message) {
            Ok(AnyResponse::Infer(response)) => Ok(encode::streamed(response, last)),
            Ok(AnyResponse::Generate(_)) => unreachable!("a response has the form of its request"),
            Err(error) if self.fail_fast => Err(error.into()),
            Err(error) => Ok(encode::streamed_error(&call.envelope, &error)),
        };
        if last {
            self.close(number);
        } else {
            self.answering.push(NextResponse(number, Some(call)));
        }
        Poll::Ready(Some(response))
    }
}
