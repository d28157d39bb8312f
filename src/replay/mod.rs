//! Plays a stream of requests against a server or a model. docs/replay.md is the manual.
//!
//! A thread reads the file into jobs (`input`). One task sends them as they fall due (`engine`, `play`),
//! and another thread writes the results in the order of the file (`output`).

mod amend;
mod catalog;
mod compare;
mod count;
mod engine;
pub(crate) mod input;
pub(crate) mod job;
mod lost_outputs;
mod output;
mod pace;
mod play;
mod progress;
mod server;
pub mod summary;
pub mod text;

use std::path::PathBuf;
use std::time::Duration;

use self::catalog::Catalog;
pub use self::compare::Tolerance;
use self::engine::Engine;
use self::input::{JobList, JobReader, Resumption};
pub use self::input::{Selection, Shard};
use self::output::Output;
pub use self::pace::{Pace, Speed};
pub use self::server::Server;
use self::summary::Measurements;
use crate::api::{Error, Result};

pub struct Settings {
    pub selection: Selection,
    /// The model for requests that name none.
    pub name: Option<String>,
    pub pace: Pace,
    /// Given in order to verify.
    pub tolerance: Option<Tolerance>,
    pub output: Option<PathBuf>,
    pub resume: bool,
}

/// A replay whose files are open, and known to belong together.
pub struct Prepared {
    settings: Settings,
    jobs: JobList,
    output: Option<Output>,
    resumption: Resumption,
}

pub enum Ending {
    Complete,
    /// The requests before the fault in the file were played.
    BadInput(Error),
    /// With the cause.
    Stopped(String),
}

pub struct Finished {
    pub tally: Measurements,
    pub elapsed: Duration,
    /// Some request had a time to keep.
    pub paced: bool,
    /// The first few, a sentence each.
    pub differences: Vec<String>,
    pub warnings: Vec<String>,
    /// Failures and mismatches among the results that were there before.
    pub earlier_faults: u64,
    pub ending: Ending,
}

pub fn prepare(settings: Settings) -> Result<Prepared> {
    let jobs = JobList::open(&settings.selection)?;
    let mut resumption = Resumption::new(&settings.selection);
    let open = |path: &PathBuf| Output::open(path, settings.resume, |earlier| resumption.pass(earlier));
    let output = settings.output.as_ref().map(open).transpose()?;
    Ok(Prepared { settings, jobs, output, resumption })
}

impl Prepared {
    pub async fn play(self, server: &Server) -> Result<Finished> {
        let Self { settings, jobs, output, resumption } = self;
        let catalog = Catalog::fetch(server, settings.name).await;
        let (earlier, earlier_faults) = (resumption.results, resumption.faults);
        if earlier > 0 {
            eprintln!("resuming after {earlier} results");
        }
        let reader = JobReader::start(jobs, resumption, catalog)?;
        let output = output.map(Output::start).transpose()?;
        let finished = Engine::run(server, reader, output, settings.pace, settings.tolerance).await?;
        Ok(Finished { earlier_faults, ..finished })
    }
}
