"""Programs for the stand-ins. Their arithmetic is elementwise, so a row's bits do not depend on its batch."""

from torch import nn


class Drift(nn.Module):
    """A fed-back state, and an input that is held or given for each step."""

    tensors = """
        input = [
            { name = "push", dtype = "float32", shape = [4], per_step = true },
            { name = "place", dtype = "float32", shape = [4], feed = "moved", init = "zeros" },
        ]
        output = [{ name = "moved", dtype = "float32", shape = [4] }]
    """

    def forward(self, push, place):
        return place.roll(1, 1) + push


class Bounded(Drift):
    """A row fails once its state has left the range."""

    tensors = Drift.tensors.replace('init = "zeros"', 'init = "zeros", range = [-1000, 1000]')


class Scribbler(Drift):
    """The same results, from a program that writes into both of its inputs."""

    def forward(self, push, place):
        place.copy_(place.roll(1, 1)).add_(push)
        push.zero_()
        return place


class Peeker(Drift):
    """The same results, from a program that reads a value on the host. It raises if a row is pushed by 13."""

    def forward(self, push, place):
        place.copy_(place.roll(1, 1))
        if bool((push == 13).any()):
            raise ValueError("unlucky number")
        return place + push


class Shaken(nn.Module):
    tensors = """
        input = [
            { name = "push", dtype = "float32", shape = [4] },
            { name = "place", dtype = "float32", shape = [4], feed = "moved", init = "zeros" },
            { name = "kick", dtype = "float32", shape = [4], fill = "normal" },
            { name = "jitter", dtype = "float32", shape = [4], fill = "uniform" },
            { name = "now", dtype = "int64", shape = [1], fill = "step" },
        ]
        output = [{ name = "moved", dtype = "float32", shape = [4] }]
    """

    def forward(self, push, place, kick, jitter, now):
        return place + push + kick + jitter + now


class Arriving(Drift):
    """Done once it has moved past 100."""

    tensors = Drift.tensors.replace(
        "[4] }]", '[4] }, { name = "there", dtype = "bool", shape = [4], done = true }]'
    )

    def forward(self, push, place):
        moved = place.roll(1, 1) + push
        return moved, moved > 100


class Sized(nn.Module):
    """Needs 1 MiB of scratch for each element of `scratch`, and keeps 1 MiB of state for each of `keep`."""

    tensors = """
        input = [
            { name = "scratch", dtype = "uint8", shape = [-1], max_shape = [1024] },
            { name = "keep", dtype = "uint8", shape = [-1], max_shape = [1024] },
            { name = "state", dtype = "uint8", shape = [-1], max_shape = [1073741824], feed = "kept" },
        ]
        output = [
            { name = "mark", dtype = "uint8", shape = [1] },
            { name = "kept", dtype = "uint8", shape = [-1], send = false },
        ]
    """

    def forward(self, scratch, keep, state):
        mark = state[:, :1] + scratch.new_zeros([scratch.size(0), scratch.size(1) << 20])[:, -1:]
        return mark, keep.new_zeros([keep.size(0), keep.size(1) << 20])
