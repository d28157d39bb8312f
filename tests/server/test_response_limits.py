"""A response that cannot be sent is refused before its step commits, and counted as the error that it is."""

import contextlib
import csv

import numpy as np
import pytest
import torch
from harness import Server, run
from torch import nn
from transports import both_transports, grpc_only
from tritonclient.grpc import InferRequestedOutput

from server.calls import Answer, Sequence, assert_names, assert_same, f32, fails, i64, infer, streamed
from server.folders import write_model
from server.gauges import rows_run, wait_for_empty_queue
from server.programs import Clock, Countdown
from server.wire import request

pytestmark = both_transports

ALL = 10**9


class Spread(nn.Module):
    """Counts its steps, and repeats the count as often as the batch's first `width` says."""

    tensors = """
        input = [
            { name = "width", dtype = "int64", shape = [], range = [0, 1000000], per_step = true },
            { name = "count", dtype = "float32", shape = [1], feed = "counted", init = "zeros" },
            { name = "held", dtype = "float32", shape = [-1], max_shape = [1000000] },
        ]
        output = [
            { name = "spread", dtype = "float32", shape = [-1] },
            { name = "counted", dtype = "float32", shape = [1] },
        ]
    """

    def forward(self, width, count, held):
        return (count + 1).repeat(1, int(width[0])), count + 1


class Tile(nn.Module):
    """Counts down in squares, whose side at each step the request gives."""

    tensors = """
        input = [
            { name = "side", dtype = "int64", shape = [], range = [0, 1000], per_step = true },
            { name = "left", dtype = "float32", shape = [], feed = "left_next" },
        ]
        output = [
            { name = "left_next", dtype = "float32", shape = [], send = false },
            { name = "tile", dtype = "float32", shape = [-1, -1] },
            { name = "finished", dtype = "bool", shape = [], done = true },
        ]
    """

    def forward(self, side, left):
        return left - 1, left[:, None, None] * torch.ones(int(side[0]), int(side[0])), left == 1


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "clock", Clock())
    write_model(folder / "countdown", Countdown(), max_batch=1000)
    write_model(folder / "spread", Spread(), max_batch=4)
    write_model(folder / "tile", Tile(), max_batch=2)
    gate.write_model(folder / "gate")


@pytest.fixture(scope="module")
def server_args():
    return ["--max-message", "1MiB"]


@pytest.fixture
def refused(server):
    """The block's one request must fail like this, be counted so, and commit only so many rows' steps."""

    @contextlib.contextmanager
    def check(model, status, *words, steps=0):
        def counts():
            found = [pair for pair in server.samples("stepserve_requests_total") if pair[0]["model"] == model]
            return {labels["outcome"]: count for labels, count in found if count}

        before, rows, outcome = counts(), rows_run(server, model), status.lower()
        with fails(status, *words):
            yield
        assert counts() == {**before, outcome: before.get(outcome, 0) + 1}
        assert rows_run(server, model) - rows == steps

    return check


def classes(name, count=ALL):
    return [InferRequestedOutput(name, class_count=count)]


def spread(width, held=1):
    return {"width": i64([width]), "held": np.zeros((1, held), np.float32)}


def tiles(sides, *lengths):
    return {"side": i64([sides] * len(lengths)), "left": f32(lengths)}


def test_too_many_classes_are_refused_before_any_step(client, refused):
    sequence = Sequence(client, "clock", 1)
    sequence()
    with refused("clock", "RESOURCE_EXHAUSTED", "classification", 13 * 8192):
        sequence(None, classes("frame"), steps=13)
    with refused("clock", "RESOURCE_EXHAUSTED", "classification", 13 * 8192):
        infer(client, "clock", None, classes("frame") + classes("time"), steps=12)
    assert sequence(expect_position=1)["frame"][0, 0] == 2
    assert infer(client, "clock", None, classes("frame", 100_000), steps=13)["frame"].shape == (1, 100_000)


def test_classes_are_counted_for_each_message_of_a_stream(client, wire):
    answers = streamed(client, "clock", None, classes("frame") + classes("time"), steps=13, chunk=12)
    assert [sum(output.size for output in answer.values()) // 8192 for answer in answers] == [12, 2]

    message = request("clock", outputs=["frame"], steps=26, chunk=13, sequence_id=2, sequence_start=True)
    message.outputs[0].parameters["classification"].int64_param = ALL
    [failure] = wire.stream(message).finish()
    assert_names(failure.error, "classification")
    with fails("INVALID_ARGUMENT", "unknown"):
        infer(client, "clock", sequence_id=2)


def test_rollout_that_is_done_in_time_gets_its_classes(client, refused):
    def count_down(steps):
        return infer(client, "countdown", {"left": f32([[steps]] * 10_000)}, classes("was"), steps=20)

    assert count_down(2)["was"].shape == (10_000, 2)
    with refused("countdown", "RESOURCE_EXHAUSTED", "classification", 110_000, steps=100_000):
        count_down(11)


@pytest.mark.parametrize(
    ("inputs", "outputs", "parameters", "word"),
    [
        (spread(100_001), classes("spread"), {}, "classification"),
        (spread(40_000), classes("spread"), {"steps": 3}, "classification"),
        (spread(1, 100_001), classes("held"), {}, "classification"),
        (spread(1, 100_001), classes("held"), {"steps": 0}, "classification"),
        (spread(300_000), None, {}, "--max-message"),
        (spread(100_000), None, {"steps": 3}, "--max-message"),
        (spread(150_000, 150_000), None, {"return_state": True}, "--max-message"),
    ],
)
def test_step_that_shows_the_response_to_be_too_large_does_not_commit(
    client, refused, inputs, outputs, parameters, word
):
    sequence = Sequence(client, "spread", 1)
    sequence(spread(2))
    with refused("spread", "RESOURCE_EXHAUSTED", word, "position 1"):
        sequence(inputs, outputs, **parameters)
    answer = sequence(return_state=True)
    assert (answer["spread"].tolist(), answer["held"].shape) == ([[2, 2]], (1, 1))


def test_step_that_changes_its_outputs_shape_does_not_commit(client, refused):
    sequence = Sequence(client, "spread", 1)
    with refused("spread", "INVALID_ARGUMENT", "spread", "position 2", steps=2):
        sequence(spread([2, 2, 3]), steps=3)


def test_refused_response_leaves_the_rest_of_its_batch_alone(server, wire, gate):
    messages = [request("spread", spread(100_001), ["spread"]) for _ in range(3)]
    messages[1].outputs[0].parameters["classification"].int64_param = ALL
    first, greedy, last = gate.together(server, wire, messages)
    with fails("RESOURCE_EXHAUSTED", "classification"):
        greedy.result()
    for call in (first, last):
        assert_same(Answer(call.result())["spread"], np.ones((1, 100_001), np.float32))


def test_steps_run_counts_toward_the_size_of_a_response(client, refused):
    with refused("countdown", "RESOURCE_EXHAUSTED", "--max-message"):
        infer(client, "countdown", {"left": np.ones((100_000, 1), np.float32)})


@grpc_only
def test_no_response_is_accepted_that_grpc_could_not_carry(models, folder):
    args = ["--device", "cpu", "--max-message", "8GiB"]
    with Server(folder / "clock", args=args) as server, fails("RESOURCE_EXHAUSTED", "4.0 GiB"):
        infer(server.client(), "clock", steps=1_000_000)


@pytest.mark.parametrize(
    ("sides", "lengths", "every", "expected"),
    [
        # Each row's side in each returned step, and the value that fills it.
        ([2, 1, 3], [1, 2, 9], 3, [[(2, 1)], [(1, 1)], [(3, 7)]]),
        ([1, 2, 3, 9], [3, 1, 3], 4, [[(3, 1)], [(1, 1)], [(3, 1)]]),
        ([9, 3, 2, 3], [1.5, 3, 2], 2, [[(3, 0.5), (3, -1.5)], [(3, 2), (2, 1)], [(3, 1), (0, 0)]]),
    ],
    ids=["before the first", "all done early", "after the first"],
)
def test_last_output_is_padded_to_the_step_that_returns_it(server, client, sides, lengths, every, expected):
    baseline = server.active_bytes()
    padded = np.zeros((len(lengths), len(expected[0]), 3, 3), np.float32)
    for row, steps in enumerate(expected):
        for slot, (side, value) in enumerate(steps):
            padded[row, slot, :side, :side] = value
    inputs, parameters = tiles(sides, *lengths), {"steps": len(sides), "every": every}
    assert_same(infer(client, "tile", inputs, **parameters)["tile"], padded)
    assert_same(np.stack([a["tile"] for a in streamed(client, "tile", inputs, **parameters)], 1), padded)
    wait_for_empty_queue(server)
    assert server.active_bytes() == baseline


@pytest.mark.parametrize(("sides", "ends_at"), [([3, 2], 1), ([9, 2, 3, 2], 3)])
def test_last_output_that_is_too_large_for_that_step_is_never_cut(client, sides, ends_at):
    with fails("INVALID_ARGUMENT", "tile", "[3, 3]", "[2, 2]", "every"):
        infer(client, "tile", tiles(sides, ends_at, 9), steps=len(sides), every=2)


@grpc_only
@pytest.mark.parametrize("delivery", [[], ["--stream"]])
def test_csv_gives_a_rows_last_output_the_step_that_made_it(server, delivery):
    flags = ["--steps", 9, "--every", 3, "--format", "csv", "--target", server.target, *delivery]
    lines = csv.DictReader(run("infer", "countdown", "-i", "[[7], [4]]", *flags).stdout.splitlines())
    found = sorted((int(line["row"]), int(line["step"]), float(line["was[0]"])) for line in lines)
    assert found == [(0, 2, 5), (0, 5, 2), (0, 6, 1), (1, 2, 2), (1, 3, 1), (1, 6, 0)]
