"""A program for each mode and each defect. Most share the manifest of `Sound`."""

import torch
from torch import nn

WIDTH = 256
ROW_BYTES = 4 * WIDTH


class Sound(nn.Module):
    tensors = f"""
        input = [
            {{ name = "x", dtype = "float32", shape = [{WIDTH}] }},
            {{ name = "h", dtype = "float32", shape = [{WIDTH}], feed = "h_next", init = "zeros" }},
        ]
        output = [{{ name = "h_next", dtype = "float32", shape = [{WIDTH}] }}]
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, h):
        y = self.norm(self.mix(x + h))
        # Inside a sum, so that dropout's arguments are not all that is on TorchScript's stack.
        return (h.neg() + torch.dropout(y, 0.5, self.training)).tanh()


class Descent(Sound):
    """Needs `grad`, or only `no_grad` if it switches autograd on for itself.

    With a mean for its loss, a row's result depends on how many others there are, but not on their values.
    """

    def __init__(self, enables_grad, averages=False):
        super().__init__()
        self.enables_grad, self.averages = enables_grad, averages

    def forward(self, x, h):
        if self.enables_grad:
            torch.set_grad_enabled(True)
        h.requires_grad_(True)
        losses = self.mix(x + h).square().sum(1)
        (slope,) = torch.autograd.grad([losses.mean() if self.averages else losses.sum()], [h])
        assert slope is not None
        return h - 0.01 * slope


class SeldomDescends(Sound):
    """Needs `grad`, but only at its fifth step, which a warm-up does not reach."""

    def forward(self, x, h):
        if bool((h == 4).any()):
            h.requires_grad_(True)
            (slope,) = torch.autograd.grad([h.square().sum()], [h])
            assert slope is not None
            return slope
        return h + 1


class Poisson(Sound):
    """Rows are apart, but each takes as many random draws as its values need."""

    def forward(self, x, h):
        return torch.poisson(x.abs() * 4 + h * 0.1 + 1)


class Moody(Sound):
    """Draws its own noise, and gives another result with autograd on."""

    def forward(self, x, h):
        return x + h + torch.randn_like(x) + (1 if torch.is_grad_enabled() else 0)


class Doomed(Sound):
    """Reads far outside its memory under inference mode, and never returns under `no_grad`."""

    def forward(self, x, h):
        y = x + h
        if torch.ops.aten.is_inference(y):
            return y + torch.ops.aten._reshape_alias(y, [2], [1 << 55]).sum()
        while not torch.is_grad_enabled():
            y = y * 1
        return y


class Picky(Sound):
    """No made-up value will do."""

    def forward(self, x, h):
        print("a program may print")
        if bool((x < 50).any()):
            raise ValueError("expected \x1b[31mkelvins")
        return x + h


class MixesState(Sound):
    """Nothing shows at the first step, when every row's state is zeros."""

    def forward(self, x, h):
        return x + h + 0.01 * h.mean(0)


class Remembers(Sound):
    """Keeps a count on itself, hoards a row at each step, and writes into its state."""

    calls: int
    kept: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.calls, self.kept = 0, []

    def forward(self, x, h):
        self.calls += 1
        self.kept.append(x[0].clone())
        return h.mul_(0.5) + x * self.calls


class Hungry(nn.Module):
    """Needs a MiB of scratch for each row, and stops at its second step."""

    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [1], feed = "y", init = "zeros" }]
        output = [
            { name = "y", dtype = "float32", shape = [1] },
            { name = "over", dtype = "bool", shape = [1], done = true },
        ]
    """

    def forward(self, x):
        y = x + torch.ones(x.size(0), 1 << 18)[:, :1]
        return y, y >= 2


class Encoder(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        torch.manual_seed(1)
        self.mixes, self.table = mixes, nn.Embedding(10, 4)

    def forward(self, tokens):
        memory = self.table(tokens)
        return memory + memory.mean(0) if self.mixes else memory


class Decoder(nn.Module):
    """With a start program, a free dimension, a window, a batch axis, and the server's noise and position."""

    tensors = """
        input = [
            { name = "memory", dtype = "float32", shape = [-1, 4], max_shape = [64, 4], init = "start.memory" },
            { name = "past", dtype = "float32", shape = [3, 4], batch_axis = 1, feed = "y", window = 0, init = "zeros" },
            { name = "noise", dtype = "float32", shape = [4], fill = "normal" },
            { name = "now", dtype = "int64", shape = [1], fill = "step" },
        ]
        output = [{ name = "y", dtype = "float32", shape = [4] }]

        [start]
        program = "start.pt"
        input = [{ name = "tokens", dtype = "int64", shape = [-1], max_shape = [64], range = [0, 9] }]
        output = [{ name = "memory", dtype = "float32", shape = [-1, 4], max_shape = [64, 4] }]
    """  # noqa: E501

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, memory, past, noise, now):
        return (memory.mean(1) + past.sum(0) * self.gain + noise + now % 2).tanh()
