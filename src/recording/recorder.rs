//! `serve --record`: a queue bounded in bytes, and the thread that empties it into rotating files.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::format::{Dropped, Topic, now_ns};
use super::rotation::RotatingFiles;
use crate::api::{Error, Result, invalid};
use crate::memory::{HostBudget, HostReservation};
use crate::telemetry::RecordingMetrics;

/// The most that a crash loses.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// The thread wakes once this much is queued. It is then still in the CPU's cache, and quick to write.
const EAGER_BYTES: usize = 128 << 10;
/// What a message takes beyond its data, in the queue and in the file.
const OVERHEAD_BYTES: usize = 48;
/// Records take at most half of the host budget, so that a slow disk leaves the rest to requests.
const HOST_SHARE_DIVISOR: usize = 2;
/// How long a disk that has stopped answering may hold up the server's exit.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct RecorderSettings {
    pub path: PathBuf,
    pub file_bytes: usize,
    pub queue_bytes: usize,
    pub host: Arc<HostBudget>,
}

enum Queued {
    Message { topic: Topic, time_ns: u64, data: Vec<u8>, _memory: Option<HostReservation> },
    Gap(Dropped),
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Queued>,
    closing: bool,
    closed: bool,
}

pub struct Recorder {
    queue: Mutex<Queue>,
    changed: Condvar,
    queued_bytes: AtomicUsize,
    limit_bytes: usize,
    /// What is queued, and what the thread has taken but not yet written.
    unwritten_bytes: AtomicUsize,
    host: Arc<HostBudget>,
    stopped: AtomicBool,
    /// The start, on the monotonic clock and on the wall clock. Times count from it, so that setting
    /// the clock does not change a recording's pace.
    began: (Instant, u64),
    requests: AtomicU64,
    streams: AtomicU64,
    /// The first file, unless it is a pipe or a device.
    created: Option<PathBuf>,
    metrics: RecordingMetrics,
}

impl Recorder {
    pub fn start(settings: RecorderSettings, metrics: RecordingMetrics) -> Result<Arc<Self>> {
        let refused = |error| invalid!("cannot record to {}: {error}", settings.path.display());
        let (files, first) = RotatingFiles::open(&settings.path, settings.file_bytes);
        // A full disk stops the recording but not the server, at the start as at any other time.
        let first = match first {
            Err(error) if !matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                return Err(refused(error));
            }
            first => first,
        };
        tracing::info!(file = %files.path.display(), "recording");
        metrics.active.set(1);
        let recorder = Arc::new(Self {
            queue: Mutex::default(),
            changed: Condvar::new(),
            queued_bytes: AtomicUsize::new(0),
            limit_bytes: settings.queue_bytes,
            unwritten_bytes: AtomicUsize::new(0),
            host: settings.host.clone(),
            stopped: AtomicBool::new(false),
            began: (Instant::now(), now_ns()),
            requests: AtomicU64::new(0),
            streams: AtomicU64::new(0),
            created: (first.is_ok() && files.rotates()).then(|| files.path.clone()),
            metrics,
        });
        let shared = recorder.clone();
        let spawned =
            std::thread::Builder::new().name("recorder".into()).spawn(move || shared.run(files, first));
        spawned.map_err(|error| Error::Internal(format!("cannot start the recorder: {error}")))?;
        Ok(recorder)
    }

    pub fn number_request(&self) -> u64 {
        self.requests.fetch_add(1, Relaxed) + 1
    }

    pub fn number_stream(&self) -> u64 {
        self.streams.fetch_add(1, Relaxed) + 1
    }

    /// Reserves memory to [`Self::push`] a message of `bytes`. If there is none, call [`Self::leave_out`].
    pub fn reserve(&self, bytes: usize) -> Option<HostReservation> {
        let has_room = self.queued_bytes.load(Relaxed) < self.limit_bytes && !self.stopped.load(Relaxed);
        // The file's writer copies a record into its chunk.
        let needed = 2 * (bytes + OVERHEAD_BYTES);
        let fits =
            2 * self.unwritten_bytes.load(Relaxed) + needed <= self.host.largest_bytes() / HOST_SHARE_DIVISOR;
        (has_room && fits).then(|| self.host.reserve_lasting(needed).ok())?
    }

    /// Never waits for the disk. An end needs no reservation, since each recorded request has only one.
    pub fn push(&self, topic: Topic, data: Vec<u8>, memory: Option<HostReservation>) {
        let mut queue = self.queue.lock();
        if !queue.closed {
            let bytes = data.len() + OVERHEAD_BYTES;
            self.unwritten_bytes.fetch_add(bytes, Relaxed);
            let time_ns = self.began.1 + self.began.0.elapsed().as_nanos() as u64;
            queue.entries.push_back(Queued::Message { topic, time_ns, data, _memory: memory });
            if self.queued_bytes.fetch_add(bytes, Relaxed) + bytes >= EAGER_BYTES {
                self.changed.notify_all();
            }
        }
    }

    pub fn leave_out(&self, topic: Topic) {
        self.metrics.dropped.inc();
        let (requests, responses) = if topic == Topic::Requests { (1, 0) } else { (0, 1) };
        let queue = &mut *self.queue.lock();
        match queue.entries.back_mut() {
            Some(Queued::Gap(gap)) => {
                gap.requests += requests;
                gap.responses += responses;
            }
            _ if queue.closed => {}
            _ => queue.entries.push_back(Queued::Gap(Dropped { requests, responses })),
        }
    }

    /// Writes what is queued, and ends the file.
    pub fn close(&self) {
        let mut queue = self.queue.lock();
        queue.closing = true;
        self.changed.notify_all();
        if self.changed.wait_while_for(&mut queue, |queue| !queue.closed, CLOSE_TIMEOUT).timed_out() {
            tracing::error!("the recording is cut short: its disk did not keep up");
        }
    }

    /// For a server that failed to start: its next try should get the same name.
    pub fn remove_if_empty(&self) {
        if let Some(path) = self.created.as_ref().filter(|_| self.requests.load(Relaxed) == 0) {
            _ = fs::remove_file(path);
        }
    }

    fn run(&self, mut files: RotatingFiles, first: io::Result<File>) {
        let mut taken = VecDeque::new();
        let begun = first.and_then(|file| files.begin(file));
        if let Err(error) = begun.and_then(|()| self.write_all(&mut files, &mut taken)) {
            let file = files.path.display();
            tracing::error!(%file, %error, "recording has stopped; serving goes on");
            files.abandon();
        }
        self.stopped.store(true, Relaxed);
        let mut queue = self.queue.lock();
        let unwritten = taken.into_iter().chain(queue.entries.drain(..));
        let lost =
            unwritten.filter(|entry| matches!(entry, Queued::Message { topic, .. } if *topic != Topic::Ends));
        self.metrics.dropped.inc_by(lost.count() as u64);
        // Last, so that whoever sees it stopped also sees what was lost.
        self.metrics.active.set(0);
        queue.closed = true;
        self.changed.notify_all();
    }

    /// After a failure, `taken` holds the entries that were not written.
    fn write_all(&self, files: &mut RotatingFiles, taken: &mut VecDeque<Queued>) -> io::Result<()> {
        // The file's writer keeps a buffer as large as its largest record.
        let chunk = self.host.empty();
        loop {
            let closing = self.take(taken);
            let (mut dropped, flush) = (0, !taken.is_empty());
            while let Some(entry) = taken.front() {
                match *entry {
                    Queued::Message { topic, time_ns, ref data, .. } => {
                        files.writer_for(data.len() + OVERHEAD_BYTES)?.write(topic, time_ns, data)?;
                        chunk.resize(chunk.bytes().max(data.len()));
                        self.unwritten_bytes.fetch_sub(data.len() + OVERHEAD_BYTES, Relaxed);
                        self.metrics.bytes.inc_by(data.len() as u64);
                    }
                    Queued::Gap(gap) => {
                        files.writer_for(OVERHEAD_BYTES)?.mark_dropped(gap)?;
                        dropped += gap.requests + gap.responses;
                    }
                }
                taken.pop_front();
            }
            if dropped > 0 {
                tracing::warn!(dropped, "the recording's disk is too slow, so messages were left out");
            }
            if closing {
                return files.end();
            }
            if flush {
                files.flush()?;
            }
        }
    }

    /// Waits until it is time to write, and says whether it is the last time.
    fn take(&self, entries: &mut VecDeque<Queued>) -> bool {
        let mut queue = self.queue.lock();
        let can_wait = |queue: &mut Queue| !queue.closing && self.queued_bytes.load(Relaxed) < EAGER_BYTES;
        self.changed.wait_while_for(&mut queue, can_wait, FLUSH_INTERVAL);
        std::mem::swap(entries, &mut queue.entries);
        self.queued_bytes.store(0, Relaxed);
        queue.closing
    }
}
