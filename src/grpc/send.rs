//! Writes a call's answers as its body. A large tensor goes to the socket from where the worker put it.
//!
//! tonic's writer copies each message into a buffer, which it keeps for as long as the call lasts.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::http::{HeaderMap, HeaderValue, Response, header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;
use tonic::body::Body;

use super::PREFIX_BYTES;
use crate::api::Delivery;
use crate::net::{ConnectionSlot, MessageBudget, SMALL_BYTES};
use crate::wire::AnyResponse;
use crate::wire::proto::inference::{ModelInferResponse, ModelStreamInferResponse};

/// Small messages that are ready together leave together, up to this size.
const BATCH_BYTES: usize = 32 << 10;
/// HTTP/2 asks for the next message as soon as it has taken a frame. With the end of a large tensor in a frame
/// of its own, it asks only when most of the tensor has been sent.
const TAIL_BYTES: usize = 1024;
/// The numbers of the fields `raw_output_contents` and `infer_response`. Each is its message's last.
const RAW_OUTPUTS: u32 = 6;
const INFER_RESPONSE: u32 = 2;

/// A message that a call may answer with.
pub trait Outgoing: Sized {
    fn write(self, writer: &mut Writer) -> Result<(), Status>;
}

impl Outgoing for AnyResponse {
    fn write(self, writer: &mut Writer) -> Result<(), Status> {
        match self {
            Self::Infer(response) => {
                writer.begin(response.encoded_len(), &response.raw_output_contents)?;
                writer.write_response(response);
            }
            Self::Generate(response) => {
                writer.begin(response.encoded_len(), &[])?;
                response.encode_raw(&mut writer.batch);
            }
        }
        Ok(())
    }
}

impl Outgoing for ModelStreamInferResponse {
    fn write(mut self, writer: &mut Writer) -> Result<(), Status> {
        let size = self.encoded_len();
        let response = self.infer_response.take().unwrap_or_default();
        writer.begin(size, &response.raw_output_contents)?;
        self.encode_raw(&mut writer.batch);
        writer.begin_field(INFER_RESPONSE, response.encoded_len());
        writer.write_response(response);
        Ok(())
    }
}

/// Turns messages into frames. They are never compressed: tensors gain little by it.
pub struct Writer {
    budget: Arc<MessageBudget>,
    slot: Arc<ConnectionSlot>,
    delivery: Delivery,
    frames: VecDeque<Bytes>,
    /// What follows `frames`.
    batch: Vec<u8>,
}

impl Writer {
    pub fn new(budget: Arc<MessageBudget>, slot: Arc<ConnectionSlot>) -> Self {
        Self { budget, slot, delivery: Delivery::Unary, frames: VecDeque::new(), batch: Vec::new() }
    }

    pub fn unary(mut self, response: AnyResponse) -> Result<Response<Body>, Status> {
        self.write(response)?;
        Ok(self.stream(stream::empty::<Result<AnyResponse, Status>>()))
    }

    pub fn stream<M: Outgoing>(
        self,
        responses: impl Stream<Item = Result<M, Status>> + Unpin + Send + 'static,
    ) -> Response<Body> {
        let writer = Self { delivery: Delivery::Stream, ..self };
        let body = ResponseBody { writer, responses: Some(responses), status: Some(Status::ok("")) };
        let mut response = Response::new(Body::new(body));
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        response
    }

    fn write(&mut self, message: impl Outgoing) -> Result<(), Status> {
        message.write(self)?;
        if self.batch.len() >= BATCH_BYTES {
            self.flush();
        }
        Ok(())
    }

    fn begin(&mut self, size: usize, tensors: &[Bytes]) -> Result<(), Status> {
        let too_large =
            |_| Status::resource_exhausted(format!("gRPC cannot carry a message of {size} bytes"));
        let length = u32::try_from(size).map_err(too_large)?;
        let uncopied: usize = tensors.iter().map(Bytes::len).filter(|&size| size > SMALL_BYTES).sum();
        self.batch.reserve(PREFIX_BYTES + size - uncopied);
        self.batch.push(0);
        self.batch.extend(length.to_be_bytes());
        Ok(())
    }

    fn begin_field(&mut self, number: u32, size: usize) {
        encode_key(number, WireType::LengthDelimited, &mut self.batch);
        encode_varint(size as u64, &mut self.batch);
    }

    fn write_response(&mut self, mut response: ModelInferResponse) {
        let tensors = std::mem::take(&mut response.raw_output_contents);
        response.encode_raw(&mut self.batch);
        for mut tensor in tensors {
            self.begin_field(RAW_OUTPUTS, tensor.len());
            if tensor.len() > SMALL_BYTES {
                self.flush();
                let most = tensor.split_to(tensor.len() - TAIL_BYTES);
                self.frames.push_back(self.budget.count_until_sent(most, self.delivery, &self.slot));
            }
            self.batch.extend_from_slice(&tensor);
        }
    }

    fn flush(&mut self) {
        let batch = std::mem::take(&mut self.batch).into();
        self.frames.push_back(self.budget.count_until_sent(batch, self.delivery, &self.slot));
    }
}

struct ResponseBody<S> {
    writer: Writer,
    /// Dropped at the first error, so that its requests do not run on while the status waits to be read.
    responses: Option<S>,
    /// `None` once it has been sent.
    status: Option<Status>,
}

impl<M: Outgoing, S: Stream<Item = Result<M, Status>> + Unpin> http_body::Body for ResponseBody<S> {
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
            match next.map(|message| writer.write(message?)) {
                Some(Ok(())) => {}
                Some(Err(failure)) => (*responses, *status) = (None, Some(failure)),
                None => *responses = None,
            }
        }
        if writer.frames.is_empty() && !writer.batch.is_empty() {
            writer.flush();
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
