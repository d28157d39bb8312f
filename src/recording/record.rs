//! The few kinds of MCAP record that replay needs.
//!
//! The `mcap` crate's parser does not suit damaged files: it allocates whatever length a record states, and can panic.

use std::collections::BTreeMap;
use std::io::{self, Read};

use bytes::{Buf, Bytes};
use mcap::records::{Metadata, op};

use crate::api::units::show_size;
use crate::api::{Error, Result, invalid, quoted};

/// An opcode and a length.
pub const PREFIX_BYTES: usize = 9;
/// A compressed chunk is unpacked whole. Tools write a few MiB, or one large message.
const MAX_UNPACKED_BYTES: usize = if cfg!(any(test, fuzzing)) { 1 << 20 } else { 1 << 30 };

/// A record's opcode and the length of its body.
pub fn prefix(data: &[u8]) -> Option<(u8, usize)> {
    let [opcode, length @ ..] = *data.first_chunk::<PREFIX_BYTES>()?;
    Some((opcode, u64::from_le_bytes(length) as usize))
}

pub enum Record {
    Channel {
        id: u16,
        topic: String,
    },
    /// Its data runs to the end of the record.
    Message {
        channel: u16,
        time_ns: u64,
        data: Bytes,
    },
    Metadata(Metadata),
    Other,
}

impl Record {
    /// A later version of the format may add fields, so whatever follows the known ones is ignored.
    pub fn parse(opcode: u8, mut body: Bytes) -> Result<Self> {
        let mut parse = || match opcode {
            op::CHANNEL => {
                let (id, _schema) = (body.try_get_u16_le().ok()?, take(&mut body, 2)?);
                Some(Self::Channel { id, topic: string(&mut body)? })
            }
            op::MESSAGE => {
                let (channel, _sequence) = (body.try_get_u16_le().ok()?, take(&mut body, 4)?);
                let (time_ns, _published) = (body.try_get_u64_le().ok()?, take(&mut body, 8)?);
                Some(Self::Message { channel, time_ns, data: body.clone() })
            }
            op::METADATA => {
                let (name, mut entries, mut metadata) =
                    (string(&mut body)?, sized(&mut body)?, BTreeMap::new());
                while !entries.is_empty() {
                    metadata.insert(string(&mut entries)?, string(&mut entries)?);
                }
                Some(Self::Metadata(Metadata { name, metadata }))
            }
            _ => Some(Self::Other),
        };
        parse().ok_or_else(malformed)
    }
}

/// The records of a chunk.
pub struct Chunk {
    pub records: Bytes,
    /// Where they begin in the chunk's body, unless they were compressed.
    pub offset: Option<usize>,
}

impl Chunk {
    pub fn parse(body: Bytes) -> Result<Self> {
        let header = ChunkHeader::parse(body).ok_or_else(malformed)?;
        let stored = take(&mut header.rest.clone(), header.stored_bytes).ok_or_else(malformed)?;
        let chunk = match header.compression.as_str() {
            "" => Self { records: stored, offset: Some(header.bytes) },
            "zstd" => Self::unpack(zstd::Decoder::with_buffer(&stored[..]), header.unpacked_bytes)?,
            "lz4" => Self::unpack(lz4::Decoder::new(&stored[..]), header.unpacked_bytes)?,
            other => return Err(invalid!("expected a chunk in zstd or lz4, got {}", quoted(other))),
        };
        let mut checksum = flate2::Crc::new();
        checksum.update(&chunk.records);
        if ![0, checksum.sum()].contains(&header.checksum) {
            return Err(invalid!("a chunk's checksum is wrong"));
        }
        Ok(chunk)
    }

    /// The readable part of a truncated chunk. A compressed chunk has none.
    pub fn parse_truncated(body: Bytes) -> Option<Self> {
        let mut header = ChunkHeader::parse(body).filter(|header| header.compression.is_empty())?;
        header.rest.truncate(header.stored_bytes);
        Some(Self { records: header.rest, offset: Some(header.bytes) })
    }

    fn unpack(decoder: io::Result<impl Read>, bytes: usize) -> Result<Self> {
        if bytes > MAX_UNPACKED_BYTES {
            let (size, limit) = (show_size(bytes), show_size(MAX_UNPACKED_BYTES));
            return Err(invalid!("a compressed chunk claims to hold {size}, and the limit is {limit}"));
        }
        let mut records = Vec::new();
        match decoder.and_then(|decoder| decoder.take(bytes as u64).read_to_end(&mut records)) {
            Ok(found) if found == bytes => Ok(Self { records: records.into(), offset: None }),
            Ok(found) => Err(invalid!("expected a chunk to unpack to {bytes} bytes, got {found}")),
            Err(error) => Err(invalid!("a chunk cannot be unpacked: {error}")),
        }
    }
}

struct ChunkHeader {
    unpacked_bytes: usize,
    /// Of the unpacked records, or 0.
    checksum: u32,
    compression: String,
    stored_bytes: usize,
    /// Its own length, and what follows it.
    bytes: usize,
    rest: Bytes,
}

impl ChunkHeader {
    fn parse(body: Bytes) -> Option<Self> {
        let mut rest = body.clone();
        let _times = take(&mut rest, 16)?;
        Some(Self {
            unpacked_bytes: rest.try_get_u64_le().ok()? as usize,
            checksum: rest.try_get_u32_le().ok()?,
            compression: string(&mut rest)?,
            stored_bytes: rest.try_get_u64_le().ok()? as usize,
            bytes: body.len() - rest.len(),
            rest,
        })
    }
}

fn take(data: &mut Bytes, bytes: usize) -> Option<Bytes> {
    (bytes <= data.len()).then(|| data.split_to(bytes))
}

fn sized(data: &mut Bytes) -> Option<Bytes> {
    let bytes = data.try_get_u32_le().ok()?;
    take(data, bytes as usize)
}

fn string(data: &mut Bytes) -> Option<String> {
    str::from_utf8(&sized(data)?).ok().map(str::to_owned)
}

pub fn malformed() -> Error {
    invalid!("a record is malformed")
}
