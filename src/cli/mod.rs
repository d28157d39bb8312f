//! The command line: one file for each subcommand.

mod check;
mod completions;
mod engine;
mod generate;
mod health;
mod host;
mod infer;
mod kserve;
mod lifecycle;
mod replay;
mod serve;
mod status;
mod target;
mod trim;

use clap::{Parser, Subcommand};
use target::Target;

use crate::api::Error;
use crate::sys;
use crate::wire::status::{Code, Status};

/// Serves autoregressive PyTorch models over gRPC: it runs their loop, batched at every step, in flat memory.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
#[command(after_help = "Exit codes: 0 success, 1 the job ran and failed, 2 bad usage or input.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Serve),
    Infer(infer::Infer),
    Generate(generate::Generate),
    Check(check::Check),
    Replay(replay::Replay),
    Status(status::Status),
    Health(health::Health),
    Trim(trim::Trim),
    Completions(completions::Completions),
}

/// Why a command did not succeed.
#[derive(Debug)]
enum CommandError {
    /// The job ran and failed.
    Job(String),
    /// Bad usage or input.
    Input(String),
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        Self::Input(error.to_string())
    }
}

impl From<Status> for CommandError {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::InvalidArgument | Code::NotFound => Self::Input(status.message().to_owned()),
            code => Self::Job(format!("{} ({code:?})", status.message())),
        }
    }
}

/// Runs the command that the process's arguments name, and exits.
pub fn main() -> ! {
    #[allow(deprecated, reason = "the post-quantum provider needs a long C build")]
    let tls_provider = rustls::crypto::ring::default_provider();
    _ = tls_provider.install_default();
    let outcome = match Cli::parse().command {
        Command::Serve(command) => command.run(),
        Command::Infer(command) => block_on(command.run()),
        Command::Generate(command) => block_on(command.run()),
        Command::Check(command) => command.run(),
        Command::Replay(command) => command.run(),
        Command::Trim(command) => block_on(command.run()),
        Command::Completions(command) => command.run(),
        Command::Status(command) => block_on(command.run()),
        Command::Health(command) => block_on(command.run()),
    };
    let (code, message) = match outcome {
        Ok(()) => sys::exit(0),
        Err(CommandError::Job(message)) => (1, message),
        Err(CommandError::Input(message)) => (2, message),
    };
    // A server's log may be JSON, and its last line should be too.
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{message}");
    } else {
        eprintln!("error: {message}");
    }
    sys::exit(code)
}

fn block_on(command: impl Future<Output = Result<(), CommandError>>) -> Result<(), CommandError> {
    block_on_threads(1, command)
}

fn block_on_threads(
    threads: usize,
    command: impl Future<Output = Result<(), CommandError>>,
) -> Result<(), CommandError> {
    let mut builder = match threads {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    // Tasks woken by the worker go first. Then a batch's answers are all queued before their connection
    // runs, and leave in one system call rather than one each.
    let runtime = builder.global_queue_interval(1).worker_threads(threads).enable_all().build();
    let runtime = runtime.map_err(|error| CommandError::Job(format!("cannot start: {error}")))?;
    let outcome = runtime.block_on(command);
    // A model may still be loading, and is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

/// Writes to standard output. Returns false if the reader has left, as `head` does, which is no failure.
fn print(text: &[u8]) -> Result<bool, CommandError> {
    match std::io::Write::write_all(&mut std::io::stdout(), text) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(CommandError::Job(format!("cannot write the result: {error}"))),
    }
}
