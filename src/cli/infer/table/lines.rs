//! Splits a table's text into numbered lines of cells.

use super::flags::DecimalMark;
use crate::api::encoding::is_spreadsheet_error;
use crate::api::{Number, Result, invalid, quoted};

const SEPARATORS: [char; 4] = ['\t', ';', '|', ','];

pub struct Line {
    pub number: u64,
    pub cells: Vec<String>,
    /// The number of an empty line between this one and the one above.
    pub empty_above: Option<u64>,
}

impl Line {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    pub fn is_blank(&self) -> bool {
        self.cells.iter().all(String::is_empty)
    }
}

/// Also returns the separator.
pub fn split(
    text: &str,
    decimal: Option<DecimalMark>,
    warnings: &mut Vec<String>,
) -> Result<(u8, Vec<Line>)> {
    // On Windows, Python's `csv` doubles the CR unless the file was opened for it.
    let text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    let is_empty = |row: &str| row.trim_matches(' ').is_empty();
    let rows = text.lines().map(|row| if is_empty(row) { "" } else { row });
    // A Markdown code fence counts as a comment.
    let rows: Vec<_> = rows.map(|row| if row.starts_with("```") { "#" } else { row }).collect();
    let is_comment = |index: usize| is_comment(&rows, index);
    let separator = (0..rows.len())
        .rfind(|&index| !is_comment(index) && rows[index].contains(char::is_numeric))
        .map_or(b',', |last| find_separator(rows[last], decimal));
    let could_be_data = |row: &str| !row.starts_with("# ") && row.ends_with(char::is_numeric);
    if let Some(index) = (0..rows.len()).find(|&index| is_comment(index) && could_be_data(rows[index])) {
        warnings.push(format!("line {}: {} is skipped as a comment", index + 1, quoted(rows[index])));
    }

    // A space keeps the reader from taking a cell for a comment.
    let indent = |index: usize| if rows[index].starts_with('#') && !is_comment(index) { " " } else { "" };
    let text: String = (0..rows.len()).flat_map(|index| [indent(index), rows[index], "\n"]).collect();
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(separator).comment(Some(b'#'));
    let mut lines = Vec::new();
    for record in reader.from_reader(text.as_bytes()).into_records() {
        let record = record.map_err(|error| invalid!("{error}"))?;
        // The reader's position lies before the empty lines and comments that it skips.
        let from = record.position().map_or(1, csv::Position::line) as usize - 1;
        let index = (from..rows.len()).find(|&index| !rows[index].is_empty() && !is_comment(index));
        let index = index.unwrap_or(from);
        let is_row = |text: &str| {
            text.contains(char::is_numeric) && text.split(char::from(separator)).count() >= record.len()
        };
        if !lines.is_empty() && record.iter().any(|cell| cell.lines().skip(1).any(is_row)) {
            return Err(invalid!(
                "line {}: a quote opens here, and takes in the rows below; close it",
                index + 1
            ));
        }
        let cells = record
            .iter()
            .filter(|cell| separator != b' ' || !cell.is_empty())
            .map(|cell| cell.trim().trim_matches('"').to_owned());
        let empty_above = (from..index).find(|&index| rows[index].is_empty()).map(|index| index as u64 + 1);
        lines.push(Line { number: index as u64 + 1, cells: cells.collect(), empty_above });
    }
    Ok((separator, lines))
}

/// Not comments: a spreadsheet's error, and `#` as a column's title. A row of `#` is one only beside another comment.
fn is_comment(rows: &[&str], index: usize) -> bool {
    let is_remark = |row: &&str| {
        let first = row.split(SEPARATORS).next().unwrap_or_default();
        row.starts_with('#') && !is_spreadsheet_error(first.trim()) && (first != "#" || *row == "#")
    };
    let is_rule = || rows[index].starts_with("##") && rows[index].trim().bytes().all(|byte| byte == b'#');
    is_remark(&rows[index]) || is_rule() && rows[index.saturating_sub(1)..].iter().take(3).any(is_remark)
}

/// From a line of data, since a title or header may hold any punctuation.
fn find_separator(row: &str, decimal: Option<DecimalMark>) -> u8 {
    let unquoted: String = row.split('"').step_by(2).collect();
    let is_one_number = decimal == Some(DecimalMark::Comma)
        && Number::parse(&row.replace('.', "").replacen(',', ".", 1)).is_some();
    // numpy.savetxt separates with spaces.
    let is_space_separated = row.split_whitespace().count() > 1
        && row.split_whitespace().all(|word| Number::parse(word).is_some());
    match SEPARATORS.into_iter().find(|&separator| unquoted.contains(separator)) {
        _ if is_one_number => b';',
        Some(separator) => separator as u8,
        None if is_space_separated => b' ',
        None => b',',
    }
}
