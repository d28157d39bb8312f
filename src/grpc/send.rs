//! Writes a call's answers as its body. A large tensor goes to the socket from where the worker put it.
//!
//! tonic's writer copies each message into a buffer, which it keeps for as long as the call lasts.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::http::{HeaderMap, HeaderValue, Response, header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http_body::Frame;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;
use tonic::body::Body;

use super::Transit;
use super::proto::inference::{ModelInferResponse, ModelStreamInferResponse};
use super::seats::Ticket;
use super::transit::{Method, PREFIX_BYTES, SMALL_BYTES};

/// Small messages that are ready together leave together, up to this size.
const BATCH_BYTES: usize = 32 << 10;
/// HTTP/2 asks for the next message as soon as it has taken a frame. With the end of a large tensor in a frame
/// of its own, it asks only when most of the tensor has been sent.
const TAIL_BYTES: usize = 1024;
/// The numbers of the fields `raw_output_contents` and `infer_response`. Each is its message's last.
const RAW_OUTPUTS: u32 = 6;
const INFER_RESPONSE: u32 = 2;

/// Turns messages into frames.
pub struct Writer {
    transit: Arc<Transit>,
    ticket: Arc<Ticket>,
    frames: VecDeque<Bytes>,
    /// What follows `frames`.
    batch: Vec<u8>,
}

impl Writer {
    pub fn new(transit: Arc<Transit>, ticket: Arc<Ticket>) -> Self {
        Self { transit, ticket, frames: VecDeque::new(), batch: Vec::new() }
    }

    pub fn unary(mut self, response: ModelInferResponse) -> Result<Response<Body>, Status> {
        self.begin(response.encoded_len(), &response)?;
        self.write_response(response, Method::Unary);
        Ok(self.into_response(None::<futures_util::stream::Empty<_>>))
    }

    pub fn stream(self, responses: impl Responses) -> Response<Body> {
        self.into_response(Some(responses))
    }

    fn into_response(self, responses: Option<impl Responses>) -> Response<Body> {
        let mut response =
            Response::new(Body::new(Answers { writer: self, responses, status: Some(Status::ok("")) }));
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        response
    }

    fn write_streamed(&mut self, mut message: ModelStreamInferResponse) -> Result<(), Status> {
        let size = message.encoded_len();
        let response = message.infer_response.take().unwrap_or_default();
        self.begin(size, &response)?;
        message.encode_raw(&mut self.batch);
        self.begin_field(INFER_RESPONSE, response.encoded_len());
        self.write_response(response, Method::Stream);
        Ok(())
    }

    fn begin(&mut self, size: usize, response: &ModelInferResponse) -> Result<(), Status> {
        let too_large =
            |_| Status::resource_exhausted(format!("gRPC cannot carry a message of {size} bytes"));
        let length = u32::try_from(size).map_err(too_large)?;
        let sizes = response.raw_output_contents.iter().map(Bytes::len);
        self.batch.reserve(PREFIX_BYTES + size - sizes.filter(|&size| size > SMALL_BYTES).sum::<usize>());
        self.batch.push(0);
        self.batch.extend(length.to_be_bytes());
        Ok(())
    }

    fn begin_field(&mut self, number: u32, size: usize) {
        encode_key(number, WireType::LengthDelimited, &mut self.batch);
        encode_varint(size as u64, &mut self.batch);
    }

    fn write_response(&mut self, mut response: ModelInferResponse, method: Method) {
        let tensors = std::mem::take(&mut response.raw_output_contents);
        response.encode_raw(&mut self.batch);
        for mut tensor in tensors {
            self.begin_field(RAW_OUTPUTS, tensor.len());
            if tensor.len() > SMALL_BYTES {
                self.flush(method);
                let most = tensor.split_to(tensor.len() - TAIL_BYTES);
                self.frames.push_back(self.transit.count_until_sent(most, method, &self.ticket));
            }
            self.batch.extend_from_slice(&tensor);
        }
        if self.batch.len() >= BATCH_BYTES {
            self.flush(method);
        }
    }

    fn flush(&mut self, method: Method) {
        let batch = std::mem::take(&mut self.batch).into();
        self.frames.push_back(self.transit.count_until_sent(batch, method, &self.ticket));
    }
}

pub trait Responses:
    Stream<Item = Result<ModelStreamInferResponse, Status>> + Unpin + Send + 'static
{
}

impl<S: Stream<Item = Result<ModelStreamInferResponse, Status>> + Unpin + Send + 'static> Responses for S {}

struct Answers<S> {
    writer: Writer,
    /// Dropped at the first error, so that its requests do not run on while the status waits to be read.
    responses: Option<S>,
    /// `None` once it has been sent.
    status: Option<Status>,
}

impl<S: Responses> http_body::Body for Answers<S> {
    type Data = Bytes;
    type Error = Status;

    fn is_end_stream(&self) -> bool {
        self.status.is_none()
    }

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { writer, responses, status } = self.get_mut();
        // The tail of a large tensor goes alone, before any further message is taken.
        let has_tail = !writer.batch.is_empty();
        while writer.frames.is_empty()
            && !has_tail
            && let Some(source) = responses
            && let Poll::Ready(next) = source.poll_next_unpin(context)
        {
            match next.map(|message| writer.write_streamed(message?)) {
                Some(Ok(())) => {}
                Some(Err(failure)) => (*responses, *status) = (None, Some(failure)),
                None => *responses = None,
            }
        }
        if writer.frames.is_empty() && !writer.batch.is_empty() {
            writer.flush(Method::Stream);
        }
        match writer.frames.pop_front() {
            Some(frame) => Poll::Ready(Some(Ok(Frame::data(frame)))),
            None if responses.is_some() => Poll::Pending,
            None => Poll::Ready(status.take().map(|status| {
                let mut trailers = HeaderMap::new();
                status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
            })),
        }
    }
}
