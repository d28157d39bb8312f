//! Dates and times of day as people and spreadsheets spell them.

use jiff::civil::{Date, Time};
use jiff::tz::Offset;

/// Nanoseconds since 1970 for each order of a date's fields: year-month-day, day-month-year and month-day-year.
/// An order that gives no valid date is `None`. If the spelling shows the order, all three are the same.
pub type Readings = [Option<i128>; 3];

const DATE_FORMATS: [&str; 3] = ["%Y %m %d", "%Y %b %d", "%Y %B %d"];
const TIME_FORMATS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];
const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/// Also says whether the text has a time zone. Without one it is taken as UTC, whatever the machine's zone is.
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
    let is_name = |word: &str| word.starts_with(char::is_alphabetic);
    Some(if is_name(first) {
        [date(third, first, second); 3]
    } else if first.len() == 4 {
        [date(first, second, third); 3]
    } else if is_name(second) || text.contains('.') {
        // Nobody puts the month first between points.
        [date(third, second, first); 3]
    } else {
        [date(first, second, third), date(third, second, first), date(third, first, second)]
    })
}

fn date(year: &str, month: &str, day: &str) -> Option<Date> {
    let century = match year.len() {
        2 => "20",
        4 => "",
        _ => return None,
    };
    let text = format!("{century}{year} {} {day}", if month == "sept" { "sep" } else { month });
    DATE_FORMATS.iter().find_map(|format| Date::strptime(format, &text).ok())
}

fn time_of_day(text: &str) -> Option<(Time, Option<Offset>)> {
    let (clock, zone) = text.split_at(text.find(['+', '-', 'z', 'u', 'g']).unwrap_or(text.len()));
    // Browsers and Java put a narrow no-break space before AM and PM.
    let clock = clock.trim().replace(char::is_whitespace, " ").replace(',', ".");
    let time = TIME_FORMATS.iter().find_map(|format| Time::strptime(format, &clock).ok())?;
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
