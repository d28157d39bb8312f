"""Builds and runs benches/limits.c."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchlib import BENCHES, CORES, WORK
from benchlib.install import cached, run
from benchlib.report import cpu_name


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float
    # Both multiply by 8-bit activations. A multiply-add counts as two, as it does for floats.
    int8_ops_per_second: float
    int4_ops_per_second: float

    def ops_per_second(self, weights: str) -> float:
        """For products with weights of a GGUF type."""
        if weights.startswith("Q4"):
            return self.int4_ops_per_second
        return self.int8_ops_per_second if weights.startswith("Q") else self.flops_per_second


def measure() -> Limits:
    source = BENCHES / "limits.c"

    def build(folder: Path) -> None:
        run("cc", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", folder / "limits")

    folder = cached(WORK / "limits", f"{cpu_name()} {source.read_text()}", build)
    # Unpinned, the threads may share one core for all of so short a run.
    threads = {"OMP_NUM_THREADS": str(CORES), "OMP_PROC_BIND": "true"}
    return Limits(**json.loads(run(folder / "limits", env=threads)))
