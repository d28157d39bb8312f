"""How values reach a program: `feed`, `window`, `init`, `batch_axis`, `send`, dtypes and `ops`."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

from server.artifacts import ops_library
from server.calls import Sequence, assert_close, assert_same, f32, fails, infer, normal
from server.folders import write_model
from server.oracle import eager
from server.programs import DTYPES, Reverse


class Crossed(nn.Module):
    """Neither the order of the names nor the order of the results matches the feeds."""

    tensors = """
        input = [
            { name = "b", dtype = "float32", shape = [2], feed = "y" },
            { name = "a", dtype = "float32", shape = [2], feed = "z" },
        ]
        output = [
            { name = "z", dtype = "float32", shape = [2] },
            { name = "y", dtype = "float32", shape = [2] },
        ]
    """

    def forward(self, b, a):
        return a * 2, b + 1


class Swap(nn.Module):
    """Each output is the other input itself, so feeding one must not overwrite the other."""

    tensors = Crossed.tensors

    def forward(self, b, a):
        return b, a


class Window(nn.Module):
    """Predicts `length` items along one axis of a [4, 4] window, or one item without that axis."""

    def __init__(self, axis, length):
        super().__init__()
        self.dim, self.length = axis + 1, length
        shape = [4] if length == 0 else [length if dim == axis else 4 for dim in range(2)]
        self.tensors = f"""
            input = [{{ name = "past", dtype = "float32", shape = [4, 4], feed = "new", window = {axis} }}]
            output = [{{ name = "new", dtype = "float32", shape = {shape} }}]
        """

    def forward(self, past):
        mixed = past.cumsum(self.dim).flip(self.dim).sin()
        return mixed.select(self.dim, 0) if self.length == 0 else mixed.narrow(self.dim, 0, self.length)


class Lstm(nn.Module):
    tensors = """
        input = [
            { name = "x", dtype = "float32", shape = [3], per_step = true },
            { name = "h", dtype = "float32", shape = [2, 5], batch_axis = 1, feed = "h1", init = "h.npy" },
            { name = "c", dtype = "float32", shape = [2, 5], batch_axis = 1, feed = "c1", init = "zeros" },
        ]
        output = [
            { name = "y", dtype = "float32", shape = [5] },
            { name = "h1", dtype = "float32", shape = [2, 5], batch_axis = 1, send = false },
            { name = "c1", dtype = "float32", shape = [2, 5], batch_axis = 1, send = false },
        ]
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.lstm = nn.LSTM(3, 5, num_layers=2)

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(x[None], (h, c))
        return y[0], h, c


class RowsLast(nn.Module):
    """A window whose batch axis is last, fed by an output whose batch axis is first."""

    tensors = """
        input = [{ name = "past", dtype = "int32", shape = [3, 2], batch_axis = 2, feed = "new", window = 0 }]
        output = [{ name = "new", dtype = "int32", shape = [2] }]
    """

    def forward(self, past):
        return (past[0] + 2 * past[2]).t()


class Vandal(nn.Module):
    """Overwrites a held input and one that comes from `init`."""

    tensors = """
        input = [
            { name = "held", dtype = "float32", shape = [2] },
            { name = "bias", dtype = "float32", shape = [2], init = "bias.npy" },
        ]
        output = [{ name = "y", dtype = "float32", shape = [2] }]
    """

    def forward(self, held, bias):
        return held.add_(bias.mul_(10))


class Triple(nn.Module):
    tensors = Reverse("float32").tensors

    def forward(self, x):
        return torch.ops.testing.triple(x)


WINDOWS = [(0, 0), (1, 0), (0, 1), (0, 3), (1, 2), (1, 4)]
FIRST_H = normal(1, 2, 5)


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "crossed", Crossed(), max_batch=2)
    write_model(folder / "swap", Swap(), max_batch=2)
    for axis, length in WINDOWS:
        write_model(folder / f"window-{axis}-{length}", Window(axis, length), max_batch=2)
    write_model(folder / "lstm", Lstm(), arrays={"h.npy": FIRST_H}, max_batch=2)
    write_model(folder / "rows-last", RowsLast(), max_batch=4)
    write_model(folder / "vandal", Vandal(), arrays={"bias.npy": f32([1, 2])})
    for dtype in DTYPES:
        write_model(folder / dtype, Reverse(dtype), max_batch=2)
    library = ops_library()
    shutil.copy(library, write_model(folder / "triple", Triple(), ops=["libtesting.so"]) / "libtesting.so")


def test_each_input_gets_the_output_that_its_feed_names(client):
    answer = infer(client, "crossed", {"a": f32([[1, 3]]), "b": f32([[100, 300]])}, steps=3)
    assert_same(answer["z"], f32([[[2, 6], [4, 12], [8, 24]]]))
    assert_same(answer["y"], f32([[[101, 301], [102, 302], [103, 303]]]))


@pytest.mark.parametrize("rows", [1, 2])
def test_outputs_that_alias_inputs_are_fed_back_all_at_once(client, rows):
    a, b = normal(1, rows, 2), normal(2, rows, 2)
    answer = infer(client, "swap", {"a": a, "b": b}, steps=4)
    assert_same(answer["y"], np.stack([a, b, a, b], 1))
    assert_same(answer["z"], np.stack([b, a, b, a], 1))


@pytest.mark.parametrize(("axis", "length"), WINDOWS)
def test_window_appends_the_output_and_drops_the_oldest(client, axis, length):
    past = normal(3, 3, 4, 4)
    answer = infer(client, f"window-{axis}-{length}", {"past": past}, steps=5, return_state=True)
    for step in range(5):
        (new,) = eager(Window(axis, length), past)
        assert_close(answer["new"][:, step], new)
        items = new if length else np.expand_dims(new, axis + 1)
        past = np.concatenate([past, items], axis + 1).take(range(-4, 0), axis + 1)
    assert_close(answer["past"], past)


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_lstm_state_has_its_batch_axis_second_in_the_program_and_first_on_the_wire(client, rows):
    xs, c = normal(4, rows, 6, 3), normal(5, rows, 2, 5)
    answer = infer(client, "lstm", {"x": xs, "c": c}, ["y", "c1", "h"], steps=6)
    h, c = np.stack([FIRST_H] * rows, 1), c.swapaxes(0, 1)
    for step in range(6):
        y, h, c = eager(Lstm(), xs[:, step], h, c)
        assert_close(answer["y"][:, step], y)
        assert_close(answer["c1"][:, step], c.swapaxes(0, 1))
    assert_close(answer["h"], h.swapaxes(0, 1))


def test_window_counts_its_axis_in_shape_whatever_the_batch_axis(client):
    past = np.arange(18, dtype=np.int32).reshape(3, 3, 2)
    answer = infer(client, "rows-last", {"past": past}, steps=5)
    for step in range(5):
        new = past[:, 0] + 2 * past[:, 2]
        assert_same(answer["new"][:, step], new)
        past = np.concatenate([past[:, 1:], new[:, None]], 1)


def test_output_with_send_false_comes_only_when_named(client):
    x = {"x": normal(6, 1, 3)}
    assert list(infer(client, "lstm", x)) == ["y"]
    assert list(infer(client, "lstm", x, ["h1"])) == ["h1"]


def test_input_without_init_must_come_with_the_first_request(client):
    with fails("INVALID_ARGUMENT", "past"):
        infer(client, "rows-last", steps=2)


def test_program_that_writes_into_its_inputs_changes_neither_held_values_nor_init(client):
    for id in (1, 2):
        sequence = Sequence(client, "vandal", id)
        assert_same(sequence({"held": f32([[5, 5]])}, steps=3)["y"], f32([[[15, 25]] * 3]))
        assert_same(sequence(sequence_end=True)["y"], f32([[15, 25]]))
        assert_same(infer(client, "vandal", {"held": f32([[5, 5]])})["y"], f32([[15, 25]]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_fed_back_and_returned_bit_for_bit(client, dtype):
    kind = DTYPES[dtype]
    x = np.random.default_rng(1).integers(0, 2 if dtype == "bool" else 256, (3, 3 * kind(0).nbytes), np.uint8)
    x = x.view(kind)
    y = infer(client, dtype, {"x": x}, steps=3)["y"]
    assert (y.dtype, y.shape) == (x.dtype, (3, 3, 3))
    assert y.tobytes() == np.stack([x[:, ::-1], x, x[:, ::-1]], 1).tobytes()


def test_custom_operator_is_loaded_from_the_models_folder(client):
    assert_same(
        infer(client, "triple", {"x": f32([[1, 2, 3]])}, steps=2)["y"], f32([[[3, 6, 9], [9, 18, 27]]])
    )
