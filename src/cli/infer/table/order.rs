//! Judges from a table's other columns whether its lines are one series in time order.

use std::cmp::Ordering;
use std::collections::HashMap;

use super::cells::{has_full_year, is_any_of, is_missing, read_date};
use super::layout::Layout;
use super::lines::Line;
use crate::api::quoted;

const DAY_SECONDS: f64 = 86_400.0;
/// Titles of columns that hold a time as a number. The first three name a point in history.
const TIMES: [&str; 7] = ["year", "date", "timestamp", "time", "t", "step", "period"];
/// Titles of times that start again, the largest first.
const CYCLES: [&str; 7] = ["quarter", "month", "week", "day", "hour", "minute", "second"];
/// Titles of columns that say which series a line belongs to.
const SERIES: [&str; 17] = [
    "id", "unique", "series", "station", "site", "location", "city", "country", "region", "sensor", "device",
    "store", "item", "product", "sku", "symbol", "ticker",
];

pub struct Doubt {
    pub problem: String,
    /// Otherwise an ordinary series could look the same, so it is only worth a warning.
    pub is_certain: bool,
}

struct TimeColumn {
    index: usize,
    /// 0 for a time that only grows, or else its place in `CYCLES`, from 1.
    rank: usize,
    /// It has the whole year, so it cannot go back in a series.
    is_absolute: bool,
    /// Then its values are seconds.
    is_date: bool,
    values: Vec<Option<f64>>,
}

/// `read` are the columns that hold the series.
pub fn judge(layout: &Layout, read: &[usize]) -> Option<Doubt> {
    let rows: Vec<_> = layout.rows().collect();
    let others = || (0..layout.width).filter(|column| read.len() > 1 || !read.contains(column));
    let mut times: Vec<_> = others().filter_map(|column| TimeColumn::read(layout, &rows, column)).collect();
    times.sort_by_key(|time| (time.rank, !time.is_absolute));
    let timed: Vec<_> =
        (0..rows.len()).filter(|&row| times.iter().all(|time| time.values[row].is_some())).collect();
    let compare = |from: usize, to: usize| {
        let mut orders = times.iter().filter_map(|time| time.values[to].partial_cmp(&time.values[from]));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let steps = || timed.windows(2).map(|pair| compare(pair[0], pair[1]));

    let labels = others().filter(|&column| times.iter().all(|time| time.index != column));
    let mut labels: Vec<_> = labels.filter_map(|column| Labels::read(&rows, column)).collect();
    labels.sort_by_key(|labels| labels.firsts.len());
    let several = |labels: &Labels, is_certain| {
        let [first, second] = [0, 1].map(|index| {
            let line = rows[labels.firsts[index]];
            format!("{} on line {}", quoted(line.cell(labels.index)), line.number)
        });
        let (name, count) = (layout.name(labels.index), labels.firsts.len());
        let problem =
            format!("{name} shows {count} series, with {first} and {second}; keep the lines of one");
        Doubt { problem, is_certain }
    };
    let named = labels.iter().find(|labels| names_series(layout.title(labels.index)));

    let absolute = || times.iter().filter(|time| time.is_absolute);
    let goes_back = absolute().next().is_some() && absolute().all(TimeColumn::goes_back);
    let grows = |time: &TimeColumn| time.steps().all(|step| step > 0.0);
    if !times.is_empty() && !goes_back && (steps().all(Ordering::is_gt) || times.iter().any(grows)) {
        let gap = || times.iter().find(|time| time.is_date && grows(time))?.gap(layout, &rows);
        return named.map(|labels| several(labels, false)).or_else(gap);
    }
    if let Some(labels) = named {
        return Some(several(labels, true));
    }
    let is_reversed = timed.len() > 2 && steps().all(Ordering::is_lt);
    let Some(time) = times.first().filter(|time| time.rank == 0 || is_reversed) else {
        return labels.iter().find(|labels| labels.is_regular(&rows)).map(|labels| several(labels, false));
    };
    let is_ordered_within = |labels: &Labels, order: Ordering| {
        let mut latest = HashMap::new();
        timed.iter().all(|&row| {
            latest.insert(rows[row].cell(labels.index), row).is_none_or(|from| compare(from, row) == order)
        })
    };
    let explains = |labels: &&Labels| {
        is_ordered_within(labels, Ordering::Greater) || is_ordered_within(labels, Ordering::Less)
    };
    if let Some(labels) = labels.iter().filter(|_| !is_reversed).find(explains) {
        return Some(several(labels, goes_back));
    }
    let at = steps().position(Ordering::is_lt).or_else(|| steps().position(Ordering::is_eq))?;
    let (from, to) = (timed[at], timed[at + 1]);
    let time = times.iter().find(|time| time.values[from] != time.values[to]).unwrap_or(time);
    let [before, now] = [from, to].map(|row| quoted(rows[row].cell(time.index)));
    let problem = match compare(from, to) {
        Ordering::Equal => format!("repeats {now}; keep one line for each time"),
        _ => format!("goes back from {before} to {now}; sort one series with its oldest line first"),
    };
    let problem = format!("line {}: {} {problem}", rows[to].number, layout.name(time.index));
    Some(Doubt { problem, is_certain: goes_back })
}

/// `Station`, `item_id` or `store name`, but not `station_pressure`.
fn names_series(title: &str) -> bool {
    let title = title.strip_suffix("ID").filter(|rest| !rest.is_empty()).unwrap_or(title);
    let mut words =
        title.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty());
    words.next().is_some_and(|word| is_any_of(word, &SERIES))
        && words.all(|word| is_any_of(word, &["id", "name", "code", "no", "nbr", "number"]))
}

impl TimeColumn {
    fn read(layout: &Layout, rows: &[&Line], index: usize) -> Option<Self> {
        let cells = || rows.iter().map(|line| Some(line.cell(index)).filter(|cell| !is_missing(cell)));
        let first = cells().flatten().next().filter(|_| 2 * cells().flatten().count() > rows.len())?;
        let place =
            |titles: &[&str]| titles.iter().position(|title| is_any_of(layout.title(index), &[title]));
        let column = |rank, is_absolute, is_date, values| Self { index, rank, is_absolute, is_date, values };
        let dates = |before: &str, after: &str| {
            let read = |cell: Option<&str>| {
                cell.map_or(Some(None), |cell| read_date(&format!("{before}{cell}{after}")).map(Some))
            };
            let readings: Vec<_> = cells().map(read).collect::<Option<_>>()?;
            let in_order = |order: usize| {
                let seconds = |date: &Option<[Option<i128>; 3]>| {
                    date.map_or(Some(None), |date| Some(Some(date[order]? as f64 / 1e9)))
                };
                Some(column(
                    0,
                    has_full_year(first),
                    true,
                    readings.iter().map(seconds).collect::<Option<_>>()?,
                ))
            };
            // Where the day and the month could be swapped, the table gets the benefit of the doubt.
            let disorder = |time: &Self| {
                (
                    time.steps().filter(|&step| step < 0.0).count(),
                    time.steps().map(f64::abs).sum::<f64>() as u64,
                )
            };
            (0..3).filter_map(in_order).min_by_key(disorder)
        };
        let cycle = |rank| move |time: Self| column(rank, false, false, time.values);
        let numbers = || {
            let rank = place(&TIMES).map(|_| 0).or(place(&CYCLES).map(|place| place + 1))?;
            let read = |cell: Option<&str>| {
                cell.map_or(Some(None), |cell| cell.trim_start_matches(['Q', 'W']).parse().ok().map(Some))
            };
            let is_absolute = place(&TIMES[..3]).is_some() && has_full_year(first);
            Some(column(rank, is_absolute, false, cells().map(read).collect::<Option<_>>()?))
        };
        let months = || dates("1 ", " 2000").filter(|_| first.starts_with(char::is_alphabetic)).map(cycle(2));
        let times_of_day = || dates("2000-01-01 ", "").filter(|_| first.contains(':')).map(cycle(5));
        dates("", "").or_else(numbers).or_else(months).or_else(times_of_day)
    }

    fn steps(&self) -> impl Iterator<Item = f64> {
        let values = || self.values.iter().flatten();
        values().zip(values().skip(1)).map(|(from, to)| to - from)
    }

    /// Local time goes back by an hour each autumn.
    fn goes_back(&self) -> bool {
        let mut back = self.steps().filter(|&step| step < 0.0).peekable();
        back.peek().is_some()
            && (!self.is_date || self.steps().all(|step| step <= 0.0) || back.any(|step| step < -3600.0))
    }

    /// A rare long step among regular ones, other than a weekend.
    fn gap(&self, layout: &Layout, rows: &[&Line]) -> Option<Doubt> {
        let usual = self.steps().min_by(f64::total_cmp)?;
        let is_long = |step: f64| step > 1.5 * usual && (usual, step) != (DAY_SECONDS, 3.0 * DAY_SECONDS);
        let is_rare = self.steps().filter(|&step| is_long(step)).count() <= (rows.len() / 10).max(1);
        let at = self.steps().position(is_long).filter(|_| is_rare && !self.values.contains(&None))?;
        let [before, now] = [at, at + 1].map(|row| quoted(rows[row].cell(self.index)));
        let (line, name) = (rows[at + 1].number, layout.name(self.index));
        let problem =
            format!("line {line}: {name} jumps from {before} to {now}; write nan for missing values");
        Some(Doubt { problem, is_certain: false })
    }
}

/// A column whose few values recur.
struct Labels {
    index: usize,
    /// The row where each first appears. There are at least two.
    firsts: Vec<usize>,
}

impl Labels {
    fn read(rows: &[&Line], index: usize) -> Option<Self> {
        let mut firsts = HashMap::new();
        for (row, line) in rows.iter().enumerate().filter(|(_, line)| !is_missing(line.cell(index))) {
            firsts.entry(line.cell(index)).or_insert(row);
        }
        let is_measured =
            |cell: &&str| cell.replace(',', ".").parse::<f64>().is_ok_and(|number| number.fract() != 0.0);
        let recurs = (2..=rows.len().div_ceil(2)).contains(&firsts.len()) && !firsts.keys().any(is_measured);
        let mut firsts: Vec<_> = firsts.into_values().collect();
        firsts.sort_unstable();
        recurs.then_some(Self { index, firsts })
    }

    /// Words that come in blocks or take turns, other than the days of a week or the months of a year.
    fn is_regular(&self, rows: &[&Line]) -> bool {
        let (cell, count) = (|row: usize| rows[row].cell(self.index), self.firsts.len());
        let blocks = 1 + (1..rows.len()).filter(|&row| cell(row) != cell(row - 1)).count();
        let takes_turns =
            (count..rows.len()).all(|row| cell(row) == cell(row - count)) && ![7, 12].contains(&count);
        let is_name = |&row: &usize| {
            cell(row).contains(char::is_alphabetic) && !is_any_of(cell(row), &["mon", "monday"])
        };
        (blocks == count || takes_turns) && self.firsts.iter().all(is_name)
    }
}
