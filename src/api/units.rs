//! Sizes and durations as people write them.

use std::time::Duration;

use bytesize::ByteSize;

/// Reads `512MiB`, `2GB`, a count of bytes, or Kubernetes' `2Gi`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    match text.trim().parse::<ByteSize>() {
        Ok(ByteSize(bytes @ 1..)) => Ok(bytes as usize),
        _ => Err("expected a size above zero, such as 512MiB or 2Gi".into()),
    }
}

/// Reads `500ms`, `25s` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Longer than any wait, and short enough to add to an `Instant`.
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    match humantime::parse_duration(text) {
        Ok(duration) => Ok(duration.min(CENTURY)),
        Err(_) => Err("expected a duration with its unit, such as 500ms or 60s".into()),
    }
}

pub fn show_size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_decimal_and_kubernetes_units() {
        for (text, bytes) in [("512MiB", 512 << 20), ("2Gi", 2 << 30), ("1.5 kB", 1500), ("4096", 4096)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "0", "-1", "lots", "2 parsecs"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit() {
        assert_eq!(parse_duration("0.5s"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_duration("0s"), Ok(Duration::ZERO));
        assert!(parse_duration("60").is_err());
    }
}
