//! The zip archive that holds a program. libtorch never looks at its checksums.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read};

use zip::{ZipArchive, ZipReadOptions};

use crate::api::{Fingerprint, quoted};

/// Small enough to stay in a core's cache between the read and the checksum.
const READ_BYTES: usize = 256 << 10;

/// Errors are phrases about the file, with the fix.
pub struct Archive {
    zip: ZipArchive<BufReader<File>>,
    names: Vec<String>,
    buffer: Vec<u8>,
    /// Of each entry that has been read, by index.
    fingerprints: BTreeMap<usize, String>,
}

impl Archive {
    pub fn new(file: File) -> Result<Self, String> {
        let zip = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
        let names = zip.file_names_raw().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
        Ok(Self { zip, names, buffer: vec![0; READ_BYTES], fingerprints: BTreeMap::new() })
    }

    /// The entries' names, by index.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The first entry whose name holds `part` and ends with `suffix`.
    pub fn find(&self, part: &str, suffix: &str) -> Option<usize> {
        self.names.iter().position(|name| name.contains(part) && name.ends_with(suffix))
    }

    /// Of all its entries together.
    pub fn unpacked_bytes(&self) -> Option<usize> {
        self.zip.decompressed_size()?.try_into().ok()
    }

    /// Passes an entry to `take` in pieces, and fails if they turn out not to be what was stored.
    pub fn read(
        &mut self,
        index: usize,
        mut take: impl FnMut(&[u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        // Every entry is in one top folder.
        let name = self.names[index].split_once('/').map_or(&*self.names[index], |(_, name)| name);
        let refuse = |cause: &dyn Display| damaged(format_args!("in {}: {cause}", quoted(name)));
        // PyTorch stores 0 when it is told not to compute checksums.
        let has_none = self.zip.by_index_data(index).map_err(|error| refuse(&error))?.crc32() == 0;
        let options = ZipReadOptions::new().ignore_crc32(has_none);
        let mut entry = self.zip.by_index_with_options(index, options).map_err(|error| refuse(&error))?;
        let (mut bytes, mut fingerprint) = (0, Fingerprint::default());
        while let count @ 1.. = entry.read(&mut self.buffer).map_err(|error| refuse(&error))? {
            take(&self.buffer[..count])?;
            fingerprint.extend(&self.buffer[..count]);
            bytes += count as u64;
        }
        self.fingerprints.insert(index, fingerprint.finish());
        match entry.size() {
            expected if expected == bytes => Ok(()),
            expected => Err(refuse(&format_args!("expected {expected} bytes, got {bytes}"))),
        }
    }

    pub fn read_json<T: serde::de::DeserializeOwned>(&mut self, index: usize) -> Result<T, String> {
        let mut text = Vec::new();
        self.read(index, |piece| {
            text.extend_from_slice(piece);
            Ok(())
        })?;
        serde_json::from_slice(&text)
            .map_err(|error| format!("has damaged metadata ({error}); export it again"))
    }

    /// Of the entries that have been read, so it costs no read of its own.
    pub fn fingerprint(&self) -> String {
        self.fingerprints.values().collect::<Fingerprint>().finish()
    }

    /// Reads every entry once.
    pub fn verify(&mut self) -> Result<(), String> {
        (0..self.names.len()).try_for_each(|index| self.read(index, |_| Ok(())))
    }
}

fn damaged(cause: impl Display) -> String {
    format!("is truncated or damaged ({cause}); copy or export it again")
}
