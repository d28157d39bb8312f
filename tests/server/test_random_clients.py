"""Many clients at once in a server with tight limits, each doing random things and checking its answers."""

import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from server.calls import Answer, assert_same, f32, fails, i64
from server.folders import write_model
from server.gauges import batches_run, rows_run, steady, wait_for_baseline
from server.programs import Fragile
from server.wire import STATUS_ERRORS, Wire, request

CLIENTS = 6


@pytest.fixture(scope="module")
def models(folder):
    # Room for each client's sequence and one rollout, so that rollouts queue for it.
    write_model(folder / "fragile", Fragile(), max_batch=4, max_sequences=CLIENTS + 3)


class Client:
    """Its sequence's count is always `base` plus its position, whatever happened to its requests."""

    def __init__(self, wire, seed):
        self.wire, self.id, self.random = wire, seed, random.Random(seed)
        self.restart()

    def message(self, inputs=None, **parameters):
        priority = self.random.choice([0, 0, 1, 2])
        return request("fragile", inputs, sequence_id=self.id, priority=priority, **parameters)

    def restart(self):
        self.base, self.position = self.random.randrange(1000), 0
        inputs = {"poison": i64([0]), "count": f32([[self.base] * 4])}
        self.wire.infer(self.message(inputs, sequence_start=True, steps=0))

    def advance(self):
        steps = self.random.randint(1, 20)
        answer = self.wire.infer(
            self.message({"poison": i64([0])}, steps=steps, expect_position=self.position)
        )
        assert_same(answer["counted"][0, :, 0], f32(range(1, steps + 1)) + (self.base + self.position))
        self.position += steps

    def fail_midway(self):
        good_steps = self.random.randrange(4)
        poison = i64([[0] * good_steps + [13, 0]])
        with fails("INTERNAL", self.id):
            self.wire.infer(self.message({"poison": poison}, steps=good_steps + 2, sequence_end=True))
        self.position += good_steps

    def cancel_midway(self):
        stream = self.wire.stream(self.message({"poison": i64([0])}, steps=1_000_000, every=7))
        assert stream.read().parameters["position"] == self.position + 7
        stream.cancel()
        state = self.wire.infer(self.message(steps=0, return_state=True))
        assert state.parameters["position"] >= self.position + 7
        self.position = state.parameters["position"]
        assert state["count"][0, 0] == self.base + self.position

    def rollout(self):
        rows, steps = self.random.randint(1, 3), self.random.randint(2, 30)
        count = f32([[self.random.randrange(1000)] * 4 for _ in range(rows)])
        message = request("fragile", {"poison": i64([0] * rows), "count": count}, steps=steps, chunk=4)
        chunks = self.wire.stream(message, headers=STATUS_ERRORS).finish()
        counted = np.concatenate([chunk["counted"] for chunk in chunks], 1)
        assert_same(counted, count[:, None] + f32(range(1, steps + 1))[:, None])

    def hurry(self):
        """Either it runs, or its timeout passes and it changes nothing."""
        call = self.wire.begin(self.message({"poison": i64([0])}, timeout=self.random.randint(1, 300)))
        if call.code() != grpc.StatusCode.UNAVAILABLE:
            self.position += 1
            assert Answer(call.result())["counted"][0, 0] == self.base + self.position

    def act(self, times):
        actions = [self.restart, self.advance, self.fail_midway, self.cancel_midway, self.rollout, self.hurry]
        for _ in range(times):
            self.random.choice(actions)()
        self.wire.infer(self.message(steps=0, sequence_end=True, expect_position=self.position))


def test_every_client_gets_its_own_results_and_the_books_balance(server):
    baseline = steady(server.active_bytes)
    with Wire(server) as wire, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [Client(wire, seed) for seed in range(1, CLIENTS + 1)]
        list(pool.map(lambda client: client.act(150), clients))
    assert rows_run(server, "fragile") > batches_run(server, "fragile")
    wait_for_baseline(server, baseline)
