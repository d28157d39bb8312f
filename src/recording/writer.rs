//! One MCAP file being written.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter};

use mcap::records::{MessageHeader, Metadata};
use mcap::write::NoSeek;
use mcap::{McapError, WriteOptions};

use super::format::{CONTINUED, DROPPED, Dropped, Topic};
use super::label::FileLabel;

const SCHEMAS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/recording.bin"));
const CHUNK_BYTES: u64 = 512 << 10;

pub struct Writer {
    mcap: mcap::Writer<NoSeek<BufWriter<File>>>,
    channels: [u16; 3],
}

impl Writer {
    /// Nothing is compressed: tensors gain little by it, and replay reads responses in place.
    pub fn new(file: File, label: &FileLabel) -> io::Result<Self> {
        let options = WriteOptions::new()
            .library(concat!("stepserve ", env!("CARGO_PKG_VERSION")))
            .compression(None)
            // Chunks leave an index in memory. Results have no rotation to bound it, so they go without.
            .use_chunks(!label.results)
            .chunk_size(Some(CHUNK_BYTES))
            // A chunk has a checksum of its own.
            .calculate_data_section_crc(label.results)
            .disable_seeking(true);
        let mut mcap =
            options.create(NoSeek::new(BufWriter::with_capacity(64 << 10, file))).map_err(io_error)?;
        mcap.write_metadata(&label.to_record()).map_err(io_error)?;
        let mut channels = [0; 3];
        for (channel, topic) in channels.iter_mut().zip(Topic::ALL) {
            let schema = mcap.add_schema(topic.schema(), "protobuf", SCHEMAS).map_err(io_error)?;
            *channel =
                mcap.add_channel(schema, topic.name(), "protobuf", &BTreeMap::new()).map_err(io_error)?;
        }
        let mut writer = Self { mcap, channels };
        writer.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, topic: Topic, time_ns: u64, data: &[u8]) -> io::Result<()> {
        let channel_id = self.channels[topic as usize];
        let header = MessageHeader { channel_id, sequence: 0, log_time: time_ns, publish_time: time_ns };
        self.mcap.write_to_known_channel(&header, data).map_err(io_error)
    }

    pub(super) fn mark_dropped(&mut self, Dropped { requests, responses }: Dropped) -> io::Result<()> {
        let counts = [("requests", requests), ("responses", responses)];
        let metadata = counts.map(|(key, count)| (key.to_owned(), count.to_string())).into();
        self.mcap.write_metadata(&Metadata { name: DROPPED.into(), metadata }).map_err(io_error)
    }

    pub(super) fn mark_continued(&mut self) -> io::Result<()> {
        self.mcap
            .write_metadata(&Metadata { name: CONTINUED.into(), metadata: BTreeMap::new() })
            .map_err(io_error)
    }

    /// What is written so far will outlive the process.
    pub fn flush(&mut self) -> io::Result<()> {
        self.mcap.flush().map_err(io_error)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.mcap.finish().map_err(io_error)?;
        io::Write::flush(&mut self.mcap.into_inner())
    }

    /// Leaves the file without its footer, as a crash would, so that readers see that it is cut short.
    pub fn abandon(self) {
        drop(self.mcap.into_inner());
    }
}

/// The library's own message for an I/O error hides what went wrong.
fn io_error(error: McapError) -> io::Error {
    match error {
        McapError::Io(error) => error,
        other => io::Error::other(other),
    }
}
