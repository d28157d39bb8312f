//! `stepserve serve`: its flags, and putting the server together.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;

use super::engine::EngineFlags;
use super::host::HostShares;
use super::lifecycle::Lifecycle;
use super::target::SECURITY;
use super::{CommandError, block_on_threads};
use crate::api::units::{parse_duration, parse_size};
use crate::http::{AllowedHost, AllowedOrigin, Guard};
use crate::net::{Address, ConnectionLimit, CredentialFiles, Credentials, Frontend, MessageBudget};
use crate::recording::{Recorder, RecorderSettings};
use crate::registry::{ModelPaths, Registry, Storage};
use crate::service::{Regions, Service, ServiceSettings};
use crate::store::{self, StoreSettings};
use crate::sys;
use crate::telemetry::logging;

const LEAST_RECORDING_QUEUE_BYTES: usize = 8 << 20;

/// Serve models
#[derive(Args)]
#[command(after_help = "Examples:
  stepserve serve hf:HuggingFaceTB/SmolLM2-135M-Instruct
  stepserve serve SmolLM2-1.7B-Instruct-Q4_K_M.gguf
  stepserve serve models/chronos
  stepserve serve models --listen 0.0.0.0:8001 --listen unix:/run/stepserve.sock --memory 2Gi")]
pub struct Serve {
    /// A model folder, a Hugging Face folder, a GGUF file, a folder of those, or hf:ORG/NAME[@REVISION][:FILE.gguf]
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<PathBuf>,
    /// Where to serve gRPC and HTTP: HOST:PORT or unix:PATH. Repeatable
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
    /// Who may connect to a unix: address, as chmod's octal digits
    #[arg(long, env = "STEPSERVE_SOCKET_MODE", value_name = "MODE", default_value = "660", value_parser = parse_mode)]
    socket_mode: u32,
    /// Connections that may be open for more than health [default: 4096, or half of `ulimit -n` if that is less]
    #[arg(long, env = "STEPSERVE_MAX_CONNECTIONS", value_name = "N")]
    max_connections: Option<NonZeroUsize>,
    /// The name of a single model [default: its folder's]
    #[arg(long, env = "STEPSERVE_NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// After SIGTERM, how long live sequences get to finish or move
    #[arg(long, env = "STEPSERVE_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "25s", value_parser = parse_duration)]
    drain_timeout: Duration,
    /// Report a step or a load that makes no progress for this long. A stuck step also fails the probes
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
    /// Let clients pass tensors through files in /dev/shm, which they can then make the server read and write
    #[arg(long, env = "STEPSERVE_SHARED_MEMORY", value_parser = BoolishValueParser::new())]
    shared_memory: bool,
    /// How to write the log, which goes to standard error
    #[arg(long, env = "STEPSERVE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Write a line to the log for each request, whatever the level
    #[arg(long, env = "STEPSERVE_ACCESS_LOG", value_parser = BoolishValueParser::new())]
    access_log: bool,
    /// The least severe lines to log
    #[arg(long, env = "STEPSERVE_LOG_LEVEL", value_name = "LEVEL", default_value = "info", value_parser = log_levels())]
    log_level: LevelFilter,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    recording: RecordingFlags,
    #[command(flatten)]
    security: SecurityFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Durable sequences")]
struct StateFlags {
    /// Keep durable sequences in this folder, or at s3://BUCKET/PREFIX with the usual AWS_ variables
    #[arg(long, env = "STEPSERVE_STATE_DIR", value_name = "PLACE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    state_dir: Option<String>,
    /// How often a durable sequence that has changed is written
    #[arg(long, env = "STEPSERVE_CHECKPOINT_EVERY", value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    checkpoint_every: Duration,
    /// Delete stored state that nobody has touched for this long
    #[arg(long, env = "STEPSERVE_STATE_TTL", value_name = "DURATION", default_value = "7d", value_parser = parse_ttl)]
    state_ttl: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Recording")]
struct RecordingFlags {
    /// Write every request and response to this MCAP file, for `replay`. A file that exists is kept
    #[arg(long, env = "STEPSERVE_RECORD", value_name = "FILE")]
    record: Option<PathBuf>,
    /// At this size, go on in a file with the next number
    #[arg(long, env = "STEPSERVE_RECORD_SIZE", value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
    record_size: usize,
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
    /// Let web pages from this origin call the server, such as http://localhost:3000, or * for any. Repeatable
    #[arg(long, env = "STEPSERVE_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<AllowedOrigin>,
    /// A name, beside localhost, by which HTTP clients reach a loopback address that needs no credentials. Repeatable
    #[arg(long, env = "STEPSERVE_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<AllowedHost>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn log_levels() -> impl TypedValueParser<Value = LevelFilter> {
    PossibleValuesParser::new(["error", "warn", "info", "debug"])
        .try_map(|level| level.parse::<LevelFilter>())
}

fn parse_ttl(text: &str) -> Result<Duration, String> {
    parse_duration(text)
        .and_then(|ttl| if ttl.as_secs() > 0 { Ok(ttl) } else { Err("expected 1s or more".into()) })
}

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777);
    mode.ok_or("expected three octal digits, such as 660")
}

impl Serve {
    pub fn run(self) -> Result<(), CommandError> {
        let _traces = logging::start(matches!(self.log_format, LogFormat::Json), self.log_level)?;
        let SecurityFlags { tls_cert, tls_key, tls_client_ca, token_file, allow_origin, allow_host } =
            self.security;
        let credentials = Credentials::load(CredentialFiles {
            identity: tls_cert.zip(tls_key),
            client_authority: tls_client_ca,
            tokens: token_file,
        })?;
        let host = HostShares::detect();
        let max_connections = host.connections(self.max_connections).map_err(CommandError::Input)?;
        super::kserve::wait_for_models(&self.models);
        let paths = ModelPaths::new(self.models, self.name).may_be_empty(self.watch);
        let (mut registry, worker_exit) = self.engine.start(paths, &host, self.stuck_after)?;
        registry.storage = self.state.open(&registry)?;
        let registry = Arc::new(registry);
        host.limit(
            registry.queue_budget.host(),
            registry.workers.devices().into_iter().find(|device| device.is_cpu()),
        );
        let serve = async {
            sys::survive_file_size_limit();
            let recorder = self.recording.start(&registry, self.engine.max_message)?;
            let frontend = Frontend {
                credentials: Arc::new(credentials),
                connections: ConnectionLimit::new(max_connections),
                messages: MessageBudget::new(
                    &registry.queue_budget,
                    self.engine.max_message,
                    self.engine.stall_timeout,
                ),
            };
            let settings = ServiceSettings {
                admin: self.admin,
                access_log: self.access_log,
                recorder: recorder.clone(),
                regions: (self.shared_memory)
                    .then(|| Regions::new(host.regions(max_connections), self.engine.max_message)),
            };
            let lifecycle = Lifecycle {
                service: Service::new(registry.clone(), settings),
                frontend: Arc::new(frontend),
                registry,
                guard: Guard { origins: allow_origin, hosts: allow_host },
                listen: self.listen,
                metrics: self.metrics,
                socket_mode: self.socket_mode,
                drain_timeout: self.drain_timeout,
                watch: self.watch.then_some(self.watch_interval),
            };
            let outcome = lifecycle.run(worker_exit).await;
            if let Some(recorder) = recorder {
                recorder.close();
                if outcome.is_err() {
                    recorder.remove_if_empty();
                }
            }
            outcome
        };
        // One thread moves more requests than a few cores can step, and hands none over to another.
        block_on_threads((host.cpus / 4).clamp(1, 8), serve)
    }
}

impl StateFlags {
    fn open(self, registry: &Registry) -> Result<Storage, CommandError> {
        let Self { state_dir: Some(place), checkpoint_every, state_ttl: ttl } = self else {
            return Ok(Storage::Missing);
        };
        let host = registry.queue_budget.host().clone();
        // Checkpoints are what keeps a busy sequence from expiring.
        let checkpoint_every = checkpoint_every.min(ttl / 4);
        Ok(Storage::Store(store::open(StoreSettings { place, checkpoint_every, ttl, host })?))
    }
}

impl RecordingFlags {
    fn start(
        self,
        registry: &Registry,
        max_message_bytes: usize,
    ) -> Result<Option<Arc<Recorder>>, CommandError> {
        let Some(path) = self.record else { return Ok(None) };
        let queue_bytes = max_message_bytes.max(LEAST_RECORDING_QUEUE_BYTES);
        let settings = RecorderSettings {
            path,
            file_bytes: self.record_size,
            queue_bytes,
            host: registry.queue_budget.host().clone(),
        };
        Ok(Some(Recorder::start(settings, registry.metrics.recording.clone())?))
    }
}
