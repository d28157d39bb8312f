//! Puts results back in the order of their requests.
//!
//! Any number may finish behind one long request. They wait on disk, so that they neither fill the memory nor
//! hold up the requests that are due.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// Enough for the usual small overtaking, which then costs no system call.
const HELD_BYTES: usize = 1 << 20;

enum Early {
    Held(Box<[u8]>),
    Spooled { offset: u64, bytes: usize },
}

pub struct Order {
    /// Where the spool goes. It has no name, so a crash leaves nothing behind.
    folder: PathBuf,
    spool: Option<File>,
    spool_bytes: u64,
    spooled: usize,
    held_bytes: usize,
    /// From `next_place` on.
    early: VecDeque<Option<Early>>,
    next_place: u64,
}

impl Order {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            spool: None,
            spool_bytes: 0,
            spooled: 0,
            held_bytes: 0,
            early: VecDeque::new(),
            next_place: 0,
        }
    }

    /// Takes a result, and gives `write` each one whose turn has come.
    pub fn put(
        &mut self,
        place: u64,
        result: Vec<u8>,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let index = (place - self.next_place) as usize;
        let early = if index == 0 || self.held_bytes + result.len() <= HELD_BYTES {
            self.held_bytes += result.len();
            Early::Held(result.into())
        } else {
            let offset = self.spool_bytes;
            self.spool()?.write_all_at(&result, offset)?;
            self.spool_bytes += result.len() as u64;
            self.spooled += 1;
            Early::Spooled { offset, bytes: result.len() }
        };
        if self.early.len() <= index {
            self.early.resize_with(index + 1, || None);
        }
        self.early[index] = Some(early);
        while let Some(early) = self.early.front_mut().and_then(Option::take) {
            self.early.pop_front();
            self.next_place += 1;
            write(&self.fetch(early)?)?;
        }
        Ok(())
    }

    fn fetch(&mut self, early: Early) -> io::Result<Box<[u8]>> {
        match early {
            Early::Held(result) => {
                self.held_bytes -= result.len();
                Ok(result)
            }
            Early::Spooled { offset, bytes } => {
                let mut result = vec![0; bytes];
                self.spool()?.read_exact_at(&mut result, offset)?;
                self.spooled -= 1;
                if self.spooled == 0 {
                    self.spool_bytes = 0;
                }
                Ok(result.into())
            }
        }
    }

    fn spool(&mut self) -> io::Result<&File> {
        let create = || tempfile::tempfile_in(&self.folder).or_else(|_| tempfile::tempfile());
        let spool = self.spool.take().map_or_else(create, Ok)?;
        Ok(self.spool.insert(spool))
    }
}
