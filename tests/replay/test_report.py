"""The summary, and the page that `--report` writes."""

import re
from html.parser import HTMLParser

import pytest
from harness import run

from replay.runs import line, replay, write_lines

MARKUP = '<img src="x" onerror="alert(1)">&lt;'
PLOTS = [
    "Latency over time",
    "Latency distribution",
    "Offered and served load",
    "Batch size",
    "Server memory",
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.source = path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def plots(self):
        return [attributes["aria-label"] for tag, attributes in self.tags if tag == "svg"]

    def row(self, title):
        """Mean, p50, p90, p99 and max in seconds, and the count."""
        *times, count = self.texts[self.texts.index(title) + 1 :][:6]
        units = {"µs": 1e-6, "ms": 1e-3, "s": 1}
        return [float(time.split()[0]) * units[time.split()[1]] for time in times], int(count)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    good = [line("counter", "add", [1, 2], parameters={"steps": 5}, stream=True)] * 30
    bad = [line("counter", MARKUP, [1, 2])] * 2 + [line("counter", "add", [1] * size) for size in (3, 4, 5)]
    lines = [{**body, "timestamp": 5 * index} for index, body in enumerate(good + bad)]
    return write_lines(tmp_path_factory.mktemp("report") / f"{MARKUP}.jsonl", lines)


@pytest.fixture(scope="module")
def report(server, jobs):
    path = jobs.with_name("report.html")
    return replay(jobs, "--target", server.target, "--report", path, code=1), Page(path)


def test_the_summary_counts_steps_gaps_and_errors_by_cause(report):
    summary, _ = report
    assert (summary["requests"], summary["failed"], summary["steps"]) == (35, 5, 150)
    assert summary["requests_per_second"] == pytest.approx(30 / summary["seconds"])
    assert [error["requests"] for error in summary["errors"]] == [3, 2]
    keys = ["latency_seconds", "first_step_seconds", "between_steps_seconds"]
    assert [summary[key]["count"] for key in keys] == [30, 30, 120]
    latency = summary["latency_seconds"]
    assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"] <= summary["seconds"]


def test_the_page_shows_the_summarys_figures_and_its_plots_hold_every_request(report):
    summary, page = report
    latency = summary["latency_seconds"]
    expected = [latency[key] for key in ("mean", "p50", "p90", "p99", "max")]
    assert page.row("latency") == (pytest.approx(expected, rel=0.01), 30)
    assert "5 failed" in page.texts
    assert page.plots() == PLOTS

    def total(pattern):
        return sum(map(int, re.findall(pattern, page.source)))

    assert [total(rf"(\d+) {how}(?:,|</title>)") for how in ("offered", "served", "failed")] == [35, 30, 5]
    assert total(r"<title>(\d+) from ") == total(r"<title>(\d+) requests: ") == 30


def test_the_page_fetches_nothing_and_keeps_users_text_as_text(report):
    _, page = report
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert not {"src", "href", "onerror"} & {name for _, attributes in page.tags for name in attributes}
    assert not re.search(r"url\(|@import|https?:", page.source)
    # In the title, the heading and an error.
    assert sum(MARKUP in text for text in page.texts) == 3


def test_the_terminal_gets_the_same_in_words(server, jobs):
    printed = run("replay", jobs, "--target", server.target, "--speed", "max").stdout
    assert re.search(r"^requests +35 in .*, 5 failed$", printed, re.MULTILINE)
    for title in ("latency", "time to first step", "time between steps"):
        assert re.search(rf"^{title}( +[\d.]+ [µm]?s){{5}}$", printed, re.MULTILINE), printed
    assert re.search(r"^ +2  .*unknown input", printed, re.MULTILINE)


def test_a_run_in_which_everything_fails_shows_no_latency(server, tmp_path):
    jobs = write_lines(tmp_path / "jobs", [line("counter", "wrong", [1])])
    summary = replay(jobs, "--target", server.target, "--report", tmp_path / "page.html", code=1)
    assert (summary["latency_seconds"], summary["requests_per_second"]) == (None, 0)
    plots = Page(tmp_path / "page.html").plots()
    assert "Offered and served load" in plots
    assert "Latency over time" not in plots


def test_a_run_that_stopped_early_is_not_shown_as_a_success(server, tmp_path):
    jobs = write_lines(tmp_path / "jobs", [line("counter", "add", [1, 2]), {"nonsense": 1}])
    summary = replay(jobs, "--target", server.target, "--report", tmp_path / "page.html", code=2)
    texts = Page(tmp_path / "page.html").texts
    assert "Stopped early" in texts
    assert "line 2" in summary["stopped"]
    assert any(summary["stopped"] in text for text in texts)
