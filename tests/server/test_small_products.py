"""Linear layers equal eager PyTorch at every batch size, whether our kernel or libtorch's multiplies them."""

from pathlib import Path

import pytest
import torch
from harness import Server
from torch import nn

from server.calls import assert_close, assert_same, infer, normal
from server.folders import write_model
from server.oracle import eager

CPU = Path("/proc/cpuinfo").read_text()


class Layers(nn.Module):
    """One product large enough for several threads, one with no bias, and three that our kernel declines."""

    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [256] }]
        output = [
            { name = "plain", dtype = "float32", shape = [68] },
            { name = "odd", dtype = "float32", shape = [7] },
            { name = "strided", dtype = "float32", shape = [68] },
            { name = "scaled", dtype = "float32", shape = [68] },
        ]
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide, self.narrow = nn.Linear(256, 1032), nn.Linear(1032, 68, bias=False)
        self.odd, self.part = nn.Linear(256, 7), nn.Linear(128, 68)

    def forward(self, x):
        half = x[:, :128]
        scaled = torch.addmm(self.part.bias, half.contiguous(), self.part.weight.T, beta=0.5, alpha=2.0)
        return self.narrow(self.wide(x)), self.odd(x), self.part(half), scaled


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "layers", Layers(), max_batch=32)


@pytest.fixture(scope="module")
def server_args():
    return ["--threads", "3"]


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 16, 17, 32])
def test_layers_equal_eager(client, rows):
    x = normal(rows, rows, 256)
    for got, expected in zip(infer(client, "layers", {"x": x}).values(), eager(Layers(), x), strict=True):
        assert_close(got, expected)


@pytest.mark.skipif("AuthenticAMD" not in CPU or " avx2" not in CPU, reason="our kernel is for AMD's CPUs")
def test_our_kernel_is_the_one_that_runs_unless_the_back_end_is_portable(client, folder):
    """It shows in the bits: ours sums in one order whatever the batch, and libtorch's does not."""
    x = normal(0, 8, 256)

    def first_row(client, rows):
        return infer(client, "layers", {"x": x[:rows]})["plain"][0]

    assert_same(first_row(client, 1), first_row(client, 8))
    with Server(folder, args=["--device", "cpu", "--backend", "portable"]) as other, other.client() as theirs:
        assert (first_row(theirs, 8) != first_row(client, 8)).any()
