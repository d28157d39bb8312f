//! `--output`: results in the order of their requests, so that whatever a crash leaves is a clean beginning.

mod lines;
mod order;
mod recorded;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use self::order::ReorderBuffer;
use super::play::Played;
use crate::api::{Error, Result, invalid};

/// Of results that wait for the disk.
const QUEUE_BYTES: usize = 2 << 20;

/// A result that the file already holds.
pub struct EarlierResult {
    pub number: u64,
    pub id: String,
    pub fingerprint: String,
    /// It failed or mismatched.
    pub is_fault: bool,
}

trait Format: Send {
    /// Whatever `write` needs, as bytes that can wait on disk.
    fn render(&self, played: Played) -> io::Result<Vec<u8>>;
    fn write(&mut self, rendered: &[u8]) -> io::Result<()>;
    fn flush(&mut self) -> io::Result<()>;
    fn finish(self: Box<Self>, is_complete: bool) -> io::Result<()>;
}

pub struct Output {
    path: PathBuf,
    file: File,
    /// Of the whole lines in a file of JSON Lines. `None` for a recording.
    whole_bytes: Option<u64>,
}

impl Output {
    /// Shows `pass` each result that is there. Nothing in the file changes before `start`.
    pub fn open(path: &Path, resume: bool, pass: impl FnMut(EarlierResult) -> Result<()>) -> Result<Self> {
        let open = || {
            let file = lock(path)?;
            let has_results = file.metadata().map_err(unwritable)?.len() > 0;
            if has_results && !resume {
                return Err(invalid!("it exists; go on with it with --resume, or name another --output"));
            }
            let is_mcap = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("mcap"));
            let whole_bytes = match (is_mcap, has_results) {
                (true, true) => recorded::read(path, pass).map(|()| None)?,
                (true, false) => None,
                (false, true) => Some(lines::read(&file, pass)?),
                (false, false) => Some(0),
            };
            Ok(Self { path: path.to_owned(), file, whole_bytes })
        };
        open().map_err(|error| error.about(path.display()))
    }

    pub fn start(self) -> Result<ResultWriter> {
        let Self { path, file, whole_bytes } = self;
        let format = match whole_bytes {
            Some(bytes) => {
                lines::JsonLines::open(file, bytes).map(|lines| Box::new(lines) as Box<dyn Format>)
            }
            None => recorded::Mcap::open(&path, file).map(|mcap| Box::new(mcap) as _),
        };
        let mut format = format.map_err(|error| error.about(path.display()))?;
        let (sender, mut receiver) = mpsc::unbounded_channel::<QueuedResult>();
        // Beside the output, since the temporary folder may be in memory.
        let folder = path
            .canonicalize()
            .ok()
            .filter(|path| path.is_file())
            .and_then(|path| Some(path.parent()?.to_owned()));
        let mut order = ReorderBuffer::new(folder.unwrap_or_else(std::env::temp_dir));
        let write_all = move || {
            while let Some((place, played, _room)) = receiver.blocking_recv() {
                order.put(place, format.render(played)?, |rendered| format.write(rendered))?;
                if receiver.is_empty() {
                    format.flush()?;
                }
            }
            Ok(format)
        };
        let thread = std::thread::Builder::new().name("writer".into()).spawn(write_all);
        Ok(ResultWriter {
            thread: thread.map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?,
            room: Arc::new(Semaphore::new(QUEUE_BYTES)),
            sender,
            path,
        })
    }
}

fn lock(path: &Path) -> Result<File> {
    let is_plain = fs::metadata(path).map_or(true, |found| found.is_file());
    let file = OpenOptions::new().read(is_plain).append(true).create(true).open(path).map_err(unwritable)?;
    // Some file systems have no locks, which is no reason to refuse them.
    match is_plain.then(|| file.try_lock()) {
        Some(Err(TryLockError::WouldBlock)) => Err(invalid!("another replay is writing to it")),
        _ => Ok(file),
    }
}

fn unwritable(error: io::Error) -> Error {
    invalid!("cannot write to it: {error}")
}

/// A result with its place, and its share of the queue.
type QueuedResult = (u64, Played, OwnedSemaphorePermit);

pub struct ResultWriter {
    path: PathBuf,
    thread: JoinHandle<io::Result<Box<dyn Format>>>,
    sender: mpsc::UnboundedSender<QueuedResult>,
    room: Arc<Semaphore>,
}

impl ResultWriter {
    /// Places count from 0. If it fails, [`Self::finish`] says why.
    pub async fn put(&self, place: u64, played: Played) -> Result<(), String> {
        let responses = played.responses.iter().map(|(_, response)| 1024 + response.encoded_len());
        let bytes = played.job.bytes() + responses.sum::<usize>();
        let room = self.room.clone().acquire_many_owned(bytes.min(QUEUE_BYTES) as u32).await;
        self.sender
            .send((place, played, room.expect("it is never closed")))
            .map_err(|_| "the output failed".into())
    }

    pub fn finish(self, is_complete: bool) -> Result<(), String> {
        drop(self.sender);
        let format = self.thread.join().unwrap_or_else(|_| Err(io::Error::other("the writer failed")));
        let finished = format.and_then(|format| format.finish(is_complete));
        finished.map_err(|error| format!("cannot write {}: {error}", self.path.display()))
    }
}
