//! Reads numbers from CSV as people and spreadsheets save it. Ambiguous input is refused.

mod cells;
mod flags;
mod layout;
mod lines;
mod order;
mod rows;
#[cfg(test)]
mod tests;

use self::cells::{is_any_of, is_grouped, is_missing};
use self::flags::DecimalMark;
pub use self::flags::TableFlags;
use self::layout::{Layout, counts_lines};
use self::lines::Line;
use self::order::Doubt;
use crate::api::{Error, Number, Result, Shape, invalid, quoted, unknown_name};

pub struct Table {
    lines: usize,
    columns: usize,
    /// Line by line. A missing value is NaN.
    pub numbers: Vec<Number>,
    /// About what may have been misread.
    pub warnings: Vec<String>,
    /// Whether the lines are one series in time order.
    order: Option<Doubt>,
}

impl Table {
    /// The shape of its tensor. `dims` is the shape that the model expects for one row.
    pub fn shape_for(&self, dims: Option<&[i64]>) -> Shape {
        let Self { lines, columns, .. } = *self;
        match dims {
            Some([]) if columns == 1 => [lines][..].into(),
            // A single column is one series, unless a row is a single number.
            Some(&[length]) if columns == 1 && length != 1 => [1, lines][..].into(),
            Some(dims @ [_, _, ..])
                if dims.iter().all(|&size| size > 0)
                    && dims.iter().product::<i64>() == columns as i64
                    && dims[0] != 1 =>
            {
                [lines].into_iter().chain(dims.iter().map(|&size| size as usize)).collect()
            }
            _ => [lines, columns][..].into(),
        }
    }

    /// The order of lines matters only if they lie within one row.
    pub fn check_order(&mut self, dims: Option<&[i64]>) -> Result<()> {
        let shape = self.shape_for(dims);
        let is_one_row = shape[0] == 1 || dims.is_some_and(|dims| dims.len() == shape.len());
        let Some(Doubt { problem, is_certain }) = self.order.take().filter(|_| is_one_row) else {
            return Ok(());
        };
        let message = format!("{problem}, or pass --keep-order to take the lines as they are");
        if is_certain {
            return Err(Error::Invalid(message));
        }
        self.warnings.push(message);
        Ok(())
    }
}

/// Reads the `chosen` column, by title or by number from 1, or else every column of numbers.
pub fn read(text: &str, chosen: Option<&str>, flags: TableFlags) -> Result<Table> {
    let mut warnings = Vec::new();
    let (separator, lines) = lines::split(text, flags.decimal, &mut warnings)?;
    let layout = Layout::find(&lines, flags, &mut warnings)?;
    let columns = match chosen {
        Some(chosen) => vec![find_column(chosen, &layout)?],
        None => layout.numeric.iter().copied().filter(|&column| !is_index(&layout, column)).collect(),
    };
    rows::check(&layout, &columns, &mut warnings)?;
    let shown = |line: &Line| columns.iter().find_map(|&column| cells::shown_mark(line.cell(column)));
    let known = flags.decimal.or_else(|| layout.rows().find_map(shown));
    let mark = known.map_or_else(|| decimal_mark(&layout, &columns, separator), Ok)?;
    let mut numbers = Vec::new();
    for (line, &column) in layout.rows().flat_map(|line| columns.iter().map(move |column| (line, column))) {
        let cell = line.cell(column);
        numbers.push(cells::value(cell, mark, known.is_some()).ok_or_else(|| {
            let advice = match cell.contains([',', '.']) && flags.decimal.is_none() {
                true => "; --decimal says which mark is the decimal one",
                false => "",
            };
            invalid!(
                "line {}: column {}: expected a plain number, without units, got {}{advice}",
                line.number,
                column + 1,
                quoted(cell)
            )
        })?);
    }
    let is_titled = chosen.is_some_and(|chosen| chosen.parse::<usize>().is_err());
    if let Some(header) = layout.header.filter(|_| !is_titled) {
        let titles: Vec<_> = columns.iter().map(|&column| quoted(header.cell(column))).collect();
        eprintln!("note: line {} is taken as the header; reading {}", header.number, titles.join(", "));
    }
    let is_empty = |&column: &usize| {
        !layout.title(column).is_empty() && layout.rows().all(|line| is_missing(line.cell(column)))
    };
    if let Some(column) = (0..layout.width).filter(|_| chosen.is_none()).find(is_empty) {
        warnings
            .push(format!("{} has no values, and is left out; write nan to keep it", layout.name(column)));
    }
    warnings.extend(oddity(&layout, &columns, &numbers));
    let order = if flags.keep_order { None } else { order::judge(&layout, &columns) };
    Ok(Table {
        lines: numbers.len() / columns.len().max(1),
        columns: columns.len(),
        numbers,
        warnings,
        order,
    })
}

/// pandas writes its index under an empty title, and names it otherwise once it has been read back or reset.
fn is_index(layout: &Layout, column: usize) -> bool {
    let is_counter =
        || is_any_of(layout.title(column), &["index", "#"]) && counts_lines(layout.rows(), column);
    layout.header.is_some()
        && layout.numeric.len() > 1
        && (column == 0 && layout.title(0).is_empty()
            || layout.title(column).starts_with("Unnamed: 0")
            || is_counter())
}

/// Fails if the mark could as well group thousands.
fn decimal_mark(layout: &Layout, columns: &[usize], separator: u8) -> Result<DecimalMark> {
    let cells = |column: usize| layout.rows().map(move |line| line.cell(column));
    let has_comma =
        separator != b',' && columns.iter().any(|&column| cells(column).any(|cell| cell.contains(',')));
    let (found, mark) = if has_comma { (DecimalMark::Comma, ',') } else { (DecimalMark::Point, '.') };
    let marked = |column: usize| cells(column).filter(move |cell| cell.contains(mark));
    if !layout.numeric.iter().flat_map(|&column| marked(column)).all(|cell| is_grouped(cell, mark)) {
        return Ok(found);
    }
    // Semicolons usually go with decimal commas. And 987 beside 1.234 suggests 1234.
    let is_doubtful = |&&column: &&usize| {
        has_comma != (separator == b';')
            || cells(column).any(|cell| cell.parse::<u64>().is_ok_and(|whole| whole >= 100))
                && marked(column).all(|cell| cell.find(mark) == Some(1))
    };
    let first_marked =
        |&column: &usize| Some((layout.rows().find(|line| line.cell(column).contains(mark))?, column));
    match columns.iter().filter(is_doubtful).find_map(first_marked) {
        None => Ok(found),
        Some((line, column)) => Err(invalid!(
            "line {}: {}: in {}, the mark could begin decimals or group thousands; say which marks decimals with \
             --decimal point or --decimal comma",
            line.number,
            layout.name(column),
            quoted(line.cell(column))
        )),
    }
}

/// What is read as data, and may be something else.
fn oddity(layout: &Layout, columns: &[usize], numbers: &[Number]) -> Option<String> {
    let (count, last) = (layout.rows().count(), layout.rows().last()?);
    let is_bare = layout.header.is_none() && columns.len() > 1;
    let is_sum = |column: usize| {
        let mut values = numbers.iter().skip(column).step_by(columns.len()).map(|number| number.to_f64());
        let total = values.next_back().unwrap_or(0.0);
        let parts: Vec<_> = values.filter(|&value| value != 0.0 && !value.is_nan()).collect();
        parts.len() > 2 && (parts.iter().sum::<f64>() / total - 1.0).abs() < 1e-9
    };
    if is_bare && layout.rows().all(|line| is_grouped(&line.cells.join(","), ',')) {
        Some("each line is read as several numbers; remove the separators if they group thousands".into())
    } else if is_bare && count > 2 && counts_lines(layout.rows(), columns[0]) {
        let name = layout.name(columns[0]);
        Some(format!("{name} counts the lines, and is read as data; choose a column with FILE:COLUMN"))
    } else {
        let is_total = (0..columns.len()).all(is_sum) && layout.numeric.len() == layout.width;
        is_total.then(|| {
            format!("line {}: it is the sum of the lines above; remove it if it is a total", last.number)
        })
    }
}

fn find_column(chosen: &str, layout: &Layout) -> Result<usize> {
    let titles = layout.header.map_or(&[][..], |header| &header.cells);
    let titled: Vec<_> = (0..titles.len())
        .filter(|&column| titles[column].to_lowercase() == chosen.trim().to_lowercase())
        .collect();
    match (&titled[..], chosen.parse::<usize>()) {
        ([column], _) => Ok(*column),
        ([], Ok(number)) if (1..=layout.width).contains(&number) => Ok(number - 1),
        ([], _) => Err(Error::Invalid(
            unknown_name("column", chosen, titles.iter().map(String::as_str)) + ", or its number",
        )),
        _ => Err(invalid!("several columns are titled {}; choose one by its number", quoted(chosen))),
    }
}
