"""Runs benches/bare_loop.rs: the batched program called from Rust, with no server around it."""

import functools
import json

from benchlib import CORES, ROOT, BenchError, gru
from benchlib.install import run


@functools.cache
def executable() -> str:
    output = run("cargo", "bench", "--bench", "bare_loop", "--no-run", "--message-format", "json", cwd=ROOT)
    for message in map(json.loads, output.splitlines()):
        if message.get("executable") and message["target"]["name"] == "bare_loop":
            return str(message["executable"])
    raise BenchError("cargo built no bare_loop")


def steps_per_second(threads: int, seconds: float) -> float:
    # libgomp's own default. spin_count.cpp would lower it, which helps only where cores are shared.
    env = {"GOMP_SPINCOUNT": "300000"}
    output = run(executable(), gru.folder() / "model.pt2", threads, f"{seconds:g}", env=env)
    return float(json.loads(output)["steps_per_second"])


@functools.cache
def promising_threads() -> list[int]:
    """The two fastest thread counts in a short trial. Both run in every round, as a trial is noisy."""
    counts = list(range(1, CORES + 1))
    if CORES > 2:
        counts.sort(key=lambda threads: steps_per_second(threads, 0.2), reverse=True)
    return counts[:2]
