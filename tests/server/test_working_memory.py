"""What a step needs while it runs is measured and kept free, and all that a model holds is counted."""

import pytest
import torch
from harness import Server
from torch import nn

from server.artifacts import package
from server.calls import Answer, assert_same, f32, fails, i64, infer
from server.compilable import Lookup
from server.folders import write_model
from server.gauges import MIB, steady
from server.memory_limit import grows_less_than
from server.wire import Wire, request


def limited(memory):
    return ["--device", "cpu", "--memory", memory, "--threads", "1"]


class Wide(nn.Module):
    """Its activations are several times its 4 MB of state."""

    tensors = """
        input = [
            { name = "add", dtype = "float32", shape = [1] },
            { name = "state", dtype = "float32", shape = [1000000], feed = "next", init = "zeros" },
        ]
        output = [
            { name = "next", dtype = "float32", shape = [1000000], send = false },
            { name = "level", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, add, state):
        state = state.unsqueeze(0).repeat(5, 1, 1).amax(0) + add
        return state, state[:, -1]


def test_rollouts_that_each_fit_alone_all_finish(tmp_path, gate):
    write_model(tmp_path / "wide", Wide(), max_batch=8)
    gate.write_model(tmp_path / "gate")
    with Server(tmp_path, args=limited("77MiB")) as server, Wire(server) as wire:
        messages = [request("wide", {"add": f32([[add]])}, steps=3) for add in range(24)]
        for add, call in enumerate(gate.together(server, wire, messages)):
            assert_same(Answer(call.result())["level"], f32([[add, 2 * add, 3 * add]]))
        assert server.metric("stepserve_memory_peak_bytes") <= 77 * MIB


class Ragged(nn.Module):
    tensors = """
        input = [{ name = "state", dtype = "float32", shape = [-1], max_shape = [300000], feed = "next" }]
        output = [
            { name = "next", dtype = "float32", shape = [-1], send = false },
            { name = "level", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, state):
        state = state + 1
        return state, state[:, -1]


def test_padding_of_batches_does_not_crowd_out_the_rollouts_that_were_admitted(tmp_path, gate):
    write_model(tmp_path / "ragged", Ragged(), batch_sizes=[8])
    gate.write_model(tmp_path / "gate")
    with Server(tmp_path, args=limited("48MiB")) as server, Wire(server) as wire:
        # No two share a batch, so each MB of state is padded to eight.
        messages = [request("ragged", {"state": f32([[0] * (250_000 + n)])}, steps=3) for n in range(12)]
        for call in gate.together(server, wire, messages):
            assert_same(Answer(call.result())["level"], f32([[1, 2, 3]]))


class Noisy(nn.Module):
    tensors = """
        input = [
            { name = "scale", dtype = "float32", shape = [] },
            { name = "noise", dtype = "float32", shape = [1048576], fill = "normal" },
        ]
        output = [{ name = "first", dtype = "float32", shape = [] }]
    """

    def forward(self, scale, noise):
        return scale * noise[:, 0]


def test_noise_for_many_rows_stays_within_the_budget(tmp_path):
    with Server(write_model(tmp_path / "noisy", Noisy(), max_batch=64), args=limited("24MiB")) as server:
        with grows_less_than(server, 48 * MIB):
            answer = infer(server.client(), "noisy", {"scale": f32([1] * 64)})
        assert len(set(answer["first"])) == 64


class Leaky(nn.Module):
    """Keeps as many MiB as it is asked to, and needs `scratch` more for a moment."""

    tensors = """
        input = [
            { name = "keep", dtype = "int64", shape = [], range = [0, 100] },
            { name = "scratch", dtype = "int64", shape = [], range = [0, 100] },
        ]
        output = [{ name = "y", dtype = "float32", shape = [] }]
    """
    kept: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.kept = []

    def forward(self, keep, scratch):
        self.kept.append(torch.ones(int(keep.sum()) * 262144))
        return keep + torch.ones(int(scratch.sum()) * 262144 + 1)[-1]


@pytest.fixture
def pair(tmp_path):
    write_model(tmp_path / "leaky", Leaky())
    write_model(tmp_path / "sound", Leaky())
    with Server(tmp_path, args=limited("32MiB")) as server:
        yield server


def step(server, model, keep=0, scratch=0):
    return infer(server.client(), model, {"keep": i64([keep]), "scratch": i64([scratch])})


def test_program_that_leaks_is_named_in_the_log_and_in_the_errors_of_others(pair):
    step(pair, "sound", scratch=16)
    for _ in range(6):
        step(pair, "leaky", keep=3)
    with fails("RESOURCE_EXHAUSTED", "18.0 MiB", "`leaky`"):
        step(pair, "sound", scratch=16)
    assert {record["model"] for record in pair.log if "leaking" in record["message"]} == {"leaky"}


def test_row_that_can_never_fit_is_told_what_it_needs_and_what_there_is(pair):
    # The allocator rounds 40 MiB and its header up to 44.
    with fails("RESOURCE_EXHAUSTED", "at least 44.0 MiB", "32.0 MiB", "--memory"):
        step(pair, "sound", scratch=40)
    assert_same(step(pair, "sound", scratch=20)["y"], f32([1]))


@pytest.mark.parametrize("flags", [[], ["--memory", "1GiB"]], ids=["default", "explicit"])
def test_package_weights_are_counted(tmp_path, flags):
    module = Lookup()
    write_model(tmp_path / "lookup", module, package=package(module))
    with Server(tmp_path, args=["--device", "cpu", *flags]) as server:
        first_grid = 64 * 64 * 4
        weights = sum(parameter.nbytes for parameter in module.parameters())
        assert steady(server.active_bytes) == weights + first_grid
        assert server.metric("stepserve_model_memory_bytes", purpose="package_weights") == weights
