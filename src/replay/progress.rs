//! A replay's progress bar, which is drawn only on a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 10_000;

pub struct ReplayProgress {
    bar: ProgressBar,
    requests: u64,
    faults: u64,
    share: f64,
}

impl ReplayProgress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {percent:>3}% {elapsed} {wide_msg}");
        let bar = ProgressBar::new(STEPS)
            .with_style(style.expect("the template is valid").progress_chars("=> "))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, requests: 0, faults: 0, share: 0.0 }
    }

    pub fn add(&mut self, share: f64, is_fault: bool) {
        self.requests += 1;
        self.faults += u64::from(is_fault);
        self.share = self.share.max(share);
    }

    pub fn draw(&self, in_flight: usize) {
        let Self { bar, requests, faults, share } = self;
        bar.set_position((share.min(1.0) * STEPS as f64) as u64);
        bar.set_message(format!("{requests} done, {in_flight} in flight, {faults} failed or mismatched"));
    }
}
