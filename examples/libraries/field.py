"""A Fourier neural operator from `neuraloperator`, rolled out over a two-dimensional field."""

import argparse
from pathlib import Path

import numpy as np
import torch
from neuralop.models import FNO
from numpy.typing import NDArray
from torch import Tensor, nn

import stepserve


def network() -> nn.Module:
    """With random weights, in place of your trained ones."""
    torch.manual_seed(0)
    model: nn.Module = FNO(n_modes=(8, 8), in_channels=2, out_channels=2, hidden_channels=16, n_layers=2)
    return model.eval()


def roll_out(folder: Path, model: nn.Module, fields: Tensor, steps: int) -> NDArray[np.float32]:
    """`fields` is `[rows, channels, height, width]`."""
    stepserve.export(model, fields[:1], folder, feed={"x": "field"}, tune=False)
    with stepserve.serve(folder) as client:
        return client.rollout(folder.name, {"x": fields}, steps=steps)["field"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/field")
    print(roll_out(parser.parse_args().folder, network(), torch.randn(4, 2, 64, 64), steps=20).shape)
