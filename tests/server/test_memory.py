"""Memory stays flat however long a sequence runs, and within `--memory` however much is asked."""

import ctypes
import gc
import weakref

import numpy as np
import psutil
import pytest
import torch
from harness import Server, wait_until
from torch import nn

from server.artifacts import package
from server.calls import Answer, Sequence, assert_close, assert_same, f32, fails, i64, infer, normal
from server.compilable import Gru
from server.folders import write_model
from server.gauges import MIB, steady, wait_for_baseline
from server.oracle import eager
from server.wire import request

BUDGET = 48 * MIB


class Hoarder(Gru):
    """Really leaks, to show that the server's gauge would tell."""

    kept: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.kept = []

    def forward(self, x, hidden):
        self.kept.append(torch.ones(2048))
        return x, hidden


class Convolution(nn.Module):
    """oneDNN builds and caches a primitive for each width."""

    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [16, -1], max_shape = [16, 4096] }]
        output = [{ name = "y", dtype = "float32", shape = [16] }]
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(5)
        self.layer = nn.Conv1d(16, 16, 5, padding=2)

    def forward(self, x):
        return self.layer(x).mean(2)


class Hungry(nn.Module):
    """Needs as many MiB of scratch as its rows ask for in all, and at least `floor` a row."""

    tensors = """
        input = [
            { name = "mebibytes", dtype = "int64", shape = [], range = [0, 1000] },
            { name = "count", dtype = "float32", shape = [], feed = "counted", init = "zeros" },
        ]
        output = [
            { name = "counted", dtype = "float32", shape = [] },
            { name = "batch", dtype = "int64", shape = [] },
        ]
    """

    def __init__(self, floor=0):
        super().__init__()
        self.floor = floor

    def forward(self, mebibytes, count):
        count.add_(1)  # Before the allocation, so that a retry from a used copy would count twice.
        scratch = torch.zeros(int(mebibytes.clamp(min=self.floor).sum()) * 262144 + 1)
        return count + scratch[-1], torch.full_like(mebibytes, mebibytes.size(0))


class Heavy(nn.Module):
    """A MiB of state."""

    tensors = """
        input = [
            { name = "add", dtype = "float32", shape = [1] },
            { name = "state", dtype = "float32", shape = [262144], feed = "next", init = "zeros" },
        ]
        output = [
            { name = "next", dtype = "float32", shape = [262144], send = false },
            { name = "level", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, add, state):
        state = state + add
        return state, state[:, -1]


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "gru-script", Gru(), max_batch=8)
    write_model(folder / "gru-compiled", Gru(), package=package(Gru()), max_batch=8)
    write_model(folder / "gru-grad", Gru(), max_batch=8, mode="grad")
    write_model(folder / "convolution", Convolution())
    write_model(folder / "hungry", Hungry(), max_batch=16)
    write_model(folder / "always-hungry", Hungry(floor=8), max_batch=16)
    write_model(folder / "heavy", Heavy(), max_batch=2)
    gate.write_model(folder / "gate")


@pytest.fixture(scope="module")
def server_args():
    return ["--memory", "48MiB", "--threads", "1"]


def grows(advance, tensor_bytes, resident_bytes, last_step):
    """Whether tensor memory, and whether resident memory, rises from step 10 to `last_step`."""
    advance(10)
    tensors, resident = steady(tensor_bytes), resident_bytes()
    advance(last_step - 10)
    return steady(tensor_bytes) != tensors, resident_bytes() - resident > 4 * MIB


def served_gru_grows(server, model, last_step):
    sequence = Sequence(server.client(), model, 1)
    sequence({"x": normal(1, 1, 8)}, steps=0)

    def advance(steps):
        sequence(steps=steps, every=steps, deadline=600)

    verdict = grows(advance, server.active_bytes, server.resident_bytes, last_step)
    assert sequence.end().parameters["position"] == last_step
    return verdict


@pytest.mark.parametrize(
    ("model", "last_step"), [("gru-script", 100_000), ("gru-compiled", 100_000), ("gru-grad", 10_000)]
)
def test_memory_is_the_same_at_step_ten_and_at_the_last_step(server, model, last_step):
    baseline = steady(server.active_bytes)
    assert served_gru_grows(server, model, last_step) == (False, False)
    wait_for_baseline(server, baseline)


def test_same_check_sees_a_served_program_that_leaks(tmp_path):
    with Server(write_model(tmp_path / "hoarder", Hoarder()), args=["--device", "cpu"]) as server:
        assert served_gru_grows(server, "hoarder", 5000) == (True, True)


@pytest.mark.parametrize("detach", [True, False], ids=["detached", "undetached"])
def test_same_check_sees_the_eager_loop_grow_unless_it_detaches(detach):
    gru, state = Gru(), [torch.tensor(normal(1, 1, 8)), torch.zeros(1, 16)]
    saved = weakref.WeakValueDictionary()  # The tensors that some live graph holds.

    def save(tensor):
        alias = tensor.detach()
        saved[id(alias)] = alias
        return alias

    def advance(steps):
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            for _ in range(steps):
                state[:] = [tensor.detach() if detach else tensor for tensor in gru(*state)]

    def saved_bytes():
        return sum(tensor.nbytes for tensor in saved.values())

    def resident_bytes():
        # Or the graph would fit in what earlier tests have freed.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss

    verdict = grows(advance, saved_bytes, resident_bytes, 2000 if detach else 8000)
    assert verdict == (not detach, not detach)


def test_resident_memory_levels_off_when_every_request_has_another_width(server, client):
    baseline = steady(server.active_bytes)
    x = normal(2, 1, 16, 4096)
    widths = np.random.default_rng(3).permutation(np.arange(2000, 4000))

    def send(widths):
        for width in widths:
            answer = infer(client, "convolution", {"x": x[..., :width]})
        assert_close(answer["y"], eager(Convolution(), x[..., :width])[0])

    send(widths[:1200])
    resident = server.resident_bytes()
    send(widths[1200:])
    assert server.resident_bytes() - resident < 16 * MIB
    wait_for_baseline(server, baseline)


def assert_within_budget(server):
    assert server.metric("stepserve_memory_peak_bytes") <= BUDGET
    assert server.metric("stepserve_memory_reserved_bytes") <= BUDGET


def test_batch_that_runs_out_of_memory_is_split_and_retried_and_the_limit_creeps_back(server, client):
    start = np.arange(16, dtype=np.float32) * 100
    answer = infer(client, "hungry", {"mebibytes": i64([8] * 16), "count": start}, steps=3)
    assert_same(answer["counted"], start[:, None] + f32([1, 2, 3]))
    assert 2 <= answer["batch"].max() <= 5
    assert server.metric("stepserve_memory_peak_bytes") >= 16 * MIB
    assert_within_budget(server)

    def largest_batch():
        return infer(client, "hungry", {"mebibytes": i64([0] * 16)}, steps=200)["batch"].max()

    wait_until(lambda: largest_batch() == 16, "full batches to return")


def test_model_whose_full_batch_never_fits_is_served_in_smaller_ones(server, client):
    answer = infer(client, "always-hungry", {"mebibytes": i64([0] * 16)}, steps=2)
    assert_same(answer["counted"], f32([[1, 2]] * 16))
    assert_within_budget(server)


def test_row_that_can_never_fit_fails_alone(server, wire, gate):
    baseline = steady(server.active_bytes)
    messages = [request("hungry", {"mebibytes": i64([size])}, steps=2) for size in (1, 64, 1, 1)]
    calls = gate.together(server, wire, messages)
    with fails("RESOURCE_EXHAUSTED", "--memory"):
        calls.pop(1).result()
    assert [Answer(call.result())["counted"].tolist() for call in calls] == [[[1, 2]]] * 3
    assert_within_budget(server)
    wait_for_baseline(server, baseline)


def test_rollout_whose_state_can_never_fit_is_refused(client):
    with fails("RESOURCE_EXHAUSTED"):
        infer(client, "heavy", {"add": np.ones((100, 1), np.float32)}, steps=2)


def test_state_is_counted_and_admitted_only_while_the_live_sequences_can_still_step(server, client):
    baseline = steady(server.active_bytes)
    sequences = []
    with fails("UNAVAILABLE"):
        for id in range(1, 60):
            sequence = Sequence(client, "heavy", id)
            sequence({"add": f32([[id]])})
            sequences.append(sequence)
    assert len(sequences) >= 16
    assert server.active_bytes() - baseline >= len(sequences) * MIB
    for sequence in sequences:
        assert sequence()["level"][0] == 2 * sequence.id
    assert_within_budget(server)

    for sequence in sequences:
        sequence.end()
    wait_for_baseline(server, baseline)
    # What the state took is free again for another model's scratch.
    assert infer(client, "hungry", {"mebibytes": i64([36])})["counted"][0] == 1


def cached_bytes(server):
    return server.metric("stepserve_memory_reserved_bytes") - server.active_bytes()


def test_freed_blocks_are_kept_for_reuse(server, client):
    infer(client, "hungry", {"mebibytes": i64([32])})
    assert steady(lambda: cached_bytes(server)) >= 32 * MIB


def test_low_memory_gives_freed_blocks_back_when_idle(models, folder):
    with Server(folder / "hungry", args=["--device", "cpu", "--low-memory"]) as server:
        resident = server.resident_bytes()
        infer(server.client(), "hungry", {"mebibytes": i64([32])})
        assert server.metric("stepserve_memory_peak_bytes") >= 32 * MIB
        wait_until(lambda: cached_bytes(server) < MIB, "the cache to empty")
        wait_until(lambda: server.resident_bytes() - resident < 16 * MIB, "the pages to go back")
