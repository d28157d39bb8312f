//! `ModelStreamInfer`: many requests on one stream, answered in the order that the protocol promises.
//!
//! The response stream reads the requests itself, with no task between. So a client that stops
//! reading stops being read, and dropping the stream cancels all that it carries.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::stream::{FuturesUnordered, Stream, StreamExt};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::time::{Sleep, sleep_until};
use tonic::{Request, Status, Streaming};

use super::call::Call;
use super::proto::inference::{ModelInferRequest, ModelStreamInferResponse};
use super::tap::Tap;
use super::trace::Trace;
use super::{Options, deadline, encode, status};
use crate::api::{Delivery, Event, SequenceId};
use crate::registry::Registry;

/// Past either bound, or a quarter of `--max-queue`, further requests wait in the transport.
const MAX_OPEN_REQUESTS: usize = 4096;
const MAX_OPEN_BYTES: usize = 256 << 20;

/// Requests that must be answered in the order sent. One request may be in both kinds.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Lane {
    WithoutSteps,
    Sequence(String, SequenceId),
}

struct Open {
    /// Here while it waits for earlier requests. Afterwards it is among those being listened to.
    held: Option<Box<Call>>,
    waits_for: usize,
    followers: SmallVec<[u64; 2]>,
    lanes: SmallVec<[Lane; 2]>,
    bytes: usize,
}

/// Resolves to a call's next event, and gives the call back.
struct Listen(u64, Option<Box<Call>>);

impl Future for Listen {
    type Output = (u64, Box<Call>, Event);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let event = ready!(self.1.as_mut().expect("not polled once ready").poll_event(context));
        Poll::Ready((self.0, self.1.take().expect("it was just polled"), event))
    }
}

pub struct Responses {
    registry: Arc<Registry>,
    max_message_bytes: usize,
    trace: Trace,
    tap: Tap,
    /// `None` once the client has half-closed.
    requests: Option<Streaming<ModelInferRequest>>,
    /// The header `triton_grpc_error`: the first failure ends the stream with its status.
    fail_fast: bool,
    deadline: Option<Pin<Box<Sleep>>>,
    open: FxHashMap<u64, Open>,
    open_bytes: usize,
    last_in_lane: HashMap<Lane, u64>,
    listening: FuturesUnordered<Listen>,
    received: u64,
}

impl Responses {
    pub fn new(
        registry: Arc<Registry>,
        options: &Options,
        request: Request<Streaming<ModelInferRequest>>,
    ) -> Self {
        let header = |name| request.metadata().get(name).and_then(|value| value.to_str().ok());
        Self {
            fail_fast: header("triton_grpc_error").is_some_and(|value| value.eq_ignore_ascii_case("true")),
            deadline: deadline::of(request.metadata().as_ref()).map(|when| Box::pin(sleep_until(when))),
            trace: Trace::of(request.metadata()),
            requests: Some(request.into_inner()),
            open: FxHashMap::default(),
            open_bytes: 0,
            last_in_lane: HashMap::new(),
            listening: FuturesUnordered::new(),
            received: 0,
            registry,
            max_message_bytes: options.max_message_bytes,
            tap: Tap::stream(&options.recorder),
        }
    }

    fn read_requests(&mut self, context: &mut Context<'_>) -> Result<(), Status> {
        let most_bytes = MAX_OPEN_BYTES.min(self.registry.intake.limit_bytes() / 4);
        while self.open.len() < MAX_OPEN_REQUESTS
            && self.open_bytes <= most_bytes
            && let Some(requests) = &mut self.requests
            && let Poll::Ready(next) = requests.poll_next_unpin(context)
        {
            match next
                .transpose()
                .map_err(|failure| status::reword(&failure, self.max_message_bytes).unwrap_or(failure))?
            {
                Some(message) => self.accept(Call::start(
                    &self.registry,
                    message,
                    Delivery::Stream,
                    &self.trace,
                    &self.tap,
                )),
                None => self.requests = None,
            }
        }
        Ok(())
    }

    fn accept(&mut self, call: Call) {
        self.received += 1;
        let number = self.received;
        let sequence = call.sequence.clone().map(|id| Lane::Sequence(call.envelope.model.clone(), id));
        let lanes: SmallVec<_> =
            call.in_stream_order.then_some(Lane::WithoutSteps).into_iter().chain(sequence).collect();
        let mut open = Open {
            bytes: call.held_bytes(),
            held: Some(Box::new(call)),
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
            self.listening.push(Listen(number, open.held.take()));
        }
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
                self.listening.push(Listen(follower, open.held.take()));
            }
        }
    }

    fn poll_response(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<ModelStreamInferResponse, Status>>> {
        if self.deadline.take_if(|deadline| deadline.as_mut().poll(context).is_ready()).is_some() {
            return Poll::Ready(Some(Err(status::deadline_exceeded())));
        }
        self.read_requests(context)?;
        let Some((number, mut call, event)) = ready!(self.listening.poll_next_unpin(context)) else {
            return if self.requests.is_some() { Poll::Pending } else { Poll::Ready(None) };
        };
        let last = !event.as_ref().is_ok_and(|message| !message.last);
        let response = match call.respond(event) {
            Ok(response) => Ok(encode::streamed(response, last)),
            Err(error) if self.fail_fast => Err(error.into()),
            Err(error) => Ok(encode::streamed_error(&call.envelope, &error)),
        };
        if last {
            self.close(number);
        } else {
            self.listening.push(Listen(number, Some(call)));
        }
        Poll::Ready(Some(response))
    }
}

impl Stream for Responses {
    type Item = Result<ModelStreamInferResponse, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.poll_response(context));
        if matches!(next, Some(Err(_))) {
            // The status may wait behind unread messages, and the requests should not run on meanwhile.
            self.requests = None;
            self.open.clear();
            self.listening.clear();
        }
        Poll::Ready(next)
    }
}
