//! The jobs of any kind of file, with their sequences numbered, and `--limit` and `--shard` applied.

use std::collections::HashMap;
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use super::history::History;
use crate::api::encoding::decoded;
use crate::api::{Result, invalid};
use crate::recording::{Reader, is_recording};
use crate::replay::job::{Expected, Job, SequenceKey};
use crate::replay::text::{self, LengthScale, Lines};

#[derive(Clone)]
pub struct Selection {
    pub file: PathBuf,
    pub length_scale: Option<LengthScale>,
    pub limit: Option<u64>,
    pub shard: Option<Shard>,
    pub verify: bool,
}

#[derive(Clone, Copy)]
pub struct Shard {
    index: u64,
    count: u64,
}

/// N/N is another name for 0/N, so that shards cover the work whether people count from 0 or from 1.
impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| text.trim().parse::<u64>().ok();
        match text.split_once('/').and_then(|(index, count)| number(index).zip(number(count))) {
            Some((index, count @ 1..)) if index <= count => Ok(Self { index: index % count, count }),
            _ => Err("expected I/N with I no more than N, such as 0/3"),
        }
    }
}

enum InputFile {
    Recording(Box<History>),
    /// With the number of lines, once that is known.
    Text(Box<Lines>, Arc<OnceLock<u64>>),
}

pub struct JobList {
    pub file: PathBuf,
    source: InputFile,
    limit: u64,
    shard: Shard,
    read: u64,
    read_all: bool,
    /// Sequences and lone requests so far. Shards take in turn those that are not branches.
    numbers: u64,
    open_sequences: HashMap<SequenceKey, OpenSequence>,
}

#[derive(Clone, Copy)]
struct OpenSequence {
    number: u64,
    unit: u64,
}

impl JobList {
    pub fn open(Selection { file, length_scale, limit, shard, verify }: &Selection) -> Result<Self> {
        let source = if is_recording(file) {
            if length_scale.is_some() {
                return Err(invalid!("--length-scale is for traces, and {} is a recording", file.display()));
            }
            InputFile::Recording(Box::new(History::new(Reader::open(file)?, *verify)))
        } else {
            let lines = text::open(file, length_scale.unwrap_or_default())
                .map_err(|error| error.about(file.display()))?;
            if *verify {
                return Err(invalid!(
                    "--verify needs a recording, and {} holds no responses; make one with --output FILE.mcap",
                    file.display()
                ));
            }
            InputFile::Text(Box::new(lines), Arc::default())
        };
        Ok(Self {
            file: file.clone(),
            source,
            limit: limit.unwrap_or(u64::MAX),
            shard: shard.unwrap_or(Shard { index: 0, count: 1 }),
            read: 0,
            read_all: false,
            numbers: 0,
            open_sequences: HashMap::new(),
        })
    }

    /// Counts a text file's lines, so that jobs can say how far through it they are. A large one is not waited for.
    pub fn measure(&self) {
        if let InputFile::Text(_, total) = &self.source {
            let (file, total) = (self.file.clone(), total.clone());
            let is_small = file.metadata().is_ok_and(|found| found.len() < 1 << 20);
            let count = move || _ = count_lines(&file).map(|lines| total.set(lines));
            if is_small { count() } else { _ = std::thread::Builder::new().spawn(count) }
        }
    }

    pub fn next(&mut self) -> Result<Option<Job>> {
        while self.read < self.limit {
            let Some(mut job) = self.read_job()? else {
                self.read_all = true;
                break;
            };
            self.read += u64::from(job.is_counted());
            job.share = job.share.max(self.read as f64 / self.limit as f64);
            self.place(&mut job);
            if job.unit % self.shard.count == self.shard.index {
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    pub fn warnings(&self) -> Vec<String> {
        match &self.source {
            InputFile::Recording(history) => history.warnings(self.read_all),
            InputFile::Text(..) => Vec::new(),
        }
    }

    fn read_job(&mut self) -> Result<Option<Job>> {
        let (lines, total) = match &mut self.source {
            InputFile::Recording(history) => return history.next(),
            InputFile::Text(lines, total) => (lines, total),
        };
        let job = lines.next().transpose().map_err(|error| error.about(self.file.display()))?;
        let share = |line: u64| total.get().map_or(0.0, |&total| line as f64 / total as f64);
        Ok(job.map(|job| Job { share: share(job.number), ..job }))
    }

    /// Gives the job its unit of work, and the numbers of its sequence and its source.
    fn place(&mut self, job: &mut Job) {
        let (key, source_key) = (job.sequence(), job.source());
        let source = source_key.as_ref().map(|key| match self.open_sequences.get(key) {
            Some(&source) if !job.missed_sequence => source,
            _ => self.new_sequence(),
        });
        job.source_number = source.map(|source| source.number);
        let earlier = key.as_ref().and_then(|key| self.open_sequences.remove(key));
        // A branch goes where its source is, even if it takes the id of a sequence that is elsewhere.
        let live =
            earlier.filter(|live| source.map_or(!job.missed_sequence, |source| source.unit == live.unit));
        let own = match source {
            Some(source) if key.is_some() && key == source_key => source,
            _ => live.unwrap_or_else(|| self.new_sequence()),
        };
        job.unit = source.unwrap_or(own).unit;
        let Some(key) = key else { return };
        job.sequence_number = Some(own.number);
        let has_failed =
            job.recorded.as_ref().is_some_and(|recorded| matches!(recorded.expected, Expected::Failure(..)));
        if let Some(earlier) = earlier.filter(|_| source.is_some() && has_failed && live.is_none()) {
            job.closes = true;
            self.open_sequences.insert(key, earlier);
            return;
        }
        job.closes |= live.is_none() && (job.missed_sequence || !job.starts());
        self.open_sequences.extend((!job.closes).then_some((key, OpenSequence { unit: job.unit, ..own })));
    }

    fn new_sequence(&mut self) -> OpenSequence {
        self.numbers += 1;
        OpenSequence { number: self.numbers - 1, unit: self.numbers - 1 }
    }
}

/// A pipe can be read only once, so it is not counted.
fn count_lines(file: &Path) -> Option<u64> {
    let mut text = decoded(file.is_file().then(|| std::fs::File::open(file))?.ok()?).ok()?;
    Some(std::iter::from_fn(|| text.skip_until(b'\n').ok().filter(|&bytes| bytes > 0)).count().max(1) as u64)
}
