"""Models that share a small `--memory` take turns at it, and leave each other room to step."""

import contextlib

import pytest
import torch
from harness import wait_until
from torch import nn

from server.calls import Answer, assert_same, f32, i64
from server.gate import enqueue
from server.wire import request


class Field(nn.Module):
    """A MiB of state. Each step notes its ticket in the gate's journal."""

    tensors = """
        input = [
            { name = "ticket", dtype = "int64", shape = [], range = [0, 1000000] },
            { name = "field", dtype = "float32", shape = [262144], feed = "next", init = "zeros" },
        ]
        output = [
            { name = "next", dtype = "float32", shape = [262144], send = false },
            { name = "level", dtype = "float32", shape = [] },
        ]
    """

    def __init__(self, folder):
        super().__init__()
        self.folder = str(folder)

    def forward(self, ticket, field):
        torch.ops.testing.pass_gate(self.folder, int(ticket[0]))
        field = field + 1
        return field, field[:, -1].clone()


@pytest.fixture(scope="module")
def models(folder, gate):
    for name in ("first", "second"):
        gate.write_model(folder / name, Field(gate.folder), max_batch=1)


@pytest.fixture(scope="module")
def server_args():
    return ["--memory", "32MiB", "--threads", "1"]


@pytest.mark.parametrize(
    ("busy", "other", "most_passes"),
    [
        # Each is a model, rows and a priority. The other's rollout never fits beside one of the busy model's.
        # One of those arrives during the same step, and may get in first.
        pytest.param(("first", 12, 0), ("second", 12, 0), 1, id="equals"),
        pytest.param(("first", 6, 0), ("second", 18, 0), 1, id="large among small"),
        pytest.param(("second", 6, 1), ("first", 18, 0), 1 + 8, id="large among small and urgent"),
    ],
)
def test_steady_flow_to_one_model_does_not_keep_another_from_its_turn(
    server, wire, gate, busy, other, most_passes
):
    def rollout(ticket, model, rows, priority):
        return request(model, {"ticket": i64([ticket] * rows)}, steps=2, priority=priority)

    def hold(ticket):
        holds[ticket] = stack.enter_context(contextlib.ExitStack())
        holds[ticket].enter_context(gate.held(ticket))
        return ticket

    with contextlib.ExitStack() as stack:
        holds, waiting = {}, gate.ticket()
        running = hold(gate.ticket())
        calls = [wire.begin(rollout(running, *busy))]
        gate.wait_for(running)
        patient = enqueue(server, wire, rollout(waiting, *other))
        # Each of the busy model's rollouts is held in its first step until the next has arrived.
        while waiting not in gate.journal():
            assert len(calls) <= 1 + most_passes, "the other model is still waiting"
            following = hold(gate.ticket())
            calls.append(enqueue(server, wire, rollout(following, *busy)))
            holds[running].close()
            running = following
            wait_until(lambda next=following: {next, waiting} & set(gate.journal()), "a rollout to begin")
    for call, (_, rows, _) in [(patient, other), *((call, busy) for call in calls)]:
        assert_same(Answer(call.result())["level"], f32([[1, 2]] * rows))
