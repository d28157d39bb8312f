"""Writes the step benchmark's model folder, with eager PyTorch's results to check servers against."""

import sys
from pathlib import Path

import numpy as np
import torch

FEATURES, HIDDEN, MAX_BATCH = 64, 256, 32
# The cell forgets its start within tens of steps, so a longer check would notice less.
CHECK_STEPS = 5

MANIFEST = f"""\
program = "model.pt2"
max_batch = {MAX_BATCH}
advertise = "sequence"
idle_timeout = "1h"

[[input]]
name = "x"
dtype = "float32"
shape = [{FEATURES}]
feed = "y"

[[input]]
name = "h"
dtype = "float32"
shape = [{HIDDEN}]
feed = "h_next"
init = "zeros"

[[output]]
name = "y"
dtype = "float32"
shape = [{FEATURES}]

[[output]]
name = "h_next"
dtype = "float32"
shape = [{HIDDEN}]
send = false
"""


class Gru(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = torch.nn.GRUCell(FEATURES, HIDDEN)
        self.head = torch.nn.Linear(HIDDEN, FEATURES)

    def forward(self, x: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        h_next = self.cell(x, h)
        return self.head(h_next), h_next


class Echo(torch.nn.Module):
    """The same tensors and no arithmetic, which bounds what any quicker program could reach."""

    def forward(self, x: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x.clone(), h.clone()


def compile_program(model: torch.nn.Module, path: Path) -> None:
    batch = torch.export.Dim("batch", min=1, max=MAX_BATCH)
    examples = (torch.randn(MAX_BATCH, FEATURES), torch.randn(MAX_BATCH, HIDDEN))
    program = torch.export.export(model, examples, dynamic_shapes=({0: batch}, {0: batch}))
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(path),
        inductor_configs={"aot_inductor.check_lowerbound": False, "cpp.dynamic_threads": True},
    )


def write_reference(model: Gru, path: Path) -> None:
    """`driven` is each step's `y` given `x`; `rolled` is the last `y` when only the first `x` is given."""
    x = torch.randn(CHECK_STEPS, MAX_BATCH, FEATURES)
    h_driven = h_rolled = torch.zeros(MAX_BATCH, HIDDEN)
    driven, rolled = [], x[0]
    for step in x:
        y, h_driven = model(step, h_driven)
        driven.append(y)
        rolled, h_rolled = model(rolled, h_rolled)
    np.savez(path, x=x.numpy(), driven=torch.stack(driven).numpy(), rolled=rolled.numpy())


@torch.no_grad()
def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = Gru().eval()
    compile_program(model, folder / "model.pt2")
    write_reference(model, folder / "reference.npz")
    (folder / "model.toml").write_text(MANIFEST)
    (folder / "echo").mkdir()
    compile_program(Echo(), folder / "echo/model.pt2")
    (folder / "echo/model.toml").write_text(MANIFEST)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
