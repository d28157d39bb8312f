//! `ModelStreamInfer`: many requests on one stream, answered in the order that the protocol promises.
//!
//! The response stream reads the requests itself, with no task between. So a client that stops
//! reading stops being read, and dropping the stream cancels all that it carries.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::stream::{BoxStream, FuturesUnordered, Stream, StreamExt, try_unfold};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::time::{Sleep, sleep_until};
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::call::Call;
use super::proto::inference::ModelStreamInferResponse;
use super::receive::Reader;
use super::tap::Tap;
use super::trace::Trace;
use super::{Options, deadline, encode, status};
use crate::api::{Delivery, Event, SequenceId};
use crate::memory::HostReservation;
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
    /// Each is queued or refused before the next is read. `None` once the client has half-closed.
    calls: Option<BoxStream<'static, Result<Box<Call>, Status>>>,
    most_open_bytes: usize,
    _memory: HostReservation,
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
        headers: &MetadataMap,
        reader: Reader,
        memory: HostReservation,
    ) -> Self {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let most_open_bytes = MAX_OPEN_BYTES.min(registry.intake.limit_bytes() / 4);
        let source = Box::new((reader, registry, Trace::of(headers), Tap::stream(&options.recorder)));
        let calls = try_unfold(source, |mut source| async move {
            let (reader, registry, trace, tap) = &mut *source;
            let Some(received) = reader.next_decoded().await? else { return Ok(None) };
            let call = Call::start(registry, received, Delivery::Stream, trace, tap).await?;
            Ok(Some((call, source)))
        });
        Self {
            fail_fast: header("triton_grpc_error").is_some_and(|value| value.eq_ignore_ascii_case("true")),
            deadline: deadline::of(headers.as_ref()).map(|when| Box::pin(sleep_until(when))),
            calls: Some(calls.boxed()),
            most_open_bytes,
            _memory: memory,
            open: FxHashMap::default(),
            open_bytes: 0,
            last_in_lane: HashMap::new(),
            listening: FuturesUnordered::new(),
            received: 0,
        }
    }

    fn read_requests(&mut self, context: &mut Context<'_>) -> Result<(), Status> {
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
        let sequence = call.sequence.clone().map(|id| Lane::Sequence(call.envelope.model.clone(), id));
        let lanes: SmallVec<_> =
            call.in_stream_order.then_some(Lane::WithoutSteps).into_iter().chain(sequence).collect();
        let mut open = Open {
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
            return if self.calls.is_some() { Poll::Pending } else { Poll::Ready(None) };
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
        self.poll_response(context)
    }
}
