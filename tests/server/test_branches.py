"""`from_sequence`, and rollouts that begin at a `position`."""

import time

import numpy as np
import pytest
from harness import Server, doubling, wait_until
from torch import nn
from transports import both_transports, grpc_only

from server.calls import Sequence, arguments, assert_same, f32, fails, infer, normal, pipeline
from server.ensembles import member_seed
from server.folders import write_model
from server.gauges import MIB, steady, wait_for_sequences
from server.programs import Counter, Walk
from server.wire import Wire, request

pytestmark = both_transports


class Heavy(nn.Module):
    """It writes into its state, which a branch shares."""

    tensors = """
        input = [{ name = "level", dtype = "float32", shape = [1048576], feed = "higher", init = "zeros" }]
        output = [{ name = "higher", dtype = "float32", shape = [1048576] }]
    """

    def forward(self, level):
        return level.add_(1)


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "walk", Walk(), max_batch=4)
    write_model(folder / "counter", Counter(), max_sequences=4)
    write_model(folder / "heavy", Heavy())


@pytest.fixture
def source(client):
    sequence = Sequence(client, "walk", "source")
    sequence({"drift": normal(0, 1, 4)}, steps=3, seed=9)
    yield sequence
    sequence.end()


def test_a_branch_does_what_its_source_would_and_leaves_it_unchanged(client, source):
    branch = infer(client, "walk", from_sequence="source", steps=4, expect_position=3)
    fork = Sequence(client, "walk", "fork")
    assert fork(from_sequence="source", steps=0).parameters["position"] == 3
    assert_same(source(steps=4)["place"], branch["place"])
    assert_same(fork(steps=4)["place"], branch["place"])
    assert branch.parameters["seed"] == 9
    fork.end()


def test_ten_actions_from_one_state(client, source):
    drifts, path = normal(1, 10, 4), source.state()["path"]
    same_noise = infer(client, "walk", {"drift": drifts}, from_sequence="source", steps=2)["place"]
    own_noise = infer(client, "walk", {"drift": drifts}, from_sequence="source", steps=2, seed=100)["place"]
    for row, drift in enumerate(drifts):
        for got, seed in ((same_noise, 9), (own_noise, 100 + row)):
            alone = infer(
                client, "walk", {"drift": drift[None], "path": path}, steps=2, seed=seed, position=3
            )
            assert_same(got[row], alone["place"][0])


def test_members_from_one_state(client, source):
    state, names = source.state(), ["place", "member_seeds"]
    ensemble = Sequence(client, "walk", "ensemble")
    first = ensemble(None, names, from_sequence="source", members=6, steps=2)
    assert first["member_seeds"].tolist() == [[member_seed(9, 0, member) for member in range(6)]]
    assert_same(first["place"], infer(client, "walk", state, members=6, steps=2, seed=9, position=3)["place"])

    kept = infer(client, "walk", {"drift": normal(1, 2, 4)}, names, from_sequence="ensemble")
    assert_same(kept["member_seeds"], np.concatenate([first["member_seeds"]] * 2))
    drawn = infer(client, "walk", None, names, from_sequence="ensemble", members=6, seed=1)
    assert drawn["member_seeds"].tolist() == [[member_seed(1, 0, member) for member in range(6)]]
    with fails("INVALID_ARGUMENT", "members", "its source has 6, got 2"):
        infer(client, "walk", from_sequence="ensemble", members=2)
    ensemble.end()


@grpc_only
def test_a_branch_takes_its_turn_among_the_requests_of_both_sequences(client):
    def request(id, add, **parameters):
        return "counter", arguments({"add": f32([[add, 0]])}, request_id=id, **parameters)

    long = {"steps": 300, "every": 300}
    requests = [
        request("a1", 1, sequence_id=1, sequence_start=True, **long),
        request("b1", 1, sequence_id=2, sequence_start=True, steps=900, every=900),
        request("try", 0.5, from_sequence=1, steps=1),
        request("b2", 2, sequence_id=2, sequence_start=True, from_sequence=1, steps=1),
        request("a2", 4, sequence_id=1, sequence_end=True, steps=1),
        request("b3", 8, sequence_id=2, sequence_end=True, steps=1),
    ]
    sums = {answer.id: answer["sum"][0, 0] for answer in pipeline(client, requests)}
    assert sums == {"a1": 300, "b1": 900, "try": 300.5, "b2": 302, "a2": 304, "b3": 310}


def test_a_branch_shares_memory_until_one_of_them_steps(server, client):
    def state_mebibytes():
        read = lambda: server.metric("stepserve_model_memory_bytes", model="heavy", purpose="state")  # noqa: E731
        return steady(read) / MIB

    source, fork = Sequence(client, "heavy", 1), Sequence(client, "heavy", 2)
    source(None, ["higher[0]"])
    before = state_mebibytes()
    fork(from_sequence=1, steps=0)
    assert state_mebibytes() == before
    assert fork(None, ["higher[0]"], steps=2)["higher[0]"].tolist() == [[2, 3]]
    assert state_mebibytes() <= before + 4
    assert source(None, ["level[-1]"], steps=0)["level[-1]"].tolist() == [1]
    source.end()
    assert fork(None, ["higher[0]"])["higher[0]"].tolist() == [4]
    fork.end()


@grpc_only
def test_a_branch_reserves_its_whole_state(folder):
    with Server(folder / "heavy", args=["--device", "cpu", "--memory", "40MiB"]) as server:
        client = server.client()
        infer(client, "heavy", None, ["higher[0]"], sequence_id=1, sequence_start=True)
        made = [1]
        with fails("UNAVAILABLE", "no room"):
            for id in range(2, 20):
                infer(client, "heavy", sequence_id=id, sequence_start=True, from_sequence=1, steps=0)
                made.append(id)
        assert len(made) > 2
        for id in made:
            assert infer(client, "heavy", None, ["higher[0]"], sequence_id=id)["higher[0]"].tolist() == [2]


@grpc_only
def test_a_branch_runs_on_its_sources_version_and_keeps_it_alive(tmp_path):
    for seconds in doubling(0.5):
        folder = tmp_path / f"{seconds}/counter"
        write_model(folder / "1", Counter(), idle_timeout=f"{seconds}s")
        with Server(folder, args=["--device", "cpu", "--admin"]) as server:
            client = server.client()
            write_model(folder / "2", Counter())
            try:
                infer(client, "counter", {"add": f32([[1, 1]])}, sequence_id=1, sequence_start=True)
                client.load_model("counter")
                began = time.monotonic()
                while time.monotonic() < began + 2 * seconds:
                    answer = infer(client, "counter", from_sequence=1)
                    time.sleep(seconds / 10)
            except Exception as error:
                if "unknown" in str(error) and seconds < 4:
                    continue
                raise
            assert (answer.response.model_version, answer["sum"].tolist()) == ("1", [[2, 2]])
            wait_for_sequences(server, "counter", 0)
            return


def test_bad_branches_change_nothing(server, client, source):
    other = Sequence(client, "walk", "other")
    other({"drift": normal(0, 2, 4)})
    restart = {"sequence_id": "other", "sequence_start": True}
    for status, parameters, words in [
        ("INVALID_ARGUMENT", {"from_sequence": "nobody"}, "`nobody` is unknown"),
        ("INVALID_ARGUMENT", {"from_sequence": "nobody", **restart}, "`nobody` is unknown"),
        ("INVALID_ARGUMENT", {"from_sequence": "other", **restart}, "its source's id"),
        ("INVALID_ARGUMENT", {"from_sequence": "source", "sequence_id": "other"}, "sequence_start"),
        ("INVALID_ARGUMENT", {"from_sequence": "source", "position": 1}, "expect_position"),
        ("INVALID_ARGUMENT", {"from_sequence": 1.5}, "from_sequence"),
        ("INVALID_ARGUMENT", {"from_sequence": "source", "outputs": ["nothing"], **restart}, "nothing"),
        (
            "INVALID_ARGUMENT",
            {"from_sequence": "other", "inputs": {"drift": normal(0, 3, 4)}},
            "has 2 rows, got 3",
        ),
        ("FAILED_PRECONDITION", {"from_sequence": "source", "expect_position": 1, **restart}, "stands at 3"),
    ]:
        with fails(status, words):
            infer(client, "walk", **parameters)
    assert [sequence(steps=0).parameters["position"] for sequence in (source, other)] == [3, 1]
    other.end()
    wait_for_sequences(server, "walk", 1)


def test_a_branch_that_waits_for_room_holds_up_its_source_and_pins_no_old_state(server, client):
    source, add = Sequence(client, "counter", "waited-for"), {"add": f32([[1, 1]])}
    source(add)
    with Wire(server) as wire:
        rollout = wire.begin(request("counter", {"add": f32([[1, 1]] * 3)}, steps=10**7, every=10**7))
        wait_for_sequences(server, "counter", 4)
        stream = wire.stream(request("counter", from_sequence=source.id, steps=2, every=2))
        wait_until(
            lambda: server.metric("stepserve_requests_waiting", model="counter") == 1, "the branch to wait"
        )
        with fails("UNAVAILABLE", "timeout"):
            source(timeout=50_000)
        later = wire.begin(request("counter", sequence_id=source.id))
        rollout.cancel()
        assert stream.read()["sum"][0, 0] == 3 and later.exception() is None
    source.end()
