"""The rollout benchmark's workloads, as its client and its Python loops both see them. Free of PyTorch."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]

SEED = 7
"""Of the server's noise."""


@dataclass(frozen=True)
class Workload:
    label: str
    model: str
    """Its name in rollout_models.py."""
    rows: int
    input: str
    shape: tuple[int, ...]
    """Of one row of the input."""
    output: str
    variants: tuple[str, ...] = ("torchscript", "aoti")

    def first(self) -> Floats:
        """The input from which every rollout starts."""
        return np.random.default_rng(0).standard_normal((self.rows, *self.shape), np.float32)


_WITH_TUNED = ("torchscript", "aoti", "tuned")

WORKLOADS = {
    "gru-1": Workload("GRU, 1 row", "gru", 1, "x", (64,), "y", _WITH_TUNED),
    "gru-32": Workload("GRU, 32 rows", "gru", 32, "x", (64,), "y", _WITH_TUNED),
    "convolutions": Workload("Convolutions, 8 rows", "convolutions", 8, "frames", (4, 3, 128, 128), "frame"),
    "noise": Workload("Stencil and noise, 16 rows", "noise", 16, "field", (2**16,), "field_next"),
    "sum": Workload("Running sum, 8 rows", "sum", 8, "x", (2**18,), "total_next"),
    "frames": Workload("Frame predictor, 8 rows", "frames", 8, "frames", (3, 1, 256, 256), "frame"),
    "chronos": Workload("Chronos, 1 row", "chronos", 1, "history", (2048,), "quantiles"),
    "memory": Workload("100 MB of state", "decay", 8, "level", (3_125_000,), "level_next", ("torchscript",)),
}
