//! When to try a request again, and after how long. The counts and waits are `huggingface_hub`'s.

use std::time::Duration;

use ureq::http::{HeaderMap, StatusCode};

use crate::api::{Error, Result};

const MAX_RETRIES: u32 = 5;
const MAX_DOUBLINGS: u32 = 3;

/// It is worth retrying if the error is [`Error::Unavailable`].
pub struct Failure {
    pub error: Error,
    /// How long the server asked us to wait.
    pub retry_after: Option<Duration>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

pub struct Backoff {
    first_pause: Duration,
    retries: u32,
}

impl Backoff {
    pub fn new(first_pause: Duration) -> Self {
        Self { first_pause, retries: 0 }
    }

    /// Sleeps until the next try, or returns the error if there is to be none.
    pub fn wait(&mut self, failure: Failure, made_progress: bool) -> Result<()> {
        let Some(pause) = self.next_pause(&failure, made_progress) else { return Err(failure.error) };
        tracing::warn!("{}; trying again in {}", failure.error, humantime::format_duration(pause));
        std::thread::sleep(pause);
        Ok(())
    }

    fn next_pause(&mut self, failure: &Failure, made_progress: bool) -> Option<Duration> {
        if !matches!(failure.error, Error::Unavailable(_)) {
            return None;
        }
        if made_progress {
            self.retries = 0;
            return Some(self.first_pause / 10);
        }
        if self.retries == MAX_RETRIES {
            return None;
        }
        let usual = self.first_pause * (1 << self.retries.min(MAX_DOUBLINGS));
        self.retries += 1;
        // The server's figure may have been rounded down.
        Some(failure.retry_after.map_or(usual, |asked| asked + self.first_pause))
    }
}

/// From a spent `RateLimit: "resolvers";r=0;t=SECONDS`, or else from `Retry-After: SECONDS`.
pub fn retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok();
    let limit = |key: &str| {
        let pairs = header("ratelimit")?.split([';', ',']).filter_map(|pair| pair.split_once('='));
        pairs.filter(|(name, _)| name.trim() == key).find_map(|(_, value)| value.trim().parse::<u32>().ok())
    };
    let reset = limit("t").filter(|_| status == StatusCode::TOO_MANY_REQUESTS && limit("r") == Some(0));
    let seconds = reset.or_else(|| header("retry-after")?.trim().parse().ok())?;
    Some(Duration::from_secs(seconds.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_and_progress_starts_the_count_again() {
        let mut backoff = Backoff::new(Duration::from_secs(1));
        let failure = Failure::from(Error::Unavailable("cut".into()));
        for _ in 0..2 {
            let pauses = std::iter::from_fn(|| backoff.next_pause(&failure, false));
            assert_eq!(Vec::from_iter(pauses), [1, 2, 4, 8, 8].map(Duration::from_secs));
            assert!(backoff.next_pause(&failure, true).is_some());
        }
        assert_eq!(backoff.next_pause(&Error::Internal("disk full".into()).into(), true), None);
    }
}
