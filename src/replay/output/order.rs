//! Puts results back in the order of their requests.
//!
//! Any number of requests may finish before an earlier, long one. Their results wait in a temporary file, so that
//! they neither fill the memory nor hold up the requests that are due.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// Results wait in memory up to this size, so that the usual small reordering costs no system call.
const MAX_MEMORY_BYTES: usize = 1 << 20;

enum PendingResult {
    InMemory(Box<[u8]>),
    OnDisk { offset: u64, bytes: usize },
}

#[derive(Default)]
pub struct ReorderBuffer {
    /// Where the temporary file goes. It has no name, so a crash leaves nothing behind.
    folder: PathBuf,
    file: Option<File>,
    file_bytes: u64,
    results_on_disk: usize,
    memory_bytes: usize,
    /// An entry for each request from `next_place` on, or `None` while it runs.
    pending: VecDeque<Option<PendingResult>>,
    next_place: u64,
}

impl ReorderBuffer {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, ..Self::default() }
    }

    /// Takes a result, and gives `write` each one whose turn has come.
    pub fn put(
        &mut self,
        place: u64,
        result: Vec<u8>,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let index = (place - self.next_place) as usize;
        let pending = if index == 0 || self.memory_bytes + result.len() <= MAX_MEMORY_BYTES {
            self.memory_bytes += result.len();
            PendingResult::InMemory(result.into())
        } else {
            let offset = self.file_bytes;
            self.file()?.write_all_at(&result, offset)?;
            self.file_bytes += result.len() as u64;
            self.results_on_disk += 1;
            PendingResult::OnDisk { offset, bytes: result.len() }
        };
        if self.pending.len() <= index {
            self.pending.resize_with(index + 1, || None);
        }
        self.pending[index] = Some(pending);
        while let Some(Some(pending)) = self.pending.pop_front_if(|first| first.is_some()) {
            self.next_place += 1;
            write(&self.take(pending)?)?;
        }
        Ok(())
    }

    fn take(&mut self, pending: PendingResult) -> io::Result<Box<[u8]>> {
        match pending {
            PendingResult::InMemory(result) => {
                self.memory_bytes -= result.len();
                Ok(result)
            }
            PendingResult::OnDisk { offset, bytes } => {
                let mut result = vec![0; bytes];
                self.file()?.read_exact_at(&mut result, offset)?;
                self.results_on_disk -= 1;
                if self.results_on_disk == 0 {
                    self.file_bytes = 0;
                }
                Ok(result.into())
            }
        }
    }

    fn file(&mut self) -> io::Result<&File> {
        let create = || tempfile::tempfile_in(&self.folder).or_else(|_| tempfile::tempfile());
        let file = self.file.take().map_or_else(create, Ok)?;
        Ok(self.file.insert(file))
    }
}
