import contextlib

import pytest
import tomllib
import torch
from harness import Server

import stepserve


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def export(folder):
    """Exports a step to `folder`, and returns the manifest with tensors by name."""

    def run(step, example_inputs, **options):
        stepserve.export(step, example_inputs, folder, **{"format": "torchscript", "tune": False, **options})
        manifest = tomllib.loads((folder / "model.toml").read_text())
        for table in filter(None, (manifest, manifest.get("start"))):
            for kind in ("input", "output"):
                table[kind] = {tensor.pop("name"): tensor for tensor in table[kind]}
        return manifest

    return run


@pytest.fixture
def serve(folder):
    """Serves `folder` until the test ends, and returns a client."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(stepserve.Client(stack.enter_context(Server(folder)).target))
