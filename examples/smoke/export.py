"""Exports a plume of smoke in a wind that wanders at random. The server supplies the gusts."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import stepserve


class Plume(nn.Module):
    """Smoke leaves a chimney, is carried by the wind, spreads, and settles. It needs no training."""

    chimney: Tensor
    prevailing: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        y, x = torch.meshgrid(*[torch.linspace(0, 1, side)] * 2, indexing="ij")
        self.register_buffer("chimney", 0.1 * (((x - 0.15) ** 2 + (y - 0.5) ** 2) < 0.03**2))
        self.register_buffer("prevailing", torch.tensor([0.0, 0.25]))

    def forward(self, smoke: Tensor, wind: Tensor, gust: Tensor) -> dict[str, Tensor]:
        wind = 0.99 * wind + 0.02 * gust
        # In cells a step. Under a half keeps the scheme stable.
        south, east = (0.4 * torch.tanh((wind + self.prevailing) / 0.4))[..., None, None].unbind(1)
        edged = functional.pad(smoke, (1, 1, 1, 1))
        above, below = edged[:, :-2, 1:-1] - smoke, edged[:, 2:, 1:-1] - smoke
        left, right = edged[:, 1:-1, :-2] - smoke, edged[:, 1:-1, 2:] - smoke
        carried = south.relu() * above + (-south).relu() * below + east.relu() * left + (-east).relu() * right
        smoke = 0.997 * (smoke + carried + 0.04 * (above + below + left + right)) + self.chimney
        # Smaller values soon become subnormal, and CPUs are very slow with those.
        return {"density": functional.threshold(smoke, 1e-12, 0.0), "breeze": wind}


def export(folder: Path, side: int = 128, **options: Any) -> None:
    """`options` are passed on to `stepserve.export`."""
    stepserve.export(
        Plume(side),
        (torch.zeros(1, side, side), torch.zeros(1, 2), torch.zeros(1, 2)),
        folder,
        feed={"smoke": "density", "wind": "breeze"},
        inputs={
            "smoke": stepserve.Input(init="zeros"),
            "wind": stepserve.Input(init="zeros"),
            "gust": stepserve.Input(fill="normal"),
        },
        outputs={"density": stepserve.Output(finite=True)},
        max_batch=64,
        **options,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/smoke")
    export(parser.parse_args().folder, tune=False)


if __name__ == "__main__":
    main()
