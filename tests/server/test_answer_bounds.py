"""Answers stay within `--max-message` and `--max-queue`, even if their size shows late or none is read."""

import contextlib

import grpc
import numpy as np
import pytest
from harness import wait_until
from torch import nn

from server.calls import Answer, assert_names, assert_same, fails, infer
from server.folders import write_model
from server.gauges import wait_for_empty_queue, wait_for_sequences
from server.programs import Clock, Echo
from server.refusals import refusal
from server.wire import Wire, request


class Free(nn.Module):
    tensors = """
        input = [
            { name = "x", dtype = "float32", shape = [-1], max_shape = [1000000], feed = "y" },
            { name = "held", dtype = "float32", shape = [-1], max_shape = [1000000] },
        ]
        output = [{ name = "y", dtype = "float32", shape = [-1] }]
    """

    def forward(self, x, held):
        return x + 1


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "free", Free(), max_batch=4)
    write_model(folder / "clock", Clock(), stall_timeout="200ms")


@pytest.fixture(scope="module")
def server_args():
    return ["--max-message", "8MiB", "--max-queue", "4MiB"]


@pytest.fixture(autouse=True)
def alone(server):
    """A request gives its room up just after its answer has gone, and only a lone one may be this large."""
    wait_for_empty_queue(server)


def wide(rows, width):
    return dict.fromkeys(["x", "held"], np.zeros((rows, width), np.float32))


@pytest.mark.parametrize("steps", [3, 4], ids=["partial chunk", "full chunk"])
def test_state_that_does_not_fit_the_last_message_still_leaves_the_client_its_steps(wire, steps):
    message = request("free", wide(2, 400_000), steps=steps, chunk=2, return_state=True)
    *chunks, failure = wire.stream(message).finish()
    assert_names(failure.error, "--max-message")
    got = np.concatenate([chunk["y"][:, :, 0] for chunk in chunks], axis=1)
    assert_same(got, np.tile(np.arange(1, steps + 1, dtype=np.float32), (2, 1)))


def test_answer_with_a_free_dimension_counts_against_the_queue_once_its_size_shows(server, client, wire):
    large = {"inputs": wide(1, 1000), "steps": 1500}
    assert infer(client, "free", **large)["y"].shape == (1, 1500, 1000)
    wait_for_empty_queue(server)
    other = wire.begin(request("free", wide(1, 200_000), steps=10_000_000, every=10_000_000))
    wait_for_sequences(server, "free", 1)
    with fails("UNAVAILABLE", "--max-queue"):
        infer(client, "free", **large, timeout=500_000)
    other.cancel()
    wait_for_sequences(server, "free", 0)


def test_accepted_request_waits_for_its_answers_room_while_its_batch_goes_on(server, wire):
    holder = wire.begin(request("free", wide(1, 200_000), steps=10_000_000, every=10_000_000))
    wait_for_sequences(server, "free", 1)
    large = wire.begin(request("free", wide(2, 1000), steps=750))
    wait_for_sequences(server, "free", 3)
    small = wire.infer(request("free", wide(1, 1000), steps=20))
    assert_same(small["y"][0, :, 0], np.arange(1, 21, dtype=np.float32))
    assert not large.done()
    holder.cancel()
    assert_same(Answer(large.result())["y"][:, :, 0], np.tile(np.arange(1, 751, dtype=np.float32), (2, 1)))


def test_streams_that_nobody_reads_give_up_their_room_to_others(server, wire):
    def large_request_runs():
        with contextlib.suppress(grpc.RpcError):
            return wire.infer(request("clock", steps=100))

    def stalled_stream(deaf):
        before = server.metric("stepserve_requests_total", model="clock")
        stream = deaf.stream(*[request("clock", steps=1000)] * 3)
        wait_until(lambda: server.metric("stepserve_requests_total", model="clock") > before, "a stall")
        wait_for_sequences(server, "clock", 0)
        return stream

    with contextlib.ExitStack() as stack:
        unread = [stalled_stream(stack.enter_context(Wire(server))) for _ in range(3)]
        wait_until(large_request_runs, "room for another request")
        for stream in unread:
            endings = [answer for answer in stream.finish() if answer.final]
            assert len(endings) == 3 and any(ending.error for ending in endings)


def test_input_larger_than_the_memory_is_refused_before_a_warm_up_makes_one(tmp_path):
    huge = Echo()
    huge.tensors = Echo.tensors.replace("[-1], max_shape = [100000]", "[10_000_000_000]")
    assert_names(refusal(write_model(tmp_path, huge), "--memory", "64MiB"), "x", "--memory", "shape")
