"""How modules, examples and options become a manifest."""

import contextlib
import math
import os
import subprocess
import sys
from collections import deque, namedtuple
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pytest
import torch
from harness import ROOT
from torch import nn

import stepserve
from stepserve import ExportError, Input, Output

X = torch.ones(1, 4)
Pair = namedtuple("Pair", "h c")


@dataclass(frozen=True)
class Reading:
    value: torch.Tensor
    scale: float


def dict_named_like_its_key(frames: dict):
    return frames["frames"] + 1


def test_importing_the_package_does_not_import_torch():
    code = (
        "import sys, stepserve; stepserve.Input(); print('export' in dir(stepserve), 'torch' in sys.modules)"
    )
    env = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "True False\n"


def test_smallest_export_has_a_free_batch_axis(export, folder):
    module = nn.Linear(4, 2)

    assert export(module, torch.zeros(1, 4)) == {
        "version": 1,
        "program": "model.pt",
        "max_batch": 32,
        "input": {"input": {"dtype": "float32", "shape": [4]}},
        "output": {"output": {"dtype": "float32", "shape": [2]}},
    }
    rows = torch.randn(7, 4)
    torch.testing.assert_close(torch.jit.load(folder / "model.pt")(rows), (module(rows),))


@pytest.mark.parametrize(
    ("step", "example", "names"),
    [
        (lambda x: x + 1, X, ["x"]),
        (lambda x: x + 1, (X,), ["x"]),
        (lambda x: x + 1, {"x": X}, ["x"]),
        (lambda a, b: a - b, [X, X], ["a", "b"]),
        (lambda a, *, b: a - b, {"b": X, "a": X}, ["a", "b"]),
        (lambda state: state[0] - state[1], (X, X), ["state.0", "state.1"]),
        (lambda xs, scale=2: xs[0] * scale, [X, X], ["xs.0", "xs.1"]),
        (lambda batch: batch["a"] - batch["b"], {"a": X, "b": X}, ["a", "b"]),
        (lambda batch, scale: batch["a"] * scale, ({"a": X}, 3), ["a"]),
        (dict_named_like_its_key, {"frames": X}, ["frames"]),
        (lambda x, state: x + state.c, (X, Pair(X, X)), ["x", "state.h", "state.c"]),
        (lambda reading: reading.value * reading.scale, Reading(X, 2.0), ["value"]),
        (lambda *xs, **more: xs[0] + xs[1], (X, X), ["xs.0", "xs.1"]),
        (lambda x, **more: x + more["y"], {"x": X, "y": X}, ["x", "y"]),
    ],
)
def test_inputs_are_named_after_the_arguments(export, step, example, names):
    assert list(export(step, example)["input"]) == names


@pytest.mark.parametrize(
    ("step", "options", "names"),
    [
        (lambda x: (x + 1, None, x + 2), {}, ["output.0", "output.2"]),
        (lambda x: Pair(x + 1, x + 2), {}, ["h", "c"]),
        (lambda x: {"a": [x + 1], "x": x + 2}, {}, ["a.0", "x_next"]),
        (lambda x: x + 1, {"feed": {"x": "y"}}, ["y"]),
        (lambda x: (x + 1, Pair(x, x)), {"output_names": ["y", "s"]}, ["y", "s.h", "s.c"]),
        (lambda x: (x + 1, Pair(x, x)), {"output_names": ["y", "h", "c"]}, ["y", "h", "c"]),
        (lambda x: {"y": x + 1, "loss": x.sum(), "n": 3}, {"outputs": {"loss": None, "n": None}}, ["y"]),
    ],
)
def test_outputs_are_named_after_the_result(export, step, options, names):
    assert list(export(step, X, **options)["output"]) == names


@pytest.mark.parametrize("container", [list, tuple, deque])
def test_list_fed_by_one_output_becomes_a_window_oldest_first(export, folder, container):
    def step(batch):
        assert type(batch["frames"]) is container
        return {"frame": batch["frames"][-1].view(-1).view(-1, 4) * 10 + batch["frames"][0]}

    manifest = export(step, {"frames": container([X] * 3)}, feed={"frames": "frame"})

    assert manifest["input"]["frames"].items() >= {"shape": [3, 4], "feed": "frame", "window": 0}.items()
    frames = torch.randn(2, 3, 4)
    (frame,) = torch.jit.load(folder / "model.pt")(frames)
    torch.testing.assert_close(frame, frames[:, 2] * 10 + frames[:, 0])


def test_dict_that_goes_in_and_out_is_paired_by_key_not_by_order(export):
    def step(x, state):
        return {"state": {"b": state["b"] + x, "a": state["a"] * 2}}

    inputs = export(step, (X, {"a": X, "b": X}), feed={"state": "state"})["input"]

    assert [inputs[name]["feed"] for name in ("state.a", "state.b")] == ["state_next.a", "state_next.b"]


def swapped(state):
    return {"extra": state["a"], "b": state["b"] + 1, "a": state["a"] * 2}


@pytest.mark.parametrize(
    ("step", "options", "feeds"),
    [
        (swapped, {"feed": {"state": "state"}}, ["a_next", "b_next"]),
        (swapped, {"feed": {"state.b": "state.b"}}, [None, "b_next"]),
        (lambda state: {"state": dict(state)}, {"feed": {"state": "state"}}, ["state.a", "state.b"]),
        (
            lambda state: (dict(state), state["a"] + 1),
            {"feed": {"state": "output.0"}},
            ["output.0.a", "output.0.b"],
        ),
    ],
)
def test_only_argument_lends_its_keys_and_still_answers_to_its_name(export, step, options, feeds):
    keys = {"state": Input(init=1), "state.b": Input()}
    inputs = export(step, {"a": X, "b": X}, inputs=keys, **options)["input"]

    assert [inputs[name].get("feed") for name in "ab"] == feeds
    assert ["init" in tensor for tensor in inputs.values()] == [True, False]


def test_position_may_index_a_schedule_within_its_range_and_the_example_may_be_its_last(export):
    schedule, last = torch.rand(5), torch.tensor([4])

    def step(x, now):
        return x * schedule[now, None]

    manifest = export(step, (X, last), inputs={"now": Input(fill="step", range=(0, 4))})
    assert manifest["input"]["now"]["range"] == [0, 4]
    with pytest.raises(ExportError, match=r"input `now`: the position is used as an index.*range="):
        export(step, (X, last), inputs={"now": Input(fill="step")})


def test_batch_axis_of_an_output_is_found_and_options_of_a_member_win(export):
    state = (torch.zeros(2, 1, 2), torch.zeros(2, 1, 2))
    manifest = export(
        nn.LSTM(4, 2, num_layers=2, batch_first=True),
        (torch.zeros(1, 1, 4), state),
        feed={"hx": "output.1"},
        inputs={"hx.1": Input(batch_axis=1), "hx": Input(batch_axis=1, init="zeros")},
    )

    assert [output.get("batch_axis") for output in manifest["output"].values()] == [None, 1, 1]
    assert [tensor.get("init") for tensor in manifest["input"].values()] == [None, "zeros", None]


def test_free_dimensions_are_followed_into_the_outputs(export):
    tokens = Input(shape=["tokens"], max_shape=[9])
    outputs = export(
        lambda a, b: {"same": a + b, "twice": torch.cat([a, b], 1), "total": a.sum(1)},
        (torch.ones(1, 1), torch.ones(1, 1)),
        inputs={"a": tokens, "b": tokens},
    )["output"]

    assert [output["shape"] for output in outputs.values()] == [["tokens"], [-1], []]


def test_first_values_and_warm_up_values_are_saved_as_one_row(export, folder):
    row = torch.arange(4.0)
    inputs = export(
        lambda a, b, c, d: a + b + c / d,
        (X, X, row[None], X * 2),
        inputs={"a": Input(init=0.5), "b": Input(init=np.arange(4)), "c": Input(init="example")},
    )["input"]

    files = [inputs["a"]["init"], inputs["b"]["init"], inputs["c"]["init"], inputs["d"]["example"]]
    arrays = [np.load(folder / name) for name in files]
    assert [array.tolist() for array in arrays] == [[0.5] * 4, row.tolist(), row.tolist(), [2] * 4]
    assert {array.dtype for array in arrays} == {np.dtype("float32")}


def test_remaining_keys_reach_the_manifest(export, folder, tmp_path):
    (tmp_path / "libcustom.so").write_text("operators")
    manifest = export(
        lambda x, action, noise: {"y": x.nan_to_num().sum(1) + noise[:, 0], "stop": action > 2},
        (X, torch.tensor([1]), X),
        inputs={
            "x": Input(shape=[-1], pad=math.nan, pad_side="start", pad_to=[4, 8]),
            "action": Input(range=(0, 3), per_step=True, init="zeros"),
            "noise": Input(fill="normal"),
        },
        outputs={"stop": Output(done=True, send=False)},
        batch_sizes=[1, 4],
        mode="no_grad",
        advertise="decoupled",
        max_wait=timedelta(milliseconds=5),
        idle_timeout="2m",
        stall_timeout="1.5s",
        max_sequences=10,
        max_steps=20,
        ops=[tmp_path / "libcustom.so"],
    )

    inputs, outputs = manifest.pop("input"), manifest.pop("output")
    assert math.isnan(inputs["x"]["pad"])
    assert inputs["x"].items() >= {"max_shape": [8], "pad_side": "start", "pad_to": [4, 8]}.items()
    assert inputs["action"].items() >= {"shape": [], "range": [0, 3], "per_step": True}.items()
    assert inputs["noise"]["fill"] == "normal"
    assert outputs["stop"] == {"dtype": "bool", "shape": [], "done": True, "send": False}
    assert manifest == {
        "version": 1,
        "program": "model.pt",
        "max_batch": 4,
        "batch_sizes": [1, 4],
        "mode": "no_grad",
        "advertise": "decoupled",
        "max_wait": "5000us",
        "idle_timeout": "2m",
        "stall_timeout": "1.5s",
        "max_sequences": 10,
        "max_steps": 20,
        "ops": ["libcustom.so"],
    }
    assert (folder / "libcustom.so").read_text() == "operators"


def test_module_that_cannot_batch_exports_with_one_row(export):
    assert export(lambda x: x.view(1, 2, 2), X, max_batch=1)["output"]["output"]["shape"] == [2, 2]


class Scripted(nn.Module):
    def forward(self, batch: dict[str, torch.Tensor], scale: float = 2.0):
        x = batch["x"]
        return x * scale if x.size(0) > 2 else x + x


def test_scripted_module_is_accepted(export):
    assert list(export(torch.jit.script(Scripted()), {"x": X})["input"]) == ["x"]


class Untidy(nn.Module):
    """Writes into its arguments and onto itself."""

    def __init__(self):
        super().__init__()
        self.frozen, self.dropout = nn.Linear(4, 4).eval(), nn.Dropout()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, frames):
        self.calls += 1
        self.last = frames.pop().mul_(2)
        return self.dropout(self.frozen(self.last))


@pytest.mark.parametrize("feed", [{"frames": "frame"}, {"misspelt": "frame"}], ids=["success", "failure"])
@pytest.mark.filterwarnings("ignore:dropout is in training mode")
def test_module_and_example_are_left_as_they_were(export, folder, feed):
    module, frames = Untidy(), [torch.ones(1, 4), torch.ones(1, 4)]

    with contextlib.suppress(ExportError):
        export(module, frames, feed=feed)

    assert folder.exists() == ("frames" in feed)
    assert [module.training, module.frozen.training, module.dropout.training] == [True, False, True]
    assert module.calls == 0 and not hasattr(module, "last")
    assert module.frozen.weight.requires_grad and module.frozen.weight.grad is None
    torch.testing.assert_close(frames, [X, X])


def test_export_works_under_inference_mode(export):
    module = nn.Linear(4, 4)
    with torch.inference_mode():
        assert export(module, torch.ones(1, 4), feed={"input": "y"})["input"]["input"]["feed"] == "y"


def branches_on_batch(x):
    return x + 1 if len(x) == 2 else x + 2


def test_failed_export_leaves_nothing_behind(export, tmp_path):
    with pytest.raises(ExportError, match="differs from eager"):
        export(branches_on_batch, X)
    assert list(tmp_path.iterdir()) == []


def test_failed_export_keeps_the_earlier_one(export, folder):
    export(lambda x: x + 1, X)
    before = {path: path.read_bytes() for path in folder.iterdir()}

    with pytest.raises(ExportError, match="differs from eager"):
        export(branches_on_batch, X)

    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_new_export_replaces_the_earlier_files_and_keeps_other_ones(export, folder):
    export(lambda x: x + 1, X)
    (folder / "notes.txt").write_text("mine")

    export(lambda y: y + 1, X)

    assert set(os.listdir(folder)) == {"model.toml", "model.pt", "y.example.npy", "notes.txt"}


def test_missing_parent_folders_are_made(tmp_path):
    folder = stepserve.export(nn.ReLU(), X, str(tmp_path / "a/b"), format="torchscript")
    assert folder == tmp_path / "a/b" and (folder / "model.toml").is_file()
