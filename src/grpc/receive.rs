//! Reads a call's messages from its body, each into a buffer of its own that the host budget has room for.
//!
//! tonic's reader keeps its largest buffer for as long as the call lasts, and decompresses without asking.

use std::sync::Arc;

use axum::http::HeaderMap;
use bytes::{Buf, Bytes};
use futures_util::stream::{BoxStream, StreamExt, unfold};
use http_body_util::BodyExt;
use tonic::body::Body;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use super::PREFIX_BYTES;
use crate::api::{Delivery, Error};
use crate::memory::HostReservation;
use crate::net::{Compression, ConnectionSlot, MessageBudget, SMALL_BYTES};
use crate::service::{Received, wait};
use crate::wire::protobuf::{self, RequestType};

fn compression(headers: &HeaderMap) -> Result<Option<Compression>, Status> {
    let Some(name) = headers.get("grpc-encoding") else { return Ok(None) };
    Compression::named(name.as_bytes()).map_err(|error| {
        let mut status = Status::from(error);
        status
            .metadata_mut()
            .insert("grpc-accept-encoding", MetadataValue::from_static(Compression::ACCEPTED));
        status
    })
}

pub struct Reader {
    body: Body,
    /// What is left of the last frame.
    rest: Bytes,
    compression: Option<Compression>,
    /// Whether the call has one request or a stream of them.
    delivery: Delivery,
    budget: Arc<MessageBudget>,
    slot: Arc<ConnectionSlot>,
}

impl Reader {
    pub fn new(
        headers: &HeaderMap,
        body: Body,
        budget: Arc<MessageBudget>,
        slot: Arc<ConnectionSlot>,
    ) -> Result<Self, Status> {
        let compression = compression(headers)?;
        Ok(Self { body, rest: Bytes::new(), compression, delivery: Delivery::Unary, budget, slot })
    }

    /// The request of a call that has one.
    pub async fn request(self, request_type: RequestType) -> Result<Received, Status> {
        Ok(decode(self.only().await?, request_type, Delivery::Unary).await?)
    }

    /// The message of a call that has one, with memory for tonic to copy and decode it.
    ///
    /// The lease ends here. Held through a model's load, it would make the client look stalled.
    pub async fn bytes_for_tonic(self) -> Result<(Bytes, HostReservation), Status> {
        let received = reserve_decoded(self.only().await?, None, 1, Delivery::Unary).await?;
        Ok((received.message, received.memory))
    }

    /// The requests of `ModelStreamInfer`, until the client half-closes.
    pub fn requests(self) -> BoxStream<'static, Result<Received, Status>> {
        let reader = Box::new(Self { delivery: Delivery::Stream, ..self });
        let next = async |(mut reader, has_read_one): (Box<Self>, bool)| {
            let received = match reader.next().await.transpose()? {
                Ok(bytes) => decode(bytes, RequestType::Infer, Delivery::Stream).await.map_err(Status::from),
                Err(status) => Err(status),
            };
            // It ends the whole stream, whose earlier requests may have committed steps.
            let received = received.map_err(|status| match status.code() {
                Code::Unavailable if has_read_one => Status::aborted(status.message()),
                _ => status,
            });
            Some((received, (reader, true)))
        };
        unfold((reader, false), next).boxed()
    }

    /// It does not wait for the client to half-close.
    async fn only(mut self) -> Result<Received<Bytes>, Status> {
        match self.next().await? {
            None => Err(Status::internal("the call has no message")),
            Some(_) if !self.rest.is_empty() => Err(Status::internal("the call has more than one message")),
            Some(received) => Ok(received),
        }
    }

    async fn next(&mut self) -> Result<Option<Received<Bytes>>, Status> {
        if !self.fill().await? {
            return Ok(None);
        }
        let mut prefix = [0; PREFIX_BYTES];
        let mut unfilled = &mut prefix[..];
        while !unfilled.is_empty() {
            let piece = self.piece(unfilled.len()).await?;
            bytes::BufMut::put_slice(&mut unfilled, &piece);
        }
        let [flag, length @ ..] = prefix;
        let compression = match (flag, self.compression) {
            (0, _) => None,
            (1, Some(compression)) => Some(compression),
            (1, None) => {
                return Err(Status::internal("a message is compressed, but `grpc-encoding` is not set"));
            }
            _ => return Err(Status::internal(format!("expected a compression flag of 0 or 1, got {flag}"))),
        };
        let size = u32::from_be_bytes(length) as usize;
        if size > self.budget.max_message_bytes {
            return Err(self.budget.too_large(&format!("it has {size} bytes")).into());
        }

        let (memory, mut lease) = (self.budget.host().empty(), None);
        if size > SMALL_BYTES {
            lease = Some(Box::pin(self.budget.admit(&memory, size, self.delivery, &self.slot)).await?);
        } else if size > self.rest.len() {
            memory.grow_to(size)?;
        }
        // Even a message that lies in one frame is copied, or it would pin the connection's buffer.
        let mut data = Vec::with_capacity(size);
        while data.len() < size {
            data.extend_from_slice(&self.piece(size - data.len()).await?);
        }
        let received = Received { message: data.into(), size, memory, lease };
        let Some(compression) = compression else { return Ok(Some(received)) };
        match Box::pin(compression.decompress(received, &self.budget, self.delivery)).await {
            // gRPC prescribes this code.
            Err(Error::Invalid(broken)) => Err(Status::internal(broken)),
            unpacked => Ok(Some(unpacked?)),
        }
    }

    /// At least one byte of a message that has begun, and at most `most`.
    async fn piece(&mut self, most: usize) -> Result<Bytes, Status> {
        if !self.fill().await? {
            return Err(Status::internal("the call ended inside a message"));
        }
        let size = most.min(self.rest.len());
        Ok(self.rest.copy_to_bytes(size))
    }

    /// False at the end of the body.
    async fn fill(&mut self) -> Result<bool, Status> {
        while self.rest.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.rest = frame?.into_data().unwrap_or_default();
        }
        Ok(true)
    }
}

/// Grows the reservation to cover the message once decoded, and `copies` more of its bytes.
async fn reserve_decoded(
    received: Received<Bytes>,
    request_type: Option<RequestType>,
    copies: usize,
    delivery: Delivery,
) -> Result<Received<Bytes>, Error> {
    let size = received.size;
    if size <= SMALL_BYTES {
        return Ok(received);
    }
    let measure = move || (protobuf::decoding_bytes(request_type, &received.message), received);
    let (decoding_bytes, received) = wait::offload(size, measure).await?;
    wait::for_decoding(&received.memory, size * (1 + copies) + decoding_bytes?, delivery).await?;
    Ok(received)
}

async fn decode(
    received: Received<Bytes>,
    request_type: RequestType,
    delivery: Delivery,
) -> Result<Received, Error> {
    let Received { message, size, memory, lease } =
        reserve_decoded(received, Some(request_type), 0, delivery).await?;
    let decode =
        move || Ok(Received { message: protobuf::decode(request_type, message)?, size, memory, lease });
    wait::offload(size, decode).await?
}
