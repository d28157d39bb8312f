"""A PyTorch Geometric network stepped over a fixed mesh. It has no batch axis, and rows share its edges."""

import argparse
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch_geometric.nn import GCN
from torch_geometric.utils import grid

import stepserve

SIDE, CHANNELS = 16, 4
EDGES, _ = grid(SIDE, SIDE)


def network() -> nn.Module:
    """With random weights, in place of your trained ones."""
    torch.manual_seed(0)
    model: nn.Module = GCN(CHANNELS, hidden_channels=32, num_layers=2, out_channels=CHANNELS)
    return model.eval()


def roll_out(folder: Path, model: nn.Module, nodes: Tensor, steps: int) -> NDArray[np.float32]:
    """`nodes` is `[rows, nodes, channels]`."""
    shared = {"edge_index": stepserve.Input(constant=True)}
    stepserve.export(
        model, (nodes[0], EDGES), folder, {"x": "nodes"}, inputs=shared, batched=False, tune=False
    )
    with stepserve.serve(folder) as client:
        return client.rollout(folder.name, {"x": nodes}, steps=steps)["nodes"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the model, such as models/graph")
    print(roll_out(parser.parse_args().folder, network(), torch.randn(8, SIDE**2, CHANNELS), steps=20).shape)
