//! Brings one file into the cache. It gets its final name only once it is complete and verified.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use super::cache::{RepoCache, with_parent};
use super::client::{FileInfo, HubClient};
use super::hash;
use super::integrity::{Cached, Verifier};
use super::progress::DownloadProgress;
use super::retry::{Backoff, Failure};
use super::settings::HubSettings;
use crate::api::{Error, Result};

const BUFFER_BYTES: usize = 256 << 10;

pub struct Download<'a> {
    pub client: &'a HubClient<'a>,
    pub cache: &'a RepoCache,
    pub verifier: &'a Verifier,
    pub settings: &'a HubSettings,
    pub file: &'a str,
    pub info: &'a FileInfo,
}

impl Download<'_> {
    pub fn run(&self) -> Result<()> {
        let (FileInfo { commit, etag, .. }, write_error) = (self.info, write_error(self.cache));
        let lock = self.cache.lock(etag).map_err(&write_error)?;
        let (entry, blob) = (self.cache.snapshot(commit).join(self.file), self.cache.blob(etag));
        // Whoever held the lock may have done the work.
        if let Cached::Usable = self.verifier.inspect(&entry, || Some(blob.clone())) {
            return Ok(());
        }
        if self.verifier.mismatch(&blob, &blob).is_some() {
            // Without a lock, another process may be writing the same blob.
            let suffix = if lock.is_some() { String::new() } else { format!(".{:x}", fastrand::u64(..)) };
            let partial = self.cache.blob(&format!("{etag}{suffix}.incomplete"));
            self.download(&partial)?;
            // Without a lock, another process may also have finished it.
            if blob.is_file() && self.verifier.mismatch(&blob, &blob).is_some() {
                self.set_aside(&blob).map_err(&write_error)?;
            }
            fs::rename(partial, &blob).map_err(&write_error)?;
        }
        if entry.is_file() && !entry.is_symlink() && self.verifier.mismatch(&entry, &blob).is_some() {
            self.set_aside(&entry).map_err(&write_error)?;
        }
        self.cache.link(commit, self.file, etag).map_err(write_error)
    }

    /// What looks like damage may be the user's edit, so it is kept.
    fn set_aside(&self, damaged: &Path) -> io::Result<()> {
        let kept = self.cache.blob(&format!("{}.damaged", self.info.etag));
        fs::rename(damaged, &kept)?;
        tracing::warn!("the damaged {} is kept as {}, which you may delete", self.file, kept.display());
        Ok(())
    }

    fn download(&self, partial: &Path) -> Result<()> {
        let write_error = write_error(self.cache);
        let open = |path| File::options().create(true).append(true).open(path);
        let mut out = with_parent(partial).and_then(open).map_err(&write_error)?;
        // What an earlier run left is resumed only if a hash can verify the result.
        if !hash::is_hash(&self.info.etag) {
            out.set_len(0).map_err(&write_error)?;
        }
        let mut has_restarted = false;
        loop {
            self.receive_all(&mut out)?;
            let Some(mismatch) = self.verify(partial).map_err(&write_error)? else {
                // Otherwise a power cut could leave the final name on an empty file.
                return out.sync_all().map_err(write_error);
            };
            let error = self.client.unavailable(mismatch);
            if std::mem::replace(&mut has_restarted, true) {
                fs::remove_file(partial).map_err(write_error)?;
                return Err(error);
            }
            tracing::warn!("{}: {error}; starting again", self.file);
            out.set_len(0).map_err(&write_error)?;
        }
    }

    fn receive_all(&self, out: &mut File) -> Result<()> {
        let length = |out: &File| out.metadata().map(|file| file.len()).map_err(write_error(self.cache));
        let mut backoff = Backoff::new(self.settings.retry_pause);
        // Progress means passing the furthest point so far, since a server that ignores ranges repeats itself.
        let mut furthest = length(out)?;
        while self.info.size_bytes.is_none_or(|size| furthest < size) {
            let Err(failure) = self.receive(out, length(out)?) else { break };
            let reached = length(out)?;
            backoff.wait(failure, reached > furthest)?;
            furthest = furthest.max(reached);
        }
        Ok(())
    }

    fn receive(&self, out: &mut File, offset: u64) -> Result<(), Failure> {
        let size_bytes = self.info.size_bytes;
        let (mut offset, body) = self.client.open(&self.info.commit, self.file, offset)?;
        out.set_len(offset).map_err(write_error(self.cache))?;
        // One byte more than expected shows a file that is too long, and spares the disk the rest.
        let limit = size_bytes.map_or(u64::MAX, |size| (size - offset).saturating_add(1));
        let mut body = body.into_reader().take(limit);
        let mut progress = DownloadProgress::new(self.file, offset, size_bytes, self.settings.show_bar);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let bytes = match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(bytes) => bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(self.client.unavailable(error).into()),
            };
            out.write_all(&buffer[..bytes]).map_err(write_error(self.cache))?;
            progress.advance(bytes as u64);
            offset += bytes as u64;
        }
        // A body with no stated length is cut without an error.
        match size_bytes.filter(|&size| offset < size) {
            Some(size) => Err(self.client.unavailable(format!("it sent {offset} of {size} bytes")).into()),
            None => Ok(()),
        }
    }

    /// Says what is wrong with the file, if anything. It reads from the disk, to cover resumed bytes too.
    fn verify(&self, path: &Path) -> io::Result<Option<String>> {
        let got = fs::metadata(path)?.len();
        match self.info.size_bytes.filter(|&expected| expected != got) {
            Some(expected) => Ok(Some(format!("expected {expected} bytes, got {got}"))),
            None => hash::mismatch(path, &self.info.etag),
        }
    }
}

pub fn write_error(cache: &RepoCache) -> impl Fn(io::Error) -> Error {
    |error| {
        Error::Internal(format!(
            "cannot write to {}: {error}; HF_HOME moves the cache",
            cache.folder.display()
        ))
    }
}
