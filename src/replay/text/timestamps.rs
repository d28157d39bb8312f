//! Turns each timestamp into the time since the file's first one.

use std::time::Duration;

use super::warn;
use crate::api::date::{self, Readings};
use crate::api::{Result, invalid, quoted};
use crate::wire::json::fields::expected;

const NANOS_PER_MILLI: i128 = 1_000_000;

/// Times of different kinds have no common origin.
#[derive(Clone, Copy, PartialEq)]
enum TimeKind {
    Milliseconds,
    Date,
    ZonedDate,
}

impl TimeKind {
    fn name(self) -> &'static str {
        match self {
            Self::Milliseconds => "milliseconds",
            Self::Date => "a date without a time zone",
            Self::ZonedDate => "a date with a time zone",
        }
    }
}

pub struct TimestampParser {
    /// The file is a table, so a spreadsheet may have saved it.
    in_table: bool,
    /// The first timestamp. An order of day, month and year is struck out once a line does not fit it.
    origin: Option<(TimeKind, Readings)>,
    latest: Duration,
}

impl TimestampParser {
    pub fn new(in_table: bool) -> Self {
        Self { in_table, origin: None, latest: Duration::ZERO }
    }

    pub fn read(&mut self, text: &str, line: u64) -> Result<Duration> {
        let nanos = self.since_origin(text.trim(), line).map_err(|error| error.about("timestamp"))?;
        if nanos < self.latest.as_nanos() as i128 {
            let problem = "its time is before an earlier line's. Such lines are sent in the file's order; sort \
                           the file to keep their pace";
            warn("order", line, problem);
        } else {
            self.latest = Duration::from_nanos_u128(nanos as u128);
        }
        Ok(self.latest)
    }

    /// An unknown order of day and month is an error only if it changes the result.
    fn since_origin(&mut self, text: &str, line: u64) -> Result<i128> {
        let (kind, readings) = parse(text)?;
        if self.origin.is_none() {
            self.check_unit(text, line)?;
        }
        let (first_kind, origins) = self.origin.get_or_insert((kind, readings));
        if kind != *first_kind {
            return Err(expected(&format!("{}, as on earlier lines", first_kind.name()), text));
        }
        let spans: Readings = std::array::from_fn(|order| Some(readings[order]? - origins[order]?));
        let mut possible = spans.into_iter().flatten();
        let span = possible
            .next()
            .ok_or_else(|| expected("day, month and year in the earlier lines' order", text))?;
        if possible.any(|other| other != span) {
            return Err(invalid!(
                "{} does not show which is the day and which the month; write dates as 2024-01-31",
                quoted(text)
            ));
        }
        *origins = std::array::from_fn(|order| spans[order].and(origins[order]));
        Ok(span)
    }

    /// Numbers are milliseconds. Warns or fails if the file's first one looks like another unit.
    fn check_unit(&self, text: &str, line: u64) -> Result<()> {
        let shown = quoted(text);
        match text.parse::<f64>() {
            Ok(1e9..4e9) => {
                let problem =
                    format_args!("{shown} is read as milliseconds, but looks like seconds since 1970");
                warn("unit", line, problem);
            }
            Ok(days @ 40_000.0..60_000.0) if self.in_table && days.fract() != 0.0 => {
                return Err(invalid!(
                    "{shown} looks like a spreadsheet's count of days; format the column as a date, or write \
                     whole milliseconds"
                ));
            }
            _ => {}
        }
        Ok(())
    }
}

fn parse(text: &str) -> Result<(TimeKind, Readings)> {
    if let Ok(milliseconds) = text.parse::<f64>() {
        // As milliseconds that is past the year 5000, so the unit must be finer.
        if !(-1e14..1e14).contains(&milliseconds) {
            return Err(expected("milliseconds, not a finer unit, or a date", text));
        }
        // The fraction is converted separately, since a float cannot hold the nanoseconds since 1970.
        let nanos = milliseconds as i128 * NANOS_PER_MILLI + (milliseconds.fract() * 1e6).round() as i128;
        return Ok((TimeKind::Milliseconds, [Some(nanos); 3]));
    }
    match date::parse(text) {
        Some((readings, true)) => Ok((TimeKind::ZonedDate, readings)),
        Some((readings, false)) => Ok((TimeKind::Date, readings)),
        None => Err(expected("milliseconds, or a date such as 2024-01-31 18:00:05.25", text)),
    }
}
