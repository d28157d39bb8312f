//! What a single cell holds.

use super::flags::DecimalMark;
use crate::api::encoding::is_spreadsheet_error;
use crate::api::{Number, date};

pub fn is_any_of(cell: &str, words: &[&str]) -> bool {
    words.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

pub fn is_missing(cell: &str) -> bool {
    is_any_of(cell, &["", "na", "n/a", "#n/a", "<na>", "null", "none"])
}

/// It stands where a number would, whether or not it can be read as one.
pub fn looks_numeric(cell: &str) -> bool {
    Number::parse(cell).is_some()
        || is_spreadsheet_error(cell) && !is_missing(cell)
        || shown_mark(cell).is_some()
        || Number::parse(&cell.replace([',', '.', ' ', '\'', '\u{a0}', '\u{202f}', '%', '$', '€', '£'], ""))
            .is_some()
            && cell.matches('.').count() < 2
}

/// It could be a column's title. What people write in place of a number could not.
pub fn is_word(cell: &str) -> bool {
    let stand_ins = ["-", "--", "–", "—", "?", ".", "..", "...", "…", "*", "n.a.", "nat", "nil", "missing"];
    let bare = cell.trim_start_matches(['<', '>', '~', '(']).trim_end_matches(['*', ')']);
    !is_missing(cell) && !is_any_of(cell, &stand_ins) && !looks_numeric(bare)
}

pub fn is_year(cell: &str) -> bool {
    cell.parse::<u16>().is_ok_and(|year| (1900..2200).contains(&year))
}

pub fn has_full_year(cell: &str) -> bool {
    cell.as_bytes().windows(4).any(|digits| digits.iter().all(u8::is_ascii_digit))
}

/// A day, or a month or quarter with its year.
pub fn read_date(cell: &str) -> Option<date::Readings> {
    let period = || {
        let first_day = match cell.to_lowercase().split_once('q') {
            _ if !has_full_year(cell) || Number::parse(cell).is_some() => return None,
            Some((year, quarter)) => format!("{year} {} 1", (quarter.parse::<u8>().ok()? as i32 - 1) * 3 + 1),
            None if cell.starts_with(char::is_alphabetic) || !has_full_year(cell.get(..4)?) => {
                format!("1 {cell}")
            }
            None => format!("{cell} 1"),
        };
        date::parse(&first_day)
    };
    // A number such as 1.234,5 has three fields too.
    let is_number = cell.chars().all(|character| character.is_ascii_digit() || ".,-".contains(character))
        && (cell.contains(',') || cell.starts_with('-'));
    if is_number { None } else { date::parse(cell).or_else(period).map(|(readings, _)| readings) }
}

/// `1,234` or `-12,345,678`.
pub fn is_grouped(cell: &str, mark: char) -> bool {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    cell.trim_start_matches(['-', '+', '\u{2212}']).split_once(mark).is_some_and(|(first, rest)| {
        (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && is_digits(first)
            && rest.split(mark).all(|group| group.len() == 3 && is_digits(group))
    })
}

/// The decimal mark that a number shows beyond doubt, as `1,234.5` and `1.234.567` do.
pub fn shown_mark(cell: &str) -> Option<DecimalMark> {
    let shows = |decimal: char, grouping: char| match cell.split_once(decimal) {
        Some((whole, _)) => is_grouped(whole, grouping),
        None => is_grouped(cell, grouping) && cell.matches(grouping).count() > 1,
    };
    shows('.', ',').then_some(DecimalMark::Point).or(shows(',', '.').then_some(DecimalMark::Comma))
}

/// The other mark may group thousands only if the decimal one `is_known`. Spaces and apostrophes always may.
pub fn value(cell: &str, mark: DecimalMark, is_known: bool) -> Option<Number> {
    if is_missing(cell) {
        return Some(Number::Float(f64::NAN));
    }
    let (decimal, other) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    let (whole, fraction) = cell.split_at(cell.find(decimal).unwrap_or(cell.len()));
    let mut groupings = [' ', '\u{a0}', '\u{202f}', '\''].into_iter().chain(is_known.then_some(other));
    let grouping = groupings.find(|&grouping| is_grouped(whole, grouping));
    let plain = whole.replace(grouping.as_slice(), "") + fraction;
    if plain.contains(other) { None } else { Number::parse(&plain.replace(decimal, ".")) }
}
