//! How fast a replay sends its requests.

use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::Duration;

/// A multiple of the recorded pace, or `None` for as fast as possible.
#[derive(Clone, Copy)]
pub struct Speed(pub Option<f64>);

impl FromStr for Speed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().trim_end_matches(['x', '×']).parse::<f64>() {
            _ if text.trim().eq_ignore_ascii_case("max") => Ok(Self(None)),
            Ok(speed) if speed.is_finite() && speed > 0.0 => Ok(Self(Some(speed))),
            _ => Err("expected a number above 0, or `max`"),
        }
    }
}

impl Speed {
    pub fn scale(self, recorded: Duration) -> Option<Duration> {
        // Longer than any replay, and short enough to add to an `Instant`.
        const MOST_SECONDS: f64 = 1e9;
        self.0.map(|speed| Duration::from_secs_f64((recorded.as_secs_f64() / speed).min(MOST_SECONDS)))
    }
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub speed: Speed,
    pub concurrency: Option<NonZeroUsize>,
}
