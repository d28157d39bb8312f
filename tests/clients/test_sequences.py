"""The NumPy client's sequences, and moving them."""

import numpy as np
import pytest
from harness import Server
from server.calls import assert_same, f32, i64
from server.folders import save_script, write_manifest
from server.gauges import wait_for_sequences
from server.programs import Counter

from clients.calls import fails

ONE = {"add": f32([[1, 10]])}
DRIFT = {"drift": f32([[1, 2, 3, 4]])}
FAILS_AT_THE_THIRD = {"poison": i64([[0, 0, 13]])}


class Doubler(Counter):
    def forward(self, add, total):
        return total + 2 * add, add[:, 0].long()


@pytest.fixture(scope="module")
def replica(folder, tmp_path_factory):
    """It has no `fragile`, and a second version of `counter`."""
    counter = tmp_path_factory.mktemp("replica") / "counter"
    save_script(Counter(), counter / "1/model.pt")
    save_script(Doubler(), counter / "2/model.pt")
    write_manifest(counter, Counter.tensors, program="model.pt")
    with Server(folder / "walk", counter, args=["--device", "cpu"]) as replica:
        yield replica


@pytest.fixture
def other(replica, connect):
    with connect(replica.target) as other:
        yield other


def test_sequences_keep_their_own_state_and_inputs_until_closed(client, server):
    with client.sequence("counter") as first, client.sequence("counter") as second:
        assert first.step(ONE)["sum"].tolist() == [[1, 10]]
        assert second.step({"add": f32([[5, 5]])})["sum"].tolist() == [[5, 5]]
        assert first.rollout(steps=4, every=2)["sum"].tolist() == [[[3, 30], [5, 50]]]
        assert second.rollout(steps=0, outputs=["total"])["total"].tolist() == [[5, 5]]
        assert (first.position, second.position) == (5, 1)
        wait_for_sequences(server, "counter", 2)
    wait_for_sequences(server, "counter", 0)
    with pytest.raises(ValueError, match="the sequence is closed"):
        first.step()


def test_request_that_fails_before_a_step_can_be_sent_again(client):
    with client.sequence("fragile") as sequence:
        for position in (1, 2):
            with fails("INTERNAL", "unlucky number"):
                sequence.step({"poison": i64([13])})
            assert sequence.step({"poison": i64([0])})["counted"][0, 0] == sequence.position == position


def test_request_that_fails_after_a_step_holds_the_sequence_until_sync(client):
    with client.sequence("fragile") as sequence:
        sequence.step({"poison": i64([0])})
        with fails("INTERNAL"):
            sequence.rollout(FAILS_AT_THE_THIRD, steps=3)
        with fails("FAILED_PRECONDITION"):
            sequence.step({"poison": i64([0])})
        with fails("FAILED_PRECONDITION"):
            sequence.move(client)
        assert (sequence.position, sequence.sync(), sequence.position) == (1, 3, 3)
        assert sequence.step({"poison": i64([0])})["counted"][0, 0] == 4


def test_close_frees_what_a_failed_first_request_left(client, server):
    with client.sequence("fragile") as sequence:
        with fails("INTERNAL"):
            sequence.rollout(FAILS_AT_THE_THIRD, steps=3)
        wait_for_sequences(server, "fragile", 1)
    wait_for_sequences(server, "fragile", 0)


def test_sequence_that_is_done_is_never_started_afresh(client):
    with client.sequence("countdown") as sequence:
        assert sequence.rollout({"left": f32([[2]])}, steps=5)["steps_run"].tolist() == [2]
        assert sequence.position == 2
        with fails("INVALID_ARGUMENT"):
            sequence.step({"left": f32([[2]])})


@pytest.mark.parametrize("seed", [2**63 + 1, None], ids=["given seed", "drawn seed"])
def test_moved_sequence_continues_with_the_same_bits(client, server, other, replica, seed):
    with client.sequence("walk", seed=seed) as sequence:
        parts = [sequence.rollout(DRIFT, steps=3)]
        # The second move is to the server that it is on.
        for to, counts in ((other, (0, 1)), (other, (0, 1)), (client, (1, 0))):
            sequence.move(to)
            wait_for_sequences(server, "walk", counts[0])
            wait_for_sequences(replica, "walk", counts[1])
            parts.append(sequence.rollout(steps=3))
    unmoved = client.rollout("walk", DRIFT, steps=12, seed=seed or parts[0].seed)
    assert_same(np.concatenate([part["place"] for part in parts], 1), unmoved["place"])


def test_move_keeps_the_version_unless_told_otherwise(client, other):
    with client.sequence("counter") as sequence:
        sequence.step(ONE)
        sequence.move(other)
        assert sequence.step()["sum"].tolist() == [[2, 20]]
        sequence.move(other, version=2)
        result = sequence.step()
        assert (result["sum"].tolist(), result.version) == ([[4, 40]], 2)


def test_sequence_that_has_not_started_moves_too(client, other):
    with client.sequence("counter") as sequence:
        sequence.move(other)
        assert sequence.step(ONE).version == 2


def test_refused_move_leaves_the_sequence_where_it_was(client, other):
    with client.sequence("fragile") as sequence:
        sequence.step({"poison": i64([0])})
        with fails("NOT_FOUND", "fragile"):
            sequence.move(other)
        assert sequence.step()["counted"][0, 0] == 2


def test_moving_off_a_draining_server_lets_it_exit(client, connect, folder):
    args = ["--device", "cpu", "--drain-timeout", "600s"]
    with Server(folder / "counter", args=args) as leaving, connect(leaving.target) as old:
        sequence = old.sequence("counter")
        sequence.step(ONE)
        leaving.terminate()
        leaving.wait_for_log("draining")
        sequence.move(client)
        assert leaving.wait_for_exit() == 0
    with sequence:
        assert sequence.step()["sum"].tolist() == [[2, 20]]
