"""Installs and runs NVIDIA's perf_analyzer, unmodified."""

import csv
import ctypes
import functools
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchlib import PEERS, BenchError
from benchlib.install import cached, environment, library_path, run, site_packages

_LIBB64 = "libb64.so.0d"


@dataclass(frozen=True)
class Result:
    output: str
    # The row of its CSV report, by column.
    report: dict[str, str]
    # Of the whole run.
    seconds: float
    cpu_seconds: float

    @property
    def per_second(self) -> float:
        return float(self.report["Inferences/Second"])

    @property
    def median_microseconds(self) -> float:
        return float(self.report["p50 latency"])


@functools.cache
def install() -> tuple[Path, dict[str, str]]:
    """The binary, and the environment that it needs."""
    venv = environment("perf-analyzer")
    binary = venv / "bin/perf_analyzer"
    if not binary.is_file():
        raise BenchError("tritonclient's wheel for this platform has no perf_analyzer")
    libraries = [site_packages(venv) / "nvidia/cuda_runtime/lib"]
    try:
        ctypes.CDLL(_LIBB64)
    except OSError:
        libraries.append(next(cached(PEERS / "libb64", _LIBB64, _unpack_libb64).rglob(_LIBB64)).parent)
    return binary, library_path(*libraries)


def _unpack_libb64(folder: Path) -> None:
    """Needs no root: apt keeps its package lists in `folder`, as a new machine may have none."""
    with tempfile.TemporaryDirectory(dir=folder) as state:
        apt = ["apt-get", "-o", f"Dir::State::Lists={state}", "-o", f"Dir::Cache={state}"]
        try:
            run(*apt, "update")
            run(*apt, "download", "libb64-0d", cwd=folder)
            run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)
        except BenchError as error:
            fix = f"perf_analyzer needs {_LIBB64}: run `sudo apt-get install libb64-0d`"
            raise BenchError(f"{error}\n{fix}") from error


def for_seconds(seconds: float) -> list[object]:
    """Flags for a run of fixed length: three windows, each lasting 1.2 intervals, taken as they come."""
    interval_ms = round(seconds * 1000 / 3.6)
    return ["--measurement-interval", interval_ms, "--stability-percentage", 100_000]


def measure(target: str, model: str, *flags: object, one_connection: bool = False) -> Result:
    """Left to itself, perf_analyzer opens a connection for every six concurrent requests."""
    binary, env = install()
    if one_connection:
        env = {**env, "TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT": "1000000"}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.csv")
        cpu_before, start = _children_cpu_seconds(), time.perf_counter()
        output = run(binary, "-i", "grpc", "-u", target, "-m", model, "-f", report, *flags, env=env)
        seconds, cpu_seconds = time.perf_counter() - start, _children_cpu_seconds() - cpu_before
        if not report.is_file():
            raise BenchError(f"perf_analyzer wrote no report:\n{output}")
        [row] = csv.DictReader(report.read_text().splitlines())
    return Result(output, row, seconds, cpu_seconds)


def _children_cpu_seconds() -> float:
    """Counts only children that have ended, so a running server is left out."""
    times = os.times()
    return times.children_user + times.children_system
