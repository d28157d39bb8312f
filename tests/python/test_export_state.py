"""Modules that keep their state in attributes."""

import copy
import logging
import re
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Server
from torch import nn

import stepserve
from stepserve import ExportError, Input, Output

X = torch.ones(1, 3)


def refused(message):
    return pytest.raises(ExportError, match=re.escape(message))


class Rebinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = torch.full((3,), 0.5)

    def forward(self, x):
        self.h = 0.5 * self.h + x
        return self.h.sin()


class WritesInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("h", torch.tensor([[1.0, 2.0, 3.0]]))

    def forward(self, x):
        self.h += x
        return self.h


class RemembersInput(nn.Module):
    """Equal calls give equal results from the second on."""

    def __init__(self):
        super().__init__()
        self.h = torch.zeros(1, 3)

    def forward(self, x):
        change, self.h = x - self.h, x
        return change


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.h = nn.LSTM(3, 2), None

    def forward(self, x):
        y, self.h = self.lstm(x[None], self.h)
        return y[0]


class Streaming(nn.Module):
    """Starts afresh whenever the batch size changes."""

    def __init__(self):
        super().__init__()
        self.h, self.rows = torch.zeros(0), 0

    def forward(self, x):
        if self.rows != x.shape[0]:
            self.h = torch.zeros(2, x.shape[0], 3)
        self.rows = x.shape[0]
        self.h = torch.stack([self.h[1], x])
        return self.h.sum(0)


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = 0

    def forward(self, x):
        self.h += 1
        return x * self.h


class CountsFromNone(nn.Module):
    h = None

    def forward(self, x):
        if self.h is None:
            self.h = 0
        self.h += 1
        return x * self.h


class Outer(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return 2 * self.cell(x)


KINDS = {
    "rebinds": Rebinds,
    "in place": WritesInPlace,
    "last input": RemembersInput,
    "none, then a tuple": Recurrent,
    "resets": Streaming,
    "scripted": lambda: torch.jit.script(Streaming()),
    "scripted in place": lambda: torch.jit.script(WritesInPlace()),
    "a number": Counts,
    "none, then a number": CountsFromNone,
}


def test_each_sequence_has_its_own_state(tmp_path):

    modules = {f"m{index}": Outer(make()) for index, make in enumerate(KINDS.values())}
    for name, module in modules.items():
        stepserve.export(module, X, tmp_path / name, state=["cell.h"], format="torchscript")
    x = torch.randn(4, 2, 3)
    with Server(*(tmp_path / name for name in modules)) as server, stepserve.Client(server.target) as client:
        for name, module in modules.items():
            # The module is as it was, so its copies start where a sequence does.
            rows = [copy.deepcopy(module) for _ in range(2)]
            with client.sequence(name) as both, client.sequence(name) as second, torch.no_grad():
                for given in x:
                    expected = torch.cat([row(value[None]) for row, value in zip(rows, given, strict=True)])
                    result = both.step({"x": given.numpy()})
                    assert list(result) == ["output"]
                    np.testing.assert_allclose(result["output"], expected, atol=1e-5, err_msg=name)
                    alone = second.step({"x": given[1:].numpy()})["output"]
                    np.testing.assert_allclose(alone, expected[1:], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_state_that_is_not_declared_is_named(export, folder, kind):
    with refused('Pass state=["cell.h"]'):
        export(Outer(KINDS[kind]()), torch.zeros(1, 3))
    assert not folder.exists()


@pytest.mark.parametrize("kind", ["rebinds", "in place", "scripted"])
def test_state_that_is_not_declared_draws_a_warning_with_no_check(export, kind):
    with pytest.warns(UserWarning, match=re.escape('Pass state=["h"]')) as caught:
        export(KINDS[kind](), X, check=False, max_batch=1)
    assert caught[-1].filename.endswith("conftest.py")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_cache_or_a_log_is_not_state(export):
    class Keeps(nn.Module):
        table, calls = None, 0

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            self.calls, self.last = self.calls + 1, x
            return x + self.table

    assert list(export(Keeps(), X)["input"]) == ["x"]


def test_state_starts_from_its_first_row_and_takes_options(export, folder):
    module = Recurrent()
    with torch.no_grad():
        module(torch.randn(2, 3))
    before = module.h

    manifest = export(
        module,
        torch.ones(2, 3),
        state=["h"],
        inputs={"h.1": Input(init="zeros")},
        outputs={"h.0_next": Output()},
    )

    assert module.h is before
    hidden, cell = manifest["input"]["h.0"], manifest["input"]["h.1"]
    assert (hidden["batch_axis"], hidden["shape"], hidden["feed"]) == (1, [1, 2], "h.0_next")
    assert np.array_equal(np.load(folder / hidden["init"]), before[0][:, 0])
    assert cell["init"] == "zeros"
    assert [x.get("send", True) for x in manifest["output"].values()] == [True, True, False]


def test_a_scripted_module_may_have_several_states(export, folder):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.last = torch.zeros(1), torch.zeros(1, 3)
            self.head = nn.Conv1d(3, 1, 1)

        def forward(self, x):
            self.total, self.last = self.total + self.last.sum(1), x
            return self.head(x[..., None])

    export(nn.Sequential(torch.jit.script(nn.Sequential(Two()))), X, state=["0.0.total", "0.0.last"])

    _, total, last = torch.jit.load(folder / "model.pt")(X, torch.ones(1), 2 * X)
    assert (total.tolist(), last.tolist()) == ([7], X.tolist())


def test_state_may_be_in_an_object_that_a_function_uses(export):
    memory = SimpleNamespace(last=X)

    def step(x):
        memory.last = 0.5 * memory.last + x
        return memory.last

    with refused('Pass state=["memory.last"]'):
        export(step, X)
    assert export(step, X, state=["memory.last"])["input"]["memory.last"]["shape"] == [3]
    assert memory.last is X


def module_of(forward, **attributes):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def delays(self, x):
    self.h.append(x)
    return self.h[0]


def spikes(self, x):
    self.h = self.h + 0.01 * x
    return (self.h > 5).float()


def warms_up(self, x):
    self.h += 1
    return x * (self.h > 50)


def writes_data(self, x):
    self.h.data.add_(x)
    return x + self.h


def goes_deep(self, x):
    self.h["layers"][0].total += x
    return x + self.h["layers"][0].total


@pytest.mark.parametrize(
    ("forward", "value", "path"),
    [
        (delays, deque([X] * 16, maxlen=16), "h"),
        (spikes, torch.zeros(1, 3), "h"),
        (warms_up, 0, "h"),
        (writes_data, nn.Parameter(torch.zeros(1, 3)), "h"),
        (goes_deep, OrderedDict(layers=[SimpleNamespace(total=torch.zeros(1, 3))]), "h.layers.0.total"),
    ],
)
def test_state_is_found_wherever_it_is_and_however_late_it_shows(export, forward, value, path):
    module = module_of(forward, h=value)
    before = repr(module.h)
    with refused(f'Pass state=["{path}"]'):
        export(module, X)
    assert repr(module.h) == before
    if forward is writes_data:
        with refused("written through `.data`"):
            export(module, X, state=[path])
    else:
        assert export(module, X, state=[path])["max_batch"] == 32


def test_state_that_is_written_now_and_then_is_named(export):
    def holds(self, x):
        self.count += 1
        if self.count % 10 == 0:
            self.held = x
        return self.held + x

    module = module_of(holds, count=0, held=torch.zeros(1, 3))
    with refused('Pass state=["count", "held"]'):
        export(module, X)
    with refused("sets `held` on one side of an `if`"):
        export(module, X, state=["count"])


def test_a_python_float_keeps_its_precision(export, folder):
    def ticks(self, x):
        self.time += 0.001
        return x

    export(module_of(ticks, time=40000.0), X, state=["time"])
    time = torch.tensor([40000.0], dtype=torch.float64)
    assert torch.jit.load(folder / "model.pt")(X, time)[1].item() == 40000.001


def test_none_is_not_taken_for_zeros_on_the_word_of_the_example(export):
    def highest(self, x):
        self.h = x if self.h is None else torch.maximum(self.h, x)
        return self.h

    with refused("set it before the export"):
        export(module_of(highest, h=None), X, state=["h"])


def test_odd_attributes_do_no_harm(export):
    cycle = {}
    cycle["self"] = cycle
    odd = {"cycle": cycle, "missing": torch.tensor(float("nan")).expand(3), "log": logging.getLogger("model")}
    assert export(module_of(lambda self, x: x + 1, **odd), X)


class StartsAtOne(Rebinds):
    def __init__(self):
        super().__init__()
        self.h = None

    def forward(self, x):
        self.h = torch.ones_like(x) if self.h is None else self.h + x
        return self.h


class Grows(RemembersInput):
    def forward(self, x):
        self.h = torch.cat([self.h, x], 1)
        return x


@pytest.mark.parametrize(
    ("module", "state", "message"),
    [
        (StartsAtOne, "h", "set it before the export"),
        (Grows, "h", "must keep its shape, but went from [1, 3] to [1, 12]"),
        (Rebinds, "g", "its attributes with tensors are `h`"),
        (Rebinds, "cell.h", "the module has no `cell.h`; its attributes with tensors are `h`"),
        (Rebinds, "x", "forward has an argument of that name"),
    ],
)
def test_unfit_state_is_refused(export, module, state, message):
    with refused(message):
        export(module(), X, state=[state])


def test_a_failed_export_restores_what_was_written_in_place(export):
    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.recent = torch.zeros(1, 3), deque([X], maxlen=2)
            self.cell = torch.jit.script(Streaming())

        def forward(self, x):
            self.total += x
            self.recent.append(x)
            return self.total + self.cell(x)

    module = Writes()
    with refused('state=["total", "cell.h"]'):
        export(module, X)
    assert not module.total.any() and len(module.recent) == 1
    assert (module.cell.rows, module.cell.h.numel()) == (0, 0)
