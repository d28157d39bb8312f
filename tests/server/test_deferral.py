"""A request that was admitted finishes, even when a step or a load needs more memory than was foreseen."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import Server, wait_until
from torch import nn

from server.calls import Answer, assert_same, f32, fails, i64
from server.folders import write_heavy, write_model
from server.programs import Echo
from server.wire import request

ENDLESS = 10_000_000


class Surge(nn.Module):
    """Has 2 MB of state. A step passes the gate, and then needs `scratch` MiB for a moment."""

    tensors = """
        input = [
            { name = "ticket", dtype = "int64", shape = [], range = [0, 1000000], per_step = true },
            { name = "scratch", dtype = "int64", shape = [], range = [0, 100], per_step = true },
            { name = "field", dtype = "float32", shape = [500000], feed = "next", init = "zeros" },
        ]
        output = [
            { name = "next", dtype = "float32", shape = [500000], send = false },
            { name = "level", dtype = "float32", shape = [] },
        ]
    """

    def __init__(self, folder):
        super().__init__()
        self.folder = str(folder)

    def forward(self, ticket, scratch, field):
        if int(ticket[0]) > 0:
            torch.ops.testing.pass_gate(self.folder, int(ticket[0]))
        field = field + torch.ones(int(scratch[0]) * 262144 + 1)[-1]
        return field, field[:, -1].clone()


@pytest.fixture
def server(tmp_path, gate):
    gate.write_model(tmp_path / "surge", Surge(gate.folder), max_batch=1)
    gate.write_model(tmp_path / "gate")
    write_model(tmp_path / "other", Echo())
    write_model(tmp_path / "growing", Growing(), max_batch=1)
    with Server(
        tmp_path, args=["--device", "cpu", "--memory", "32MiB", "--threads", "1", "--admin"]
    ) as server:
        yield server
        server.assert_sound()


def rollout(rows, scratch, tickets=None, **parameters):
    inputs = {"ticket": i64([tickets or [0] * len(scratch)] * rows), "scratch": i64([scratch] * rows)}
    return request("surge", inputs, steps=len(scratch), **parameters)


def hold_12_mib(server, wire):
    inputs = {"ticket": i64([0] * 6), "scratch": i64([0] * 6)}
    call = wire.begin(request("surge", inputs, steps=ENDLESS, every=ENDLESS))
    wait_until(lambda: server.active_bytes() > 14_000_000, "the rollout to hold its state")
    return call


def wait_for_deferral(server):
    """The first miss only makes the models release what they can."""
    wait_until(lambda: server.metric("stepserve_out_of_memory_total") >= 2, "a step to lack memory")


def test_step_that_needs_more_than_earlier_ones_waits_for_a_rollout_to_end(server, wire):
    holder = hold_12_mib(server, wire)
    call = wire.begin(rollout(2, [0, 17, 0]))
    wait_for_deferral(server)
    holder.cancel()
    assert_same(Answer(call.result())["level"], f32([[1, 2, 3]] * 2))


def test_timeout_applies_while_a_first_step_waits_for_memory(server, wire):
    holder = hold_12_mib(server, wire)
    with fails("UNAVAILABLE", "`timeout`"):
        wire.infer(rollout(1, [17, 0], timeout=300_000))
    assert not holder.done()


def test_step_that_can_never_fit_says_so_even_after_its_timeout(wire, gate):
    ticket = gate.ticket()
    with gate.held(ticket):
        call = wire.begin(rollout(1, [40], tickets=[ticket], timeout=2_000_000))
        gate.wait_for(ticket)
        time.sleep(2)
    with fails("RESOURCE_EXHAUSTED", "at least", "--memory"):
        call.result()


def test_one_gives_way_when_every_rollout_is_waiting_for_another(server, wire, gate):
    calls = gate.together(server, wire, [rollout(4, [0, 15, 0])] * 2)
    [failed], [finished] = (
        [call for call in calls if bool(call.exception()) == bad] for bad in (True, False)
    )
    with fails("ABORTED", "other sequences hold"):
        failed.result()
    assert_same(Answer(finished.result())["level"], f32([[1, 2, 3]] * 4))


def test_load_waits_for_the_rollout_whose_memory_it_would_take(server, wire, gate, tmp_path):
    ticket = gate.ticket()
    write_heavy(tmp_path / "other", 9)
    with ThreadPoolExecutor() as pool:
        with gate.held(ticket):
            call = wire.begin(rollout(9, [0, 0, 0], tickets=[0, ticket, 0]))
            gate.wait_for(ticket)
            load = pool.submit(server.client().load_model, "other")
            server.wait_for_log("waiting for rollouts to leave room for a load")
        assert_same(Answer(call.result())["level"], f32([[1, 2, 3]] * 9))
        load.result()
    assert server.metric("stepserve_model_memory_bytes", model="other", purpose="weights") > 8 << 20


def test_load_that_never_gets_its_room_is_refused_and_the_rollout_goes_on(server, wire, gate, tmp_path):
    ticket = gate.ticket()
    write_heavy(tmp_path / "other", 9)
    with gate.held(ticket):
        call = wire.begin(rollout(9, [0, 0, 0], tickets=[0, ticket, 0]))
        gate.wait_for(ticket)
        with fails("UNAVAILABLE", "`other`", "running rollouts"):
            server.client().load_model("other")
    assert_same(Answer(call.result())["level"], f32([[1, 2, 3]] * 9))
    assert server.client().is_model_ready("other")


def test_reload_is_credited_with_the_idle_version_that_it_replaces(server, wire, gate, tmp_path):
    ticket, client = gate.ticket(), server.client()
    write_heavy(tmp_path / "other", 8)
    client.load_model("other")
    with gate.held(ticket):
        call = wire.begin(rollout(5, [0, 0, 0], tickets=[0, ticket, 0]))
        gate.wait_for(ticket)
        client.load_model("other")
    assert_same(Answer(call.result())["level"], f32([[1, 2, 3]] * 5))


class Growing(nn.Module):
    """Its state is as many MiB as it is told."""

    tensors = """
        input = [
            { name = "size", dtype = "int64", shape = [], range = [0, 100] },
            { name = "past", dtype = "float32", shape = [-1], max_shape = [10000000], feed = "next" },
        ]
        output = [
            { name = "next", dtype = "float32", shape = [-1], send = false },
            { name = "level", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, size, past):
        return torch.ones(1, int(size[0]) * 262144 + 1), past[:, 0].clone()


def test_step_waits_for_a_rollout_whose_state_has_grown(server, wire):
    inputs = {"size": i64([12]), "past": f32([[0]])}
    holder = wire.begin(request("growing", inputs, steps=ENDLESS, every=ENDLESS))
    wait_until(lambda: server.metric("stepserve_memory_peak_bytes") > 24 << 20, "the state to grow")
    call = wire.begin(rollout(1, [18]))
    wait_for_deferral(server)
    holder.cancel()
    assert_same(Answer(call.result())["level"], f32([[1]]))
