//! One file, read in order.
//!
//! Replay needs three things that the `mcap` crate's readers lack: a second cursor, each message's offset in
//! the file, and the messages of a truncated chunk.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use mcap::MAGIC;
use mcap::records::op;
use smallvec::SmallVec;

use super::format::{CONTINUED, DROPPED, Dropped, Topic};
use super::label::FileLabel;
use super::record::{Chunk, PREFIX_BYTES, Record, malformed, prefix};
use crate::api::{Result, invalid};

/// Other readers skip these opcodes. We treat them as damage, which is likelier than a new kind of record.
const RESERVED_OPCODES: std::ops::Range<u8> = op::DATA_END + 1..0x80;
/// The lengths of two records' bodies.
const FOOTER_BYTES: usize = 20;
const DATA_END_BYTES: usize = 4;
const CHECKSUM_READ_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub enum Item {
    Message { topic: Topic, time_ns: u64, data: Bytes, stored: StoredMessage },
    Dropped(Dropped),
}

/// A way to get a message's data again, without holding it meanwhile.
#[derive(Clone)]
pub enum StoredMessage {
    InFile {
        file: Arc<File>,
        offset: u64,
        bytes: u32,
    },
    /// Another tool has compressed the file.
    Held(Arc<[u8]>),
}

impl StoredMessage {
    pub fn read(&self) -> Result<Bytes> {
        match self {
            Self::InFile { file, offset, bytes } => read_at(file, *offset, *bytes as usize),
            Self::Held(data) => Ok(Bytes::from_owner(data.clone())),
        }
    }
}

/// False for a pipe, since checking would consume its first bytes.
pub fn is_recording(path: &Path) -> bool {
    let has_magic = |file: File| read_at(&file, 0, MAGIC.len()).is_ok_and(|start| start == MAGIC);
    path.is_file() && File::open(path).is_ok_and(has_magic)
}

fn read_at(file: &File, offset: u64, bytes: usize) -> Result<Bytes> {
    let mut data = vec![0; bytes];
    file.read_exact_at(&mut data, offset).map_err(|error| invalid!("cannot read the recording: {error}"))?;
    Ok(data.into())
}

/// A clone is an independent cursor at the same position.
#[derive(Clone)]
pub struct FileReader {
    file: Arc<File>,
    pub file_bytes: u64,
    pub offset: u64,
    channels: SmallVec<[(u16, Topic); 3]>,
    /// From the chunk last read.
    items: VecDeque<Item>,
    /// The record that ends the data has been read, so the file is not truncated.
    pub reached_end: bool,
    /// Its writer went on in another file.
    pub is_continued: bool,
    /// It ends with the magic bytes, so a record that looks truncated is damaged.
    has_footer: bool,
}

/// A record at the top level. Its body is shorter than `stated_bytes` if the file is truncated.
struct RecordSpan {
    opcode: u8,
    offset: u64,
    bytes: usize,
    stated_bytes: usize,
}

impl FileReader {
    pub fn open(path: &Path) -> Result<Self> {
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (file_bytes, file) = opened.map_err(|error| invalid!("cannot read it: {error}"))?;
        let ending = file_bytes.checked_sub(MAGIC.len() as u64).filter(|&offset| offset > 0);
        Ok(Self {
            has_footer: ending
                .is_some_and(|offset| read_at(&file, offset, MAGIC.len()).is_ok_and(|end| end == MAGIC)),
            is_continued: false,
            file: Arc::new(file),
            file_bytes,
            offset: MAGIC.len() as u64,
            channels: SmallVec::new(),
            items: VecDeque::new(),
            reached_end: false,
        })
    }

    /// The label is the first record, unless another tool has rewritten the file.
    pub fn label(&self) -> Result<FileLabel> {
        let mut cursor = self.clone();
        while let Some(span) = cursor.next_span()? {
            if span.opcode == op::METADATA
                && let Ok(Record::Metadata(record)) = Record::parse(span.opcode, self.body(&span)?)
                && let Some(label) = FileLabel::from_record(&record)?
            {
                return Ok(label);
            }
        }
        Err(invalid!("it is an MCAP file, but has no `stepserve` metadata; make one with `serve --record`"))
    }

    /// Checks the checksum of all the data, if the file has one. Results have it in place of those of chunks.
    pub fn verify(&self) -> Result<()> {
        let Some((bytes, expected)) = self.data_checksum() else { return Ok(()) };
        let mut checksum = flate2::Crc::new();
        for offset in (0..bytes).step_by(CHECKSUM_READ_BYTES) {
            checksum.update(&read_at(
                &self.file,
                offset,
                CHECKSUM_READ_BYTES.min((bytes - offset) as usize),
            )?);
        }
        if checksum.sum() == expected {
            Ok(())
        } else {
            Err(invalid!("it is damaged: the checksum of its data is wrong; copy it again"))
        }
    }

    /// The length of the data, and its checksum. The record that holds it comes just before the summary, whose
    /// place the footer gives, or else just before the footer.
    fn data_checksum(&self) -> Option<(u64, u32)> {
        let body = |offset, opcode, bytes| {
            let record = read_at(&self.file, offset, PREFIX_BYTES + bytes).ok()?;
            (prefix(&record)? == (opcode, bytes)).then(|| record.slice(PREFIX_BYTES..))
        };
        let footer_offset =
            self.file_bytes.checked_sub((PREFIX_BYTES + FOOTER_BYTES + MAGIC.len()) as u64)?;
        let mut footer = body(footer_offset, op::FOOTER, FOOTER_BYTES).filter(|_| self.has_footer)?;
        let sections = [footer.get_u64_le(), footer.get_u64_le(), footer_offset];
        let summary = sections.into_iter().find(|&offset| offset > 0)?;
        let offset = summary.checked_sub((PREFIX_BYTES + DATA_END_BYTES) as u64)?;
        let checksum = body(offset, op::DATA_END, DATA_END_BYTES)?.get_u32_le();
        (checksum != 0).then_some((offset, checksum))
    }

    pub fn next(&mut self) -> Result<Option<Item>> {
        while self.items.is_empty() {
            let Some(span) = self.next_span()? else { break };
            let read = match span.opcode {
                op::CHUNK => self.read_chunk(&span),
                op::MESSAGE | op::CHANNEL | op::METADATA if span.bytes == span.stated_bytes => {
                    self.body(&span).and_then(|body| self.read_record(span.opcode, body, Some(span.offset)))
                }
                _ => Ok(()),
            };
            read.map_err(|error| error.about(format_args!("it is damaged after byte {}", span.offset)))?;
        }
        Ok(self.items.pop_front())
    }

    fn next_span(&mut self) -> Result<Option<RecordSpan>> {
        let (start, had_reached_end) = (self.offset, self.reached_end);
        let span = self.next_span_unchecked()?;
        let is_valid =
            |span: &RecordSpan| span.bytes == span.stated_bytes && !RESERVED_OPCODES.contains(&span.opcode);
        if self.has_footer && !had_reached_end && !span.as_ref().is_some_and(is_valid) {
            return Err(invalid!("it is damaged after byte {start}: no record begins there"));
        }
        Ok(span)
    }

    fn next_span_unchecked(&mut self) -> Result<Option<RecordSpan>> {
        let offset = self.offset + PREFIX_BYTES as u64;
        if self.reached_end || offset > self.file_bytes {
            return Ok(None);
        }
        // A power cut can leave zeros at the end.
        let found = prefix(&read_at(&self.file, self.offset, PREFIX_BYTES)?);
        let Some((opcode @ 1.., stated_bytes)) = found else { return Ok(None) };
        let bytes = stated_bytes.min((self.file_bytes - offset) as usize);
        self.offset = offset + bytes as u64;
        self.reached_end = opcode == op::DATA_END;
        Ok(Some(RecordSpan { opcode, offset, bytes, stated_bytes }))
    }

    fn body(&self, span: &RecordSpan) -> Result<Bytes> {
        read_at(&self.file, span.offset, span.bytes)
    }

    fn read_chunk(&mut self, span: &RecordSpan) -> Result<()> {
        let (body, is_truncated) = (self.body(span)?, span.bytes < span.stated_bytes);
        let chunk = if is_truncated { Chunk::parse_truncated(body) } else { Some(Chunk::parse(body)?) };
        let Some(Chunk { records, offset }) = chunk else { return Ok(()) };
        let mut at = 0;
        while let Some((opcode, bytes)) = prefix(&records[at..])
            && bytes <= records.len() - at - PREFIX_BYTES
        {
            at += PREFIX_BYTES;
            let offset = offset.map(|offset| span.offset + (offset + at) as u64);
            self.read_record(opcode, records.slice(at..at + bytes), offset)?;
            at += bytes;
        }
        if is_truncated || at == records.len() { Ok(()) } else { Err(malformed()) }
    }

    /// `offset` is where `body` lies in the file, unless it was compressed. Unknown topics and records are skipped.
    fn read_record(&mut self, opcode: u8, body: Bytes, offset: Option<u64>) -> Result<()> {
        let end = offset.map(|offset| offset + body.len() as u64);
        match Record::parse(opcode, body)? {
            Record::Channel { id, topic } => {
                let topic = Topic::ALL.into_iter().find(|known| known.name() == topic);
                self.channels.retain(|(known, _)| *known != id);
                self.channels.extend(topic.map(|topic| (id, topic)));
            }
            Record::Message { channel, time_ns, data } => {
                if let Some(&(_, topic)) = self.channels.iter().find(|(id, _)| *id == channel) {
                    let stored = match end.zip(u32::try_from(data.len()).ok()) {
                        Some((end, bytes)) => StoredMessage::InFile {
                            file: self.file.clone(),
                            offset: end - u64::from(bytes),
                            bytes,
                        },
                        // A copy, since a slice would keep its whole chunk.
                        None => StoredMessage::Held(data[..].into()),
                    };
                    self.items.push_back(Item::Message { topic, time_ns, data, stored });
                }
            }
            Record::Metadata(record) if record.name == CONTINUED => self.is_continued = true,
            Record::Metadata(record) if record.name == DROPPED => {
                let count = |key| record.metadata.get(key).and_then(|count| count.parse().ok()).unwrap_or(0);
                let dropped = Dropped { requests: count("requests"), responses: count("responses") };
                self.items.push_back(Item::Dropped(dropped));
            }
            Record::Metadata(_) | Record::Other => {}
        }
        Ok(())
    }
}
