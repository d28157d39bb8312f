"""Outputs that are expressions, against NumPy on every member's every step."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from transports import both_transports, grpc_only
from tritonclient.grpc import InferRequestedOutput

from server.calls import Sequence, arguments, assert_same, f32, fails, infer, normal, pipeline, streamed
from server.ensembles import Race, Weather, assert_expression, expected, random_expression
from server.folders import write_model
from server.gauges import batches_run, steady

pytestmark = both_transports

OUTPUTS = ["field", "fine", "coarse", "level", "count", "wet"]
SHAPE = (3, 4, 5)


class Growing(nn.Module):
    tensors = """
        input = [{ name = "so_far", dtype = "float32", shape = [-1], max_shape = [9], feed = "longer" }]
        output = [{ name = "longer", dtype = "float32", shape = [-1] }]
    """

    def forward(self, so_far):
        return torch.cat([so_far, so_far[:, -1:] + 1], 1)


class Oddly(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [2] }]
        output = [
            { name = "y", dtype = "float32", shape = [2] },
            { name = "y[0]", dtype = "float32", shape = [2] },
            { name = "member_seeds", dtype = "float32", shape = [2] },
        ]
    """

    def forward(self, x):
        return x, x + 10, x + 20


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "whole", Weather(), max_batch=64)
    write_model(folder / "pieces", Weather(), max_batch=4)
    write_model(folder / "race", Race(), max_batch=3)
    write_model(folder / "growing", Growing())
    write_model(folder / "oddly", Oddly(), max_batch=64)


@pytest.mark.parametrize("model", ["whole", "pieces"])
@pytest.mark.parametrize("case", range(8))
def test_random_expressions_equal_numpy(client, model, case):
    draw = random.Random(case)
    rows, members, steps, every = draw.randint(1, 3), [1, 2, 7, 10][case % 4], 7, draw.choice([1, 3, 7])
    inputs, run = {"heat": normal(case, rows, *SHAPE)}, {"steps": steps, "members": members, "seed": case}
    everything = infer(client, model, inputs, OUTPUTS, **run)
    texts = sorted({random_expression(draw, name, SHAPE) for name in OUTPUTS for _ in range(10)})
    answer = infer(client, model, inputs, texts, every=every, **run)
    assert list(answer) == texts
    for text in texts:
        name = next(name for name in OUTPUTS if text.startswith(name))
        assert_expression(text, answer[text], expected(text, everything[name], every))


def test_expressions_without_members_or_steps_and_in_streams(client):
    inputs, texts = {"heat": normal(0, 6, *SHAPE)}, ["field[1,::2,-1]", "field:sum_steps", "field[0,0,0]"]
    field = infer(client, "pieces", inputs, steps=7, seed=1)["field"][:, None]
    one = infer(client, "pieces", inputs, texts, seed=1)
    messages = streamed(client, "pieces", inputs, texts, steps=7, every=2, seed=1)
    chunks = streamed(client, "pieces", inputs, texts, steps=7, every=2, chunk=3, seed=1)
    for text in texts:
        want = expected(text, field, every=2)[:, 0]
        assert_expression(text, one[text], expected(text, field)[:, 0, 0])
        assert_expression(text, np.stack([message[text] for message in messages], 1), want)
        assert_expression(text, np.concatenate([chunk[text] for chunk in chunks], 1), want)


@pytest.mark.parametrize("every", [1, 3, 20])
def test_a_member_counts_until_the_step_at_which_it_is_done(client, every):
    # The second row ends early, and has no members for the rest. One member's second element is NaN.
    speed = f32([[[1, 1], [2.5, -1], [5, 2], [1.5, 3]], [[10, 1], [5, 2], [4, 3], [6, 4]]])
    speed, run = speed[:, :, None].repeat(50, 2), {"steps": 50, "members": 4}
    everything = infer(client, "race", {"speed": speed}, ["moved", "lap", "steps_run"], **run)
    assert everything["steps_run"].tolist() == [[10, 4, 2, 7], [1, 2, 3, 2]]
    over_members = ["", ":mean", ":std", ":min", ":q0.3", ":above(4)"]
    texts = [
        f"{source}{over_steps}{last}"
        for source in ("moved[:]", "lap[0]")
        for over_steps in ("", ":sum_steps", ":mean_steps", ":max_steps")
        for last in over_members
    ]
    answer = infer(client, "race", {"speed": speed}, texts, every=every, **run)
    for text in texts:
        values = everything[text.partition("[")[0]]
        assert_expression(text, answer[text], expected(text, values, every, everything["steps_run"]))


@grpc_only
def test_a_batch_that_is_run_again_counts_once(client):
    """Its neighbour raises, so their batches are split and repeated."""
    speed, unlucky = f32([[0.5, 1]]), np.full((1, 12, 2), 0.25, np.float32)
    unlucky[0, 7] = 13
    requests = [
        ("race", arguments({"speed": speed}, ["moved:sum_steps:mean"], steps=12, every=12, members=2)),
        ("race", arguments({"speed": unlucky}, steps=12, every=12)),
    ]
    for _ in range(5):
        [answer] = [got for got in pipeline(client, requests) if not isinstance(got, Exception)]
        assert_same(answer["moved:sum_steps:mean"], speed * 78)


@grpc_only
def test_a_long_sum_loses_no_step(client):
    answer = infer(
        client,
        "race",
        {"speed": f32([[0, 0]]), "place": f32([[0.1, 0]])},
        ["moved[0]:mean_steps"],
        steps=20_000,
        every=20_000,
    )
    assert_same(answer["moved[0]:mean_steps"], f32([[0.1]]))


def test_a_quantile_of_infinities_or_of_very_many_members(client):
    x = normal(0, 1, 1500, 2)
    x[0, :1400, 1] = np.inf
    for members in (100, 1500):
        answer = infer(client, "oddly", {"x": x[:, :members]}, ["y:q0.25"], members=members)
        assert_expression("", answer["y:q0.25"], f32([[np.quantile(x[0, :members, 0], 0.25), np.inf]]))


def test_sums_start_afresh_with_each_request_of_a_sequence(client):
    sequence = Sequence(client, "race", 1)
    sums = [sequence({"speed": f32([[1, 2]])}, ["moved:sum_steps"], steps=2, every=5) for _ in range(2)]
    assert [answer["moved:sum_steps"].tolist() for answer in sums] == [[[[3, 6]]], [[[7, 14]]]]
    sequence.end()


def test_slices_of_inputs(client):
    heat = normal(0, 2, *SHAPE)
    names = ["air", "gust", "air[1,:,::2]", "heat[...,-1]", "gust[2]"]
    answer = infer(client, "pieces", {"heat": heat}, names, steps=2, members=3)
    assert_same(answer["air[1,:,::2]"], answer["air"][:, :, 1, :, ::2])
    assert_same(answer["heat[...,-1]"], np.stack([heat[..., -1]] * 3, 1))
    assert_same(answer["gust[2]"], answer["gust"][:, :, 2])


def test_a_real_name_wins(client):
    x = f32([[1, 2]])
    answer = infer(client, "oddly", {"x": x}, ["y[0]", "y[1]", "y[0][1]", "member_seeds"], members=1)
    assert [value.tolist() for value in answer.values()] == [[[[11, 12]]], [[2]], [[12]], [[[21, 22]]]]


def test_classes_of_an_expression(client):
    wanted = InferRequestedOutput("y:max", class_count=1)
    answer = infer(client, "oddly", {"x": f32([[[1, 5], [3, 2]]])}, [wanted], members=2)
    assert answer["y:max"].tolist() == [[b"5.000000:1"]]


def test_a_free_dimension_is_checked_before_its_step_commits(client):
    sequence = Sequence(client, "growing", 1)
    assert sequence({"so_far": f32([[0]])}, ["longer[-1]"], steps=2)["longer[-1]"].tolist() == [[1, 2]]
    for text in ("longer[4]", "so_far[4]"):
        with fails("INVALID_ARGUMENT", "the index 4", "position 2"):
            sequence(None, [text])
    with fails("INVALID_ARGUMENT", "changed its shape", "position 3"):
        sequence(None, ["longer:sum_steps"], steps=2, every=2)
    assert sequence(None, ["longer[-2:]:sum_steps"], steps=2, every=2)["longer[-2:]:sum_steps"].tolist() == [
        [[7, 9]]
    ]
    sequence.end()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("field[0", "never closed"),
        ("field[]", "an integer or a slice"),
        ("field[1.5]", "an integer or a slice"),
        ("field[0:1:1:1]", "an integer or a slice"),
        ("field[::-1]", "a stride of 1 or more"),
        ("field[::0]", "a stride of 1 or more"),
        ("field[3]", "the index 3 is outside axis 0"),
        ("field[...,-6]", "the index -6 is outside axis 2"),
        ("field[0,0,0,0]", "it indexes 4 axes"),
        ("field[0][0]", "a reduction"),
        ("field:", "unknown reduction"),
        ("field:median", "unknown reduction"),
        ("field:q90", "a quantile from"),
        ("field:above(nan)", "unknown reduction"),
        ("field:mean:sum_steps", "out of place"),
        ("field:mean:std", "out of place"),
        ("air:mean", "not reduced"),
        ("steps_run:max", "cannot be sliced or reduced"),
        ("feild:mean", "unknown output"),
    ],
)
def test_a_bad_expression_is_refused_before_any_step(server, client, text, words):
    before = batches_run(server, "whole")
    with fails("INVALID_ARGUMENT", text, words):
        infer(client, "whole", {"heat": normal(0, 1, *SHAPE)}, [text], members=2)
    assert batches_run(server, "whole") == before


def test_limits_and_what_needs_members(client):
    inputs = {"heat": normal(0, 1, *SHAPE)}
    for text in ("field:mean", "member_seeds"):
        with fails("INVALID_ARGUMENT", text, "members"):
            infer(client, "whole", inputs, [text])
    texts = [f"field[:{stop}]" for stop in range(257)]
    assert len(infer(client, "whole", inputs, texts[:256])) == 256
    with fails("INVALID_ARGUMENT", "at most 256"):
        infer(client, "whole", inputs, texts)


def test_summaries_leave_no_memory_behind(server, client):
    def run():
        texts = ["field:sum_steps:q0.5", "field:std"]
        infer(client, "pieces", {"heat": normal(0, 1, *SHAPE)}, texts, steps=9, every=4, members=10)

    # Twice, since a GPU keeps the buffers of the steps that it captures.
    run()
    run()
    before = steady(server.active_bytes)
    run()
    assert steady(server.active_bytes) == before


def test_an_expression_has_at_most_256_bytes(client):
    heat = {"heat": normal(0, 1, *SHAPE)}
    infer(client, "whole", heat, [f"field[{' ' * 253}0]"])
    with fails("INVALID_ARGUMENT", 256):
        infer(client, "whole", heat, [f"field[{' ' * 254}0]"])
