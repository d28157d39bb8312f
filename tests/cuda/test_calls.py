"""What a steady step asks of a GPU, counted on the mock."""

import numpy as np
import pytest
from cuda.programs import Arriving, Bounded, Drift, Shaken
from cuda.standins import Mock
from server.calls import Sequence, infer, streamed
from server.compilable import Gru
from server.folders import write_model

MODELS = {"plain": Drift, "noise": Shaken, "range": Bounded, "done": Arriving, "gru": Gru}
STEPS = 32


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return Mock(tmp_path_factory.mktemp("mock"))


@pytest.fixture(scope="module")
def server(gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, module in MODELS.items():
        write_model(folder / name, module(), max_batch=4)
    with gpu.serve(folder) as server:
        yield server
        server.assert_sound()
    assert not gpu.calls().of("illegal")


def inputs(model, rows):
    name, width = ("x", 8) if model == "gru" else ("push", 4)
    return {name: np.ones((rows, width), np.float32)}


def each_step(gpu, run):
    """Device calls, pageable copies and synchronisations for each step that makes `run(steps)` longer."""
    # A step is captured on its second use, and a request's first step may be a kind of its own.
    run(4)
    run(4)
    counts = []
    for steps in (STEPS, 2 * STEPS):
        with gpu.watch() as calls:
            run(steps)
        counts.append([calls.device_calls, calls.pageable_copies, calls.count("synchronize")])
    # A request's last calls may come just after its answer, and so be counted with the next.
    return tuple(round((more - fewer) / STEPS, 1) for fewer, more in zip(*counts, strict=True))


def assert_lean(costs):
    device_calls, pageable_copies, synchronisations = costs
    assert 1 <= device_calls <= 3 and pageable_copies == 0 and synchronisations <= 1, costs


@pytest.mark.parametrize("model", MODELS)
def test_a_client_driven_step_is_three_calls_and_one_wait(gpu, client, model):
    sequence = Sequence(client, model, 1)
    assert_lean(each_step(gpu, lambda steps: [sequence(inputs(model, 1)) for _ in range(steps)]))
    sequence.end()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("call", [infer, streamed])
def test_a_step_of_a_rollout_is_three_calls_and_one_wait(gpu, client, model, call):
    assert_lean(each_step(gpu, lambda steps: call(client, model, inputs(model, 3), steps=steps)))


def test_an_input_for_each_step_costs_no_more(gpu, client):
    def run(steps):
        infer(client, "plain", {"push": np.ones((3, steps, 4), np.float32)}, steps=steps)

    assert_lean(each_step(gpu, run))


@pytest.mark.parametrize("model", ["plain", "gru"])
def test_a_step_that_returns_nothing_is_one_call_and_seldom_waits(gpu, client, model):
    costs = each_step(gpu, lambda steps: infer(client, model, inputs(model, 3), steps=steps, every=steps))
    assert costs[:2] == (1, 0)
    assert costs[2] <= 0.1


def test_serving_uses_one_stream_and_not_the_default_one(gpu, client):
    with gpu.watch() as calls:
        infer(client, "gru", inputs("gru", 2), steps=8)
    streams = {call.stream for call in calls.of("launch", "copy", "replay", "synchronize")}
    assert len(streams) == 1 and 0 not in streams
