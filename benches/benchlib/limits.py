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


def measure() -> Limits:
    source = BENCHES / "limits.c"

    def build(folder: Path) -> None:
        run("cc", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", folder / "limits")

    folder = cached(WORK / "limits", f"{cpu_name()} {source.read_text()}", build)
    return Limits(**json.loads(run(folder / "limits", env={"OMP_NUM_THREADS": str(CORES)})))
