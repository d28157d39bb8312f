"""Programs for ensembles, expressions and branches, and NumPy as the oracle of an expression."""

import re
import warnings

import numpy as np
import torch
from torch import nn

from server.oracle import _GAMMA, _mix


def member_seed(seed, row, member):
    """The formula of docs/ensembles.md."""
    return _mix(_mix(_mix(seed - _GAMMA) ^ row) ^ member) >> 11


class Weather(nn.Module):
    """Elementwise, so a member's bits do not depend on its batch. Each output is of another type."""

    tensors = """
        input = [
            { name = "heat", dtype = "float32", shape = [3, 4, 5], per_step = true },
            { name = "air", dtype = "float32", shape = [3, 4, 5], feed = "field", init = "zeros" },
            { name = "gust", dtype = "float32", shape = [3, 4, 5], fill = "normal" },
        ]
        output = [
            { name = "field", dtype = "float32", shape = [3, 4, 5] },
            { name = "fine", dtype = "float64", shape = [3, 4, 5], send = false },
            { name = "coarse", dtype = "float16", shape = [3, 4, 5], send = false },
            { name = "level", dtype = "int8", shape = [3, 4, 5], send = false },
            { name = "count", dtype = "int64", shape = [3, 4, 5], send = false },
            { name = "wet", dtype = "bool", shape = [3, 4, 5], send = false },
        ]
    """

    def forward(self, heat, air, gust):
        field = 0.5 * air + heat + gust
        level = (field * 20).clamp(-127, 127).to(torch.int8)
        return field, field.double() / 3, field.half(), level, (field * 1e9).long(), field > 0.5


class Race(nn.Module):
    """A member is done once it has covered 10. It raises at a `speed` of 13, and gives NaN below 0."""

    tensors = """
        input = [
            { name = "speed", dtype = "float32", shape = [2], per_step = true },
            { name = "place", dtype = "float32", shape = [2], feed = "moved", init = "zeros" },
        ]
        output = [
            { name = "moved", dtype = "float32", shape = [2] },
            { name = "lap", dtype = "int32", shape = [2], send = false },
            { name = "home", dtype = "bool", shape = [], done = true, send = false },
        ]
    """

    def forward(self, speed, place):
        if bool((speed == 13).any()):
            raise ValueError("unlucky number")
        moved = place + speed + 0 * speed.sqrt()
        return moved, moved.int(), moved[:, 0] >= 10


def expected(text, values, every=1, steps_run=None):
    """An expression's value, from every step of every member as `[rows, members, steps, ...]`."""
    slices, reductions = re.fullmatch(r"\w+(\[.*\])?(.*)", text).groups()
    if slices:
        values = values[(slice(None),) * 3 + np.index_exp[eval(f"np.s_{slices}")]]
    over_steps = next((word for word in reductions.split(":") if word.endswith("_steps")), None)
    over_members = next((word for word in reductions.split(":") if word and word != over_steps), None)
    rows, members, steps = values.shape[:3]
    steps_run = np.full((rows, members), steps) if steps_run is None else steps_run
    result = [[] for _ in range(rows)]
    for row, first in ((row, first) for row in range(rows) for first in range(0, steps, every)):
        end = min(first + every, steps)
        ran = [values[row, member, first : min(end, count)] for member, count in enumerate(steps_run[row])]
        cells = [_over_steps(over_steps, part) for part in ran]
        counted = [len(part) > 0 if over_steps else len(part) == end - first for part in ran]
        cells = np.stack(cells)
        result[row].append(_over_members(over_members, cells[counted]) if over_members else cells)
    return np.array(result) if over_members else np.array(result).swapaxes(1, 2)


def _float_for(values):
    return np.float64 if values.dtype == np.float64 else np.float32


def _over_steps(reduction, values):
    if not len(values):
        return np.zeros_like(_over_steps(reduction, np.zeros((1, *values.shape[1:]), values.dtype)))
    match reduction:
        case None:
            return values[-1]
        case "min_steps" | "max_steps":
            return getattr(values, reduction[:3])(0)
        case "sum_steps" if values.dtype.kind in "bi":
            return values.sum(0, np.int64)
    return getattr(values, reduction.removesuffix("_steps"))(0, np.float64).astype(_float_for(values))


def _over_members(reduction, values):
    dtype = values.dtype if reduction in ("min", "max") else _float_for(values)
    if not len(values):
        return np.full(values.shape[1:], np.nan if np.dtype(dtype).kind == "f" else 0, dtype)
    if reduction in ("min", "max"):
        return getattr(values, reduction)(0)
    wide = values.astype(np.float64)
    with warnings.catch_warnings(action="ignore"):
        if reduction.startswith("above"):
            result = np.where(np.isnan(wide), np.nan, wide > float(reduction[6:-1])).mean(0)
        elif reduction.startswith("q"):
            result = np.quantile(wide, float(reduction[1:]), 0)
        else:
            result = wide.mean(0) if reduction == "mean" else wide.std(0, ddof=1)
    return np.asarray(result, dtype)


def assert_expression(text, got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), text
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, text)
        return
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    tolerance = 1e-12 if want.dtype == np.float64 else 1e-5
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale, err_msg=text)


def random_expression(draw, name, shape, members=True):
    def index(size):
        if draw.random() < 0.3:
            return str(draw.randrange(-size, size))
        bounds = [draw.choice(["", "", draw.randint(-size - 2, size + 2)]) for _ in range(2)]
        return "{}:{}{}".format(*bounds, draw.choice(["", "", ":2", ":3", ":99"]))

    indexes = [index(size) for size in shape[: draw.randint(0, len(shape))]]
    if draw.random() < 0.15:
        indexes = ["...", index(shape[-1])]
    over_members = ["", ":mean", ":std", ":min", ":max", ":q0", ":q1", ":q0.5", ":q0.9", ":above(0.25)"]
    return "".join(
        [
            name,
            f"[{','.join(indexes)}]" if indexes else "",
            draw.choice(["", "", ":sum_steps", ":mean_steps", ":min_steps", ":max_steps"]),
            draw.choice(over_members) if members else "",
        ]
    )
