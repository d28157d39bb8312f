//! Reads a header's fields, and trusts no size that one states.

use std::io::{BufReader, Read};

use crate::api::Fingerprint;

/// The largest real vocabularies take about 16 MiB.
const MAX_HEADER_BYTES: u64 = 100 << 20;
/// In all arrays together, each held in at most eight bytes. Real vocabularies have up to 1.3 million.
const MAX_ELEMENTS: u64 = 1 << 23;

pub struct Reader<R> {
    source: BufReader<R>,
    file_bytes: u64,
    elements: u64,
    pub position: u64,
    pub fingerprint: Fingerprint,
}

pub fn truncated(needed_bytes: u64, file_bytes: u64) -> String {
    format!("truncated or damaged: expected at least {needed_bytes} bytes, got {file_bytes}; fetch it again")
}

impl<R: Read> Reader<R> {
    pub fn new(source: R, file_bytes: u64) -> Self {
        let source = BufReader::with_capacity(64 << 10, source);
        Self { source, file_bytes, elements: 0, position: 0, fingerprint: Fingerprint::default() }
    }

    /// Checks that the header can go on for this long, before anything is allocated for it.
    pub fn has_room_for(&self, bytes: u64) -> Result<(), String> {
        match self.position.saturating_add(bytes) {
            end if end > self.file_bytes => Err(truncated(end, self.file_bytes)),
            end if end > MAX_HEADER_BYTES => {
                Err(format!("expected a header of at most {MAX_HEADER_BYTES} bytes, got {end} or more"))
            }
            _ => Ok(()),
        }
    }

    pub fn fill(&mut self, buffer: &mut [u8]) -> Result<(), String> {
        self.has_room_for(buffer.len() as u64)?;
        self.source.read_exact(buffer).map_err(|error| format!("cannot be read: {error}"))?;
        self.position += buffer.len() as u64;
        self.fingerprint.extend(buffer);
        Ok(())
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub fn u32(&mut self) -> Result<u32, String> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, String> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A string's bytes, which need not be UTF-8.
    pub fn string(&mut self) -> Result<Vec<u8>, String> {
        let length = self.u64()?;
        self.has_room_for(length)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// An array's length, and then its elements, each of which takes at least `element_bytes` in the file.
    pub fn array<T, C: FromIterator<T>>(
        &mut self,
        element_bytes: u64,
        mut element: impl FnMut(&mut Self) -> Result<T, String>,
    ) -> Result<C, String> {
        let length = self.u64()?;
        self.has_room_for(length.saturating_mul(element_bytes))?;
        self.elements += length;
        if self.elements > MAX_ELEMENTS {
            return Err(format!(
                "expected at most {MAX_ELEMENTS} array elements in all, got {}",
                self.elements
            ));
        }
        (0..length).map(|_| element(self)).collect()
    }
}
