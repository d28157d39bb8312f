//! Finds lines that are not rows of data: totals, notes, empty lines, and lines of the wrong length.

use super::cells::{is_any_of, is_missing, is_word, read_date};
use super::layout::Layout;
use super::lines::Line;
use crate::api::{Result, invalid, quoted};

const EMPTY: &str = "it is empty; remove it, or write nan for missing values";

/// `columns` are those that are read.
pub fn check(layout: &Layout, columns: &[usize], warnings: &mut Vec<String>) -> Result<()> {
    let refuse = |number: u64, problem: &str| Err(invalid!("line {number}: {problem}"));
    let Layout { header, body, numeric, width } = layout;
    let cells = header.unwrap_or(&body[0]).cells.len();
    let is_label =
        |column: usize| !numeric.contains(&column) && body.iter().any(|line| !line.cell(column).is_empty());
    let has_labels = (0..*width).any(is_label);
    for line in *body {
        // If the table has a column of labels, a line of missing values would still have its label.
        if line.is_blank() && cells > 1 {
            if has_labels {
                continue;
            }
            return refuse(line.number, EMPTY);
        }
        if line.cells.len() < cells.min(columns.last().map_or(0, |last| last + 1))
            || line.cells.iter().skip(cells).any(|cell| !cell.is_empty())
        {
            let advice = if cells == 1 { "; pass --decimal comma if commas mark decimals" } else { "" };
            return refuse(line.number, &format!("expected {cells} cells, got {}{advice}", line.cells.len()));
        }
    }
    // A spreadsheet saves a lone column's empty cell as an empty line. A file may also be double-spaced.
    if *width == 1 && (body.len() < 3 || body[1..].iter().any(|line| line.empty_above.is_none())) {
        if let Some(number) = body[1..].iter().find_map(|line| line.empty_above) {
            return refuse(number, EMPTY);
        }
        if let Some(number) = body[0].empty_above {
            warnings
                .push(format!("line {number}: it is empty, and is skipped; write nan if a value is missing"));
        }
    }
    match find_total(layout).or_else(|| find_note(layout, columns)) {
        Some((line, label)) => {
            let label = if label.is_empty() { "a line without a date".into() } else { quoted(label) };
            refuse(line.number, &format!("{label} looks like a total or a note rather than data; remove it"))
        }
        None => Ok(()),
    }
}

fn find_total<'a>(layout: &Layout<'a>) -> Option<(&'a Line, &'a str)> {
    let is_total =
        |word: &str| is_any_of(word, &["total", "totals", "subtotal", "totale", "totaal", "summe", "gesamt"]);
    (0..layout.width).find_map(|column| {
        let matching = |test: &dyn Fn(&str, bool) -> bool| -> Vec<&Line> {
            let leads = |line: &Line| line.cells.iter().take(column).all(String::is_empty);
            let matches = |line: &&Line| {
                let words = line.cell(column).trim_matches(|character: char| !character.is_alphabetic());
                !words.is_empty() && test(words, leads(line))
            };
            layout.rows().filter(matches).collect()
        };
        let totals = matching(&|words, leads| {
            is_total(words) || leads && words.rsplit(' ').next().is_some_and(is_total)
        });
        let others =
            matching(&|words, leads| leads && is_any_of(words, &["sum", "average", "avg", "mean", "all"]));
        // Such a word on every line, or `average` among other ratings, is a label like any other.
        let total = totals.first().filter(|_| totals.len() < layout.rows().count());
        let line = total.or(others.first().filter(|_| others.len() == 1))?;
        Some((*line, line.cell(column)))
    })
}

/// A line with words in place of the others' dates, or a last line that stands apart.
fn find_note<'a>(layout: &Layout<'a>, columns: &[usize]) -> Option<(&'a Line, &'a str)> {
    let [.., above, last] = layout.body else { return None };
    let stands_apart = above.is_blank() || last.empty_above.is_some() && above.empty_above.is_none();
    if stands_apart
        && is_word(last.cell(0))
        && read_date(last.cell(0)).is_none()
        && columns.iter().all(|&column| last.cell(column).is_empty())
    {
        return Some((last, last.cell(0)));
    }
    let sample = layout.rows().take(20);
    let dates = |column: usize| sample.clone().filter(|line| read_date(line.cell(column)).is_some()).count();
    let column = (0..layout.width.min(2)).find(|&column| 2 * dates(column) > sample.clone().count())?;
    let is_note = |line: &&Line| match line.cell(column) {
        cell if line.number < last.number => is_word(cell) && !cell.contains(char::is_numeric),
        "" => layout.rows().filter(|line| is_missing(line.cell(column))).count() == 1,
        cell => is_word(cell) && cell.starts_with(char::is_alphabetic) && read_date(cell).is_none(),
    };
    layout.rows().find(is_note).map(|line| (line, line.cell(column)))
}
