//! Decompresses a message into memory that the host budget has room for.

use std::io::{self, Read};

use bytes::Bytes;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use super::message_budget::{MessageBudget, SMALL_BYTES};
use crate::api::{Delivery, Error, Result, invalid, quoted};
use crate::service::{Received, wait};

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Deflate,
}

impl Compression {
    pub const ACCEPTED: &str = "gzip,deflate,identity";

    /// From the header `grpc-encoding` or `content-encoding`.
    pub fn named(name: &[u8]) -> Result<Option<Self>> {
        match &name.to_ascii_lowercase()[..] {
            b"identity" => Ok(None),
            b"gzip" => Ok(Some(Self::Gzip)),
            b"deflate" => Ok(Some(Self::Deflate)),
            _ => {
                let name = quoted(&String::from_utf8_lossy(name));
                Err(Error::Unsupported(format!("expected gzip or deflate, got the compression {name}")))
            }
        }
    }

    /// A large message is unpacked twice, first only to learn its size, which nothing else tells truly.
    pub async fn decompress(
        self,
        packed: Received<Bytes>,
        budget: &MessageBudget,
        delivery: Delivery,
    ) -> Result<Received<Bytes>> {
        let (mut data, limit) = (Vec::new(), budget.max_message_bytes);
        let most = SMALL_BYTES.min(limit);
        if packed.size <= most && self.unpack(&packed.message, most + 1, &mut data)? <= most {
            return Ok(Received { size: data.len(), message: data.into(), ..packed });
        }
        drop(data);
        let measure =
            move || (self.unpack(&packed.message, limit.saturating_add(1), &mut io::sink()), packed);
        let (size, packed) = wait::offload(usize::MAX, measure).await?;
        let size = size?;
        if size > limit {
            return Err(budget.too_large("once it is decompressed"));
        }
        wait::for_decoding(&packed.memory, packed.size + size, delivery).await?;
        let unpack = move || {
            let mut data = Vec::with_capacity(size);
            self.unpack(&packed.message, size, &mut data)?;
            let Received { message, memory, lease, .. } = packed;
            drop(message);
            memory.resize(size);
            Ok(Received { message: data.into(), size, memory, lease })
        };
        wait::offload(usize::MAX, unpack).await?
    }

    /// Writes at most `most` bytes, and says how many.
    fn unpack(self, packed: &[u8], most: usize, into: &mut impl io::Write) -> Result<usize> {
        let copied = match self {
            Self::Gzip => io::copy(&mut MultiGzDecoder::new(packed).take(most as u64), into),
            Self::Deflate => io::copy(&mut ZlibDecoder::new(packed).take(most as u64), into),
        };
        copied
            .map(|bytes| bytes as usize)
            .map_err(|error| invalid!("the message cannot be decompressed: {error}"))
    }
}
