"""Exports a frame predictor that takes a dict holding a list of its last three frames.

The loop that the server takes over is this one:

    for _ in range(steps):
        frame = model({"frames": frames})["frame"]
        frames = [*frames[1:], frame]
"""

import argparse
from pathlib import Path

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


def export(folder: Path) -> None:
    frames = [torch.zeros(1, 1, 32, 32) for _ in range(3)]
    stepserve.export(Ripples(), {"frames": frames}, folder, feed={"frames": "frame"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/frames")
    export(parser.parse_args().folder)
