"""The programs that are tested both as TorchScript and as AOTInductor packages.

Any change to this file compiles them again, which takes a minute or two.
"""

import torch
from torch import nn


class Gru(nn.Module):
    tensors = """
        input = [
            { name = "x", dtype = "float32", shape = [8], feed = "y" },
            { name = "hidden", dtype = "float32", shape = [16], feed = "hidden_next", init = "zeros" },
        ]
        output = [
            { name = "y", dtype = "float32", shape = [8] },
            { name = "hidden_next", dtype = "float32", shape = [16], send = false },
        ]
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.cell = nn.GRUCell(8, 16)
        self.head = nn.Linear(16, 8)

    def forward(self, x, hidden):
        hidden = self.cell(x, hidden)
        # Keeping `x` stops every sequence from settling on one fixed point, which would hide a mix-up.
        return x.roll(1, 1) * 0.95 + self.head(hidden), hidden

    def example(self):
        return torch.zeros(2, 8), torch.zeros(2, 16)


class Lookup(nn.Module):
    """Feeds back both an embedding's index and a transposed view."""

    tensors = """
        input = [
            { name = "token", dtype = "int64", shape = [64], range = [0, 9], feed = "token_next" },
            { name = "stride", dtype = "int64", shape = [1], range = [-3, 3] },
            { name = "grid", dtype = "float32", shape = [64, 64], feed = "grid_next", init = "zeros" },
        ]
        output = [
            { name = "token_next", dtype = "int64", shape = [64] },
            { name = "grid_next", dtype = "float32", shape = [64, 64] },
        ]
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(2)
        self.table = nn.Embedding(10, 64)
        self.mix = nn.Linear(64, 64)

    def forward(self, token, stride, grid):
        return token + stride, self.mix(torch.tanh(grid + self.table(token))).transpose(1, 2)

    def example(self):
        return (
            torch.zeros(2, 64, dtype=torch.int64),
            torch.zeros(2, 1, dtype=torch.int64),
            torch.zeros(2, 64, 64),
        )


class Bag(nn.Module):
    """Its operator is not compiled but called, and raises on an index past 3."""

    tensors = """
        input = [{ name = "ids", dtype = "int64", shape = [2], range = [0, 9] }]
        output = [{ name = "sum", dtype = "float32", shape = [1] }]
    """

    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag.from_pretrained(torch.arange(4.0)[:, None], mode="sum")

    def forward(self, ids):
        return self.bag(ids)

    def example(self):
        return (torch.zeros(2, 2, dtype=torch.int64),)
