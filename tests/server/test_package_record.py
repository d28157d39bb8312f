"""The exporter's record of what a package needs: the server holds the package to it."""

import json
import platform
import re
import subprocess

import pytest
import torch
from harness import ROOT, Server

from server.archives import add_record
from server.artifacts import package
from server.calls import assert_close, assert_names, infer, normal
from server.compilable import Gru
from server.folders import write_model
from server.oracle import gru_rollout
from server.refusals import refusal
from stepserve._export import cpu

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names features of x86-64")

SAMPLE = json.loads((ROOT / "tests/samples/package-record-version-1.json").read_text())
RELEASE = re.match(r"\d+\.\d+", torch.__version__)[0]


def recorded(folder, **changes):
    write_model(folder, Gru(), package=package(Gru()))
    add_record(folder / "model.pt2", SAMPLE | {"torch": torch.__version__} | changes)
    return folder


def test_another_patch_or_build_of_this_release_is_served(tmp_path):
    x = normal(1, 1, 8)
    with Server(recorded(tmp_path / "gru", torch=f"{RELEASE}.7+cpu")) as server:
        assert_close(infer(server.client(), "gru", {"x": x}, steps=3)["y"], gru_rollout(Gru(), x, 3))


@pytest.mark.parametrize("other", ["2.1.0", f"{RELEASE}0.0+cu132"])
def test_another_release_is_refused_with_both(tmp_path, other):
    message = refusal(recorded(tmp_path, torch=other))
    assert f"model.pt2 was exported with PyTorch {other}, but this server has PyTorch {RELEASE}." in message


def test_a_record_of_a_later_version_is_refused(tmp_path):
    assert_names(refusal(recorded(tmp_path, version=2, torch=None)), "model.pt2", "version 2", "newer")


def test_the_features_that_are_missing_are_those_that_the_compiler_does_not_find_here(tmp_path):
    def allowed(*flags):
        command = ["g++", *flags, "-dM", "-E", "-x", "c++", "/dev/null"]
        macros = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        return {name for name, (macro, _) in cpu._FEATURES.items() if f"__{macro}__" in macros}

    # No CPU has all that these two have.
    needed = allowed("-march=sapphirerapids") | allowed("-march=bdver4") | allowed("-march=native")
    message = refusal(recorded(tmp_path, cpu_features=sorted(needed)))
    missing = re.search(r"model\.pt2 was compiled for a CPU with (.*), which this one lacks", message)[1]
    assert set(missing.split(", ")) == needed - allowed("-march=native")
    assert 'cpu_target="x86-64-v3"' in message.replace("\\", "")
