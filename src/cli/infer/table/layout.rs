//! Finds a table's header, its lines of data, and its columns of numbers.

use super::cells::{is_missing, is_word, is_year, looks_numeric, read_date};
use super::flags::TableFlags;
use super::lines::Line;
use crate::api::{Result, invalid, quoted};

pub struct Layout<'a> {
    pub header: Option<&'a Line>,
    /// Never empty.
    pub body: &'a [Line],
    pub numeric: Vec<usize>,
    pub width: usize,
}

impl<'a> Layout<'a> {
    pub fn find(mut lines: &'a [Line], flags: TableFlags, warnings: &mut Vec<String>) -> Result<Self> {
        let width = lines.iter().map(|line| line.cells.len()).max().unwrap_or(0);
        // In a single column, pandas writes a missing value as `""`.
        while let [above @ .., last] = lines
            && last.is_blank()
            && width > 1
        {
            lines = above;
        }
        if let [title, header, ..] = lines
            && !flags.no_header
            && is_title_above(title, header)
        {
            lines = &lines[1..];
        }
        let numeric = numeric_columns(lines, width);
        let has = |line: &Line, test: fn(&str) -> bool| numeric.iter().any(|&column| test(line.cell(column)));
        let first = lines.iter().position(|line| has(line, looks_numeric));
        let first = first.ok_or_else(|| invalid!("it holds no numbers"))?;
        let date_column = (0..width).find(|&column| read_date(lines[first].cell(column)).is_some());
        let has_date = |line: &Line| date_column.is_some_and(|column| read_date(line.cell(column)).is_some());

        // A series may begin with missing values, so data begins after the last line that has words over the numbers.
        let mut header = lines[..first].iter().rposition(|line| has(line, is_word) && !has_date(line));
        if flags.no_header {
            header = None;
        } else if header.is_none()
            && (flags.header || is_header(&lines[first], &lines[first + 1..], warnings)?)
        {
            header = Some(first);
        }
        let is_data = |line: &Line| match flags.no_header {
            _ if width == 1 => true,
            true => !line.is_blank(),
            false => has(line, |cell| !cell.is_empty()) || has_date(line),
        };
        let start =
            header.map_or_else(|| lines.iter().position(is_data).unwrap_or(first), |header| header + 1);
        if let Some(title) = lines[..start].iter().rfind(|line| header.is_none() && !line.is_blank()) {
            warnings.push(format!(
                "line {}: it is taken as a title; pass --no-header if it is data",
                title.number
            ));
        }
        if lines[start..].is_empty() {
            return Err(invalid!("it holds a header and no numbers"));
        }
        Ok(Self { header: header.map(|header| &lines[header]), body: &lines[start..], numeric, width })
    }

    pub fn title(&self, column: usize) -> &str {
        self.header.map_or("", |header| header.cell(column))
    }

    /// For a message.
    pub fn name(&self, column: usize) -> String {
        match self.title(column) {
            "" => format!("column {}", column + 1),
            title => format!("column {}", quoted(title)),
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &'a Line> + Clone + use<'a> {
        let is_single = self.width == 1;
        self.body.iter().filter(move |line| is_single || !line.is_blank())
    }
}

/// True for a title such as `Sales, 2024`, whose year would otherwise be read as data.
fn is_title_above(title: &Line, header: &Line) -> bool {
    header.number > title.number + 1
        && header.cells.iter().all(|cell| is_word(cell))
        && is_word(title.cell(0))
        && title.cells.iter().all(|cell| is_year(cell) || !looks_numeric(cell))
}

fn numeric_columns(lines: &[Line], width: usize) -> Vec<usize> {
    let numbers =
        |column: usize| (0..lines.len()).filter(move |&line| looks_numeric(lines[line].cell(column)));
    let firsts: Vec<Vec<usize>> = (0..width).map(|column| numbers(column).take(2).collect()).collect();
    let start = firsts.iter().filter(|firsts| firsts.len() > 1).map(|firsts| firsts[0]).min().unwrap_or(0);
    // A year in the title of a column of dates does not make it one of numbers.
    let holds_numbers = |&column: &usize| match firsts[column][..] {
        [] => false,
        [only] => only >= start && lines[only + 1..].iter().all(|line| is_missing(line.cell(column))),
        _ => true,
    };
    (0..width).filter(holds_numbers).collect()
}

/// Whether a column's cells go up in ones from 0 or 1, as an index does.
pub fn counts_lines<'a>(lines: impl Iterator<Item = &'a Line> + Clone, column: usize) -> bool {
    [0, 1]
        .into_iter()
        .any(|from| lines.clone().zip(from..).all(|(line, count)| line.cell(column).parse() == Ok(count)))
}

/// Judges a table's first line, which holds numbers. pandas titles columns 0, 1, 2, and people title them by year.
fn is_header(line: &Line, below: &[Line], warnings: &mut Vec<String>) -> Result<bool> {
    let Some(next) = below.first() else { return Ok(false) };
    let labels = line.cells.iter().take_while(|cell| !looks_numeric(cell)).count();
    let (titled, corner) = (labels..line.cells.len(), line.cell(0));
    let counts_from = |from: usize| {
        titled.clone().zip(from..).all(|(column, count)| line.cell(column) == count.to_string())
    };
    let cells_below =
        || below.iter().flat_map(|line| line.cells.iter().skip(labels)).filter(|cell| !is_missing(cell));
    let has_index = corner.is_empty()
        && (!looks_numeric(next.cell(0)) && !next.cell(0).is_empty() || counts_lines(below.iter(), 0));
    if read_date(corner).is_some() {
        return Ok(false);
    }
    if has_index && counts_from(0) || is_word(corner) && read_date(next.cell(0)).is_some() {
        return Ok(true);
    }
    // pandas gives every float a decimal mark, so a series such as 0, 0.5, 1 is not its work.
    let is_not_whole = |cell: &String| cell.parse::<i128>().is_err();
    let is_default = counts_from(0)
        && match titled.len() {
            1 => labels == 0 && cells_below().all(is_not_whole),
            _ => cells_below().any(is_not_whole),
        };
    let first_title = line.cell(labels);
    let is_years = titled.len() > 1
        && is_year(first_title)
        && counts_from(first_title.parse().unwrap_or(0))
        && !cells_below().all(|cell| is_year(cell));
    let has_title = (0..line.cells.len()).any(|column| {
        is_word(line.cell(column))
            && below.len() > 1
            && below.iter().all(|line| looks_numeric(line.cell(column)))
    });
    let shown = quoted(&line.cells.join(","));
    if is_years && titled.len() > 2 && labels > 0 {
        return Ok(true);
    }
    if is_default || is_years || has_title {
        return Err(invalid!(
            "line {}: {shown} could be a header, such as pandas writes by default, or a row of data; say which with \
             --header or --no-header",
            line.number
        ));
    }
    if titled.len() > 1 && counts_from(0) {
        warnings.push(format!("line {}: {shown} is read as data; pass --header if it is not", line.number));
    }
    Ok(false)
}
