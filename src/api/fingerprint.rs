//! A short hash that tells whether some content has changed. It guards against mistakes, not against forgery.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3Default;

use super::{Result, invalid};

/// Results store these, so the same parts must give the same hash in every release.
#[derive(Default)]
pub struct Fingerprint(Xxh3Default);

impl Fingerprint {
    pub fn add(&mut self, part: &[u8]) {
        self.0.update(part);
        self.0.update(&(part.len() as u64).to_le_bytes());
    }

    /// Adds to a part that comes in pieces. It is the same however they are cut.
    pub fn extend(&mut self, piece: &[u8]) {
        self.0.update(piece);
    }

    /// Only the content counts, so a copy has the same fingerprint wherever it lies.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let copy = |file| io::copy(&mut BufReader::with_capacity(64 << 10, file), &mut self.0);
        let bytes = File::open(path).and_then(copy);
        let bytes = bytes.map_err(|error| invalid!("{}: cannot be read: {error}", path.display()))?;
        self.0.update(&bytes.to_le_bytes());
        Ok(())
    }

    pub fn finish(self) -> String {
        format!("{:016x}", self.0.digest())
    }
}

impl<P: AsRef<[u8]>> FromIterator<P> for Fingerprint {
    fn from_iter<I: IntoIterator<Item = P>>(parts: I) -> Self {
        let mut fingerprint = Self::default();
        parts.into_iter().for_each(|part| fingerprint.add(part.as_ref()));
        fingerprint
    }
}
