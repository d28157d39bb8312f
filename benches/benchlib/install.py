"""Set-up that is done once and kept: each peer's own virtual environment, and converted models."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from benchlib import BENCHES, PEERS, BenchError

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def run(*command: object, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Runs a command quietly and returns its standard output. `env` adds to the environment."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise BenchError(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode != 0:
        output = done.stderr + done.stdout
        # Some tools give the cause first and others last.
        if len(output) > 4000:
            output = f"{output[:1000]}\n...\n{output[-3000:]}"
        raise BenchError(f"`{shlex.join(words)}` exited with {done.returncode}:\n{output}")
    return done.stdout


def cached(folder: Path, recipe: str, fill: Callable[[Path], None]) -> Path:
    """Has `fill` make `folder` afresh, unless it was completed earlier from the same `recipe`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    stamp = folder / ".complete"
    # The path counts, since a virtual environment does not survive a move.
    digest = hashlib.sha256(f"{folder}\n{recipe}".encode()).hexdigest()
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.is_file() and stamp.read_text() == digest):
            print(f"setting up {folder} (once)", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            stamp.write_text(digest)
    return folder


def environment(name: str, *, share_torch: bool = False) -> Path:
    """A virtual environment with exactly the packages of `requirements-NAME.txt`.

    With `share_torch` it falls back on the packages beside our PyTorch, which is too large to install twice.
    """
    requirements = BENCHES / f"requirements-{name}.txt"
    shared = _torch_site_packages() if share_torch else None

    def fill(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/python", "-m", "pip", "install", "--no-deps", "-r", requirements)
        # Only now, so that pip never sees the shared packages.
        if shared:
            (site_packages(folder) / "shared.pth").write_text(f"{shared}\n")

    pins = [line for line in requirements.read_text().splitlines() if not line.startswith("#")]
    return cached(PEERS / name, f"{sys.version} {shared} {pins}", fill)


def pinned(name: str, package: str) -> str:
    """The version of `package` in `requirements-NAME.txt`."""
    lines = (BENCHES / f"requirements-{name}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if "==" in line)[package]


def site_packages(venv: Path) -> Path:
    return venv / f"lib/python{PYTHON_VERSION}/site-packages"


def library_path(*folders: object) -> dict[str, str]:
    """The environment entry that puts `folders` ahead of the caller's own libraries."""
    entries = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, entries))}


def _torch_site_packages() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BenchError(f"{sys.executable} has no PyTorch: run `make build`, then use .venv/bin/python")
    return Path(spec.origin).resolve().parents[1]
