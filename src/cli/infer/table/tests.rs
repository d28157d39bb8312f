use clap::Parser;

use super::*;

const DAYS: &str = "date,value / 2024-01-01,1 / 2024-01-02,2 / 2024-01-03,5";
const STATIONS: &str =
    "date,station,value / 2024-01-01,A,1 / 2024-01-02,A,2 / 2024-01-01,B,3 / 2024-01-02,B,4";

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    flags: TableFlags,
}

/// The rows that a model of one series gets, and the warnings. ` / ` ends a line, and `how` is `:COLUMN`, flags or
/// both.
fn series(table: &str, how: &str) -> Result<(String, String)> {
    let text = table.replace("DAYS", DAYS).replace("STATIONS", STATIONS).replace(" / ", "\n") + "\n";
    let line = format!("file{how}").replace("file--", "file --");
    let column = line.split(' ').next().unwrap().strip_prefix("file:");
    let mut table = read(&text, column, Command::parse_from(line.split(' ')).flags)?;
    table.check_order(Some(&[-1]))?;
    let numbers: Vec<_> = table.numbers.iter().map(|number| number.to_f64().to_string()).collect();
    let rows: Vec<_> = numbers.chunks(table.shape_for(Some(&[-1]))[1]).map(|row| row.join(" ")).collect();
    Ok((rows.join(" / "), table.warnings.join("\n")))
}

#[test]
fn a_doubtful_table_is_refused_with_the_place() {
    for (table, how, expected) in [
        ("#DIV/0! / 1.5 / 2.5", "", "line 1: column 1: expected a plain number"),
        ("value / 1.5 / #REF! / 2.5", "", "line 3: "),
        ("1.5 / 2.5 / #¡VALOR!", "", "line 3: "),
        ("1.5 / ##### / 2.5", "", "line 2: "),
        ("Err:502 / 1.5 / 2.5", "", "line 1: "),
        ("a,b / #NAME?,1 / 2,3 / 4,5", "", "line 2: "),
        ("date,value / 2024-01-01,#DIV/0! / 2024-01-02,2 / 2024-01-03,3", ":2", "line 2: "),
        ("date,value / 2024-01-01,broken / 2024-01-02,2 / 2024-01-03,3", "", "line 2: "),
        ("value / - / 1.5 / 2.5", "", "line 2: "),
        ("<0.5 / 1.5 / 2.5", "", "line 1: "),
        ("0,1 / 1.5,2.5 / 3.5,4.5", "", "line 1: `0,1` could be a header"),
        ("0,1 / 1.5,2.5", "", "--header or --no-header"),
        ("0;1 / 1,5;2,5 / 3;4", ":2", "could be a header"),
        ("0 / 1.5 / 2.0", "", "could be a header"),
        ("0,1 / north,3 / south,4", "", "could be a header"),
        ("land,2021,2022 / X,5,6 / Y,7,8", "", "could be a header"),
        ("size,2024 / 5,6 / 7,8", ":2", "could be a header"),
        ("value / 1 /  / 3 / 4", "", "line 3: it is empty"),
        ("value, / 1, / , / 3,", "", "line 3: it is empty"),
        ("DAYS / Total 2024,8", "", "line 5: `Total 2024` looks like a total"),
        ("DAYS / Yhteensä,8", "", "line 5: "),
        ("DAYS / ,8", "", "line 5: a line without a date"),
        ("DAYS / Source: census 2024,", "", "line 5: "),
        ("day,value / Mon,1 / Tue,2 / All,3", "", "line 4: "),
        ("day,value / Mon,1 / Tue,2 / , / Made by hand,", "", "line 5: "),
        ("value,note / 1,ok / 2,\"cold / 3,ok / 4,ok", "", "line 3: a quote opens"),
        ("day\tvalue / Mon\t1,234 / Tue\t987", "", "line 2: column `value`: in `1,234`"),
        ("day;value / Mon;1.234 / Tue;2.345", "", "--decimal point or --decimal comma"),
        ("day,value / Mon,\"1,234.5\" / Tue,\"2,5\"", "", "line 3: "),
        ("987 / 1.234 / 1.456", "", "line 2: "),
        ("STATIONS", ":value", "column `station` shows 2 series, with `A` on line 2 and `B` on line 4"),
        (
            "date,Messort,value / 2024-01-01,A,1 / 2024-01-02,A,2 / 2024-01-01,B,3 / 2024-01-02,B,4",
            "",
            "column `Messort` shows 2 series",
        ),
        ("station,value / A,1 / A,2 / B,3 / B,4", ":value", "column `station` shows"),
        ("t,item_id,value / 0,7,1 / 0,8,2 / 1,7,3 / 1,8,4", ":value", "column `item_id` shows"),
        ("date,value / 2024-01-03,1 / 2024-01-02,2 / 2024-01-01,3", "", "line 3: column `date` goes back"),
        (
            "day;value / 02.02.2024;1 / 03.02.2024;2 / 31.01.2024;3",
            ":value",
            "line 4: column `day` goes back",
        ),
        ("Mar 2024,1 / Feb 2024,2 / Jan 2024,3", "", "column 1 goes back"),
        ("year,value / 2024,1 / 2023,2", ":value", "column `year` goes back"),
        ("at,value / 2024-01-01 10:01,1 / 2024-01-01 10:00,2", "", "column `at` goes back"),
    ] {
        let got = series(table, how);
        assert!(got.as_ref().is_err_and(|error| error.to_string().contains(expected)), "{table}: {got:?}");
    }
}

#[test]
fn a_table_that_may_be_ordinary_is_read_with_a_warning() {
    for (table, how, expected) in [
        ("DAYS / 2024-01-03,7", "", "line 5: column `date` repeats `2024-01-03`"),
        ("DAYS / 2024-01-09,7", "", "line 5: column `date` jumps"),
        (
            "date,kind,value / 2024-01,a,1 / 2024-01,b,2 / 2024-02,a,3 / 2024-02,b,4",
            "",
            "column `kind` shows",
        ),
        ("kind,value / a,1 / a,2 / b,3 / b,4", ":value", "column `kind` shows"),
        ("t,sensor,value / 1,a,1 / 2,b,2 / 3,a,3 / 4,b,4", ":value", "column `sensor` shows"),
        ("step,value / 0,1 / 1,2 / 0,3 / 1,4", ":value", "column `step` goes back"),
        ("2024-10-27 02:00,1 / 2024-10-27 02:30,2 / 2024-10-27 02:00,3", "", "column 1 goes back"),
        ("a,b / 1, / 2,", "", "column `b` has no values"),
        ("5 / 7 / 9 / 21", "", "line 4: it is the sum"),
        ("0,1.5 / 1,2.5 / 2,3.5", "", "column 1 counts the lines"),
        ("0,1 / 5,6", "", "line 1: `0,1` is read as data"),
        ("1,234 / 2,050", "", "group thousands"),
        ("a,1 / #2,5 / c,3", "", "line 2: `#2,5` is skipped"),
        ("Mon, / Tue,2 / Wed,3", "", "line 1: it is taken as a title"),
        ("value /  / 2 / 3", "", "line 2: it is empty"),
    ] {
        let got = series(table, how);
        assert!(got.as_ref().is_ok_and(|(_, warnings)| warnings.contains(expected)), "{table}: {got:?}");
    }
}

#[test]
fn no_value_is_lost_and_no_title_or_index_becomes_one() {
    for (table, how, expected) in [
        ("#N/A / 1.5 / 2.5", "", "NaN 1.5 2.5"),
        ("# by hand / NA / 1.5 / #N/A / # end", "", "NaN 1.5 NaN"),
        ("\"\" / 1.5 / 2.5 / \"\"", "", "NaN 1.5 2.5 NaN"),
        ("2024-01-01, / 2024-01-02,2 / 2024-01-03,3", "", "NaN 2 3"),
        ("a,b / 1,2 / ,3", "", "1 2 / NaN 3"),
        (",0 / 0,1.5 / 1,2.5", "", "1.5 2.5"),
        (",0,1 / 0,5,6 / 1,7,8", "", "5 6 / 7 8"),
        ("date,101 / 2024-01-01,5 / 2024-01-02,6", "", "5 6"),
        (",Unnamed: 0,value / 0,0,5 / 1,1,6", "", "5 6"),
        ("index,value / 0,5 / 1,6", "", "5 6"),
        ("#,value / 1,5 / 2,6", "", "5 6"),
        ("land,2021,2022,2023 / X,5,6,7 / Y,7,8,9", ":2022", "6 8"),
        ("```csv / value / 5 / 6 / ```", "", "5 6"),
        ("day,value / Mon,\"1,234.5\" / Tue,\"15,000\"", "", "1234.5 15000"),
        ("day;value / Mon;1.234.567 / Tue;2.000", "", "1234567 2000"),
        ("day;value / Mon;1 234,5 / Tue;2'000", "", "1234.5 2000"),
        ("[m/s] / 5 / 6", "", "5 6"),
        ("date,sex,value / 2024-01,Total,5 / 2024-02,Total,6", "", "5 6"),
        ("date,rating,value / 2024-01,good,5 / 2024-02,average,6", "", "5 6"),
    ] {
        assert_eq!(series(table, how), Ok((expected.into(), String::new())), "{table}");
    }
}

#[test]
fn flags_say_what_was_meant() {
    for (table, how, expected) in [
        ("0,1 / 1.5,2.5", "--header", "1.5 2.5"),
        ("0,1 / 1.5,2.5 / 3,4", ":1 --header", "2.5 4"),
        ("0,1 / 1.5,2.5", "--no-header", "0 1 / 1.5 2.5"),
        ("Mon, / Tue,2 / Wed,3", "--no-header", "NaN 2 3"),
        ("day\tvalue / Mon\t1,234.5 / Tue\t987", "--decimal point", "1234.5 987"),
        ("value / 1.234,5 / 2,5", "--decimal comma", "1234.5 2.5"),
        ("STATIONS", ":value --keep-order", "1 2 3 4"),
    ] {
        assert_eq!(series(table, how), Ok((expected.into(), String::new())), "{table}");
    }
}

#[test]
fn an_ordinary_table_is_read_without_a_warning() {
    for (table, how, expected) in [
        ("0 / 0.5 / 1", "", "0 0.5 1"),
        ("0 / 3 / 1", "", "0 3 1"),
        ("0.0,1.0 / 1.5,2.5", "", "0 1 / 1.5 2.5"),
        ("99.875 / 100 / 100.125", "", "99.875 100 100.125"),
        ("##### / # Sales / ##### / 5 / 6", "", "5 6"),
        ("1 /  / 2 /  / 5 / ", "", "1 2 5"),
        ("1\r\r\n2\r\r", "", "1 2"),
        ("value,note / 1,\"cold, / and wet\" / 2,ok", "", "1 2"),
        ("id,2024-01,2024-02 / a,5,6", "", "5 6"),
        ("day;value / Mon;1,125 / Tue;2,250", "", "1.125 2.25"),
        ("date,sky,value / 2024-01-04,sun,1 / 2024-01-05,sun,2 / 2024-01-08,rain,3", ":value", "1 2 3"),
        ("date,station,value / 31/01/2024,A,1 / 01/02/2024,A,2", ":value", "1 2"),
        ("date,value / 12/31/2023,1 / 01/01/2024,2 / 01/02/2024,3", "", "1 2 3"),
        ("date,hour,value / 2024-01-01,22,1 / 2024-01-01,23,2 / 2024-01-02,0,3", ":value", "1 2 3"),
        ("date,at,value / 2024-01-01,22:00,1 / 2024-01-01,23:00,2 / 2024-01-02,0:00,3", "", "1 2 3"),
        ("month,year,value / Nov,2023,1 / Dec,2023,2 / Jan,2024,3", ":value", "1 2 3"),
        ("quarter,value / 2023-Q4,1 / 2024-Q1,2 / 2024-Q2,3", "", "1 2 3"),
        ("month,value / 11,1 / 12,2 / 1,3", ":value", "1 2 3"),
        ("sent,paid,value / 2024-01-01,2024-03-01,1 / 2024-01-02,2024-02-01,2", "", "1 2"),
        ("date,station,a,b / 2024-01-02,A,1,2 / 2024-01-01,B,3,4 / 2024-01-01,A,5,6", "", "1 2 / 3 4 / 5 6"),
    ] {
        assert_eq!(series(table, how), Ok((expected.into(), String::new())), "{table}");
    }
}

fn show(text: &str, column: Option<&str>) -> String {
    match read(text, column, TableFlags::default()) {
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
    assert!(show("1,1\n2,2\n\n# note\noops,3\n3,4\n", None).starts_with("line 5:"));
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
