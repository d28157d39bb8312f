//! The Azure trace: a table of arrival times and lengths.

use super::Entry;
use super::trace::{PromptGenerator, TraceRow};
use crate::api::{Result, invalid, quoted};
use crate::wire::json::fields::whole;
use crate::wire::names::same_name;

pub const TITLES: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];

pub struct Columns {
    separator: char,
    /// The column of each of `TITLES`.
    indices: [usize; 3],
    /// Up to the last column that has a title.
    width: usize,
}

impl Columns {
    /// `None` unless the line is a header: one that names at least two of the columns.
    pub fn find(line: &str) -> Result<Option<Self>> {
        for separator in [',', ';', '\t', '|'] {
            let cells = split(line, separator);
            let named = |title| (0..cells.len()).filter(|&at| same_name(cells[at], title)).collect();
            let found: [Vec<usize>; 3] = TITLES.map(named);
            if found.iter().filter(|indices| !indices.is_empty()).count() < 2 {
                continue;
            }
            if let Some((title, indices)) = TITLES.iter().zip(&found).find(|(_, indices)| indices.len() != 1)
            {
                return Err(invalid!(
                    "expected one column `{title}`, got {} in {}",
                    indices.len(),
                    quoted(line)
                ));
            }
            return Ok(Some(Self {
                separator,
                indices: found.map(|indices| indices[0]),
                width: width_of(&cells),
            }));
        }
        Ok(None)
    }

    /// `None` for a row of bare separators.
    pub fn read(&self, line: &str, prompts: &mut PromptGenerator) -> Result<Option<Entry>> {
        let cells = split(line, self.separator);
        let width = width_of(&cells);
        if width == 0 {
            return Ok(None);
        }
        if width > self.width || self.indices.iter().any(|&index| index >= cells.len()) {
            return Err(invalid!("expected {} cells, got {width} in {}", self.width, quoted(line)));
        }
        let count = |column: usize| {
            let about = format_args!("column `{}`", TITLES[column]);
            self.count(cells[self.indices[column]]).map_err(|error| error.about(about))
        };
        let lengths = TraceRow { input_tokens: count(1)?, output_tokens: count(2)?, blocks: Vec::new() };
        Ok(Some(Entry { timestamp: Some(cells[self.indices[0]].to_owned()), ..prompts.make(&lengths)? }))
    }

    fn count(&self, cell: &str) -> Result<u64> {
        // Where commas separate the cells, they are not decimal commas.
        let is_grouping = |mark| " '\u{a0}\u{202f}".contains(mark) || mark == ',' && self.separator == ',';
        if cell.split(is_grouping).skip(1).all(|group| group.len() == 3) {
            whole(&cell.replace(is_grouping, ""))
        } else {
            whole(cell)
        }
    }
}

/// Unlike the `csv` crate, it allows spaces before an opening quote. No cell that we read holds a quote.
fn split(line: &str, separator: char) -> Vec<&str> {
    let mut in_quotes = false;
    let cells = line.split(|character| {
        in_quotes ^= character == '"';
        character == separator && !in_quotes
    });
    cells.map(|cell| cell.trim().trim_matches('"').trim()).collect()
}

/// The number of cells, without the empty ones at the end.
fn width_of(cells: &[&str]) -> usize {
    cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
}
