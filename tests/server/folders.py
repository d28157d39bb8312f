"""Writes model folders. Manifests are written by hand, so that these tests don't rest on the exporter."""

import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import torch

from server.programs import Echo


def write_model(folder, module, *, package=None, arrays=None, **settings):
    """Saves `module` as TorchScript, or copies its compiled `package`, beside a manifest.

    The manifest is `settings` followed by the module's `tensors` text.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if package:
        shutil.copy(package, folder / "model.pt2")
    else:
        save_script(module, folder / "model.pt")
    write_manifest(folder, module.tensors, **{"program": "model.pt2" if package else "model.pt", **settings})
    for name, array in (arrays or {}).items():
        np.save(folder / name, array)
    return folder


def write_heavy(folder, mebibytes):
    """An echo with weights that it does not use."""
    module = Echo()
    module.register_buffer("weights", torch.zeros((mebibytes << 20) - 64, dtype=torch.uint8))
    write_model(folder, module)


def write_manifest(folder, tensors, **settings):
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
    (folder / "model.toml").write_text("".join(lines) + textwrap.dedent(tensors))


def save_script(module, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.jit.script(module.eval()).save(str(path))
