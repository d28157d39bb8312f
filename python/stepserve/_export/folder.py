"""Builds a model folder out of sight, and publishes it only once it is whole."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._options import ExportError
from .manifest import MANIFEST

_GENERATED = re.compile(r'"((?:model|start)(?:\.cpu|\.cuda)?\.pt2?|[\w.-]+\.(?:init|example)\.npy)"')


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder whose files move to `folder` if the block succeeds."""
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is a file, not a folder")
    # In the nearest folder that exists, so that publishing is a rename within one file system.
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as private:
        staging = Path(private, "model")  # Has the usual permissions, unlike its parent.
        staging.mkdir()
        yield staging
        if folder.exists():
            _replace_files(staging, folder)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(folder)


def _replace_files(staging: Path, folder: Path) -> None:
    """Replaces an earlier export, and keeps whatever else the folder holds."""
    manifest = folder / MANIFEST
    earlier = _GENERATED.findall(manifest.read_text("utf-8", "replace")) if manifest.exists() else []
    names = {path.name for path in staging.iterdir()}
    for name in sorted(names, key=lambda name: name == MANIFEST):
        (staging / name).replace(folder / name)
    for name in set(earlier) - names:
        (folder / name).unlink(missing_ok=True)
