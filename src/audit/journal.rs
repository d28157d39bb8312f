//! What passes between the auditor and its child processes. They are the same binary, so none of it is a stored format.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::report::{BatchFigures, Finding, ModeFigures, Setup, Severity};
use crate::sys;
use crate::torch::Mode;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(20);
/// A job that cannot write its journal has no other way to say so.
pub const UNWRITABLE_EXIT_CODE: u8 = 74;

#[derive(Serialize, Deserialize)]
pub struct AuditJob {
    pub mode: Mode,
    pub kind: JobKind,
    /// Which of the usable devices the model runs on, once a job has found that out.
    pub device: Option<usize>,
    /// Shared by all the jobs of an audit.
    pub folder: PathBuf,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum JobKind {
    /// The first mode that works is the reference, and leaves its results for the others to compare with.
    Measure { is_reference: bool },
    /// Looks for defects and times batches. `samples` is the index of those that worked in this mode.
    /// With `as_auto`, it warms up as a server would when the manifest names no mode.
    Examine { samples: usize, as_auto: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Entry {
    /// What the process is about to do, in case it crashes. `served` says whether a server would do it too.
    Activity {
        what: String,
        served: bool,
    },
    /// The model or the samples are wrong, whatever the mode.
    Refused(String),
    /// The job had a choice of devices, and only tried them. The last such entry is the index of the one to use.
    Placed(usize),
    Loaded(Setup),
    Failed(String),
    Measured {
        figures: ModeFigures,
        samples: usize,
        difference: Option<String>,
    },
    Checked(Finding),
    BatchSafe(bool),
    NaiveGrowth(usize),
    Swept(BatchFigures),
    /// Why the sweep went no further.
    SweepEnded(String),
    Finished,
}

/// A file rather than standard output, to which a program may print.
pub struct Journal {
    file: File,
    written: Cell<Instant>,
}

impl AuditJob {
    pub fn journal_path(&self) -> PathBuf {
        self.folder.join("journal")
    }
}

impl Journal {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::options().append(true).open(path)?, written: Cell::new(Instant::now()) })
    }

    /// Stops at an entry that a crash cut short.
    pub fn read(path: &Path) -> io::Result<Vec<Entry>> {
        let bytes = fs::read(path)?;
        Ok(serde_json::Deserializer::from_slice(&bytes).into_iter().map_while(Result::ok).collect())
    }

    pub fn record(&self, entry: Entry) {
        self.write(&serde_json::to_vec(&entry).expect("an entry is plain data"));
    }

    pub fn finding(&self, name: &str, status: Severity, message: String) {
        self.record(Entry::Checked(Finding { name: name.into(), status, message }));
    }

    pub fn begin(&self, what: impl Into<String>, served: bool) {
        self.record(Entry::Activity { what: what.into(), served });
    }

    /// Shows that the process is alive: the auditor takes a journal that stops growing for a hang.
    pub fn heartbeat(&self) {
        if self.written.get().elapsed() > HEARTBEAT_INTERVAL {
            self.write(b"\n");
        }
    }

    fn write(&self, bytes: &[u8]) {
        if (&self.file).write_all(bytes).is_err() {
            sys::exit(UNWRITABLE_EXIT_CODE);
        }
        self.written.set(Instant::now());
    }
}
