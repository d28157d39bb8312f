//! `stepserve check`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use indicatif::ProgressBar;

use super::host::HostShares;
use super::infer::input;
use super::{CommandError, print};
use crate::api::units::{parse_duration, parse_size};
use crate::api::{Error, quoted};
use crate::audit::{self, AuditedModel, JobRunner};
use crate::torch::{self, DeviceChoice, Devices};

/// Audit a step model before it ships: its modes, speed, memory, and whether it is safe to batch
#[derive(Args)]
#[command(
    after_help = "It exits with 1 when no mode works, the manifest's mode fails, rows mix with max_batch \
above 1, or the server would crash or refuse the model in its warm-up.

Examples:
  stepserve check models/frames
  stepserve check models/chronos --inputs sales.csv:units --memory 512MiB --json"
)]
pub struct Check {
    /// A model folder
    model: PathBuf,
    /// Real samples, written as for `infer --input`. Inputs that are left out are made up. Repeatable
    #[arg(short, long, alias = "input", value_name = "[NAME=]VALUE", allow_hyphen_values = true)]
    inputs: Vec<String>,
    /// The budget for tensors that the suggested max_batch must fit [default: as for serve]
    #[arg(long, env = "STEPSERVE_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, env = "STEPSERVE_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Compute threads [default: the cgroup's CPU quota]
    #[arg(long, env = "STEPSERVE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The model's version [default: the newest]
    #[arg(long, value_name = "N")]
    model_version: Option<u64>,
    /// A load or a step that takes this long counts as a hang
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    timeout: Duration,
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: input::TableFlags,
}

impl Check {
    pub fn run(self) -> Result<(), CommandError> {
        let model = AuditedModel::find(&self.model, self.model_version)?;
        match JobRunner::of_this_process() {
            None => self.audit(&model),
            Some(Ok(runner)) => {
                let host = HostShares::detect();
                let threads = self.threads.map_or(host.cpus, usize::from);
                let devices = torch::prepare(self.device, threads, self.memory, host.tensor_share());
                let devices = devices.map(Devices::usable).map_err(Error::Invalid);
                runner.run(&model, devices, &|taken| input::read_all(&self.inputs, self.table, taken, taken));
                Ok(())
            }
            Some(Err(error)) => Err(CommandError::Job(format!("cannot open the check's journal: {error}"))),
        }
    }

    fn audit(&self, model: &AuditedModel) -> Result<(), CommandError> {
        let spinner = ProgressBar::new_spinner();
        spinner.enable_steady_tick(Duration::from_millis(200));
        let report = audit::run(model, self.timeout, &|activity| spinner.set_message(activity.to_owned()));
        spinner.finish_and_clear();
        let report = report?;
        print(if self.json { format!("{:#}\n", report.to_json()) } else { report.to_text() }.as_bytes())?;
        match report.errors().into_iter().map(quoted).collect::<Vec<_>>().join(" and ").as_str() {
            "" => Ok(()),
            names => Err(CommandError::Job(format!("the model failed the check of {names}"))),
        }
    }
}
