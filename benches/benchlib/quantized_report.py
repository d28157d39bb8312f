"""The tables of benches/quantized.py, made from its saved results alone."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchlib import llama_cpp, smollm
from benchlib.limits import Limits
from benchlib.report import Goal, Row, at_least, hardware, number, table
from benchlib.saved import Saved
from benchlib.smollm import Case
from benchlib.text_rounds import LLAMA, MEMORY, OURS, SPEED, describe

TYPES = ["Q8_0", "Q4_0", "Q4_K_M", "F16"]
CASES = {"1": Case(1, 128, 64), "16": Case(16, 128, 64)}
PERPLEXITY = "perplexity"
# The smaller model's memory would show the programs more than the weights.
LARGE = "1.7B"


class Part(NamedTuple):
    """What is measured in one go: a row of `CASES`, or the perplexity, on one file."""

    size: str
    weights: str
    row: str

    @property
    def file(self) -> str:
        return f"{self.size} {self.weights}"

    @property
    def workload(self) -> str:
        return {"1": "1 request", "16": "16 at once"}.get(self.row, self.row)

    def __str__(self) -> str:
        return f"{self.file}, {self.workload}"


PARTS = [
    Part(size, weights, row)
    for size in smollm.INSTRUCT
    for weights in TYPES
    for row in [*CASES, PERPLEXITY]
    if weights != "F16" or (size, row) == (LARGE, "1")
]


@dataclasses.dataclass
class Report:
    saved: Saved
    rows: list[Row] = dataclasses.field(default_factory=list)

    def parts(self) -> list[str]:
        """Also fills `rows`."""
        return [self._speed(), self._memory(), self._perplexity(), self._conditions(), self._settings()]

    def missing(self) -> list[str]:
        return [f"{part} ({name})" for part in PARTS for name in (OURS, LLAMA) if not self._of(part, name)]

    def _of(self, part: Part, name: str) -> Any:
        return self.saved.get(f"{part}: {name}", {})

    def _medians(self, measure: str) -> Iterator[tuple[Part, float | None, float | None]]:
        for part in PARTS:
            values = [self._of(part, name).get(measure) for name in (OURS, LLAMA)]
            ours, theirs = (statistics.median(each) if each else None for each in values)
            if ours or theirs:
                yield part, ours, theirs

    def _compare(self, label: str, ours: float | None, theirs: float | None, goal: Goal) -> list[str]:
        self.rows.append(row := Row(label, ours, LLAMA, theirs, goal))
        return [number(ours), number(theirs), row.shown_ratio]

    def _speed(self) -> str:
        lines, machine = [], Limits(**self.saved.get("limits"))
        for part, ours, theirs in self._medians(SPEED):
            case, repository = CASES[part.row], smollm.INSTRUCT[part.size]
            file_bytes = self.saved.get(f"{part.file}: bytes")
            seconds = smollm.least_seconds(case, machine, repository, part.weights, file_bytes)
            limit = case.requests * case.output_tokens / seconds
            goal = _speed_goal(part, limit / theirs if theirs else math.inf)
            figures = self._compare(f"{SPEED}, {part}", ours, theirs, goal)
            lines.append([str(part), *figures, number(limit), f"{ours / limit:.0%}" if ours else "-"])
        return _table([SPEED, OURS, LLAMA, "Ratio", "Limit", "stepserve ÷ limit"], lines)

    def _memory(self) -> str:
        lines = []
        for part, ours, theirs in self._medians(MEMORY):
            if part.size == LARGE:
                goal = Goal(False, round(1 + 150 / (theirs or math.inf), 3), 0.7, decimals=3)
                lines.append([str(part), *self._compare(f"{MEMORY}, {part}", ours, theirs, goal)])
        return _table([MEMORY, OURS, LLAMA, "Ratio"], lines)

    def _perplexity(self) -> str:
        lines = []
        for part in PARTS:
            scores = [np.array(self._of(part, name).get("log-probabilities", [])) for name in (OURS, LLAMA)]
            if count := max(map(len, scores)):
                ours, theirs = (math.exp(-each.mean()) if each.size else None for each in scores)
                goal = Goal(False, 1.005, 1, decimals=4)
                *_, ratio = self._compare(f"Perplexity, {part.file}", ours, theirs, goal)
                figures = [f"{each:.3f}" if each else "-" for each in (ours, theirs)]
                error = f"{(scores[0] - scores[1]).std() / math.sqrt(count):.4f}" if ours and theirs else "-"
                lines.append([part.file, *figures, ratio, error, f"{count:,}"])
        return _table(["Perplexity", OURS, LLAMA, "Ratio", "Its standard error", "Tokens scored"], lines)

    def _conditions(self) -> str:
        machine = Limits(**self.saved.get("limits"))
        apart = [
            str(part)
            for part in PARTS
            if part.row in CASES and len({self._of(part, name).get("run") for name in (OURS, LLAMA)}) > 1
        ]
        return (
            f"Medians of interleaved rounds on {hardware()}, with stepserve {self.saved.get(OURS, '-')}, and "
            f"llama.cpp from llama-cpp-python {llama_cpp.PACKAGE_VERSION}, built for this CPU. Limits come "
            f"from the machine's measured {machine.bytes_per_second / 1e9:.0f} GB/s of memory reads, and its "
            f"multiply-adds: {machine.flops_per_second / 1e9:.0f} GFLOP/s in float32, "
            f"{machine.int8_ops_per_second / 1e9:.0f} Gop/s with 8-bit weights and "
            f"{machine.int4_ops_per_second / 1e9:.0f} Gop/s with 4-bit weights."
        ) + (f" The two engines were not timed in the same run for {'; '.join(apart)}." if apart else "")

    def _settings(self) -> str:
        lines, usual = [], dataclasses.asdict(llama_cpp.Settings())
        for part in PARTS:
            if rounds := len(self._of(part, LLAMA).get(SPEED, [])):
                settings = self._of(part, LLAMA)["settings"].items()
                changes = [f"`{key}={value}`".lower() for key, value in settings if value != usual[key]]
                lines.append([str(part), str(rounds), ", ".join(changes) or "None"])
        if not lines:
            return ""
        return (
            f"llama.cpp's trials began from {describe(llama_cpp.Settings())}.\n\n"
            f"{table(['Workload', 'Rounds', 'Changes that made llama.cpp faster'], lines)}"
        )


def _speed_goal(part: Part, ratio_at_limit: float) -> Goal:
    """Coming close to the machine's limit counts as much as a wide lead."""
    if part.weights == "F16":
        return at_least(1)
    if part.row == "1":
        return at_least(1.2, min(1.5, round(0.9 * ratio_at_limit, 2)))
    return at_least(min(1.5, round(0.75 * ratio_at_limit, 2)), 1.8)


def _table(header: list[str], lines: list[list[str]]) -> str:
    return table(header, lines) if lines else ""
