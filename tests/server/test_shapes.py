"""Free dimensions, padding and `batch_sizes`: which rows share a batch, and what the program sees."""

import numpy as np
import pytest
import torch
from torch import nn

from server.calls import Answer, Sequence, assert_same, f32, fails, i64, infer, streamed
from server.folders import write_model
from server.gauges import rows_run
from server.wire import request


class Seen(nn.Module):
    """Returns its input as it arrived, and how many rows came with it."""

    def __init__(self, keys):
        super().__init__()
        self.tensors = f"""
            input = [{{ name = "x", dtype = "float32", {keys} }}]
            output = [
                {{ name = "seen", dtype = "float32", shape = [-1, 2] }},
                {{ name = "batch", dtype = "int64", shape = [] }},
            ]
        """

    def forward(self, x):
        return x, torch.full([x.size(0)], x.size(0), dtype=torch.int64)


class Masked(nn.Module):
    tensors = """
        input = [
            { name = "values", dtype = "float32", shape = ["tokens", 2], max_shape = [9, 2] },
            { name = "mask", dtype = "float32", shape = ["tokens"], max_shape = [9] },
        ]
        output = [{ name = "kept", dtype = "float32", shape = ["tokens", 2] }]
    """

    def forward(self, values, mask):
        return values * mask[..., None]


class Cache(nn.Module):
    """State that grows by one at every step."""

    tensors = """
        input = [{ name = "cache", dtype = "float32", shape = [-1], max_shape = [6], feed = "grown" }]
        output = [
            { name = "grown", dtype = "float32", shape = [-1], send = false },
            { name = "newest", dtype = "float32", shape = [1] },
        ]
    """

    def forward(self, cache):
        newest = cache.sum(1, keepdim=True)
        return torch.cat([cache, newest], 1), newest


class Tally(nn.Module):
    """Repeats the last mark, and is done when there are as many as it says."""

    tensors = """
        input = [{ name = "marks", dtype = "float32", shape = [-1], max_shape = [9], feed = "grown" }]
        output = [
            { name = "grown", dtype = "float32", shape = [-1] },
            { name = "full", dtype = "bool", shape = [], done = true },
        ]
    """

    def forward(self, marks):
        return torch.cat([marks, marks[:, -1:]], 1), marks[:, 0] == marks.size(1) + 1


class Rigid(nn.Module):
    """Works for batches of 2 and 8 alone."""

    tensors = """
        input = [{ name = "index", dtype = "int64", shape = [], range = [1, 99], feed = "next" }]
        output = [
            { name = "next", dtype = "int64", shape = [] },
            { name = "batch", dtype = "int64", shape = [] },
        ]
    """

    def forward(self, index):
        assert index.size(0) in [2, 8], "unsupported batch size"
        assert bool((index >= 1).all()), "a padding row is out of range"
        return index + 1, torch.full_like(index, index.size(0))


class Liar(nn.Module):
    """Breaks its manifest, but only for values that warm-up doesn't try."""

    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [2], feed = "result" }]
        output = [{ name = "result", dtype = "float32", shape = [2] }]
    """

    def forward(self, x):
        if bool((x == -1).any()):
            return x[:, :1]
        if bool((x == -2).any()):
            return x.double()
        if bool((x == -3).any()):
            return torch.cat([x, x])
        return x + 1


@pytest.fixture(scope="module")
def models(folder, gate):
    for name, keys in {
        "free": "shape = [-1, 2], max_shape = [6, 2]",
        "pad-end": "shape = [4, 2], pad = -7",
        "pad-start": 'shape = [4, 2], pad = nan, pad_side = "start"',
        "buckets": "shape = [-1, 2], pad = 0, pad_to = [3, 8]",
    }.items():
        write_model(folder / name, Seen(keys), max_batch=8)
    write_model(folder / "masked", Masked(), max_batch=8)
    write_model(folder / "cache", Cache(), max_batch=8)
    write_model(folder / "tally", Tally(), max_batch=8)
    write_model(folder / "rigid", Rigid(), max_batch=8, batch_sizes=[2, 8])
    write_model(folder / "liar", Liar(), max_batch=8)
    gate.write_model(folder / "gate")


def ramp(length, rows=1):
    return np.arange(1, rows * length * 2 + 1, dtype=np.float32).reshape(rows, length, 2)


def padded(x, before=0, after=0, value=0):
    return np.pad(x, [(0, 0), (before, after), (0, 0)], constant_values=value)


@pytest.fixture
def side_by_side(server, wire, gate):
    def run(model, lengths):
        calls = gate.together(server, wire, [request(model, {"x": ramp(length)}) for length in lengths])
        return [Answer(call.result()) for call in calls]

    return run


def test_only_rows_of_equal_shape_share_a_batch(side_by_side):
    lengths = [2, 6, 2, 1, 6, 2]
    for length, answer in zip(lengths, side_by_side("free", lengths), strict=True):
        assert_same(answer["seen"], ramp(length))
        assert answer["batch"][0] == lengths.count(length)


@pytest.mark.parametrize(("model", "bound"), [("free", 6), ("pad-end", 4), ("buckets", 8)])
def test_value_longer_than_its_bound_is_refused(client, model, bound):
    assert_same(infer(client, model, {"x": ramp(bound)})["seen"], ramp(bound))
    with fails("INVALID_ARGUMENT", "x", bound, bound + 1):
        infer(client, model, {"x": ramp(bound + 1)})


def test_fixed_dimension_beside_a_free_one_is_still_fixed(client):
    with fails("INVALID_ARGUMENT", "x"):
        infer(client, "free", {"x": np.ones((1, 3, 1), np.float32)})


def test_sequence_may_change_the_size_of_a_free_input(client):
    sequence = Sequence(client, "free", 1)
    for length in (5, 2, 6):
        assert_same(sequence({"x": ramp(length)})["seen"], ramp(length))
        assert_same(sequence()["seen"], ramp(length))


def test_free_output_is_stacked_over_a_rollout(client):
    x = ramp(3, rows=2)
    assert_same(infer(client, "free", {"x": x}, steps=4)["seen"], np.stack([x] * 4, 1))


def test_inputs_that_share_a_named_dimension_must_agree(client):
    answer = infer(client, "masked", {"values": ramp(3), "mask": f32([[1, 0, 1]])})
    assert_same(answer["kept"], f32([[[1, 2], [0, 0], [5, 6]]]))
    # The program would broadcast this mask without complaint.
    with fails("INVALID_ARGUMENT", "tokens", 3, 1):
        infer(client, "masked", {"values": ramp(3), "mask": f32([[1]])})


def test_named_dimension_must_agree_with_the_value_that_a_sequence_holds(client):
    sequence = Sequence(client, "masked", 1)
    sequence({"values": ramp(3), "mask": f32([[1, 0, 1]])})
    with fails("INVALID_ARGUMENT", "tokens"):
        sequence({"mask": f32([[1]])})


def test_fed_back_value_may_grow_as_far_as_max_shape(client):
    sequence = Sequence(client, "cache", 1)
    answer = sequence({"cache": f32([[1, 2]])}, steps=4, return_state=True)
    assert_same(answer["newest"].ravel(), f32([3, 6, 12, 24]))
    assert_same(answer["cache"], f32([[1, 2, 3, 6, 12, 24]]))
    with fails("INVALID_ARGUMENT", "cache", 6, 7):
        sequence(steps=2)


def test_stream_returns_an_output_whose_shape_changes_at_every_step(client):
    answers = streamed(client, "cache", {"cache": f32([[1]])}, ["grown"], steps=3)
    assert [answer["grown"].tolist() for answer in answers] == [[[1, 1]], [[1, 1, 2]], [[1, 1, 2, 4]]]


def test_row_that_ends_on_an_unreturned_step_does_not_fix_the_answers_shape(client):
    answer = infer(client, "tally", {"marks": f32([[2], [4]])}, ["grown"], steps=5, every=5)
    assert answer["grown"].tolist() == [[[2, 2, 0, 0]], [[4, 4, 4, 4]]]


def test_steps_of_unequal_shape_cannot_be_stacked(client):
    with fails("INVALID_ARGUMENT", "grown"):
        infer(client, "cache", {"cache": f32([[1]])}, ["grown"], steps=3)


def test_short_values_are_padded_at_the_end_and_share_a_batch(side_by_side):
    for length, answer in zip([1, 4, 3], side_by_side("pad-end", [1, 4, 3]), strict=True):
        assert_same(answer["seen"], padded(ramp(length), after=4 - length, value=-7))
        assert answer["batch"][0] == 3


def test_every_row_is_padded_at_the_start_with_nan(client):
    x = ramp(3, rows=2)
    assert_same(infer(client, "pad-start", {"x": x})["seen"], padded(x, before=1, value=np.nan))


def test_short_value_leaves_nothing_of_the_longer_one_before_it(client):
    sequence = Sequence(client, "pad-end", 1)
    sequence({"x": ramp(4)})
    assert_same(sequence({"x": ramp(1)})["seen"], padded(ramp(1), after=3, value=-7))


def test_pad_to_rounds_up_to_the_next_size_and_outputs_are_not_trimmed(side_by_side):
    lengths, sizes = [1, 4, 3, 8, 2], [3, 8, 3, 8, 3]
    for length, size, answer in zip(lengths, sizes, side_by_side("buckets", lengths), strict=True):
        assert_same(answer["seen"], padded(ramp(length), after=size - length))
        assert answer["batch"][0] == sizes.count(size)


@pytest.mark.parametrize(("rows", "batch"), [(1, 2), (2, 2), (3, 8), (8, 8)])
def test_batches_are_padded_to_batch_sizes_with_valid_rows_that_nobody_sees(server, client, rows, batch):
    index, counted = np.arange(1, rows + 1) * 10, rows_run(server, "rigid")
    answer = infer(client, "rigid", {"index": index}, steps=3)
    assert_same(answer["next"], index[:, None] + i64([1, 2, 3]))
    assert_same(answer["batch"], np.full((rows, 3), batch))
    assert rows_run(server, "rigid") - counted == rows * 3


@pytest.mark.parametrize("trigger", [-1, -2, -3], ids=["shape", "dtype", "rows"])
def test_output_that_breaks_the_manifest_fails_its_row_and_commits_nothing(
    server, client, wire, gate, trigger
):
    sequence = Sequence(client, "liar", 1)
    sequence({"x": f32([[5, 5]])})
    messages = [
        request("liar", {"x": f32([[trigger, 0]])}, sequence_id=1),
        request("liar", {"x": f32([[1, 2]])}),
    ]
    guilty, innocent = gate.together(server, wire, messages)
    with fails("INTERNAL", "result"):
        guilty.result()
    assert_same(Answer(innocent.result())["result"], f32([[2, 3]]))
    assert_same(sequence(expect_position=1)["result"], f32([[7, 7]]))
