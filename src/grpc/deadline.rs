//! A call's gRPC deadline. tonic keeps it only until the response's headers, and then answers `CANCELLED`.

use std::time::Duration;

use axum::http::HeaderMap;
use tokio::time::Instant;

pub fn of(headers: &HeaderMap) -> Option<Instant> {
    Instant::now().checked_add(parse(headers.get("grpc-timeout")?.to_str().ok()?)?)
}

/// Up to eight digits, and a unit.
fn parse(timeout: &str) -> Option<Duration> {
    let (digits, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}
