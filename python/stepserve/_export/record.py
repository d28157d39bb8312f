"""Records in a package what it needs to run. docs/manifest.md has the format."""

import json
import tempfile
import zipfile
from pathlib import Path

import torch

from .cpu import needed_features

_VERSION = 1


def add_record(package: Path, tuned: bool) -> None:
    """Call it with the settings under which the package was compiled."""
    with zipfile.ZipFile(package, "a") as archive, tempfile.TemporaryDirectory(dir=package.parent) as scratch:
        names = archive.namelist()
        libraries = [Path(archive.extract(name, scratch)) for name in names if name.endswith(".so")]
        features = {feature for library in libraries for feature in needed_features(library, tuned)}
        record = {"version": _VERSION, "torch": str(torch.__version__), "cpu_features": sorted(features)}
        # PyTorch puts every entry in one top folder, and leaves `extra` in it to its users.
        entry = zipfile.ZipInfo(f"{names[0].split('/')[0]}/extra/stepserve.json")
        archive.writestr(entry, json.dumps(record))
