use std::io::{Cursor, Write};

use serde_json::json;

use super::*;
use crate::api::{DType, TensorInfo};
use crate::wire::json::request::apply_types;

fn read(file: impl Into<Vec<u8>>, scale: &str) -> Vec<Result<Job>> {
    match Lines::new(Cursor::new(file.into()), scale.parse().unwrap()) {
        Ok(lines) => lines.collect(),
        Err(error) => vec![Err(error)],
    }
}

fn prompts(file: &str, scale: &str) -> Vec<Vec<i32>> {
    let ids = |line: Result<Job>| {
        line.unwrap().infer().unwrap().raw_input_contents[0]
            .as_chunks()
            .0
            .iter()
            .map(|&id| i32::from_le_bytes(id))
            .collect()
    };
    read(file, scale).into_iter().map(ids).collect()
}

/// The last line's time in milliseconds, or its error.
fn span(timestamps: &[&str]) -> Result<u128> {
    let file: String =
        timestamps.iter().map(|at| format!("{}\n", json!({"timestamp": at, "prompt": "a"}))).collect();
    read(file, "1").pop().unwrap().map(|line| line.at.unwrap().as_millis())
}

#[test]
fn dates_give_the_same_span_however_they_are_spelled() {
    for pair in [
        ["1706745599000", "1706745600500.0"],
        ["2024-01-31 23:59:59.0000000", "2024-02-01T00:00:00.5"],
        ["2024/01/31 23:59:59", "2024/2/1 0:00:00,5"],
        ["31/01/2024 23:59:59", "01/02/2024 00:00:00.5"],
        ["1/31/24 11:59:59\u{202f}PM", "2/1/24 12:00:00.5 AM"],
        ["01.02.2024 23:59:59", "02.02.2024 00:00:00.5"],
        ["01/02/2024 10:00", "01/02/2024 10:00:01.5"],
        ["31 Jan 2024 23:59:59", "February 1, 2024, 00:00:00.5"],
        ["30 Sept 2024 23:59:59", "1 Oct 2024 00:00:00.5"],
        ["Wed, 31 Jan 2024 23:59:59 GMT", "2024-02-01T05:30:00.5+05:30"],
        ["2024-01-31T23:59:59Z", "2024-01-31 19:00:00.5 -0500"],
    ] {
        assert_eq!(span(&pair), Ok(1500), "{pair:?}");
    }
}

#[test]
fn times_that_could_be_read_in_two_ways_are_refused() {
    for (pair, cause) in [
        (["01/02/2024 23:59", "02/02/2024 00:00"], "which is the day"),
        (["13/02/2024 10:00", "02/14/2024 10:00"], "earlier lines' order"),
        (["0", "2024-01-31 10:00"], "expected milliseconds, as on earlier lines"),
        (["2024-01-31 10:00Z", "2024-01-31 11:00"], "with a time zone"),
        (["2024-01-31 10:00", "2024-02-30 10:00"], "or a date such as"),
        (["2024-01-31 10:00", "17:03.9"], "or a date such as"),
        (["0", "1706745599000000000"], "not a finer unit"),
    ] {
        let error = span(&pair).unwrap_err().to_string();
        assert!(error.starts_with("line 2: timestamp: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn time_never_goes_backwards() {
    assert_eq!(span(&["100", "300", "50"]), Ok(200));
}

#[test]
fn lengths_are_scaled_exactly_and_rounded_up() {
    let file = "TIMESTAMP,ContextTokens,GeneratedTokens\n0,100,1\n0,101,1";
    for (scale, lengths) in [("0.07", [7, 8]), ("7e-2", [7, 8]), (".5", [50, 51]), ("2.0", [200, 202])] {
        assert_eq!(prompts(file, scale).iter().map(Vec::len).collect::<Vec<_>>(), lengths, "{scale}");
    }
    for scale in ["", ".", "0", "0.0", "-1", "0,5", "nan", "1/2", "1e99"] {
        assert!(scale.parse::<LengthScale>().is_err(), "{scale}");
    }
}

#[test]
fn prompts_share_exactly_the_blocks_that_their_rows_share() {
    let row =
        |ids: [u64; 3]| format!("{}\n", json!({"input_length": 1400, "output_length": 1, "hash_ids": ids}));
    let [a, b, c] = &prompts(&[[1, 2, 3], [1, 2, 4], [5, 6, 7]].map(row).concat(), "0.1")[..] else {
        panic!()
    };
    let shared = |left: &[i32], right: &[i32]| left.iter().zip(right).take_while(|(a, b)| a == b).count();
    assert_eq!([a.len(), shared(a, b), shared(a, c)], [140, 2 * 52, 0]);
    assert!(a.iter().all(|id| (3..32).contains(id)));

    let rows = (0..20_000)
        .map(|id| format!("{}\n", json!({"input_length": 512, "output_length": 1, "hash_ids": [id]})));
    let distinct: BTreeSet<_> = prompts(&rows.collect::<String>(), "0.005").into_iter().collect();
    assert_eq!(distinct.len(), 20_000);
}

#[test]
fn reading_goes_on_after_a_broken_line_and_counts_every_line_end() {
    let lines = read("{\"prompt\": \"a\"}\r\n\r\n{\"prompt\"\r# note\n{\"prompt\": \"b\"}", "1");
    let numbers = lines.iter().map(|line| match line {
        Ok(line) => line.number.to_string(),
        Err(error) => error.to_string()[..7].to_owned(),
    });
    assert_eq!(numbers.collect::<Vec<_>>(), ["1", "line 3:", "5"]);
}

#[test]
fn a_short_line_or_a_chat_that_is_broken_gives_its_cause() {
    let listed = [TensorInfo { name: "x".into(), dtype: DType::I8, dims: vec![2] }];
    for (line, cause) in [
        (r#"{"inputs": {"x": [1, []]}}"#, "`x`: the lists are ragged"),
        (r#"{"inputs": {"x": [1, "two"]}}"#, "`x`: expected a number, got `two`"),
        (r#"{"inputs": {"x": [1, 2.5]}}"#, "`x`: 2.5 does not fit INT8"),
        (r#"{"inputs": {"x": NaN}}"#, "`x`: NaN does not fit INT8"),
        (r#"{"inputs": {"y": [1, 2]}}"#, "unknown input `y`: expected one of `x`"),
        (r#"{"inputs": {"x": 1, "x": 2}}"#, "`x` is given twice"),
        (r#"{"inputs": {}, "steps": "many"}"#, "`steps`: expected a whole number"),
        (r#"{"inputs": {}, "steps": 1, "parameters": {"steps": 2}}"#, "`steps` is given twice"),
        (r#"{"inputs": {}, "messages": []}"#, "unknown key `messages`"),
        (r#"{"prompt": null, "seed": 1}"#, "expected the key `prompt`"),
        (r#"{"messages": "Hello"}"#, "`messages`: expected a list"),
        (r#"{"messages": [{"from": "human", "value": "a"}]}"#, "`role` is a string"),
        (r#"{"messages": [{"role": "user", "content": 5}]}"#, "`content` is a string or a list"),
        (r#"{"messages": [{"role": "user"}]}"#, "a message with `content`"),
        (r#"{"messages": [], "enable_thinking": false}"#, "unknown key `enable_thinking`"),
        (r#"{"messages": [], "tools": [], "template_kwargs": {"tools": []}}"#, "`tools` is given twice"),
        (r#"{"messages": [], "top_p": 2}"#, "`top_p`: expected more than 0"),
    ] {
        let typed = |job: Job| apply_types(&mut job.infer().cloned().unwrap_or_default(), &listed);
        let error = read(line, "1").remove(0).and_then(typed).unwrap_err().to_string();
        assert!(error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn an_endless_line_or_a_cut_archive_ends_the_file_with_an_error() {
    let first = Cursor::new("{\"prompt\": \"a\"}\n");
    let lines: Vec<_> =
        Lines::new(first.chain(std::io::repeat(b'x')), LengthScale::default()).unwrap().collect();
    assert!(matches!(&lines[..], [Ok(_), Err(error)] if error.to_string().contains("longer than")));

    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    packer.write_all("{\"prompt\": \"a\"}\n".repeat(100).as_bytes()).unwrap();
    let lines = read(&packer.finish().unwrap()[..800], "1");
    assert!(
        lines[0].is_ok() && lines.last().unwrap().as_ref().err().unwrap().to_string().contains("cut short")
    );
}
