"""The summary and the report of a replay that calls several models."""

import re

import pytest
from harness import run
from server.folders import write_model
from server.programs import Counter

from replay.runs import line, replay, write_lines
from replay.test_report import MARKUP, Page
from replay.traffic import ENGINE


class Doubled(Counter):
    def forward(self, add, total):
        return total + 2 * add, total.sum(1).long()


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    """Request n adds n, and so differs by n. The last of `far` begins small, and drifts to 100."""
    folder = tmp_path_factory.mktemp("several")
    for name in ("close", "far", "same"):
        write_model(folder / "old" / name, Counter())
        write_model(folder / "new" / name, Counter() if name == "same" else Doubled())
    lines = [line("close" if n <= 12 else "far", "add", [n, 0]) for n in range(1, 25)]
    lines += [line("far", "add", [1, 0], parameters={"steps": 100}, stream=True)]
    lines += [line("same", "add", [1, 1])] * 3
    jobs = write_lines(folder / "in.jsonl", lines)
    replay(jobs, "--model", folder / "old", *ENGINE, "--output", folder / "golden.mcap")
    return [folder / "golden.mcap", "--model", folder / "new", *ENGINE, "--speed", "max", "--verify"]


def numbers(sentences):
    return [int(re.match(r"request (\d+) ", sentence)[1]) for sentence in sentences]


def test_figures_are_split_by_model_and_the_worst_differences_come_first(verify, tmp_path):
    summary = replay(*verify, "--report", tmp_path / "page.html", code=1)
    assert numbers(summary["notices"]) == [25, 24, 23, 22, 21, 12, 11, 10, 9, 8]
    assert summary["notices"][0].endswith("The request's largest difference is 100")
    assert "The first: request 1 " in summary["stderr"]

    def figures(of):
        gaps = of["between_steps_seconds"] or {"count": 0}
        return [of["requests"], of["mismatched"], of["steps"], of["latency_seconds"]["count"], gaps["count"]]

    assert figures(summary) == [28, 25, 127, 28, 99]
    assert [(name, figures(model)) for name, model in summary["models"].items()] == [
        ("far", [13, 13, 112, 13, 99]),
        ("close", [12, 12, 12, 12, 0]),
        ("same", [3, 0, 3, 3, 0]),
    ]
    assert numbers(summary["models"]["close"]["differences"]) == list(range(12, 2, -1))

    texts = Page(tmp_path / "page.html").texts
    assert [text for text in texts if text.startswith("request ")] == summary["notices"]
    cells = texts[texts.index("largest difference") + 1 :]
    rows = [cells[at : at + 4] + cells[at + 6 : at + 8] for at in (0, 8, 16)]
    assert [" ".join(row) for row in rows] == ["far 13 0 112 13 100", "close 12 0 12 12 12", "same 3 0 3 0 -"]
    assert texts.count(": latency") == 3


def test_the_terminal_gets_a_line_for_each_model(verify):
    printed = run("replay", *verify).stdout
    assert re.search(r"^far +13 +0 +112 .* 13 +100\nclose +12 .*\nsame +3 ", printed, re.MULTILINE), printed


def test_errors_go_to_their_model_whose_name_stays_text(server, tmp_path):
    lines = [line("counter", "add", [1, 2]), line(MARKUP, "add", [1]), {"prompt": "a", "max_tokens": 2}]
    args = [write_lines(tmp_path / "in", lines), "--target", server.target, "--report", tmp_path / "page"]
    models = replay(*args, code=1)["models"]
    figures = [(name, len(model["errors"]), model["output_tokens"]) for name, model in models.items()]
    assert figures == [(MARKUP, 1, 0), ("counter", 0, 0), ("random", 0, 2)]
    page = Page(tmp_path / "page")
    assert page.texts.count(MARKUP) == 2 and "img" not in {tag for tag, _ in page.tags}


def test_a_call_that_names_no_model_counts_for_the_one_that_it_reaches(mixed, server):
    summary = replay(mixed, "--target", server.target, "--speed", "max")
    assert summary["models"].keys() == {"drift", "fragile", "nothing", "random"}
    assert summary["models"]["random"]["output_tokens"] == summary["output_tokens"]
