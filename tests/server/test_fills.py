"""Inputs that the server supplies: the position, and noise that a seed fixes for ever."""

import random

import numpy as np
import pytest
from torch import nn

from server.calls import Answer, Sequence, assert_same, f32, fails, i64, infer, streamed
from server.folders import write_model
from server.gauges import batches_run
from server.oracle import normal_noise, uniform_noise
from server.programs import DTYPES, Walk
from server.wire import request

FLOATS = ["float16", "bfloat16", "float32", "float64"]
DRIFT = {"drift": f32([[0, 0, 0, 0]])}


class Reveal(nn.Module):
    """Returns what it was filled with. An odd element count leaves half a Box-Muller pair over."""

    def __init__(self, dtype):
        super().__init__()
        self.tensors = f"""
            input = [
                {{ name = "row", dtype = "bool", shape = [], init = "zeros" }},
                {{ name = "gauss", dtype = "{dtype}", shape = [3, 5], fill = "normal", batch_axis = 1 }},
                {{ name = "flat", dtype = "{dtype}", shape = [301], fill = "uniform" }},
                {{ name = "now", dtype = "int64", shape = [2], fill = "step" }},
                {{ name = "time", dtype = "float32", shape = [], fill = "step" }},
            ]
            output = [
                {{ name = "normal", dtype = "{dtype}", shape = [3, 5], batch_axis = 1 }},
                {{ name = "uniform", dtype = "{dtype}", shape = [301] }},
                {{ name = "position", dtype = "int64", shape = [2] }},
                {{ name = "seconds", dtype = "float32", shape = [] }},
            ]
        """

    def forward(self, row, gauss, flat, now, time):
        return gauss, flat, now, time


@pytest.fixture(scope="module")
def models(folder, gate):
    for dtype in FLOATS:
        write_model(folder / dtype, Reveal(dtype), max_batch=2)
    scheduled = Reveal("float32")
    scheduled.tensors = scheduled.tensors.replace("shape = [2], fill", "shape = [2], range = [0, 2], fill")
    write_model(folder / "scheduled", scheduled)
    write_model(folder / "walk", Walk(), max_batch=8)
    gate.write_model(folder / "gate")


def test_position_past_its_range_fails_before_the_program_runs(server, client):
    assert_same(infer(client, "scheduled", steps=3)["seconds"], f32([[0, 1, 2]]))
    batches = batches_run(server, "scheduled")
    with fails("INVALID_ARGUMENT", "now", 2, 3):
        infer(client, "scheduled", steps=4)
    with fails("INVALID_ARGUMENT", "now", 2, 50):
        Sequence(client, "scheduled", 1)(position=50)
    assert batches_run(server, "scheduled") - batches <= 3


def test_step_fill_is_the_number_of_committed_steps(client):
    sequence = Sequence(client, "float32", 1)
    assert_same(sequence()["position"], i64([[0, 0]]))
    answer = sequence(steps=3)
    assert_same(answer["position"], i64([[[1, 1], [2, 2], [3, 3]]]))
    assert_same(answer["seconds"], f32([[1, 2, 3]]))
    assert_same(sequence(sequence_start=True)["position"], i64([[0, 0]]))


@pytest.mark.parametrize("seed", [0, 12345, 2**63 - 10])
@pytest.mark.parametrize("dtype", FLOATS)
def test_noise_follows_the_published_formula_and_row_r_uses_seed_plus_r(client, dtype, seed):
    answer = infer(client, dtype, {"row": np.zeros(3, bool)}, steps=4, seed=seed)
    kind = DTYPES[dtype]
    # Maths libraries may differ in a logarithm's last bit, and narrow types may be rounded twice.
    tolerance = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-7, "float64": 1e-12}[dtype]
    for row in range(3):
        for step in range(4):
            assert_same(answer["uniform"][row, step], uniform_noise(seed + row, step, "flat", 301, kind))
            np.testing.assert_allclose(
                answer["normal"][row, step].astype(np.float64),
                normal_noise(seed + row, step, "gauss", 15, kind).reshape(3, 5).astype(np.float64),
                rtol=tolerance,
            )


def test_noise_has_the_stated_distributions(client):
    answer = infer(client, "float32", steps=1000, seed=5)
    gauss, flat = answer["normal"], answer["uniform"]
    assert (gauss.mean(), gauss.std()) == pytest.approx((0, 1), abs=0.03)
    assert (flat.mean(), flat.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.003)
    assert 0 <= flat.min() <= flat.max() < 1


def test_five_seeds_differ_and_each_repeats_itself_alone_and_in_shuffled_batches(server, wire, gate):
    def walk(seed):
        return request("walk", DRIFT, steps=10, seed=seed)

    seeds = [1, 2, 3, 4, 5]
    alone = {seed: wire.infer(walk(seed))["place"] for seed in seeds}
    assert len({place.tobytes() for place in alone.values()}) == 5
    for round in range(2):
        random.Random(round).shuffle(seeds)
        for seed, call in zip(seeds, gate.together(server, wire, map(walk, seeds)), strict=True):
            assert_same(Answer(call.result())["place"], alone[seed])


def test_drawn_seed_is_fresh_and_reproduces_its_answer(client):
    answers = [infer(client, "walk", DRIFT, steps=3) for _ in range(8)]
    assert len({answer.parameters["seed"] for answer in answers}) == 8
    for answer in answers:
        again = infer(client, "walk", DRIFT, steps=3, seed=answer.parameters["seed"])
        assert_same(again["place"], answer["place"])


def test_every_streamed_message_carries_the_seed(client):
    assert [a.parameters["seed"] for a in streamed(client, "walk", DRIFT, steps=3, seed=8)] == [8, 8, 8]


def test_seed_is_read_only_when_a_sequence_starts(client):
    sequence = Sequence(client, "float32", 2)
    sequence(seed=21)
    answer = sequence(seed=22)
    assert answer.parameters["seed"] == 21
    assert_same(answer["uniform"][0], uniform_noise(21, 1, "flat", 301))


@pytest.mark.parametrize("given", [{"kick": f32([[0] * 4])}, {"now": i64([[0]])}], ids=["noise", "step"])
def test_client_may_not_send_a_filled_input(client, given):
    with fails("INVALID_ARGUMENT", *given):
        infer(client, "walk", DRIFT | given)
