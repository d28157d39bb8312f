"""A model folder written for any earlier manifest version still opens and gives the same results."""

import shutil

import numpy as np
import pytest
import torch
from harness import ROOT
from torch import nn

from server.artifacts import ops_library
from server.calls import assert_close, assert_same, f32, i64, infer, normal
from server.folders import save_script
from server.oracle import eager, normal_noise, uniform_noise

HIDDEN = normal(1, 2, 3)


class Start(nn.Module):
    def forward(self, prompt):
        return torch.ops.testing.triple(prompt.float())


class Step(nn.Module):
    def forward(self, history, action, hidden, memory, now, gauss, flat):
        level = history.nanmean(1) + action + hidden[1].sum(1) + memory.mean(1)
        return level[:, None] + gauss - flat + now, hidden.flip(0) * 0.5, now >= 4


@pytest.fixture(scope="module")
def models(folder):
    model = shutil.copytree(ROOT / "tests/samples/version-1", folder / "version-1")
    shutil.copy(ops_library(), model / "libtesting.so")
    save_script(Start(), model / "start.pt")
    save_script(Step(), model / "step.pt")
    np.save(model / "history.npy", f32([1, 2, 3, 4]))
    np.save(model / "hidden.npy", HIDDEN)


def test_version_one_manifest_with_every_key_loads_and_serves(client):
    actions = i64([[3, 0, 2, 1, 3, 0, 0]])
    inputs = {"history": f32([[1, 2]]), "action": actions, "prompt": np.array([[5, 6, 7]], np.int32)}
    answer = infer(client, "version-1", inputs, steps=7, seed=11)
    assert list(answer) == ["value", "finished", "steps_run"]
    assert_same(answer["steps_run"], i64([5]))

    history, hidden, memory = f32([[np.nan, np.nan, 1, 2]]), HIDDEN[:, None], f32([[15, 18, 21, 0]])
    for step in range(5):
        fills = (
            i64([[step]]),
            normal_noise(11, step, "gauss", 1)[None],
            uniform_noise(11, step, "flat", 1)[None],
        )
        value, hidden, _ = eager(Step(), history, actions[:, step], hidden, memory, *fills)
        assert_close(answer["value"][:, step], value)
        history = np.concatenate([history[:, 1:], value], 1)
