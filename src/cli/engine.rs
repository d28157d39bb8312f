//! The flags that say how models run, and the workers and registry that they make.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use clap::{Args, ValueEnum};
use tokio::sync::oneshot;

use super::CommandError;
use super::host::HostShares;
use crate::api::units::{parse_duration, parse_size, show_size};
use crate::kernels;
use crate::llm::{BackendChoice, TextSettings};
use crate::program::RunSettings;
use crate::registry::{ModelPaths, Registry};
use crate::sys;
use crate::torch::{self, DeviceChoice};
use crate::worker::{Fatal, QueueBudget, WorkerSettings, Workers};

/// With this few cores, compute threads compete with the threads that move requests.
const CROWDED_CPUS: usize = 4;

pub type WorkerExit = oneshot::Receiver<Result<(), Fatal>>;

#[derive(Args)]
#[command(next_help_heading = "Running models")]
pub struct EngineFlags {
    /// cpu, cuda, cuda:N, or auto: the GPU for each model that has a program for one
    #[arg(long, env = "STEPSERVE_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Compute threads [default: the cgroup's CPU quota]
    #[arg(long, env = "STEPSERVE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Budget for tensors, such as 512MiB or 2Gi [default: up to 60% of the cgroup's limit, or 90% of what is free on the GPU]
    #[arg(long, env = "STEPSERVE_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// The largest request or response
    #[arg(long, env = "STEPSERVE_MAX_MESSAGE", value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    pub max_message: usize,
    /// Budget for accepted requests and their unread answers [default: 15% of the cgroup's limit]
    #[arg(long, env = "STEPSERVE_MAX_QUEUE", value_name = "SIZE", value_parser = parse_size)]
    max_queue: Option<usize>,
    /// How long a client may stall: in reading text, in sending over HTTP, or in moving one message whose room others need
    #[arg(long, env = "STEPSERVE_STALL_TIMEOUT", value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    pub stall_timeout: Duration,
    /// Give cached memory back to the system whenever the worker is idle
    #[arg(long, env = "STEPSERVE_LOW_MEMORY", value_parser = BoolishValueParser::new())]
    low_memory: bool,
    /// tuned (our CPU kernels), portable (libtorch's alone), or auto: the first of those that can run
    #[arg(long, env = "STEPSERVE_BACKEND", default_value = "auto")]
    backend: BackendChoice,
    /// On a GPU, whether to capture steps as CUDA graphs where that gives the same results
    #[arg(long, env = "STEPSERVE_CUDA_GRAPHS", value_name = "WHEN", default_value = "auto")]
    cuda_graphs: AutoOrOff,
    #[command(flatten)]
    text: TextFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum AutoOrOff {
    Auto,
    Off,
}

#[derive(Args)]
#[command(next_help_heading = "Language models")]
struct TextFlags {
    /// Quantise weights as they load, to q8_0 or q4_0. It saves memory and time on the tuned back end
    #[arg(long, env = "STEPSERVE_QUANTIZE", value_name = "TYPE")]
    quantize: Option<kernels::Quantization>,
    /// The size of each model's KV cache [default: a share of --memory]
    #[arg(long, env = "STEPSERVE_KV_TOKENS", value_name = "N")]
    kv_tokens: Option<NonZeroUsize>,
    /// Tokens in a step. Fewer keep streams smoother while prompts are read [default: 256, or 2048 on a GPU]
    #[arg(long, env = "STEPSERVE_STEP_TOKENS", value_name = "N", value_parser = step_tokens())]
    step_tokens: Option<usize>,
    /// On the tuned back end, whether to guess tokens from repeats in the text and check them in one step
    #[arg(long, env = "STEPSERVE_SPECULATE", value_name = "WHEN", default_value = "auto")]
    speculate: AutoOrOff,
}

fn step_tokens() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 20)
}

impl EngineFlags {
    /// Finds the models, but loads none.
    pub fn start(
        &self,
        paths: ModelPaths,
        host: &HostShares,
        stuck_after: Duration,
    ) -> Result<(Registry, WorkerExit), CommandError> {
        let threads = self.threads.map_or(host.cpus, usize::from);
        let devices = torch::prepare(self.device, threads, self.memory, host.tensor_share());
        let devices = devices.map_err(CommandError::Input)?.usable();
        let device = devices[0];
        let memory = show_size(device.memory().limit_bytes);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), %device, threads, memory, "starting");

        let settings = WorkerSettings {
            low_memory: self.low_memory,
            crowded: host.cpus <= CROWDED_CPUS && threads >= host.cpus,
            adapts_threads: !sys::spinning_is_set_by_user(),
        };
        let (exited, worker_exit) = oneshot::channel();
        let worker = Workers::spawn(&devices, settings, move |outcome| _ = exited.send(outcome))
            .map_err(|error| CommandError::Job(format!("cannot start the worker: {error}")))?;
        if !device.is_cpu() {
            let worker = worker.of(device).clone();
            torch::survive_poisoned_frees(device, move |fault| {
                worker.fail(Fatal(format!("the device failed: {fault}")));
            });
        }
        // gRPC can carry no more, and a response must be refused before its step and not as it is written.
        let max_message_bytes = self.max_message.min(u32::MAX as usize);
        let run_settings =
            RunSettings { device, max_message_bytes, cuda_graphs: self.cuda_graphs == AutoOrOff::Auto };
        let TextFlags { quantize, kv_tokens, step_tokens, speculate } = self.text;
        if matches!(self.backend, BackendChoice::Portable) {
            kernels::leave_programs_alone();
        }
        let text = TextSettings {
            backend: self.backend,
            quantization: quantize,
            kv_tokens,
            step_tokens,
            speculate: speculate == AutoOrOff::Auto,
            cuda_graphs: run_settings.cuda_graphs,
            stall_timeout: self.stall_timeout,
            max_message_bytes,
        };
        let queue_budget = QueueBudget::new(self.max_queue.unwrap_or(host.queue_share()));
        Ok((Registry::new(paths, run_settings, text, worker, queue_budget, stuck_after)?, worker_exit))
    }
}
