//! A download's progress: a bar on a terminal, and log lines anywhere else.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use bytesize::ByteSize;

const BAR_CELLS: usize = 16;
const BAR_INTERVAL: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// Back to the start of the line, and erase it.
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct Progress<'a> {
    file: &'a str,
    resumed_bytes: u64,
    received_bytes: u64,
    total_bytes: Option<u64>,
    has_bar: bool,
    started: Instant,
    shown: Instant,
}

impl<'a> Progress<'a> {
    pub fn new(file: &'a str, resumed_bytes: u64, total_bytes: Option<u64>, show_bar: bool) -> Self {
        match total_bytes {
            Some(total) => tracing::info!("downloading {file} ({})", ByteSize(total)),
            None => tracing::info!("downloading {file}"),
        }
        let (has_bar, now) = (show_bar && stderr().is_terminal(), Instant::now());
        Self { file, resumed_bytes, received_bytes: 0, total_bytes, has_bar, started: now, shown: now }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.received_bytes += bytes;
        if self.shown.elapsed() < if self.has_bar { BAR_INTERVAL } else { LOG_INTERVAL } {
            return;
        }
        self.shown = Instant::now();
        let done = self.resumed_bytes + self.received_bytes;
        let rate = ByteSize((self.received_bytes as f64 / self.started.elapsed().as_secs_f64()) as u64);
        let of_total = self.total_bytes.map_or(String::new(), |total| format!(" of {}", ByteSize(total)));
        let figures = format!("{}{of_total}, {rate}/s", ByteSize(done));
        if self.has_bar {
            let share = self.total_bytes.map_or(0.0, |total| (done as f64 / total as f64).min(1.0));
            let filled = "=".repeat((share * BAR_CELLS as f64) as usize);
            // The name is on the log line above. Left out here, the bar fits a narrow terminal.
            let _ = write!(stderr(), "{CLEAR_LINE}[{filled:BAR_CELLS$}] {figures}");
        } else {
            tracing::info!("downloading {}: {figures}", self.file);
        }
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        if self.has_bar {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
    }
}
