"""`members`, and sequences of several rows."""

import numpy as np
import pytest
import torch
from torch import nn
from transports import both_transports, grpc_only

from server.calls import Sequence, arguments, assert_same, f32, fails, infer, normal, pipeline, streamed
from server.ensembles import Race, Weather, member_seed
from server.folders import save_script, write_model
from server.gauges import MIB, rows_run, steady, wait_for_sequences
from server.programs import Clock, Counter, Walk

pytestmark = both_transports


class Mapped(nn.Module):
    """A small state beside a large input that never changes."""

    tensors = """
        input = [
            { name = "terrain", dtype = "float32", shape = [262144] },
            { name = "place", dtype = "float32", shape = [2], feed = "moved", init = "zeros" },
        ]
        output = [{ name = "moved", dtype = "float32", shape = [2] }]
    """

    def forward(self, terrain, place):
        return place + terrain[:, -2:]


class Encoder(nn.Module):
    def forward(self, source):
        return source * 2, torch.full_like(source, source.size(0))


class Decoder(nn.Module):
    tensors = """
        input = [
            { name = "add", dtype = "float32", shape = [2], init = "start.doubled" },
            { name = "total", dtype = "float32", shape = [2], feed = "sum", init = "start.batch" },
        ]
        output = [{ name = "sum", dtype = "float32", shape = [2] }]

        [start]
        program = "encoder.pt"
        input = [{ name = "source", dtype = "float32", shape = [2] }]
        output = [
            { name = "doubled", dtype = "float32", shape = [2] },
            { name = "batch", dtype = "float32", shape = [2] },
        ]
    """

    def forward(self, add, total):
        return total + add


@pytest.fixture(scope="module")
def server_args():
    return ["--memory", "1GiB"]


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "patient", Weather(), max_batch=4, max_wait="20ms")
    write_model(folder / "walk", Walk(), max_batch=4)
    write_model(folder / "counter", Counter(), max_batch=4, max_sequences=20)
    write_model(folder / "clock", Clock())
    write_model(folder / "race", Race(), max_batch=2)
    write_model(folder / "mapped", Mapped(), max_batch=4)
    write_model(folder / "decoder", Decoder(), max_batch=16)
    save_script(Encoder(), folder / "decoder/encoder.pt")


def test_a_member_is_the_row_that_its_seed_gives(client):
    drift = normal(0, 2, 4)
    answer = infer(client, "walk", {"drift": drift}, ["place", "member_seeds"], steps=4, members=5, seed=7)
    assert answer["place"].shape == (2, 5, 4, 4)
    assert_same(
        answer["member_seeds"], np.array([[member_seed(7, r, m) for m in range(5)] for r in range(2)])
    )
    for row, member in np.ndindex(2, 5):
        seed = int(answer["member_seeds"][row, member])
        alone = infer(client, "walk", {"drift": drift[row : row + 1]}, steps=4, seed=seed)
        assert_same(answer["place"][row, member], alone["place"][0])
    messages = streamed(client, "walk", {"drift": drift}, steps=4, members=5, seed=7)
    assert [list(message) for message in messages] == [["place"]] * 4
    assert_same(np.stack([message["place"] for message in messages], 2), answer["place"])


def test_ensembles_with_neighbouring_seeds_share_no_member(client):
    run = {"inputs": {"drift": normal(0, 2, 4)}, "outputs": ["member_seeds"], "members": 16}
    seeds = np.array([infer(client, "walk", seed=seed, **run)["member_seeds"] for seed in range(-5, 5)])
    assert len(np.unique(seeds)) == 320
    assert seeds.min() >= 0 and seeds.max() < 2**53


def test_an_input_is_shared_or_given_for_each_member_or_step(client):
    def sums(inputs):
        return infer(client, "counter", inputs, steps=3, members=3)["sum"]

    add = np.arange(36, dtype=np.float32).reshape(2, 3, 3, 2)
    assert_same(sums({"add": add}), add.cumsum(2))
    # One extra axis of a `per_step` input is for steps, and of any other for members.
    assert_same(sums({"add": add[:, 0]}), np.stack([add[:, 0].cumsum(1)] * 3, 1))
    ramp = np.arange(1, 4, dtype=np.float32)[:, None] * add[:, None, None, 0, 0]
    assert_same(sums({"add": add[:, 0, 0], "total": add[:, :, 1]}), add[:, :, 1:2] + ramp)
    assert infer(client, "counter", {"add": add[:, 0, 0]}, members=1)["sum"].shape == (2, 1, 2)


def test_a_start_program_runs_once_for_each_row(client):
    source = normal(0, 3, 2)
    answer = infer(client, "decoder", {"source": source}, steps=2, members=5)
    assert_same(answer["sum"][:, :, 1], np.stack([3 + source * 2 + source * 2] * 5, 1))
    with fails("INVALID_ARGUMENT", "source", "shape"):
        infer(client, "decoder", {"source": normal(0, 3, 5, 2)}, members=5)


@pytest.mark.parametrize("first_steps", [0, 3])
def test_a_shared_input_is_stored_once(server, client, first_steps):
    def state_bytes():
        return steady(lambda: server.metric("stepserve_model_memory_bytes", model="mapped", purpose="state"))

    sequence, terrain = Sequence(client, "mapped", 1), normal(0, 2, 262144)
    sequence({"terrain": terrain}, steps=first_steps, members=10)
    assert state_bytes() < 2.1 * MIB
    moved = sequence(steps=4 - first_steps)["moved"]
    assert state_bytes() < 2.1 * MIB
    step = terrain[:, -2:]
    assert_same(moved[:, :, -1], np.stack([step + step + step + step] * 10, 1))
    sequence.end()


def test_a_sequence_of_members_equals_one_rollout_and_can_move(server, client):
    drift = normal(0, 2, 4)
    whole = infer(client, "walk", {"drift": drift}, steps=6, members=3, seed=5)["place"]
    here, there = Sequence(client, "walk", 1), Sequence(client, "walk", 2)
    parts = [here({"drift": drift}, steps=2, members=3, seed=5)["place"], here(steps=1)["place"]]
    wait_for_sequences(server, "walk", 6)
    state = here.state()
    assert {name: value.shape for name, value in state.items()} == {"path": (2, 3, 3, 4), "drift": (2, 3, 4)}
    there(state, steps=0, members=3, seed=5, position=3)
    parts.append(there({"drift": drift}, steps=3, members=3)["place"])
    assert_same(np.concatenate(parts, 2), whole)
    assert_same(here(None, ["place:max"], steps=3)["place:max"], whole[:, :, 3:].max(1))

    with fails("INVALID_ARGUMENT", "members", "the sequence has 3, got 4"):
        here(members=4)
    with fails("INVALID_ARGUMENT", "drift", "the sequence has 2 rows, got 1"):
        here({"drift": drift[:1]})
    here.end()
    there.end()
    wait_for_sequences(server, "walk", 0)


def test_a_sequence_steps_all_its_rows_or_none(client):
    sequence, speed = Sequence(client, "race", 1), np.ones((5, 3, 2), np.float32)
    speed[4, 0] = 13
    # Its first two batches commit before the third raises.
    with fails("INTERNAL", "unlucky number"):
        sequence({"speed": speed}, steps=3)
    with fails("INVALID_ARGUMENT", "unknown"):
        infer(client, "race", sequence_id=1)

    speed[4] = [[1, 1], [1, 1], [13, 13]]
    with fails("INTERNAL", "unlucky number", "position 2"):
        sequence({"speed": speed}, steps=3)
    state = infer(client, "race", sequence_id=1, sequence_end=True, steps=0, return_state=True)
    assert_same(state["place"], np.full((5, 2), 2, np.float32))
    assert_same(state["speed"], np.ones((5, 2), np.float32))


def test_a_row_that_is_done_stays_so(server, client):
    sequence = Sequence(client, "race", 1)
    first = sequence({"speed": f32([[6, 0], [1, 0], [3, 0]])}, steps=3)
    assert (first["steps_run"].tolist(), first.parameters["position"]) == ([2, 3, 3], 3)
    with fails("FAILED_PRECONDITION", "only some of its rows are done"):
        sequence.state()

    before = rows_run(server, "race")
    branch = infer(client, "race", from_sequence=1, steps=2)
    second = sequence(steps=2)
    assert rows_run(server, "race") - before == 6
    for answer in (branch, second):
        assert answer["moved"][..., 0].tolist() == [[0, 0], [4, 5], [12, 0]]
        assert answer["steps_run"].tolist() == [0, 2, 1]
    assert sequence(steps=50).parameters["position"] == 10
    with fails("INVALID_ARGUMENT", "unknown"):
        sequence()


def test_a_step_that_leaves_some_rows_done_cannot_return_state_and_does_not_commit(client):
    sequence = Sequence(client, "race", 1)
    sequence({"speed": f32([[6, 0], [1, 0], [3, 0]])})
    with fails("FAILED_PRECONDITION", "only some of its rows are done", "position 1"):
        sequence(return_state=True)
    assert sequence.state()["place"][:, 0].tolist() == [6, 1, 3]
    sequence.end()


def test_bad_members(client):
    add = f32([[1, 1]])
    for status, members, words in [
        ("INVALID_ARGUMENT", 0, "members"),
        ("INVALID_ARGUMENT", 2**20 + 1, "at most 1048576 members"),
        ("INVALID_ARGUMENT", 2**63 - 1, "at most 1048576 members"),
        ("RESOURCE_EXHAUSTED", 21, "max_sequences is 20"),
    ]:
        with fails(status, words):
            infer(client, "counter", {"add": add}, steps=2, members=members)
    with fails("INVALID_ARGUMENT", "total", "each of 3 members, got 2"):
        infer(client, "counter", {"add": add, "total": normal(0, 1, 2, 2)}, members=3)
    with fails("INVALID_ARGUMENT", "add", "each of 4 steps, got 3"):
        infer(client, "counter", {"add": normal(0, 1, 3, 2)}, steps=4, members=3)
    with fails("RESOURCE_EXHAUSTED", "--memory"):
        infer(client, "clock", None, ["frame:mean"], steps=2, members=2**20)


@grpc_only
def test_an_input_that_only_another_request_keeps_is_not_kept_for_some_members(client):
    ensemble = arguments(
        {"heat": normal(0, 1, 3, 3, 4, 5)}, members=6, steps=3, seed=1, request_id="ensemble"
    )
    alone = pipeline(client, [("patient", ensemble)])
    beside = pipeline(
        client, [("patient", ensemble), ("patient", arguments({"heat": normal(1, 1, 3, 4, 5)}, steps=3))]
    )
    assert_same(
        [step["field"] for step in beside if step.id == "ensemble"], [step["field"] for step in alone]
    )


def test_steps_run_leaves_out_a_step_that_failed_in_a_later_batch(client):
    speed = np.ones((9, 3, 2), np.float32)
    speed[8, 1] = 13
    given = arguments({"speed": speed}, sequence_id="undone", sequence_start=True, steps=3, chunk=3)
    chunk, error = pipeline(client, [("race", given)])
    assert chunk["steps_run"].tolist() == [1] * 9 and "unlucky" in str(error)
    infer(client, "race", sequence_id="undone", sequence_end=True, steps=0)
