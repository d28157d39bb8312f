//! Plays a stream of requests against a server or a model. docs/replay.md is the manual.
//!
//! A thread reads the file into jobs (`input`). One task sends them as they fall due (`engine`, `play`),
//! and another thread writes the results in the order of the file (`output`).

mod amend;
mod catalog;
mod compare;
mod count;
mod counterparts;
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
use crate::api::{Error, Result, quoted};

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

impl Settings {
    /// The flags that change a result, if results are written. Results store this text.
    fn result_flags(&self) -> Option<String> {
        let verify =
            |Tolerance { relative, absolute }| format!("--verify --rtol {relative} --atol {absolute}");
        let scale = self.selection.length_scale.map(|scale| format!("--length-scale {scale}"));
        self.output.as_ref().map(|_| self.tolerance.map(verify).or(scale).unwrap_or_default())
    }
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
    /// The earliest in the file.
    pub first_difference: Option<String>,
    pub warnings: Vec<String>,
    /// Failures and mismatches among the results that were there before.
    pub earlier_faults: u64,
    pub ending: Ending,
}

pub fn prepare(settings: Settings) -> Result<Prepared> {
    let jobs = JobList::open(&settings.selection)?;
    let mut resumption = Resumption::new(&settings.selection, settings.result_flags());
    let open = |path: &PathBuf| Output::open(path, settings.resume, |earlier| resumption.pass(earlier));
    let output = settings.output.as_ref().map(open).transpose()?;
    Ok(Prepared { settings, jobs, output, resumption })
}

impl Prepared {
    pub async fn play(self, server: &Server) -> Result<Finished> {
        let Self { settings, jobs, output, mut resumption } = self;
        let catalog = Catalog::fetch(server, settings.name).await;
        if let Some(path) = &settings.output {
            resumption.compare_models(&catalog).map_err(|error| error.about(path.display()))?;
        }
        let Resumption { results: earlier, faults: earlier_faults, unchecked, .. } = resumption;
        if earlier > 0 {
            eprintln!("resuming after {earlier} results");
        }
        let before = catalog.fingerprints.clone();
        let output = output.map(Output::start).transpose()?;
        let reader = JobReader::start(jobs, resumption, catalog)?;
        let mut finished = Engine::run(server, reader, output, settings.pace, settings.tolerance).await?;
        finished.warnings.extend((unchecked > 0).then(|| {
            format!(
                "{unchecked} of the earlier results lack a fingerprint of their request or model, so --resume \
                 cannot tell whether that has changed"
            )
        }));
        // A server that has been interrupted or has gone may never answer.
        if !matches!(finished.ending, Ending::Stopped(_)) {
            for (model, now) in Catalog::fetch(server, None).await.fingerprints {
                if before.get(&model).is_some_and(|then| *then != now) && finished.tally.has_model(&model) {
                    let warning = "changed during the replay, so its answers may come from before or after";
                    finished.warnings.push(format!("model {} {warning}", quoted(&model)));
                }
            }
        }
        Ok(Finished { earlier_faults, ..finished })
    }
}
