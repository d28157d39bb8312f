//! Reads a call's messages from its body, each into a buffer of its own that the host budget has room for.
//!
//! tonic's reader keeps its largest buffer for as long as the call lasts, and decompresses without asking.

use std::io::{self, Read};
use std::sync::Arc;

use axum::http::HeaderMap;
use bytes::{Buf, Bytes};
use flate2::bufread::{GzDecoder, ZlibDecoder};
use http_body_util::BodyExt;
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::MetadataValue;

use super::seats::Ticket;
use super::transit::{Lease, Method, PREFIX_BYTES, SMALL_BYTES};
use super::{Transit, codec, wait};
use crate::api::units::show_size;
use crate::api::{Error, quoted};
use crate::memory::HostReservation;

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Deflate,
}

impl Compression {
    fn of(headers: &HeaderMap) -> Result<Option<Self>, Status> {
        match headers.get("grpc-encoding").map(|value| value.as_bytes()) {
            None | Some(b"identity") => Ok(None),
            Some(b"gzip") => Ok(Some(Self::Gzip)),
            Some(b"deflate") => Ok(Some(Self::Deflate)),
            Some(other) => {
                let name = quoted(&String::from_utf8_lossy(other));
                let mut status =
                    Status::unimplemented(format!("expected gzip or deflate, got the compression {name}"));
                let accepted = MetadataValue::from_static("gzip,deflate,identity");
                status.metadata_mut().insert("grpc-accept-encoding", accepted);
                Err(status)
            }
        }
    }

    /// Writes at most `most` bytes, and says how many.
    fn unpack(self, packed: &[u8], most: usize, into: &mut impl io::Write) -> Result<usize, Error> {
        let copied = match self {
            Self::Gzip => io::copy(&mut GzDecoder::new(packed).take(most as u64), into),
            Self::Deflate => io::copy(&mut ZlibDecoder::new(packed).take(most as u64), into),
        };
        let broken = |error| Error::Internal(format!("the message cannot be decompressed: {error}"));
        copied.map(|bytes| bytes as usize).map_err(broken)
    }
}

/// A message, and the memory that it takes.
pub struct Received<M> {
    pub message: M,
    /// Before it was decoded.
    pub size: usize,
    /// A small message has none yet: it is queued or refused before the next is read.
    pub memory: HostReservation,
    pub lease: Option<Lease>,
}

pub struct Reader {
    body: Body,
    /// What is left of the last frame.
    rest: Bytes,
    compression: Option<Compression>,
    max_message_bytes: usize,
    method: Method,
    transit: Arc<Transit>,
    ticket: Arc<Ticket>,
    has_read_one: bool,
}

impl Reader {
    pub fn new(
        (headers, body): (&HeaderMap, Body),
        method: Method,
        max_message_bytes: usize,
        transit: Arc<Transit>,
        ticket: Arc<Ticket>,
    ) -> Result<Self, Status> {
        let (compression, rest) = (Compression::of(headers)?, Bytes::new());
        Ok(Self { body, rest, compression, max_message_bytes, method, transit, ticket, has_read_one: false })
    }

    /// The message of a call that has one. It does not wait for the client to half-close.
    pub async fn only(mut self) -> Result<Received<Bytes>, Status> {
        match self.next().await? {
            None => Err(Status::internal("the call has no message")),
            Some(_) if !self.rest.is_empty() => Err(Status::internal("the call has more than one message")),
            Some(received) => Ok(received),
        }
    }

    /// The next message of a stream, or `None` once the client has half-closed.
    pub async fn next_decoded<M: Message + Default + 'static>(
        &mut self,
    ) -> Result<Option<Received<M>>, Status> {
        let received = match self.next().await {
            Ok(Some(received)) => received.decode(self.method).await.map(Some).map_err(Status::from),
            other => other.map(|_| None),
        };
        let has_read_one = std::mem::replace(&mut self.has_read_one, true);
        // It ends the whole stream, whose earlier requests may have committed steps.
        received.map_err(|status| match status.code() {
            tonic::Code::Unavailable if has_read_one => Status::aborted(status.message()),
            _ => status,
        })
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
        if size > self.max_message_bytes {
            return Err(self.too_large(&format!("it has {size} bytes")).into());
        }

        let (memory, mut lease) = (self.transit.host().empty(), None);
        if size > SMALL_BYTES {
            lease = Some(Box::pin(self.transit.admit(&memory, size, self.method, &self.ticket)).await?);
        } else if size > self.rest.len() {
            memory.grow_to(size)?;
        }
        // Even a message that lies in one frame is copied, or it would pin the connection's buffer.
        let mut data = Vec::with_capacity(size);
        while data.len() < size {
            data.extend_from_slice(&self.piece(size - data.len()).await?);
        }
        let received = Received { message: data.into(), size, memory, lease };
        Ok(Some(match compression {
            Some(compression) => Box::pin(self.decompress(received, compression)).await?,
            None => received,
        }))
    }

    /// A large message is unpacked twice, first only to learn its size, which nothing else tells truly.
    async fn decompress(
        &mut self,
        packed: Received<Bytes>,
        compression: Compression,
    ) -> Result<Received<Bytes>, Error> {
        let (mut data, limit) = (Vec::new(), self.max_message_bytes);
        let most = SMALL_BYTES.min(limit);
        if packed.size <= most && compression.unpack(&packed.message, most + 1, &mut data)? <= most {
            return Ok(Received { size: data.len(), message: data.into(), ..packed });
        }
        drop(data);
        let measure =
            move || (compression.unpack(&packed.message, limit.saturating_add(1), &mut io::sink()), packed);
        let (size, packed) = wait::offload(usize::MAX, measure).await?;
        let size = size?;
        if size > limit {
            return Err(self.too_large("once it is decompressed"));
        }
        wait::for_decoding(&packed.memory, packed.size + size, self.method).await?;
        let unpack = move || {
            let mut data = Vec::with_capacity(size);
            compression.unpack(&packed.message, size, &mut data)?;
            let Received { message, memory, lease, .. } = packed;
            drop(message);
            memory.resize(size);
            Ok(Received { message: data.into(), size, memory, lease })
        };
        wait::offload(usize::MAX, unpack).await?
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

    fn too_large(&self, detail: &str) -> Error {
        let limit = show_size(self.max_message_bytes);
        Error::TooLarge(format!("the message is larger than the {limit} of --max-message ({detail})"))
    }
}

impl Received<Bytes> {
    /// Grows the reservation to cover the message once decoded, and `copies` more of its bytes.
    pub async fn reserve_decoded<M: 'static>(self, copies: usize, method: Method) -> Result<Self, Error> {
        if self.size <= SMALL_BYTES {
            return Ok(self);
        }
        let size = self.size;
        let tally = move || (codec::decoding_bytes::<M>(&self.message), self);
        let (decoding_bytes, received) = wait::offload(size, tally).await?;
        wait::for_decoding(&received.memory, size * (1 + copies) + decoding_bytes?, method).await?;
        Ok(received)
    }

    pub async fn decode<M: Message + Default + 'static>(self, method: Method) -> Result<Received<M>, Error> {
        let Self { message, size, memory, lease } = self.reserve_decoded::<M>(0, method).await?;
        wait::offload(size, move || Ok(Received { message: codec::decode(message)?, size, memory, lease }))
            .await?
    }
}
