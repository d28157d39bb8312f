//! Timestamps as the time since a file's first one.

use std::time::Duration;

use super::date::{self, Readings};
use super::fields::expected;
use super::warn;
use crate::api::{Result, invalid, quoted};

const NANOS_PER_MILLI: i128 = 1_000_000;

/// Times of different kinds have no common origin.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Milliseconds,
    Date,
    ZonedDate,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Milliseconds => "milliseconds",
            Self::Date => "a date without a time zone",
            Self::ZonedDate => "a date with a time zone",
        }
    }
}

pub struct Clock {
    /// A spreadsheet may have saved the file.
    in_table: bool,
    /// The first time, under each order of day, month and year that has fitted every line so far.
    origin: Option<(Kind, Readings)>,
    latest: Duration,
}

impl Clock {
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

    /// Only differences matter, so 01/02/2024 is ambiguous only beside another date.
    fn since_origin(&mut self, text: &str, line: u64) -> Result<i128> {
        let (kind, readings) = parse(text)?;
        if self.origin.is_none() {
            self.doubt_unit(text, line)?;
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

    /// A number is milliseconds, but a first one may make more sense as something else.
    fn doubt_unit(&self, text: &str, line: u64) -> Result<()> {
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

fn parse(text: &str) -> Result<(Kind, Readings)> {
    if let Ok(milliseconds) = text.parse::<f64>() {
        // Beyond the year 5000, it counts something smaller.
        if !(-1e14..1e14).contains(&milliseconds) {
            return Err(expected("milliseconds, not a finer unit, or a date", text));
        }
        // Apart, since a float cannot hold the nanoseconds since 1970.
        let nanos = milliseconds as i128 * NANOS_PER_MILLI + (milliseconds.fract() * 1e6).round() as i128;
        return Ok((Kind::Milliseconds, [Some(nanos); 3]));
    }
    match date::parse(text) {
        Some((readings, true)) => Ok((Kind::ZonedDate, readings)),
        Some((readings, false)) => Ok((Kind::Date, readings)),
        None => Err(expected("milliseconds, or a date such as 2024-01-31 18:00:05.25", text)),
    }
}
