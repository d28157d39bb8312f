"""`mode`: what each one switches on, what `auto` picks, and that no graph outlives its step."""

import numpy as np
import pytest
import torch
from torch import nn

from server.calls import Sequence, assert_close, assert_names, f32, infer, normal
from server.folders import write_model
from server.gauges import MIB, steady, wait_for_value
from server.memory_limit import grows_less_than
from server.oracle import eager
from server.refusals import refusal


class Reporter(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [], feed = "y", init = "zeros" }]
        output = [
            { name = "y", dtype = "float32", shape = [], send = false },
            { name = "flags", dtype = "bool", shape = [3] },
        ]
    """

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        y = x * self.weight
        flags = [torch.ops.aten.is_inference(y), torch.is_grad_enabled(), x.requires_grad]
        return y, torch.tensor([flags]).expand(x.size(0), 3)


class ForceField(nn.Module):
    """Moves particles down the gradient of an energy."""

    tensors = """
        input = [{ name = "place", dtype = "float32", shape = [64, 64], feed = "moved" }]
        output = [{ name = "moved", dtype = "float32", shape = [64, 64] }]
    """

    def __init__(self, enables_grad):
        super().__init__()
        torch.manual_seed(4)
        self.enables_grad = enables_grad
        self.mix = nn.Linear(64, 64)

    def forward(self, place):
        if self.enables_grad:
            torch.set_grad_enabled(True)
        place.requires_grad_(True)
        energy = self.mix(place).square().sum() + place.square().sum()
        (slope,) = torch.autograd.grad([energy], [place], create_graph=True)
        assert slope is not None
        return place - 0.0005 * slope


@pytest.fixture(scope="module")
def models(folder):
    for mode in ("inference", "no_grad", "grad", "auto"):
        write_model(folder / mode, Reporter(), mode=mode)
    write_model(folder / "default", Reporter())
    write_model(folder / "needs-grad", ForceField(enables_grad=False), max_batch=2)
    write_model(folder / "enables-grad", ForceField(enables_grad=True), max_batch=2)


def flags(client, model):
    """Inference mode, grad mode, and whether the fed-back input came with a graph, at each of two steps."""
    return infer(client, model, steps=2)["flags"][0].tolist()


@pytest.mark.parametrize(
    ("mode", "inference", "grad"),
    [("inference", True, False), ("no_grad", False, False), ("grad", False, True), ("auto", True, False)],
)
def test_step_runs_in_its_models_mode_with_detached_inputs(client, mode, inference, grad):
    assert flags(client, mode) == [[inference, grad, False]] * 2


@pytest.mark.parametrize(
    ("model", "mode"),
    [("default", "inference"), ("enables-grad", "no_grad"), ("needs-grad", "grad"), ("no_grad", "no_grad")],
)
def test_auto_takes_the_first_mode_that_works_and_logs_it(server, model, mode):
    assert server.wait_for_log("loaded", lambda record: record["model"] == model)["mode"] == mode


def test_program_that_switches_grad_on_does_not_switch_it_on_for_the_next(client):
    infer(client, "enables-grad", {"place": normal(1, 1, 64, 64)})
    assert flags(client, "no_grad") == [[False, False, False]] * 2


@pytest.mark.parametrize("model", ["needs-grad", "enables-grad"])
def test_thousand_steps_that_call_autograd_equal_pytorch_in_flat_memory(server, client, model):
    place = normal(2, 1, 64, 64)
    sequence = Sequence(client, model, 1)
    sequence({"place": place}, steps=100, every=100)
    active = steady(server.active_bytes)
    with grows_less_than(server, 8 * MIB):  # The graphs would be over 50 MiB.
        answer = sequence(steps=900, every=900)
    wait_for_value(server.active_bytes, active, "active bytes")
    sequence.end()

    module = ForceField(enables_grad=False)
    for _ in range(1000):
        (place,) = eager(module, place)
    assert np.abs(place).max() > f32(0.1)
    assert_close(answer["moved"][:, 0], place)


def test_mode_that_cannot_run_the_program_is_refused_at_load(tmp_path):
    model = write_model(tmp_path / "wrong", ForceField(enables_grad=False), mode="inference")
    assert_names(refusal(model), "model.toml:2", "inference", "grad")
