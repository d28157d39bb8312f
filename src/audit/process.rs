//! Runs one job in a child process, and notices if it crashes or hangs.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use super::journal::{AuditJob, Entry, Journal, UNWRITABLE_EXIT_CODE};
use crate::sys::{self, TemporaryFolder};
use crate::torch;

/// Passes the job to the child, which also gets this process's arguments and so reads the same flags.
pub const JOB_VARIABLE: &str = "STEPSERVE_CHECK_JOB";

const POLL: Duration = Duration::from_millis(5);
/// Linking libtorch from a cold disk is slow, and no fault of the model's.
const START_TIMEOUT: Duration = Duration::from_secs(60);

pub struct JobOutcome {
    pub entries: Vec<Entry>,
    pub crash: Option<Crash>,
}

/// A crash or a hang.
pub struct Crash {
    /// Such as "crashed with SIGSEGV while loading".
    pub description: String,
    /// Whether a server would have died too.
    pub served: bool,
}

/// `timeout` bounds each load and each step, not the whole job.
pub fn run(job: &AuditJob, timeout: Duration) -> io::Result<JobOutcome> {
    let (journal, log) = (job.journal_path(), job.folder.join("log"));
    let create = |path| File::create(path).map_err(|error| io::Error::other(TemporaryFolder::explain(error)));
    create(&journal)?;
    let mut child = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(JOB_VARIABLE, serde_json::to_string(job)?)
        // A package unpacks itself there, and a crash would leave it behind.
        .env("TMPDIR", &job.folder)
        // The child ends when this closes, so it cannot outlive its parent.
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(create(&log)?)
        .spawn()?;
    let status = wait(&mut child, &journal, timeout)?;
    if status.and_then(|status| status.code()) == Some(UNWRITABLE_EXIT_CODE.into()) {
        return Err(io::Error::other(TemporaryFolder::explain("it is full, or a write to it failed")));
    }

    let entries = Journal::read(&journal)?;
    if matches!(entries.last(), Some(Entry::Finished)) {
        return Ok(JobOutcome { entries, crash: None });
    }
    let activity = entries.iter().rev().find_map(|entry| match entry {
        Entry::Activity { what, served } => Some((what.as_str(), *served)),
        _ => None,
    });
    let (what, served) = activity.unwrap_or(("starting", true));
    let description = match status {
        None => format!("hung for {} (--timeout) while {what}", humantime::format_duration(timeout)),
        Some(status) => format!("{} while {what}{}", sys::describe_exit(status), logged_cause(&log)),
    };
    Ok(JobOutcome { entries, crash: Some(Crash { description, served }) })
}

/// `None` when it had to be killed.
fn wait(child: &mut Child, journal: &Path, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let (mut length, mut grew) = (0, Instant::now());
    while grew.elapsed() < if length == 0 { timeout.max(START_TIMEOUT) } else { timeout } {
        thread::sleep(POLL);
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        let now = fs::metadata(journal)?.len();
        if now > length {
            (length, grew) = (now, Instant::now());
        }
    }
    child.kill()?;
    child.wait().map(|_| None)
}

fn logged_cause(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let line =
        torch::uncaught_exception(&text).or_else(|| text.lines().rfind(|line| !line.trim().is_empty()));
    line.map(|line| format!(": {:.300}", line.trim())).unwrap_or_default()
}
