"""Samples from interleaved rounds, and the tables of their medians. Goals appear only on the terminal."""

import operator
import os
import platform
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from benchlib import CORES, ROOT, BenchError

PAGE = ROOT / "docs/performance.md"

T = TypeVar("T")


def in_turn(items: Sequence[T], turn: int) -> list[T]:
    """Rotates the order, so that nobody always follows the same neighbour."""
    first = turn % len(items)
    return [*items[first:], *items[:first]]


class Samples:
    """Values by measure, and by the name of what was measured."""

    def __init__(self) -> None:
        self._values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, measure: str, name: str, value: float) -> None:
        self._values[measure][name].append(value)
        print(f"  {measure}, {name}: {number(value)}", file=sys.stderr)

    def values(self, measure: str) -> dict[str, list[float]]:
        return dict(self._values[measure])

    def medians(self, measure: str) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self._values[measure].items()}


@dataclass(frozen=True)
class Goal:
    """Bounds on the ratio of stepserve's figure to the other's."""

    higher_is_better: bool
    must_reach: float
    push_for: float | None
    decimals: int = 2

    def verdict(self, ratio: float) -> str:
        reaches = operator.ge if self.higher_is_better else operator.le
        # Judged as it is printed, so that the table never contradicts itself.
        ratio = round(ratio, self.decimals)
        if not reaches(ratio, self.must_reach):
            return "**missed**"
        return "both met" if self.push_for is not None and reaches(ratio, self.push_for) else "met"

    def show(self, bound: float | None) -> str:
        return "" if bound is None else f"{'≥' if self.higher_is_better else '≤'} {bound:g}"


def at_least(must_reach: float, push_for: float | None = None) -> Goal:
    return Goal(True, must_reach, push_for)


def at_most(must_reach: float, push_for: float | None = None) -> Goal:
    return Goal(False, must_reach, push_for)


@dataclass(frozen=True)
class Row:
    """One comparison. A figure is None when its side was left out of the run."""

    label: str
    ours: float | None
    against: str
    theirs: float | None
    goal: Goal

    @property
    def ratio(self) -> float | None:
        return None if self.ours is None or self.theirs is None else self.ours / self.theirs

    @property
    def shown_ratio(self) -> str:
        if self.ratio is None or self.goal.decimals == 2:
            return number(self.ratio)
        return f"{self.ratio:.{self.goal.decimals}f}"

    @property
    def missed(self) -> bool:
        return self.ratio is not None and "missed" in self.goal.verdict(self.ratio)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def comparison(rows: Iterable[Row]) -> str:
    def cells(row: Row) -> list[str]:
        return [row.label, number(row.ours), row.against, number(row.theirs), row.shown_ratio]

    return table(["Measure", "stepserve", "Against", "Its figure", "Ratio"], map(cells, rows))


def goals(rows: Iterable[Row]) -> str:
    def cells(row: Row) -> list[str]:
        goal, ratio = row.goal, row.ratio
        bounds = map(goal.show, [goal.must_reach, goal.push_for])
        return [
            row.label,
            row.against,
            row.shown_ratio,
            *bounds,
            "" if ratio is None else goal.verdict(ratio),
        ]

    return table(["Measure", "Against", "Ratio", "Must reach", "Push for", "Result"], map(cells, rows))


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model|flags)\s*: (.*)$", info, re.MULTILINE))
    if len(fields) < 4:
        return platform.machine()
    flags = fields["flags"].split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}, {vectors})"


def hardware() -> str:
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{cpu_name()}, {CORES} cores, {memory_gib:.0f} GiB, {platform.system()}"


def publish(section: str, text: str, page: Path = PAGE) -> None:
    """Replaces what stands between the section's markers in a page of the manual."""
    begin, end = f"<!-- {section}:begin -->", f"<!-- {section}:end -->"
    before, _, rest = (page.read_text() if page.is_file() else "").partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise BenchError(f"{page} lacks the markers {begin} and {end}")
    page.write_text(f"{before}{begin}\n{text}\n{end}{after}")
    print(f"wrote {os.path.relpath(page)}", file=sys.stderr)


def conclude(section: str, parts: Iterable[str], rows: Sequence[Row], *, full_run: bool) -> int:
    """Prints `parts` and the goals of `rows`, publishes a full run's `parts`, and returns the exit code."""
    text = "\n\n".join(filter(None, parts))
    print(text, goals(rows), sep="\n\n", flush=True)
    if full_run:
        publish(section, text)
    return int(any(row.missed for row in rows))
