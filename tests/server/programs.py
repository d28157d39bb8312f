"""Small programs that several topics share. Each carries the tensor part of its manifest."""

import ml_dtypes
import numpy as np
import torch
from torch import nn


class Counter(nn.Module):
    """A running sum, exact in float32. `batch` tells how many rows shared the step."""

    tensors = """
        input = [
            { name = "add", dtype = "float32", shape = [2], per_step = true },
            { name = "total", dtype = "float32", shape = [2], feed = "sum", init = "zeros" },
        ]
        output = [
            { name = "sum", dtype = "float32", shape = [2] },
            { name = "batch", dtype = "int64", shape = [], send = false },
        ]
    """

    def forward(self, add, total):
        return total + add, torch.full([add.size(0)], add.size(0), dtype=torch.int64)


class Clock(nn.Module):
    """Needs no inputs. Its frames are big enough to fill a connection's buffers soon."""

    tensors = """
        input = [{ name = "time", dtype = "float32", shape = [8192], feed = "frame", init = "zeros" }]
        output = [{ name = "frame", dtype = "float32", shape = [8192] }]
    """

    def forward(self, time):
        return time + 1


class Echo(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [-1], max_shape = [100000] }]
        output = [{ name = "y", dtype = "float32", shape = [-1] }]
    """

    def forward(self, x):
        return x


class Fragile(nn.Module):
    """Writes into its state, and only then raises if any row's `poison` is 13."""

    tensors = """
        input = [
            { name = "poison", dtype = "int64", shape = [], range = [0, 20], per_step = true },
            { name = "count", dtype = "float32", shape = [4], feed = "counted", init = "zeros" },
        ]
        output = [{ name = "counted", dtype = "float32", shape = [4] }]
    """

    def forward(self, poison, count):
        count.add_(1)
        if bool((poison == 13).any()):
            raise ValueError("unlucky number")
        return count


class Countdown(nn.Module):
    """Done at the step that reaches zero. Only the second element of `finished` is ever true."""

    tensors = """
        input = [{ name = "left", dtype = "float32", shape = [1], feed = "left_next" }]
        output = [
            { name = "left_next", dtype = "float32", shape = [1], send = false },
            { name = "was", dtype = "float32", shape = [1] },
            { name = "finished", dtype = "bool", shape = [2], done = true },
        ]
    """

    def forward(self, left):
        return left - 1, left, torch.cat([left != left, left == 1], 1)


class Walk(nn.Module):
    """Depends on everything that moves with a sequence: fed-back and held inputs, seed and position."""

    tensors = """
        input = [
            { name = "path", dtype = "float32", shape = [3, 4], feed = "place", window = 0, init = "zeros" },
            { name = "drift", dtype = "float32", shape = [4] },
            { name = "kick", dtype = "float32", shape = [4], fill = "normal" },
            { name = "jitter", dtype = "float32", shape = [4], fill = "uniform" },
            { name = "now", dtype = "int64", shape = [1], fill = "step" },
        ]
        output = [{ name = "place", dtype = "float32", shape = [4] }]
    """

    def forward(self, path, drift, kick, jitter, now):
        return path[:, 2] * 0.5 - path[:, 1] * 0.25 + path[:, 0] * 0.125 + drift + kick + jitter + now


DTYPES = {
    "bool": np.bool_,
    "uint8": np.uint8,
    "int8": np.int8,
    "int16": np.int16,
    "int32": np.int32,
    "int64": np.int64,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
}


class Reverse(nn.Module):
    """Reverses three elements of any dtype, which shows that the program saw elements and not bytes."""

    def __init__(self, dtype):
        super().__init__()
        self.tensors = f"""
            input = [{{ name = "x", dtype = "{dtype}", shape = [3], feed = "y" }}]
            output = [{{ name = "y", dtype = "{dtype}", shape = [3] }}]
        """

    def forward(self, x):
        return x.flip(1)


class Decay(nn.Module):
    """The README's model."""

    tensors = """
        input = [{ name = "level", dtype = "float32", shape = [2], feed = "next" }]
        output = [{ name = "next", dtype = "float32", shape = [2] }]
    """

    def forward(self, level):
        return 0.9 * level + 0.1
