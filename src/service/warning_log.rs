//! Logs the warnings that requests draw, at a rate that no client can raise.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(600);
const LINES_PER_PERIOD: usize = 16;

/// The lines of the last period: when, for which model, and what.
#[derive(Default)]
pub struct WarningLog(Mutex<Vec<(Instant, String, String)>>);

impl WarningLog {
    pub fn write(&self, model: &str, warning: &str) {
        if self.admit(model, warning, Instant::now()) {
            tracing::warn!(model, warning, "a request has a parameter that is ignored");
        }
    }

    fn admit(&self, model: &str, warning: &str, now: Instant) -> bool {
        let mut lines = self.0.lock();
        lines.retain(|&(written, ..)| now.saturating_duration_since(written) < PERIOD);
        let is_due =
            lines.len() < LINES_PER_PERIOD && !lines.iter().any(|line| line.1 == model && line.2 == warning);
        if is_due {
            lines.push((now, model.to_owned(), warning.to_owned()));
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_logged_again_after_a_period_and_so_is_one_that_had_no_room() {
        let (log, start) = (WarningLog::default(), Instant::now());
        let admitted = |now| (0..100).filter(|number| log.admit("m", &number.to_string(), now)).count();
        assert_eq!(admitted(start), LINES_PER_PERIOD);
        assert_eq!(admitted(start + PERIOD - Duration::from_secs(1)), 0);
        assert!(log.admit("m", "99", start + PERIOD));
        assert_eq!(admitted(start + PERIOD), LINES_PER_PERIOD - 1);
    }
}
