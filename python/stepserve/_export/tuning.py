"""Compiles a CPU's package again with Inductor's freezing and autotuning, and keeps the faster of the two."""

import itertools
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.hub import tqdm  # type: ignore[attr-defined]  # tqdm if it is installed, or else a plain counter.

from .._options import ExportError
from . import aoti
from .check import Checker
from .errors import summary
from .program import Program, Runner
from .samples import program_inputs, sample

_log = logging.getLogger("stepserve")

_CPU = torch.device("cpu")
_TIMING_SECONDS = 0.3
_LEAST_TURNS = 2
_RUNS_A_TURN = 3
# A smaller gain may be noise, and the plain package suits more machines.
_LEAST_SPEEDUP = 1.05


@dataclass(frozen=True)
class Package:
    path: Path
    read_only: set[str]


def applies(program: Program, device: torch.device) -> bool:
    """Tuning works on the weights of products and convolutions, which have two axes or more."""
    weights = itertools.chain(program.flat.parameters(), program.flat.buffers())
    return device.type == "cpu" and any(weight.ndim >= 2 for weight in weights)


def tune(program: Program, plain: Package, checker: Checker) -> tuple[set[str], str]:
    """Leaves the better package at `plain.path`. Returns its read-only inputs, and a note on the choice."""
    with (
        tempfile.TemporaryDirectory(dir=plain.path.parent) as scratch,
        tqdm(total=3, unit="stage", leave=False) as progress,
    ):

        def stage(name: str) -> None:
            progress.set_description(f"Tuning {plain.path.name} (tune=False skips this): {name}")

        try:
            stage("compiling")
            path = Path(scratch, plain.path.name)
            tuned = Package(path, aoti.save_tuned(program, _CPU, path))
            progress.update(1)
            stage("checking")
            _check(aoti.load(path), checker)
            progress.update(1)
            stage("timing")
            seconds = _step_seconds(program, [plain, tuned])
            progress.update(1)
        except Exception as error:  # The plain package is sound, so nothing here may stop the export.
            kept, reason = plain, f"the plain package, since the tuned one failed: {summary(error)}"
        else:
            speedup = statistics.geometric_mean(before / after for before, after in seconds.values())
            kept = Package(path.replace(plain.path), tuned.read_only) if speedup >= _LEAST_SPEEDUP else plain
            times = "; ".join(
                f"{before * 1e6:,.0f} and {after * 1e6:,.0f} for a batch of {rows}"
                for rows, (before, after) in seconds.items()
            )
            kind = "plain" if kept is plain else "tuned"
            reason = f"the {kind} package. Microseconds a step, plain and tuned: {times}."
    note = f"{plain.path.name} is {reason}"
    _log.info("%s", note)
    return kept.read_only, note


def _check(tuned: Runner, checker: Checker) -> None:
    """Tuned products are divided among this machine's threads, and the server may run more or fewer."""
    usual = torch.get_num_threads()
    for threads in sorted({1, usual, usual + 1}):
        with _threads(threads):
            try:
                checker.check_saved(tuned)
            except ExportError as error:
                raise ExportError(f"with threads={threads}, {error}") from error


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _step_seconds(program: Program, packages: Sequence[Package]) -> dict[int, list[float]]:
    """Each package's quickest step, for the smallest and the largest batch.

    A step may be quickest on one thread: when it is brief, or when other work holds the cores.
    """
    steps = [_as_served(program, package) for package in packages]
    seconds = {}
    for rows in sorted({program.batch_sizes[0], program.batch_sizes[-1]}):
        inputs = program_inputs(program.inputs, sample(program.inputs, rows), _CPU)
        trials = []
        for threads in sorted({1, torch.get_num_threads()}):
            with _threads(threads):
                trials.append(_quickest(steps, inputs))
        seconds[rows] = [min(times) for times in zip(*trials, strict=True)]
    return seconds


def _as_served(program: Program, package: Package) -> Runner:
    """An input that may be written costs a copy."""
    runner = aoti.load(package.path)
    shared = [spec.name in package.read_only for spec in program.inputs]
    return lambda *inputs: runner(
        *(x if share else x.clone() for x, share in zip(inputs, shared, strict=True))
    )


@torch.inference_mode()
def _quickest(steps: Sequence[Runner], inputs: Sequence[torch.Tensor]) -> list[float]:
    """Other work on the machine only ever adds to a time. Each turn has several runs, to fill the caches."""
    quickest = [math.inf] * len(steps)
    turns, deadline = 0, time.perf_counter() + _TIMING_SECONDS
    while turns < _LEAST_TURNS or time.perf_counter() < deadline:
        turns += 1
        for index, step in enumerate(steps):
            for _ in range(_RUNS_A_TURN):
                began = time.perf_counter()
                step(*inputs)
                quickest[index] = min(quickest[index], time.perf_counter() - began)
    return quickest
