//! Dates and times of day as people and spreadsheets spell them.

use jiff::civil::{Date, Time};
use jiff::tz::Offset;

/// Nanoseconds since 1970 when read as year-month-day, day-month-year and month-day-year, where that is possible.
/// A date that can be read in only one way gives the same for all three.
pub type Readings = [Option<i128>; 3];

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/// With whether it names a zone. Without one it is taken as UTC, so the machine's own zone changes nothing.
pub fn parse(text: &str) -> Option<(Readings, bool)> {
    let text = text.to_lowercase();
    let (date, time, offset) = match text.split_once(':') {
        Some((before, _)) => {
            let date = before.trim_end_matches(|character: char| character.is_ascii_digit());
            let (time, offset) = time_of_day(&text[date.len()..])?;
            (date.strip_suffix('t').unwrap_or(date), time, offset)
        }
        None => (&text[..], Time::midnight(), None),
    };
    let readings = dates(date)?.map(|date| {
        let instant = offset.unwrap_or(Offset::UTC).to_timestamp(date?.to_datetime(time));
        Some(instant.ok()?.as_nanosecond())
    });
    readings.iter().any(Option::is_some).then_some((readings, offset.is_some()))
}

fn dates(text: &str) -> Option<[Option<Date>; 3]> {
    let words = text.split(|character: char| !character.is_alphanumeric());
    let words = words.filter(|word| !word.is_empty() && !WEEKDAYS.iter().any(|day| word.starts_with(day)));
    let [first, second, third] = words.collect::<Vec<_>>()[..] else { return None };
    let named = |word: &str| MONTHS.iter().position(|month| word.len() >= 3 && month.starts_with(word));
    let date = |year: &str, month: &str, day: &str| {
        let year = match year.len() {
            2 => 2000 + year.parse::<i16>().ok()?,
            4 => year.parse().ok()?,
            _ => return None,
        };
        let month = named(month).map(|index| index as i8 + 1).or_else(|| month.parse().ok())?;
        Date::new(year, month, day.parse().ok().filter(|_| day.len() <= 2)?).ok()
    };
    let dates = [date(first, second, third), date(third, second, first), date(third, first, second)];
    Some(match dates {
        [only, ..] if first.len() == 4 && named(first).is_none() => [only; 3],
        [.., only] if named(first).is_some() => [only; 3],
        // Nobody puts the month first between points.
        [_, only, _] if named(second).is_some() || text.contains('.') => [only; 3],
        _ => dates,
    })
}

fn time_of_day(text: &str) -> Option<(Time, Option<Offset>)> {
    let end = text.find(|character: char| !character.is_ascii_digit() && !":.,".contains(character));
    let (clock, rest) = text.split_at(end.unwrap_or(text.len()));
    let (hour, minutes) = clock.split_once(':')?;
    let (mut hour, mut zone) = (hour.parse::<u8>().ok()?, rest.trim());
    for (half, start) in [("am", 0), ("pm", 12)] {
        if let Some(rest) = zone.strip_prefix(half).filter(|_| (1..=12).contains(&hour)) {
            (hour, zone) = (hour % 12 + start, rest.trim());
        }
    }
    let time = format!("{hour:02}:{minutes}").parse().ok()?;
    if zone.is_empty() {
        return Some((time, None));
    }
    let shift = ["z", "utc", "gmt"].iter().find_map(|name| zone.strip_prefix(name)).unwrap_or(zone);
    Some((time, Some(if shift.is_empty() { Offset::UTC } else { offset(shift)? })))
}

/// `+2`, `+02`, `+0200` or `-05:30`.
fn offset(text: &str) -> Option<Offset> {
    let (sign, digits) = text.split_at_checked(1)?;
    let number = i32::from(digits.replace(':', "").parse::<u16>().ok()?);
    let minutes = if digits.len() > 2 { number / 100 * 60 + number % 100 } else { number * 60 };
    match sign {
        "+" => Offset::from_seconds(minutes * 60).ok(),
        "-" => Offset::from_seconds(-minutes * 60).ok(),
        _ => None,
    }
}
