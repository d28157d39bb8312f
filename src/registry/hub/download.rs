//! Brings one file into the cache. It gets its final name only once it is complete and verified.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::cache::{RepoCache, with_parent};
use super::client::{FileInfo, HubClient};
use super::name::is_hex;
use super::progress::DownloadProgress;
use crate::api::{Error, Result};

const BUFFER_BYTES: usize = 256 << 10;

pub struct Download<'a> {
    pub client: &'a HubClient<'a>,
    pub cache: &'a RepoCache,
    pub file: &'a str,
    pub info: &'a FileInfo,
    pub show_bar: bool,
}

impl Download<'_> {
    pub fn run(&self) -> Result<()> {
        let FileInfo { commit, etag, .. } = self.info;
        let lock = self.cache.lock(etag).map_err(write_error(self.cache))?;
        let blob = self.cache.blob(etag);
        if !blob.is_file() && !self.cache.snapshot(commit).join(self.file).is_file() {
            // Without a lock, another process may be writing the same blob.
            let suffix = if lock.is_some() { String::new() } else { format!(".{:x}", fastrand::u64(..)) };
            let partial = self.cache.blob(&format!("{etag}{suffix}.incomplete"));
            self.client.retrying(|| self.attempt(&partial))?;
            fs::rename(partial, blob).map_err(write_error(self.cache))?;
        }
        self.cache.link(commit, self.file, etag).map_err(write_error(self.cache))
    }

    fn sha256(&self) -> Option<&str> {
        is_hex(&self.info.etag, 64).then_some(&self.info.etag)
    }

    fn attempt(&self, partial: &Path) -> Result<()> {
        let write_error = write_error(self.cache);
        let open = |path| File::options().create(true).read(true).append(true).open(path);
        let mut out = with_parent(partial).and_then(open).map_err(&write_error)?;
        let existing_bytes = out.metadata().map_err(&write_error)?.len();
        // A partial file is resumed only if a hash can verify the result.
        let resumes =
            self.sha256().is_some() && self.info.size_bytes.is_some_and(|size| existing_bytes < size);
        self.receive(&mut out, if resumes { existing_bytes } else { 0 })?;

        if let Some(mismatch) = self.verify(&mut out).map_err(&write_error)? {
            fs::remove_file(partial).map_err(&write_error)?;
            return Err(self.client.unavailable(mismatch));
        }
        // Otherwise a power cut could leave the final name on an empty file.
        out.sync_all().map_err(write_error)
    }

    fn receive(&self, out: &mut File, offset: u64) -> Result<()> {
        let (offset, body) = self.client.open(&self.info.commit, self.file, offset)?;
        out.set_len(offset).map_err(write_error(self.cache))?;
        // One byte more than expected shows a file that is too long, and spares the disk the rest.
        let limit = self.info.size_bytes.map_or(u64::MAX, |size| (size - offset).saturating_add(1));
        let mut body = body.into_reader().take(limit);
        let mut progress = DownloadProgress::new(self.file, offset, self.info.size_bytes, self.show_bar);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let bytes = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(bytes) => bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(self.client.unavailable(error)),
            };
            out.write_all(&buffer[..bytes]).map_err(write_error(self.cache))?;
            progress.advance(bytes as u64);
        }
    }

    /// Says what is wrong with the file, if anything. It reads from the disk, to cover resumed bytes too.
    fn verify(&self, file: &mut File) -> io::Result<Option<String>> {
        let got = file.metadata()?.len();
        if let Some(expected) = self.info.size_bytes.filter(|&expected| expected != got) {
            return Ok(Some(format!("expected {expected} bytes, got {got}")));
        }
        let Some(expected) = self.sha256() else { return Ok(None) };
        file.rewind()?;
        let got = sha256(file)?;
        Ok((!got.eq_ignore_ascii_case(expected)).then(|| format!("expected SHA-256 {expected}, got {got}")))
    }
}

pub fn sha256(mut reader: impl Read) -> io::Result<String> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; BUFFER_BYTES]);
    while let bytes @ 1.. = reader.read(&mut buffer)? {
        context.update(&buffer[..bytes]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

pub fn write_error(cache: &RepoCache) -> impl Fn(io::Error) -> Error {
    |error| {
        Error::Internal(format!(
            "cannot write to {}: {error}; HF_HOME moves the cache",
            cache.folder.display()
        ))
    }
}
