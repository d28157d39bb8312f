"""Inputs that share a named dimension must agree in it, although `pad_to` would hide a difference."""

import numpy as np
import pytest
from torch import nn

from server.calls import Sequence, fails, infer
from server.folders import save_script, write_model

PADDED = 'dtype = "float32", shape = ["n"], pad = 0, pad_to = [8, 16]'
SUM = 'output = [{ name = "sum", dtype = "float32", shape = ["n"] }]'


def pair(a, b):
    return f'input = [{{ name = "a", {a} }}, {{ name = "b", {b} }}]\n{SUM}\n'


class Add(nn.Module):
    def __init__(self, tensors=""):
        super().__init__()
        self.tensors = tensors

    def forward(self, a, b):
        return a + b


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "plain", Add(pair(PADDED, f"{PADDED}, per_step = true")))
    write_model(folder / "fed", Add(pair(f'{PADDED}, feed = "sum"', f"{PADDED}, required = true")))
    write_model(folder / "half", Add(pair(PADDED, 'dtype = "float32", shape = ["n"], max_shape = [16]')))
    # Warm-up pairs the example with a value of another length.
    example = Add(pair(f'{PADDED}, example = "a.npy"', f'{PADDED}, example = "b.npy"'))
    write_model(folder / "example", example, arrays={"a.npy": ones(3)[0], "b.npy": ones(5)[0]})
    started = ", ".join(f'{{ name = "{name}", {PADDED}, init = "start.sum" }}' for name in "cd")
    start = f'[start]\nprogram = "start.pt"\n{pair(PADDED, PADDED)}'
    write_model(folder / "started", Add(f"input = [{started}]\n{SUM.replace('sum', 'out')}\n{start}"))
    save_script(Add(), folder / "started/start.pt")


def ones(*shape):
    return np.ones((1, *shape), np.float32)


def unequal(a, b):
    return fails("INVALID_ARGUMENT", f"input `b`: expected {a} along `n`, as `a` has, got {b}")


@pytest.mark.parametrize("model", ["plain", "fed", "started", "example"])
@pytest.mark.parametrize(("a", "b"), [(3, 5), (5, 8), (3, 9)])
def test_unequal_lengths_are_refused_as_they_were_sent(client, model, a, b):
    infer(client, model, {"a": ones(a), "b": ones(a)}, steps=2)
    with unequal(a, b):
        infer(client, model, {"a": ones(a), "b": ones(b)})


@pytest.mark.parametrize("model", ["plain", "started"])
def test_a_value_that_needs_no_padding_is_compared_unless_it_can_be_state(client, model):
    with unequal(8, 5):
        infer(client, model, {"a": ones(8), "b": ones(5)})


def test_values_for_each_step_are_compared(client):
    assert infer(client, "plain", {"a": ones(3), "b": ones(2, 3)}, steps=2)["sum"].sum() == 12
    with unequal(3, 5):
        infer(client, "plain", {"a": ones(3), "b": ones(2, 5)}, steps=2)


def test_a_later_request_or_a_branch_is_compared_with_what_the_sequence_was_sent(client):
    sequence = Sequence(client, "plain", 1)
    sequence({"a": ones(3), "b": ones(3)}, steps=0)
    sequence({"b": ones(3)}, steps=2)
    with unequal(3, 5):
        sequence({"b": ones(5)})
    with unequal(3, 5):
        infer(client, "plain", {"b": ones(5)}, from_sequence=1)
    assert sequence({"b": ones(3)})["sum"].sum() == 6
    sequence({"a": ones(5), "b": ones(5)})
    assert sequence({"b": ones(5)})["sum"].sum() == 10
    sequence.end()


@pytest.mark.parametrize(("model", "options", "total"), [("fed", {}, 9), ("plain", {"position": 1}, 6)])
def test_state_that_was_returned_padded_can_be_sent_back(client, model, options, total):
    state = infer(client, model, {"a": ones(3), "b": ones(3)}, return_state=True)["a"]
    assert state.shape == (1, 8)
    assert infer(client, model, {"a": state, "b": ones(3)}, **options)["sum"].sum() == total


def test_an_input_without_padding_must_have_the_padded_size(client):
    assert infer(client, "half", {"a": ones(3), "b": ones(8)})["sum"].sum() == 11
    with unequal(8, 3):
        infer(client, "half", {"a": ones(3), "b": ones(3)})
