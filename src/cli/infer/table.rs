//! Reads numbers from CSV as people and spreadsheets save it. Ambiguous input is refused.

use crate::api::{Error, Number, Result, Shape, invalid, quoted, unknown_name};

pub struct Table {
    lines: usize,
    columns: usize,
    /// Line by line. A missing value is NaN.
    pub numbers: Vec<Number>,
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
}

struct Line {
    number: u64,
    cells: Vec<String>,
}

impl Line {
    fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    fn is_blank(&self) -> bool {
        self.cells.iter().all(String::is_empty)
    }

    /// True for a title such as `Sales, 2024`, whose year would otherwise be read as data.
    fn is_title_above(&self, header: &Self) -> bool {
        let is_year = |cell: &str| cell.parse::<u16>().is_ok_and(|year| (1900..2200).contains(&year));
        let is_word = |cell: &String| !is_missing(cell) && !looks_numeric(cell);
        header.number > self.number + 1
            && header.cells.iter().all(is_word)
            && self.cells.first().is_some_and(is_word)
            && self.cells.iter().all(|cell| is_year(cell) || !looks_numeric(cell))
    }
}

fn is_missing(cell: &str) -> bool {
    ["", "na", "n/a", "#n/a", "null", "none"].iter().any(|word| cell.eq_ignore_ascii_case(word))
}

fn is_total(cell: &str) -> bool {
    let words = ["total", "totals", "subtotal", "grand total", "sum", "average", "mean"];
    words.iter().any(|word| cell.trim_end_matches(':').eq_ignore_ascii_case(word))
}

fn looks_numeric(cell: &str) -> bool {
    Number::parse(cell).is_some()
        || Number::parse(&cell.replace([',', '.', ' ', '\u{a0}', '%', '$', '€'], "")).is_some()
            && cell.matches('.').count() < 2
}

/// Reads the `chosen` column, by title or by number from 1, or else every column of numbers.
pub fn read(text: &str, chosen: Option<&str>) -> Result<Table> {
    let (separator, mut lines) = split(text)?;
    lines.truncate(lines.iter().rposition(|line| !line.is_blank()).map_or(0, |last| last + 1));
    if let [title, header, ..] = &lines[..]
        && title.is_title_above(header)
    {
        lines.remove(0);
    }
    let width = lines.iter().map(|line| line.cells.len()).max().unwrap_or(0);
    let holds_numbers = |column: usize| {
        let numeric = lines.iter().filter(|line| looks_numeric(line.cell(column))).count();
        // A year in the title of a column of dates does not make it one of numbers.
        numeric > 1 || numeric == 1 && lines.last().is_some_and(|line| looks_numeric(line.cell(column)))
    };
    let numeric: Vec<usize> = (0..width).filter(|&column| holds_numbers(column)).collect();
    let has_number = |line: &Line| numeric.iter().any(|&column| looks_numeric(line.cell(column)));
    let first = lines.iter().position(has_number).ok_or_else(|| invalid!("it holds no numbers"))?;
    // A series may begin with missing values, so data begins after the last line that has words over the numbers.
    let has_words = |line: &Line| numeric.iter().any(|&column| !is_missing(line.cell(column)));
    let header = lines[..first].iter().rposition(has_words);
    let body = &lines[header.map_or(first, |header| header + 1)..];
    let header = header.map(|header| &lines[header]);

    let columns = match chosen {
        Some(chosen) => vec![find_column(chosen, header, width)?],
        // pandas writes its index under an empty title.
        None => numeric
            .iter()
            .copied()
            .filter(|&column| column > 0 || header.is_none_or(|header| !header.cell(0).is_empty()))
            .collect(),
    };
    let decimal_comma = separator != b','
        && body.iter().any(|line| columns.iter().any(|&column| line.cell(column).contains(',')));
    let (mut numbers, cells) = (Vec::new(), header.unwrap_or(&body[0]).cells.len());
    for line in body {
        let refuse = |problem: String| Err(invalid!("line {}: {problem}", line.number));
        if line.cells.iter().any(|cell| is_total(cell)) {
            return refuse("it looks like a total rather than data; remove it".into());
        }
        if line.is_blank() && cells > 1 {
            // If the table has a column of labels, a line of missing values would still have its label.
            if numeric.len() < cells {
                continue;
            }
            return refuse("it is empty; remove it, or write nan for missing values".into());
        }
        if line.cells.len() < cells.min(columns.last().map_or(0, |last| last + 1))
            || line.cells.iter().skip(cells).any(|cell| !cell.is_empty())
        {
            return refuse(format!("expected {cells} cells, got {}", line.cells.len()));
        }
        for &column in &columns {
            match value(line.cell(column), decimal_comma) {
                Some(value) => numbers.push(value),
                None => {
                    return refuse(format!(
                        "column {}: expected a plain number, without units or grouping, got {}",
                        column + 1,
                        quoted(line.cell(column))
                    ));
                }
            }
        }
    }
    if let Some(header) = header.filter(|_| chosen.is_none()) {
        let titles: Vec<_> = columns.iter().map(|&column| quoted(header.cell(column))).collect();
        eprintln!("note: line {} is taken as the header; reading {}", header.number, titles.join(", "));
    }
    Ok(Table { lines: numbers.len() / columns.len().max(1), columns: columns.len(), numbers })
}

fn value(cell: &str, decimal_comma: bool) -> Option<Number> {
    match (is_missing(cell), decimal_comma) {
        (true, _) => Some(Number::Float(f64::NAN)),
        // Beside decimal commas, a point can only be grouping.
        (false, true) if cell.contains('.') => None,
        (false, true) => Number::parse(&cell.replace(',', ".")),
        (false, false) => Number::parse(cell),
    }
}

fn find_column(chosen: &str, header: Option<&Line>, width: usize) -> Result<usize> {
    let titles = header.map_or(&[][..], |header| &header.cells);
    let titled: Vec<_> = (0..titles.len())
        .filter(|&column| titles[column].to_lowercase() == chosen.trim().to_lowercase())
        .collect();
    match (&titled[..], chosen.parse::<usize>()) {
        ([column], _) => Ok(*column),
        ([], Ok(number)) if (1..=width).contains(&number) => Ok(number - 1),
        ([], _) => Err(Error::Invalid(
            unknown_name("column", chosen, titles.iter().map(String::as_str)) + ", or its number",
        )),
        _ => Err(invalid!("several columns are titled {}; choose one by its number", quoted(chosen))),
    }
}

/// Splits the text into cells. The separator comes from the last line of data, since a title or header may
/// hold any punctuation.
fn split(text: &str) -> Result<(u8, Vec<Line>)> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let last = text
        .lines()
        .rfind(|line| !line.starts_with('#') && line.contains(char::is_numeric))
        .unwrap_or_default();
    let unquoted: String = last.split('"').step_by(2).collect();
    let separator = ['\t', ';', '|', ','].into_iter().find(|&separator| unquoted.contains(separator));
    // numpy.savetxt separates with spaces.
    let is_space_separated = last.split_whitespace().count() > 1
        && last.split_whitespace().all(|word| Number::parse(word).is_some());
    let separator = separator.unwrap_or(if is_space_separated { ' ' } else { ',' }) as u8;

    let comment = Some(b'#').filter(|_| !text.contains("\n#N/A"));
    // The reader's position lies before the empty lines and comments that it skips.
    let number_at = |position: &csv::Position| {
        let rest = text.as_bytes()[position.byte() as usize..].split(|&byte| byte == b'\n');
        position.line()
            + rest.take_while(|line| line.first().is_none_or(|&first| Some(first) == comment)).count() as u64
    };
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(separator).comment(comment);
    let lines = reader.from_reader(text.as_bytes()).into_records().map(|record| {
        let record = record.map_err(|error| invalid!("{error}"))?;
        let cells = record
            .iter()
            .filter(|cell| separator != b' ' || !cell.is_empty())
            .map(|cell| cell.trim().trim_matches('"').to_owned());
        Ok(Line { number: record.position().map_or(0, number_at), cells: cells.collect() })
    });
    Ok((separator, lines.collect::<Result<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(text: &str, column: Option<&str>) -> String {
        match read(text, column) {
            Ok(table) => table.numbers.iter().map(Number::to_string).collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn the_same_series_is_read_however_it_was_saved() {
        for text in [
            "1.5\nnan\n-3\n",
            "units\r\n1.5\r\n\"\"\r\n-3\r\n\r\n",
            "Sales, 2024\n\nday,units\n2024-01-01,1.5\n2024-01-02,\n,\n2024-01-03,-3\n,\n",
            "day;units\n01.01.2024;1,5\n02.01.2024;NA\n03.01.2024;\u{2212}3\n",
            "# by hand\nday\tunits\nMon\t1.5\nTue\t\nWed\t-3e0",
            ",units\n0,1.5\n1,\n2,-3\n",
        ] {
            assert_eq!(show(text, None), "1.5 NaN -3", "{text}");
        }
    }

    #[test]
    fn skipped_lines_count_in_a_lines_number() {
        assert!(show("1\n2\n\n# note\noops\n3\n", None).starts_with("line 5:"));
    }

    #[test]
    fn missing_values_at_the_start_are_kept() {
        assert_eq!(show("day,units\nMon,\nTue,2\n", None), "NaN 2");
    }

    #[test]
    fn a_column_is_chosen_by_title_or_number() {
        assert_eq!(
            [Some("B"), Some("2"), None].map(|column| show("a,b\n1,2\n3,4\n", column)),
            ["2 4", "2 4", "1 2 3 4"]
        );
        assert!(show("a,b\n1,2\n", Some("c")).contains("expected one of `a`, `b`"));
    }

    #[test]
    fn doubtful_lines_are_refused_by_number() {
        for text in [
            "a,b\n1,2\n3,x\n5,6\n",
            "a,b\n1,2\n3\n5,6\n",
            "a,b\n1,2\n3,\"1,234\"\n",
            "a;b\n1;2,5\n3;1.234\n",
            "a,b\n1,2\n,\n5,6\n",
            "a,b\nMon,2\nTotal,2\n",
        ] {
            assert!(show(text, None).starts_with("line 3: "), "{text}: {}", show(text, None));
        }
        assert!(show("units\n1,5\n2,5\n", None).starts_with("line 2: "));
    }
}
