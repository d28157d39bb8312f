"""Exports the model that the example clients call: a moving average of two sensors' readings."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import stepserve


class Smooth(nn.Module):
    def forward(self, reading: Tensor, level: Tensor) -> dict[str, Tensor]:
        return {"average": (level + reading) / 2}


def export(folder: Path) -> None:
    stepserve.export(
        Smooth(),
        (torch.ones(1, 2), torch.zeros(1, 2)),
        folder,
        feed={"level": "average"},
        inputs={"level": stepserve.Input(init="zeros")},
        format="torchscript",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("models/smooth"))
    export(parser.parse_args().folder)
