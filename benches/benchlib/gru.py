"""The step workload: a GRU cell and a linear layer, as a stepserve model folder."""

import functools
import importlib.metadata
import sys
from pathlib import Path

import numpy as np
import numpy.typing as npt

from benchlib import BENCHES, WORK
from benchlib.install import cached, run
from benchlib.report import cpu_name

NAME = "gru"
BATCH = 32


@functools.cache
def folder() -> Path:
    """Holds `model.toml`, `model.pt2` and `reference.npz`, and a model that does nothing in `echo/`.

    Another process exports it, so that this one runs without PyTorch and its threads.
    """
    script = BENCHES / "export_gru.py"
    recipe = f"{importlib.metadata.version('torch')} {cpu_name()} {script.read_text()}"

    def fill(folder: Path) -> None:
        run(sys.executable, script, folder)

    return cached(WORK / NAME, recipe, fill)


@functools.cache
def reference() -> dict[str, npt.NDArray[np.float32]]:
    """Inputs and eager PyTorch's results, as export_gru.py describes them."""
    with np.load(folder() / "reference.npz") as arrays:
        return dict(arrays)
