"""The NumPy client's ensembles and branches."""

import numpy as np
import pytest
from server.calls import assert_same, normal
from server.gauges import wait_for_sequences

DRIFT = {"drift": normal(0, 1, 4)}


def test_members_in_every_kind_of_call(client):
    whole = client.rollout("walk", DRIFT, steps=3, members=4, seed=1)["place"]
    assert whole.shape == (1, 4, 3, 4)
    assert_same(client.step("walk", DRIFT, members=4, seed=1)["place"], whole[:, :, 0])
    streamed = client.stream("walk", DRIFT, steps=3, members=4, seed=1, outputs="place:max")
    assert_same(np.stack([step["place:max"] for step in streamed], 1), whole.max(1))
    with client.sequence("walk", members=4, seed=1) as sequence:
        assert_same(np.stack([sequence.step(DRIFT)["place"] for _ in range(3)], 2), whole)


def test_branches_and_forks_leave_their_source_alone_and_can_move(server, client, connect):
    with client.sequence("walk", seed=2) as source, connect(server.target) as other:
        with pytest.raises(ValueError, match="no state yet"):
            source.fork()
        state = source.rollout(DRIFT, steps=2, outputs=["path"])
        tried = source.branch({"drift": np.concatenate([normal(1, 2, 4), DRIFT["drift"]])}, steps=3)["place"]
        spread = client.rollout("walk", {**DRIFT, **state}, steps=3, members=5, seed=2, position=2)["place"]
        with source.fork() as twin, source.fork(members=5) as ensemble:
            ensemble.move(other)
            assert_same(ensemble.rollout(steps=3)["place"], spread)
            assert_same(twin.rollout(steps=3)["place"], tried[2:])
            assert (twin.position, source.position) == (5, 2)
        assert_same(source.rollout(steps=3)["place"], tried[2:])
    wait_for_sequences(server, "walk", 0)
