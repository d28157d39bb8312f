//! A download's progress: a bar on a terminal, and log lines anywhere else.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub struct DownloadProgress<'a> {
    file: &'a str,
    bar: ProgressBar,
    logged: Instant,
}

impl<'a> DownloadProgress<'a> {
    pub fn new(file: &'a str, resumed_bytes: u64, total_bytes: Option<u64>, show_bar: bool) -> Self {
        let bar = if show_bar { ProgressBar::no_length() } else { ProgressBar::hidden() };
        // The file's name is on the log line above, so the bar fits a narrow terminal.
        let template = match total_bytes {
            Some(_) => "[{bar:16}] {bytes} of {total_bytes}, {bytes_per_sec}",
            None => "{bytes}, {bytes_per_sec}",
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
        if let Some(total) = total_bytes {
            tracing::info!("downloading {file} ({})", ByteSize(total));
            bar.set_length(total);
        } else {
            tracing::info!("downloading {file}");
        }
        bar.update(|state| state.set_pos(resumed_bytes));
        // Resumed bytes must not count towards the rate.
        bar.reset_eta();
        Self { file, bar, logged: Instant::now() }
    }

    pub fn advance(&mut self, bytes: u64) {
        let Self { file, bar, logged } = self;
        bar.inc(bytes);
        if logged.elapsed() >= LOG_INTERVAL && bar.is_hidden() {
            *logged = Instant::now();
            let (done, rate) = (ByteSize(bar.position()), ByteSize(bar.per_sec() as u64));
            let of_total = bar.length().map_or(String::new(), |total| format!(" of {}", ByteSize(total)));
            tracing::info!("downloading {file}: {done}{of_total}, {rate}/s");
        }
    }
}
