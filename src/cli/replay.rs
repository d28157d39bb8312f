//! `stepserve replay`.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use tracing::level_filters::LevelFilter;

use super::engine::EngineFlags;
use super::host::HostShares;
use super::{CommandError, Target, block_on, print};
use crate::registry::{ModelPaths, Registry, ServerState};
use crate::replay::summary::RunInfo;
use crate::replay::text::LengthScale;
use crate::replay::{self, Ending, Finished, Pace, Selection, Server, Shard, Speed, Tolerance};
use crate::service::Service;
use crate::telemetry::logging;

/// Play a recording, a JSON Lines file or a trace against a server or a model
#[derive(Args)]
#[command(after_help = "Examples:
  stepserve replay traffic.mcap --model models-next --speed max --verify
  stepserve replay traffic.mcap --target 127.0.0.1:8001 --speed 4 --report load.html
  stepserve replay prompts.jsonl --model hf:HuggingFaceTB/SmolLM2-135M-Instruct --output answers.jsonl --resume")]
pub struct Replay {
    /// From `serve --record`; or JSON Lines, or an Azure or Mooncake trace, gzipped or not
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Run this model folder, GGUF file or folder of models in this process, with no server. Repeatable
    #[arg(long, value_name = "MODEL")]
    model: Vec<PathBuf>,
    /// The model for lines that name none [default: the only one that fits]. It also renames a single --model
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// A multiple of the recorded pace, or `max`
    #[arg(long, value_name = "X", default_value = "1")]
    speed: Speed,
    /// The most requests in flight [default: 64, or 4096 when they keep a pace]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,
    /// Compare each response with the recorded one
    #[arg(long)]
    verify: bool,
    /// For --verify: a float may differ by this share of the recorded value, plus --atol
    #[arg(long, value_name = "X", default_value = "1e-4", value_parser = tolerance)]
    rtol: f64,
    /// For --verify: the difference that is allowed whatever the value
    #[arg(long, value_name = "X", default_value = "1e-5", value_parser = tolerance)]
    atol: f64,
    /// Multiply a trace's lengths, for a model with a shorter context
    #[arg(long, value_name = "X")]
    length_scale: Option<LengthScale>,
    /// Only the file's first N requests
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Only part I of N, counting from 0 or from 1. No sequence is split
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Write the results, in the order of the requests: as MCAP for a name ending in .mcap, or else JSON Lines
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Go on from the results that --output already holds, unless their requests or models have changed
    #[arg(long, requires = "output")]
    resume: bool,
    /// Write a page of plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    engine: EngineFlags,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("expected a number from 0 up, such as 1e-4")
}

impl Replay {
    pub fn run(self) -> Result<(), CommandError> {
        self.check_flags()?;
        // Before any model loads, so that a wrong file costs no wait.
        let prepared = replay::prepare(replay::Settings {
            selection: Selection {
                file: self.file.clone(),
                length_scale: self.length_scale,
                limit: self.limit,
                shard: self.shard,
                verify: self.verify,
            },
            name: self.name.clone(),
            pace: Pace { speed: self.speed, concurrency: self.concurrency },
            tolerance: self.verify.then_some(Tolerance { relative: self.rtol, absolute: self.atol }),
            output: self.output.clone(),
            resume: self.resume,
        })?;
        if self.model.is_empty() {
            return block_on(async {
                let server = Server::Remote(Box::new(self.target.connect_when_loaded(None).await?));
                self.conclude(prepared.play(&server).await?)
            });
        }
        self.in_process(|server| block_on(async { self.conclude(prepared.play(&server).await?) }))
    }

    fn check_flags(&self) -> Result<(), CommandError> {
        // Not left to the parser, which would count STEPSERVE_TARGET as given.
        let names_target = std::env::args_os()
            .any(|word| word == "--target" || word.as_encoded_bytes().starts_with(b"--target="));
        if names_target && !self.model.is_empty() {
            return Err(CommandError::Input("give --target or --model, not both".into()));
        }
        let Some(report) = &self.report else { return Ok(()) };
        let place = |path: &Path| fs::canonicalize(path).or_else(|_| std::path::absolute(path)).ok();
        if [&self.file].into_iter().chain(&self.output).any(|other| place(other) == place(report)) {
            return Err(CommandError::Input(format!(
                "--report would overwrite {}; name another file",
                report.display()
            )));
        }
        // Found out now, and not after an hour's replay.
        let writable = match report.exists() {
            true => fs::OpenOptions::new().append(true).open(report).map(drop),
            false => fs::File::create_new(report).and_then(|_| fs::remove_file(report)),
        };
        writable.map_err(|error| CommandError::Input(format!("cannot write {}: {error}", report.display())))
    }

    fn in_process(&self, play: impl FnOnce(Server) -> Result<(), CommandError>) -> Result<(), CommandError> {
        // A download is worth a line. Otherwise the log would only disturb the progress bar.
        let downloads = self.model.iter().any(|model| model.to_string_lossy().starts_with("hf:"));
        let _traces = logging::start(false, if downloads { LevelFilter::INFO } else { LevelFilter::WARN })?;
        let is_single = ModelPaths::new(self.model.clone(), None).models()?.len() == 1;
        let paths = ModelPaths::new(self.model.clone(), self.name.clone().filter(|_| is_single));
        let (registry, worker_exit) =
            self.engine.start(paths, &HostShares::detect(), std::time::Duration::MAX)?;
        let registry = Arc::new(registry);
        let outcome = self.local(&registry).and_then(play);
        registry.workers.stop("the replay is over");
        let exit = worker_exit.blocking_recv();
        registry.clear();
        match exit {
            Ok(Err(fatal)) => Err(CommandError::Job(format!("the worker has died: {fatal}"))),
            _ => outcome,
        }
    }

    fn local(&self, registry: &Arc<Registry>) -> Result<Server, CommandError> {
        registry.load_all()?;
        registry.set_state(ServerState::Ready);
        Ok(Server::Local(Service::new(registry.clone(), Default::default())))
    }

    fn conclude(&self, finished: Finished) -> Result<(), CommandError> {
        let Finished { tally, elapsed, paced, first_difference, warnings, earlier_faults, ending } = finished;
        for warning in &warnings {
            eprintln!("warning: {warning}");
        }
        let first_difference =
            first_difference.map_or(String::new(), |first| format!(". The first: {first}"));
        // A terminal has just shown the warnings, but a file is read without them.
        let kept = warnings.into_iter().filter(|_| self.json || self.report.is_some());
        let models: Vec<_> = self.model.iter().map(|model| model.display().to_string()).collect();
        let summary = tally.finish(RunInfo {
            source: self.file.display().to_string(),
            target: if models.is_empty() {
                self.target.endpoint.target.to_string()
            } else {
                models.join(", ")
            },
            speed: self.speed.0.filter(|_| paced),
            verified: self.verify,
            elapsed,
            earlier_faults,
            stopped: match &ending {
                Ending::Complete => None,
                Ending::BadInput(error) => Some(error.to_string()),
                Ending::Stopped(cause) => Some(cause.clone()),
            },
            notices: kept.collect(),
        });
        print(if self.json { format!("{}\n", summary.json()) } else { summary.text() }.as_bytes())?;
        if let Some(report) = &self.report {
            let written = fs::write(report, summary.html());
            written
                .map_err(|error| CommandError::Job(format!("cannot write {}: {error}", report.display())))?;
        }
        let advice = if self.output.is_some() { "; --resume goes on from here" } else { "" };
        match ending {
            Ending::BadInput(error) => Err(CommandError::Input(format!("{error}{advice}"))),
            Ending::Stopped(cause) => Err(CommandError::Job(format!("{cause}{advice}"))),
            Ending::Complete => {
                summary.faults().map_or(Ok(()), |faults| Err(CommandError::Job(faults + &first_difference)))
            }
        }
    }
}
