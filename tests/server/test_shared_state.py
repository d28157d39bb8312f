"""State goes from step to step uncopied, and a step is a transaction all the same."""

import numpy as np
import pytest
import torch
from harness import Server
from torch import nn

from server.artifacts import package
from server.calls import Answer, Sequence, assert_close, assert_same, f32, fails, i64, infer, normal
from server.compilable import Gru
from server.folders import write_manifest, write_model
from server.gauges import MIB, steady, wait_for_baseline
from server.oracle import eager
from server.wire import request

QUIET, WRITE, RAISE = range(3)


class Adder(nn.Module):
    """Adds `pace` to `total`. Subclasses also spoil memory, but only when told to, so no warm-up sees it."""

    tensors = """
        input = [
            { name = "order", dtype = "int64", shape = [], range = [0, 2], per_step = true },
            { name = "pace", dtype = "float32", shape = [3] },
            { name = "total", dtype = "float32", shape = [3], feed = "next", init = "zeros" },
        ]
        output = [{ name = "next", dtype = "float32", shape = [3] }]
    """

    def __init__(self):
        super().__init__()
        self.kept = torch.zeros(1, 3)

    def forward(self, order, pace, total):
        result = total + pace
        if bool(order.max() > 0):
            self.spoil(pace, total)
        if bool(order.max() > 1):
            raise ValueError("as ordered")
        return self.keep(result, total)

    def spoil(self, pace, total):
        pass

    def keep(self, result, total):
        return result


class Direct(Adder):
    def spoil(self, pace, total):
        pace.fill_(-1000)
        total.fill_(-1000)


class ThroughView(Adder):
    def spoil(self, pace, total):
        for view in [pace.t(), total[:, 1:]]:
            view.sub_(1000)


class ThroughDropout(Adder):
    """In evaluation `dropout` returns its argument, and its schema does not say so."""

    def spoil(self, pace, total):
        # The result is used, or TorchScript would drop the writes as dead code.
        spoilt = torch.dropout(pace, 0.5, False).sub_(1000) + torch.dropout(total, 0.5, False).sub_(1000)
        assert not bool(spoilt.isnan().any())


class EarlierInput(Adder):
    def spoil(self, pace, total):
        self.kept.fill_(-1000)

    def keep(self, result, total):
        self.kept = total
        return result


class EarlierOutput(EarlierInput):
    def keep(self, result, total):
        self.kept = result
        return result


PROGRAMS = [Adder, Direct, ThroughView, ThroughDropout, EarlierInput, EarlierOutput]


class Total(nn.Module):
    tensors = """
        input = [
            { name = "x", dtype = "float32", shape = [262144] },
            { name = "total", dtype = "float32", shape = [262144], feed = "next", init = "zeros" },
        ]
        output = [
            { name = "next", dtype = "float32", shape = [262144], send = false },
            { name = "last", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, x, total):
        total = total + x
        return total, total[:, -1]


class InPlace(Total):
    """Writes into a tensor of its own, which passes through a tuple."""

    def forward(self, x, total):
        total, last = self.both(x, total)
        return total, last

    def both(self, x, total):
        total = (total + x).mul_(1)
        return total, total[:, -1]


class Slice(Total):
    """Its state is a view of something eight times as large."""

    def forward(self, x, total):
        total = (total + x).repeat(8, 1)[: x.size(0)]
        return total, total[:, -1]


@pytest.fixture(scope="module")
def models(folder, gate):
    for program in PROGRAMS:
        write_model(folder / program.__name__, program(), max_batch=4)
        write_model(folder / f"padded-{program.__name__}", program(), batch_sizes=[3, 6])
    write_model(folder / "total", Total(), max_batch=8)
    write_model(folder / "padded-total", Total(), batch_sizes=[8])
    write_model(folder / "slice", Slice())
    compiled = write_model(folder / "compiled", Gru(), package=package(Gru()))
    tensors = Gru.tensors.replace(", feed =", ", read_only = true, feed =")
    write_manifest(compiled, tensors, program="model.pt2", max_batch=4)
    gate.write_model(folder / "gate")


@pytest.mark.parametrize("padding", ["", "padded-"])
@pytest.mark.parametrize("program", [program.__name__ for program in PROGRAMS])
def test_rows_that_join_leave_fail_and_are_read_keep_their_own_state(server, wire, gate, program, padding):
    model, random = padding + program, np.random.default_rng(1)
    parked = Sequence(server.client(), model, 1)
    parked({"order": i64([QUIET]), "pace": f32([[1, 2, 3]])})
    for round in range(1, 4):
        messages, paces = [], []
        for steps in random.integers(2, 12, 5):
            rows = random.integers(1, 4)
            paces.append(f32(random.integers(1, 9, (rows, 3))))
            orders = random.choice([QUIET, QUIET, WRITE], (rows, steps))
            messages.append(request(model, {"order": orders, "pace": paces[-1]}, steps=int(steps)))
        # The sequence steps twice among them and fails at its third, when it shares its buffers with theirs.
        orders = i64([[QUIET, WRITE, RAISE]])
        messages.insert(1, request(model, {"order": orders}, steps=3, sequence_id=1))
        calls = gate.together(server, wire, messages)

        with fails("INTERNAL", "as ordered"):
            calls.pop(1).result()
        state = parked.state()
        assert_same(state["pace"], f32([[1, 2, 3]]))
        assert_same(state["total"], f32([[1, 2, 3]]) * (1 + 2 * round))
        for call, pace in zip(calls, paces, strict=True):
            totals = Answer(call.result())["next"]
            assert_same(totals, pace[:, None] * f32(range(1, totals.shape[1] + 1))[:, None])
    parked.end()


def test_package_that_is_declared_read_only_gives_the_same_rollout(client):
    x, hidden = normal(1, 6, 8), np.zeros((6, 16), np.float32)
    answer = infer(client, "compiled", {"x": x}, steps=5)
    for step in range(5):
        x, hidden = eager(Gru(), x, hidden)
        assert_close(answer["y"][:, step], x)


@pytest.mark.parametrize("program", [Total, InPlace])
def test_steady_rollout_holds_only_its_inputs_and_its_output(tmp_path, program):
    # Its own server, since the peak is never reset. The warm-up's is no higher.
    with Server(write_model(tmp_path / "total", program(), max_batch=8), args=["--device", "cpu"]) as server:
        baseline, x = steady(server.active_bytes), normal(1, 8, 262144)
        assert_same(infer(server.client(), "total", {"x": x}, steps=4, every=4)["last"][:, 0], 4 * x[:, -1])
        assert server.metric("stepserve_memory_peak_bytes") - baseline < (3 * 8 + 1) * MIB


@pytest.mark.parametrize("model", ["total", "padded-total", "slice"])
def test_idle_sequence_pins_no_memory_but_its_own(server, client, wire, gate, model):
    baseline, x = steady(server.active_bytes), normal(1, 1, 262144)
    start = request(model, {"x": x}, sequence_id=1, sequence_start=True)
    others = [request(model, {"x": 0 * x}, steps=3) for _ in range(3)]
    for call in gate.together(server, wire, [start, *others]):
        call.result()
    assert steady(server.active_bytes) - baseline == 2 * MIB
    assert_same(infer(client, model, sequence_id=1, sequence_end=True)["last"], 2 * x[:, -1])
    wait_for_baseline(server, baseline)
