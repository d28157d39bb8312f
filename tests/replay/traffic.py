"""The models that replays run, and the traffic that is recorded for them."""

import grpc
import numpy as np
import pytest
import torch
from harness import doubling, wait_until
from server.calls import f32, i64, normal
from server.folders import write_model
from server.gauges import batches_run, steps_before_it_ends, wait_for_sequences
from server.programs import Counter, Fragile
from server.wire import Wire, request
from text import calls, folders
from torch import nn

ENGINE = ["--device", "cpu", "--threads", 1, "--memory", "1GiB", "--kv-tokens", 4096]
ENDLESS = 5_000_000


class Drift(nn.Module):
    """Noisy, and never forgets: one step too many or too few shows in every later one."""

    tensors = """
        input = [
            { name = "push", dtype = "float32", shape = [4], per_step = true },
            { name = "place", dtype = "float32", shape = [4], feed = "moved", init = "zeros" },
            { name = "kick", dtype = "float32", shape = [4], fill = "normal" },
        ]
        output = [{ name = "moved", dtype = "float32", shape = [4] }]
    """

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -1.0, 2.0, 0.25]))

    def forward(self, push, place, kick):
        return place + push * self.weight + kick


def write_models(folder):
    write_model(folder / "drift", Drift(), max_batch=8)
    write_model(folder / "counter", Counter(), max_batch=8)
    write_model(folder / "fragile", Fragile())
    folders.write_random(folder / "random")
    return folder


def push(seed, *leading):
    return {"push": normal(seed, *(leading or [1]), 4)}


def send_mixed(server):
    with Wire(server) as wire:
        send_rollouts(wire)
        send_sequences(wire)
        send_failures(wire)
        send_cancels(server, wire)
    send_text(server)
    wait_until(lambda: server.metric("stepserve_sequences_active") == 0, "cancelled requests to end")


def send_rollouts(wire):
    wire.infer(request("drift", push(0), id="step"))
    wire.infer(request("drift", push(1, 3), id="rollout", steps=20))
    wire.infer(request("drift", push(2), id="seeded", steps=9, every=4, seed=-1))
    streamed = request("drift", push(3, 2), id="streamed", steps=12)
    chunked = request("drift", push(4, 1, 10), id="chunked", steps=10, chunk=4)
    assert len(wire.stream(streamed, chunked).finish()) == 15


def send_sequences(wire):
    """The ids 7 and "7" are two sequences, and 7 is used twice."""
    for ids in ([7, "7"], [7]):
        flags = [{"sequence_start": step == 0, "sequence_end": step == 5} for step in range(6)]
        messages = [request("drift", push(5), sequence_id=id, **given) for given in flags for id in ids]
        assert not any(answer.error for answer in wire.stream(*messages).finish())


def send_failures(wire):
    for message in [
        request("drift", {"push": f32([[1, 2]])}, id="misshapen"),
        request("nothing", id="unknown"),
        request("drift", push(6), id="ended", sequence_id=7),
    ]:
        with pytest.raises(grpc.RpcError):
            wire.infer(message)
    poisoned = request("fragile", {"poison": i64([[0, 0, 13, 0]])}, id="poisoned", steps=4)
    assert [bool(answer.error) for answer in wire.stream(poisoned).finish()] == [False, False, True]


def send_cancels(server, wire):
    stream = wire.stream(request("drift", push(7), id="cancelled", steps=ENDLESS, every=50))
    stream.read()
    stream.cancel()
    wait_for_sequences(server, "drift", 0)
    batches = batches_run(server, "drift")
    for deadline in doubling(0.1):
        late = wire.begin(request("drift", push(8), id="late", steps=ENDLESS, every=ENDLESS), deadline)
        if steps_before_it_ends(server, "drift", late, since=batches):
            break
    assert late.code() == grpc.StatusCode.DEADLINE_EXCEEDED

    # The sequence goes on from wherever the server had got to, which is past what it had sent.
    steps = 200_000
    pushes = {"push": np.resize(normal(9, 28), (1, steps, 4))}
    start = {"sequence_id": "cut", "sequence_start": True}
    stream = wire.stream(request("drift", pushes, id="interrupted", steps=steps, every=100, **start))
    stream.read()
    stream.cancel()
    last = wire.infer(request("drift", push(10), id="after", sequence_id="cut", sequence_end=True))
    assert 100 < last.parameters["position"] < steps


def send_text(server):
    sampled = {"max_tokens": 12, "ignore_eos": True}
    with server.client() as client:
        calls.complete(client, "random", "whole", {**sampled, "logprobs": 2})
        calls.streamed(client, "random", "in pieces", {**sampled, "seed": -1})
        client.infer("random", calls.inputs("bare"), parameters=sampled)
        with calls.Stream(client) as stream:
            stream.send("random", "cancelled", {"max_tokens": 1000, "ignore_eos": True}, stream=True)
            stream.receive()
    with calls.Typed(server) as typed:
        assert len(typed.generate(prompt="typed", sampling={**sampled, "logprobs": 1})) == 12
        call = typed.begin(model="random", prompt="typed", sampling={"max_tokens": 1000, "ignore_eos": True})
        next(call)
        call.cancel()
