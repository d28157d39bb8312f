//! What passes between the survey and its probes. Both are the same binary, so none of it is a stored format.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::report::{Batch, Check, Facts, Figures};
use crate::torch::Mode;

const PULSE: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub mode: Mode,
    pub task: Task,
    /// Which of the usable devices the model runs on, once a probe has found that out.
    pub device: Option<usize>,
    /// Shared by one survey's probes.
    pub folder: PathBuf,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Task {
    /// The first mode that works is the reference, and leaves its results for the others to compare with.
    Measure { is_reference: bool },
    /// With the index of the samples that worked in this mode.
    /// With `as_auto`, it warms up as a server would when the manifest names no mode.
    Examine { samples: usize, as_auto: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Note {
    /// What comes next, in case the process does not survive it, and whether a server would do it too.
    Doing {
        what: String,
        served: bool,
    },
    /// The model or the samples are wrong, whatever the mode.
    Refused(String),
    /// It had a choice of devices, and did nothing but try them. The last such note names the one to use.
    Placed(usize),
    Loaded(Facts),
    Failed(String),
    Measured {
        figures: Figures,
        samples: usize,
        difference: Option<String>,
    },
    Checked(Check),
    BatchSafe(bool),
    NaiveGrowth(usize),
    Swept(Batch),
    /// Why the sweep went no further.
    SweepEnded(String),
    Finished,
}

/// A file rather than standard output, to which a program may print.
pub struct Journal {
    file: File,
    written: Cell<Instant>,
}

impl Job {
    pub fn journal_path(&self) -> PathBuf {
        self.folder.join("journal")
    }
}

impl Journal {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::options().append(true).open(path)?, written: Cell::new(Instant::now()) })
    }

    /// Up to the first line that a crash cut short.
    pub fn read(path: &Path) -> io::Result<Vec<Note>> {
        let bytes = fs::read(path)?;
        Ok(serde_json::Deserializer::from_slice(&bytes).into_iter().map_while(Result::ok).collect())
    }

    pub fn note(&self, note: Note) {
        self.write(&serde_json::to_vec(&note).expect("a note is plain data"));
    }

    pub fn doing(&self, what: impl Into<String>, served: bool) {
        self.note(Note::Doing { what: what.into(), served });
    }

    /// A journal that stops growing means a hang.
    pub fn pulse(&self) {
        if self.written.get().elapsed() > PULSE {
            self.write(b"\n");
        }
    }

    fn write(&self, bytes: &[u8]) {
        // Nobody could be told of a failure. The survey sees a probe that never finished, and quotes this.
        (&self.file).write_all(bytes).expect("the temporary folder has room for a journal");
        self.written.set(Instant::now());
    }
}
