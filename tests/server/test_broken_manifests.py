"""A manifest that is wrong, or disagrees with its program, is refused with the file, the line and the fix."""

import numpy as np
import pytest
from torch import nn

from server.calls import assert_names, f32, infer
from server.folders import save_script
from server.refusals import blamed_line, refusal

SOUND = """\
program = "model.pt"
max_batch = 4

[[input]]
name = "gain"
dtype = "float32"
shape = [1]

[[input]]
name = "state"
dtype = "float32"
shape = [5]
feed = "result"

[[output]]
name = "result"
dtype = "float32"
shape = [5]

[[output]]
name = "energy"
dtype = "float32"
shape = [1]
"""


class Amplifier(nn.Module):
    def forward(self, gain, state):
        return state * gain, state.square().sum(1, keepdim=True)


def change(line, text, *words):
    """Replaces a line of the sound manifest. The error must point at that line."""
    return line, 1, text, {line}, words


def add(line, text, *words):
    """Inserts lines. The error may point at any line of their table, since its keys conflict."""
    table = {3: (1, 3), 8: (4, 8), 14: (9, 14), 24: (20, 24)}[line]
    return line, 0, text, set(range(table[0], table[1] + text.count("\n") + 1)), words


def disagree(line, count, text, *words):
    """Replaces `count` lines. The error may point near them, or at `program`, which contradicts them."""
    return line, count, text, {1, *range(line - 3, line + count + text.count("\n") + 1)}, words


CASES = {
    "not TOML": change(2, "max_batch = = 4"),
    "misspelt key": change(2, "max_bacth = 4", "max_bacth", "max_batch"),
    "misspelt input key": change(13, 'fead = "result"', "fead", "feed"),
    "input key on an output": add(24, 'init = "zeros"', "init"),
    "newer version": change(2, "version = 2", "version", 1),
    "no batch": change(2, "max_batch = 0", "max_batch", 1),
    "unknown mode": change(2, 'mode = "fast"', "fast", "inference", "no_grad", "auto"),
    "unknown advertise": change(2, 'advertise = "loud"', "loud", "plain", "decoupled"),
    "duration without a unit": change(2, 'idle_timeout = "60"', "60"),
    "batch_sizes below max_batch": add(3, "batch_sizes = [1, 2]", "batch_sizes", "max_batch"),
    "missing program": change(1, 'program = "absent.pt"', "absent.pt"),
    "no program for the device": change(1, 'program = { cuda = "model.pt" }', "cpu"),
    "missing ops library": change(2, 'ops = ["libabsent.so"]', "libabsent.so"),
    "unknown dtype": change(6, 'dtype = "float"', "float", "float32"),
    "shared name": change(21, 'name = "gain"', "gain"),
    "reserved name": change(21, 'name = "steps_run"', "steps_run"),
    "unknown feed": change(13, 'feed = "reslut"', "reslut", "result"),
    "feed of another shape": change(13, 'feed = "energy"', "energy", "window"),
    "feed of another dtype": disagree(11, 2, 'dtype = "float64"\nshape = [5]', "float64", "float32"),
    "window without feed": add(8, "window = 0", "window", "feed"),
    "window past the last axis": add(14, "window = 1", "window"),
    "batch_axis past the last axis": add(8, "batch_axis = 2", "batch_axis"),
    "free dimension without a bound": disagree(7, 1, "shape = [-1]", "max_shape"),
    "max_shape of another rank": disagree(7, 1, "shape = [-1]\nmax_shape = [4, 4]", "max_shape"),
    "size that overflows": disagree(7, 1, f"shape = [{2**40}, {2**40}]", "shape"),
    "backward range": add(8, "range = [5, 1]", "range"),
    "pad_to without pad": disagree(7, 1, "shape = [-1]\npad_to = [4]", "pad_to", "pad"),
    "pad out of range": add(8, "range = [0, 1]\npad = 9", "pad", "range"),
    "fill beside feed": add(14, 'fill = "normal"', "fill", "feed"),
    "noise for an integer": disagree(6, 1, 'dtype = "int64"\nfill = "normal"', "fill", "float32"),
    "done that is no bool": add(24, "done = true", "done", "bool"),
    "missing init file": add(14, 'init = "absent.npy"', "absent.npy"),
    "init of another shape": add(14, 'init = "three.npy"', "three.npy", 3, 5),
    "init out of range": add(14, 'init = "zeros"\nrange = [1, 2]', "init", "range"),
    "init from no start": add(14, 'init = "start.memory"', "start"),
    "too few inputs": disagree(4, 5, "", "state", "inputs"),
    "too few outputs": disagree(20, 4, "", 1, 2),
    "output of another shape": disagree(23, 1, "shape = [7]", "energy", 7, 1),
    "output of another dtype": disagree(22, 1, 'dtype = "int32"', "energy", "int32", "float32"),
    "input that the program rejects": disagree(7, 1, "shape = [3]", 3, 5),
}


@pytest.fixture(scope="module")
def models(folder):
    save_script(Amplifier(), folder / "sound/model.pt")
    (folder / "sound/model.toml").write_text(SOUND)


def test_manifest_that_the_cases_begin_from_is_sound(client):
    assert infer(client, "sound", {"gain": f32([[2]]), "state": f32([[1] * 5])})["energy"].item() == 5


@pytest.mark.parametrize("case", CASES)
def test_broken_manifest_is_refused_with_its_line_and_fix(models, folder, tmp_path_factory, case):
    line, replaced, text, guilty_lines, words = CASES[case]
    model = tmp_path_factory.mktemp("model")
    (model / "model.pt").symlink_to(folder / "sound/model.pt")
    np.save(model / "three.npy", f32([1, 2, 3]))
    lines = SOUND.splitlines()
    lines[line - 1 : line - 1 + replaced] = [text]
    (model / "model.toml").write_text("\n".join(lines))

    message = refusal(model, "--device", "cpu")
    assert blamed_line(message, model) in guilty_lines, message
    # What follows the line number, so that neither the log nor the path can supply a word.
    assert_names(message.split("model.toml:", 1)[1].lstrip("0123456789"), *words)


def test_folder_without_a_manifest_is_told_what_it_lacks(tmp_path):
    save_script(Amplifier(), tmp_path / "model.pt")
    assert_names(refusal(tmp_path), tmp_path, "model.toml")


def test_missing_folder_is_named(tmp_path):
    assert_names(refusal(tmp_path / "absent"), tmp_path / "absent")


def test_two_models_may_not_share_a_name(models, folder, tmp_path):
    save_script(Amplifier(), tmp_path / "sound/model.pt")
    (tmp_path / "sound/model.toml").write_text(SOUND)
    assert_names(refusal(folder / "sound", tmp_path / "sound"), "sound")
