//! A replay's progress bar, which is drawn only on a terminal.

use std::io::{IsTerminal, stderr};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 10_000;

pub fn is_shown() -> bool {
    stderr().is_terminal()
}

pub struct ReplayProgress {
    bar: ProgressBar,
    requests: u64,
    faults: u64,
    fraction: f64,
}

impl ReplayProgress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {percent:>3}% {elapsed} {wide_msg}");
        let bar = ProgressBar::new(STEPS)
            .with_style(style.expect("the template is valid").progress_chars("=> "))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, requests: 0, faults: 0, fraction: 0.0 }
    }

    pub fn add(&mut self, fraction: f64, is_fault: bool) {
        self.requests += 1;
        self.faults += u64::from(is_fault);
        self.fraction = self.fraction.max(fraction);
    }

    pub fn draw(&self, in_flight: usize) {
        let Self { bar, requests, faults, fraction } = self;
        bar.set_position((fraction.min(1.0) * STEPS as f64) as u64);
        bar.set_message(format!("{requests} done, {in_flight} in flight, {faults} failed or mismatched"));
    }
}
