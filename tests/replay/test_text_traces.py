"""Traces in Azure's and Mooncake's formats. The rows are made up."""

import gzip
import math
from fractions import Fraction

import pytest

from replay.runs import read_lines, refusal, replay, write_lines

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
ROWS = [("23:59:59.9000000", 4100, 100), ("23:59:59.9500000", 3, 1), ("00:00:00.1000000", 1500, 29)]


def table(row, header=HEADER, dates=("2024-01-31", "2024-01-31", "2024-02-01")):
    return "\r\n".join([header, *(row.format(date, *cells) for date, cells in zip(dates, ROWS, strict=True))])


def scaled(tokens, scale):
    return math.ceil(tokens * Fraction(scale))


AZURE = table("{} {},{},{}")
SAVED = {
    "as published": AZURE.encode(),
    "gzipped": gzip.compress(AZURE.encode("utf-8-sig")),
    "unicode text": AZURE.replace(",", "\t").encode("utf-16"),
    "titled": f"Requests, January\r\n,,\r\n{AZURE}\r\n,,\r\n\r\n".encode(),
    "german": table("{} {};{};{}", HEADER.replace(",", ";"), ["31.01.2024"] * 2 + ["01.02.2024"]).encode(),
    "rearranged": table(
        '{3}.0, "café, open", "{2:,}", {0} {1}',
        "generated tokens, note, context_tokens, Timestamp",
        ["1/31/2024"] * 2 + ["2/1/2024"],
    ).encode("cp1252"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_azure_rows_run_at_their_pace_with_their_scaled_lengths(server, tmp_path, saved):
    (tmp_path / "trace").write_bytes(SAVED[saved])
    args = ["--target", server.target, "--length-scale", "0.07", "--output", tmp_path / "results"]
    summary = replay(tmp_path / "trace", *args)

    results = read_lines(tmp_path / "results")
    expected = [(scaled(prompt, "0.07"), scaled(output, "0.07")) for _, prompt, output in ROWS]
    assert [(result["input_tokens"], result["output_tokens"]) for result in results] == expected
    assert [len(result["responses"]) for result in results] == [output for _, output in expected]
    assert [summary["input_tokens"], summary["output_tokens"]] == [*map(sum, zip(*expected, strict=True))]
    assert summary["seconds"] >= 0.2


def test_mooncake_rows_hit_the_prefix_cache_for_the_blocks_that_they_share(server, tmp_path):
    blocks = [[901, 902, 903], [901, 902, 904], [905, 906, 907], [901, 908, 909]]
    rows = [{"timestamp": 0, "input_length": 1300, "output_length": 9, "hash_ids": ids} for ids in blocks]
    before = server.metric("stepserve_prefix_hit_tokens_total")
    args = ["--target", server.target, "--length-scale", "0.125", "--concurrency", 1]
    summary = replay(write_lines(tmp_path / "trace", rows), *args)

    assert (summary["input_tokens"], summary["output_tokens"]) == (4 * 163, 4 * 2)
    assert server.metric("stepserve_prefix_hit_tokens_total") - before == 3 * 64


def test_a_row_beyond_the_context_fails_rather_than_being_cut(server, tmp_path):
    (tmp_path / "trace").write_text(AZURE)
    summary = replay(tmp_path / "trace", "--target", server.target, "--speed", "max", code=1)
    assert (summary["requests"], summary["failed"], summary["output_tokens"]) == (3, 2, 1)
    assert [(error["requests"], "context" in error["cause"]) for error in summary["errors"]] == [(2, True)]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("01/02/2024 10:00:01,4.000,1", "`ContextTokens`: expected a whole number without grouping"),
        ("01/02/2024 10:00:01,4,100,1", "expected 3 cells, got 4"),
        ("01/02/2024 10:00:01,4", "expected 3 cells, got 2"),
        ("01/02/2024 10:00:01,4,", "`GeneratedTokens`: expected a whole number, got nothing"),
        ("01/02/2024 10:00:01,-4,1", "out of range"),
        ("01/02/2024 10:00:01,99999999999,1", "--length-scale"),
        ("02/02/2024 00:00:01,4,1", "which is the day"),
        ("Total,4,1", "got `Total`"),
        ("#REF!,4,1", "got `#REF!`"),
        ("#¡REF!,4,1", "got `#¡REF!`"),
        ("#ЗНАЧ!,4,1", "got `#ЗНАЧ!`"),
    ],
)
def test_a_doubtful_row_is_reported_by_number_and_cause(server, tmp_path, broken, cause):
    (tmp_path / "trace.csv").write_text(f"{HEADER}\n01/02/2024 10:00:00,4,1\n\n{broken}\n")
    message = refusal(tmp_path / "trace.csv", "--target", server.target)
    assert "trace.csv: line 4: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER, "a header and no requests"),
        ("TIMESTAMP,ContextTokens\n0,4", "line 1: expected one column `GeneratedTokens`, got 0"),
        (f"{HEADER}\n45293.99998,4,1", "format the column as a date"),
    ],
)
def test_a_table_that_lost_something_on_export_is_refused(server, tmp_path, content, cause):
    (tmp_path / "trace.csv").write_text(content)
    assert cause in refusal(tmp_path / "trace.csv", "--target", server.target)
