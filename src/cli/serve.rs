//! `stepserve serve`: its flags, and putting the server together.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::{BoolishValueParser, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;

use super::host::Host;
use super::lifecycle::Lifecycle;
use super::target::SECURITY;
use super::{Failure, block_on_threads};
use crate::api::units::{parse_duration, parse_size, show_size};
use crate::grpc::{Address, CredentialFiles, Credentials, Options};
use crate::llm::{BackendChoice, TextSettings};
use crate::program::Site;
use crate::registry::{Registry, Roots};
use crate::telemetry::logging;
use crate::torch::{self, DeviceChoice};
use crate::worker::{Intake, Settings, Worker};

const CROWDED_CPUS: usize = 4;

/// Serve models
#[derive(Args)]
#[command(after_help = "Examples:
  stepserve serve hf:HuggingFaceTB/SmolLM2-135M-Instruct
  stepserve serve models/chronos
  stepserve serve models --listen 0.0.0.0:8001 --listen unix:/run/stepserve.sock --memory 2Gi")]
pub struct Serve {
    /// A model folder, a Hugging Face folder, a folder of those, or hf:ORG/NAME[@REVISION]
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<PathBuf>,
    /// Where to serve gRPC: HOST:PORT or unix:PATH. Repeatable
    #[arg(
        long,
        env = "STEPSERVE_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:8001",
        value_delimiter = ','
    )]
    listen: Vec<Address>,
    /// Where to serve Prometheus metrics, at /metrics
    #[arg(long, env = "STEPSERVE_METRICS", value_name = "ADDR", default_value = "127.0.0.1:8002")]
    metrics: Address,
    /// The name of a single model [default: its folder's]
    #[arg(long, env = "STEPSERVE_NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, env = "STEPSERVE_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Compute threads [default: the cgroup's CPU quota]
    #[arg(long, env = "STEPSERVE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Budget for tensors, such as 512MiB or 2Gi [default: 60% of the cgroup's limit, or 90% of the GPU]
    #[arg(long, env = "STEPSERVE_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// The largest request or response
    #[arg(long, env = "STEPSERVE_MAX_MESSAGE", value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    max_message: usize,
    /// Budget for accepted requests and their unread answers [default: 15% of the cgroup's limit]
    #[arg(long, env = "STEPSERVE_MAX_QUEUE", value_name = "SIZE", value_parser = parse_size)]
    max_queue: Option<usize>,
    /// Give cached memory back to the system whenever the worker is idle
    #[arg(long, env = "STEPSERVE_LOW_MEMORY", value_parser = BoolishValueParser::new())]
    low_memory: bool,
    /// After SIGTERM, how long live sequences get to finish or move
    #[arg(long, env = "STEPSERVE_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "25s", value_parser = parse_duration)]
    drain_timeout: Duration,
    /// Fail the liveness probe once a single step has taken this long
    #[arg(long, env = "STEPSERVE_STUCK_AFTER", value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    stuck_after: Duration,
    /// Follow the model folders: load, reload and unload as they change
    #[arg(long, env = "STEPSERVE_WATCH", value_parser = BoolishValueParser::new())]
    watch: bool,
    /// How often --watch looks. It acts on a folder once two looks agree
    #[arg(long, env = "STEPSERVE_WATCH_INTERVAL", value_name = "DURATION", default_value = "1s", value_parser = parse_duration)]
    watch_interval: Duration,
    /// Let clients load and unload models, and trim memory
    #[arg(long, env = "STEPSERVE_ADMIN", value_parser = BoolishValueParser::new())]
    admin: bool,
    /// How to write the log, which goes to standard error
    #[arg(long, env = "STEPSERVE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// At `debug`, each request gets a line
    #[arg(long, env = "STEPSERVE_LOG_LEVEL", value_name = "LEVEL", default_value = "info", value_parser = log_levels())]
    log_level: LevelFilter,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    security: SecurityFlags,
}

#[derive(Args)]
#[command(next_help_heading = SECURITY)]
struct SecurityFlags {
    /// Serve TLS with this certificate chain, in PEM. These files are read again when they change
    #[arg(long, env = "STEPSERVE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, env = "STEPSERVE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Demand a client certificate from this authority, in PEM
    #[arg(long, env = "STEPSERVE_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// Demand one of this file's lines as a bearer token
    #[arg(long, env = "STEPSERVE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Language models")]
struct TextFlags {
    /// tuned (our CPU kernels), portable (libtorch's), or auto: the first of those that can run
    #[arg(long, env = "STEPSERVE_BACKEND", default_value = "auto")]
    backend: BackendChoice,
    /// The size of each model's KV cache [default: a share of --memory]
    #[arg(long, env = "STEPSERVE_KV_TOKENS", value_name = "N")]
    kv_tokens: Option<NonZeroUsize>,
    /// Tokens in a step. Fewer keep streams smoother while prompts are read [default: 256, or 2048 on a GPU]
    #[arg(long, env = "STEPSERVE_STEP_TOKENS", value_name = "N", value_parser = step_tokens())]
    step_tokens: Option<usize>,
    /// End a request whose client has read nothing for this long
    #[arg(long, env = "STEPSERVE_STALL_TIMEOUT", value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    stall_timeout: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn step_tokens() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 20)
}

fn log_levels() -> impl TypedValueParser<Value = LevelFilter> {
    PossibleValuesParser::new(["error", "warn", "info", "debug"])
        .try_map(|level| level.parse::<LevelFilter>())
}

impl Serve {
    pub fn run(self) -> Result<(), Failure> {
        let _traces = logging::start(matches!(self.log_format, LogFormat::Json), self.log_level)?;
        let SecurityFlags { tls_cert, tls_key, tls_client_ca, token_file } = self.security;
        let credentials = Credentials::load(CredentialFiles {
            identity: tls_cert.zip(tls_key),
            client_authority: tls_client_ca,
            tokens: token_file,
        })?;
        let host = Host::detect();
        let threads = self.threads.map_or(host.cpus, usize::from);
        // The remaining quarter is for libtorch's code, compiled weights and the transport.
        let (tensor_share, queue_share) = (host.memory_bytes / 100 * 60, host.memory_bytes / 100 * 15);
        let device =
            torch::prepare(self.device, threads, self.memory, tensor_share).map_err(Failure::Input)?;
        let memory = show_size(device.memory().limit_bytes);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), %device, threads, memory, "starting");

        let settings = Settings {
            low_memory: self.low_memory,
            crowded: host.cpus <= CROWDED_CPUS && threads >= host.cpus,
        };
        let (exited, worker_exit) = tokio::sync::oneshot::channel();
        let worker = Worker::spawn(device, settings, move |outcome| _ = exited.send(outcome))
            .map_err(|error| Failure::Job(format!("cannot start the worker: {error}")))?;
        let site = Site { device, max_message_bytes: self.max_message };
        let TextFlags { backend, kv_tokens, step_tokens, stall_timeout } = self.text;
        let text = TextSettings {
            backend,
            kv_tokens,
            step_tokens,
            stall_timeout,
            max_message_bytes: self.max_message,
        };
        let intake = Intake::new(self.max_queue.unwrap_or(queue_share));
        let lifecycle = Lifecycle {
            registry: Arc::new(Registry::new(
                Roots::new(self.models, self.name).may_be_empty(self.watch),
                site,
                text,
                worker,
                intake,
            )?),
            options: Options {
                max_message_bytes: self.max_message,
                admin: self.admin,
                stuck_after: self.stuck_after,
                credentials: Arc::new(credentials),
            },
            listen: self.listen,
            metrics: self.metrics,
            drain_timeout: self.drain_timeout,
            watch: self.watch.then_some(self.watch_interval),
        };
        // One thread moves more requests than a few cores can step, and hands none over to another.
        block_on_threads((host.cpus / 4).clamp(1, 8), lifecycle.run(worker_exit))
    }
}
