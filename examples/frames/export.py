"""Exports a frame predictor that takes a dict holding a list of its last three frames.

The loop that the server takes over is this one:

    for _ in range(steps):
        frame = model({"frames": frames})["frame"]
        frames = [*frames[1:], frame]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import stepserve


class Ripples(nn.Module):
    """Predicts the surface of a pond. Its weights are a damped wave equation, so it needs no training."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 1, kernel_size=3, padding=1, bias=False)
        weight = torch.zeros(1, 3, 3, 3)
        weight[0, :, 1, 1] = torch.tensor([0.01, -1.0, 1.99])
        weight[0, 2] += 0.2 * torch.tensor([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
        self.conv.weight = nn.Parameter(weight)

    def forward(self, batch: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        return {"frame": self.conv(torch.cat(batch["frames"], dim=1))}


def export(folder: Path, side: int = 32, **options: Any) -> None:
    """`options` are passed on to `stepserve.export`."""
    frames = [torch.zeros(1, 1, side, side) for _ in range(3)]
    stepserve.export(Ripples(), {"frames": frames}, folder, feed={"frames": "frame"}, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/frames")
    parser.add_argument("--side", type=int, default=32, help="of a frame, in pixels (default: %(default)s)")
    parser.add_argument("--format", choices=["aoti", "torchscript"], default="aoti")
    parser.add_argument("--no-tune", action="store_true", help="skip the search for a faster package")
    args = parser.parse_args()
    if args.side < 1:
        parser.error(f"--side: expected 1 or more, got {args.side}")
    export(args.folder, args.side, format=args.format, tune=not args.no_tune)


if __name__ == "__main__":
    main()
