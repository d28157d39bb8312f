//! Runs one job in a fresh process, and outlives whatever happens to it.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use super::journal::{Job, Journal, Note};
use crate::sys;
use crate::torch;

/// Holds the job. The process is otherwise started as this one was, and so reads the same flags.
pub const JOB_VARIABLE: &str = "STEPSERVE_CHECK_JOB";

const POLL: Duration = Duration::from_millis(5);
/// Linking libtorch from a cold disk is slow, and no fault of the model's.
const START_PATIENCE: Duration = Duration::from_secs(60);

pub struct Outcome {
    pub notes: Vec<Note>,
    pub death: Option<Death>,
}

/// A crash or a hang.
pub struct Death {
    /// Such as "crashed with SIGSEGV while loading".
    pub account: String,
    /// A server would have died too.
    pub served: bool,
}

/// `patience` bounds each load and each step, not the whole job.
pub fn run(job: &Job, patience: Duration) -> io::Result<Outcome> {
    let (journal, log) = (job.journal_path(), job.folder.join("log"));
    File::create(&journal)?;
    let mut child = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(JOB_VARIABLE, serde_json::to_string(job)?)
        // A package unpacks itself there, and a crash would leave it behind.
        .env("TMPDIR", &job.folder)
        // The probe ends when this closes, so it cannot outlive the survey.
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(File::create(&log)?)
        .spawn()?;
    let status = wait(&mut child, &journal, patience)?;

    let notes = Journal::read(&journal)?;
    if matches!(notes.last(), Some(Note::Finished)) {
        return Ok(Outcome { notes, death: None });
    }
    let doing = notes.iter().rev().find_map(|note| match note {
        Note::Doing { what, served } => Some((what.as_str(), *served)),
        _ => None,
    });
    let (what, served) = doing.unwrap_or(("starting", true));
    let account = match status {
        None => format!("hung for {} (--timeout) while {what}", humantime::format_duration(patience)),
        Some(status) => format!("{} while {what}{}", sys::describe_exit(status), last_words(&log)),
    };
    Ok(Outcome { notes, death: Some(Death { account, served }) })
}

/// `None` when it had to be killed.
fn wait(child: &mut Child, journal: &Path, patience: Duration) -> io::Result<Option<ExitStatus>> {
    let (mut length, mut grew) = (0, Instant::now());
    while grew.elapsed() < if length == 0 { patience.max(START_PATIENCE) } else { patience } {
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

fn last_words(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let line =
        torch::uncaught_exception(&text).or_else(|| text.lines().rfind(|line| !line.trim().is_empty()));
    line.map(|line| format!(": {:.300}", line.trim())).unwrap_or_default()
}
