"""The code that the benchmarks share: peers, servers, load and reports."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BENCHES = ROOT / "benches"
BINARY = Path(os.environ.get("STEPSERVE_BINARY", ROOT / "target/release/stepserve")).resolve()
PEERS = Path(os.environ.get("STEPSERVE_PEERS", ROOT / "target/peers")).resolve()
WORK = ROOT / "target/bench"
CORES = len(os.sched_getaffinity(0))


class BenchError(Exception):
    """A benchmark cannot go on. The message says why."""
