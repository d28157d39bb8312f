"""Reading and writing a sequence's state, and moving it to another server."""

import numpy as np
import pytest
from harness import Server

from server.artifacts import package
from server.calls import Sequence, assert_close, assert_same, f32, fails, infer, normal, streamed
from server.compilable import Gru
from server.folders import write_model
from server.gauges import batches_run
from server.oracle import gru_rollout
from server.programs import Counter, Walk

ONE = {"add": f32([[1, 10]])}
DRIFT = {"drift": f32([[1, 2, 3, 4]])}


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "counter", Counter(), max_batch=4)
    write_model(folder / "walk", Walk(), max_batch=4)
    write_model(folder / "gru", Gru(), package=package(Gru()), max_batch=4)


@pytest.fixture(scope="module")
def replica(models, folder):
    with Server(folder, args=["--device", "cpu"]) as replica:
        yield replica


def test_input_requested_as_an_output_is_what_the_next_step_would_get(client):
    add = f32([[1, 10], [2, 20]])
    answer = infer(client, "counter", {"add": add}, ["total", "sum", "add"], steps=3)
    assert list(answer) == ["total", "sum", "add"]
    assert answer["sum"].shape == (2, 3, 2)
    assert_same(answer["total"], add * 3)
    assert_same(answer["add"], add)


def test_one_step_request_returns_state_too(client):
    answer = infer(client, "walk", DRIFT, return_state=True)
    assert_same(answer["path"], np.concatenate([np.zeros((1, 2, 4), np.float32), answer["place"][None]], 1))


def test_return_state_adds_every_input_that_has_no_fill(client):
    answer = infer(client, "walk", DRIFT, steps=5, return_state=True)
    assert set(answer) == {"place", "path", "drift"}
    assert_same(answer["path"], answer["place"][:, -3:])
    assert list(infer(client, "walk", DRIFT, return_state=False)) == ["place"]


def test_filled_input_requested_as_an_output_is_the_next_steps(client):
    assert infer(client, "walk", DRIFT, ["now"], steps=5)["now"].tolist() == [[5]]


def test_stream_carries_state_in_its_last_message_alone(client):
    answers = streamed(client, "counter", ONE, steps=5, chunk=2, return_state=True)
    assert [set(answer) for answer in answers] == [{"sum"}, {"sum"}, {"sum", "add", "total"}]
    assert_same(answers[-1]["total"], f32([[5, 50]]))


def test_zero_steps_reads_and_writes_state_without_running_the_program(server, client):
    sequence = Sequence(client, "counter", "still")
    batches = batches_run(server, "counter")
    opened = sequence(ONE, steps=0)
    assert (list(opened), opened.parameters["position"]) == ([], 0)
    assert_same(sequence.state()["total"], f32([[0, 0]]))
    written = sequence({"total": f32([[7, 7]])}, ["total"], steps=0)
    assert list(written) == ["total"]
    assert_same(written["total"], f32([[7, 7]]))
    assert batches_run(server, "counter") == batches
    assert_same(sequence()["sum"], f32([[8, 17]]))


def test_zero_steps_on_a_stream_gets_one_response(client):
    (answer,) = streamed(client, "counter", ONE, sequence_id="quiet", sequence_start=True, steps=0)
    assert list(answer) == []
    (answer,) = streamed(client, "counter", sequence_id="quiet", steps=0, return_state=True)
    assert set(answer) == {"add", "total"}


def test_start_at_a_position_counts_on_from_there(client):
    sequence = Sequence(client, "walk", "late")
    answer = sequence(DRIFT, ["now"], position=2**40, steps=2)
    assert answer.parameters["position"] == answer["now"][0, 0] == 2**40 + 2


@pytest.mark.parametrize("seed", [{"seed": 99}, {}], ids=["given seed", "drawn seed"])
def test_sequence_moved_between_servers_continues_with_the_same_bits(client, replica, seed):
    here = Sequence(client, "walk", "mover")
    before = here(DRIFT, steps=7, **seed)
    state = here(steps=0, return_state=True, sequence_end=True)
    with fails("INVALID_ARGUMENT", "mover"):
        here()

    there = Sequence(replica.client(), "walk", "mover")
    there(state, steps=0, position=state.parameters["position"], seed=state.parameters["seed"])
    after = there(steps=13, expect_position=7, sequence_end=True)

    unmoved = infer(client, "walk", DRIFT, steps=20, seed=before.parameters["seed"])
    assert_same(np.concatenate([before["place"], after["place"]], 1), unmoved["place"])
    assert after.parameters["position"] == 20


def test_compiled_sequence_that_changes_server_at_every_request_equals_an_eager_loop(client, replica):
    x = normal(1, 1, 8)
    state, position, ys = {"x": x}, 0, []
    for host in [client, replica.client()] * 3:
        answer = Sequence(host, "gru", 5)(state, steps=4, position=position, return_state=True)
        ys.append(answer.pop("y"))
        state, position = answer, answer.parameters["position"]
    assert position == 24
    assert_close(np.concatenate(ys, 1), gru_rollout(Gru(), x, 24))
