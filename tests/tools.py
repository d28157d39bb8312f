"""Programs that the tests need from conda-forge, installed on first use and then kept.

`python tests/tools.py` installs them all ahead of time, and needs only the standard library.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Use as `tools(*ENVIRONMENTS["clients"])`, so that the tests find what was installed ahead of time.
ENVIRONMENTS = {
    "kubernetes": ("kubernetes-server", "kubernetes-client", "etcd"),
    "prometheus": ("prometheus",),
    "clients": ("go", "buf", "grpcurl"),
}

_ROOT = Path(__file__).resolve().parent.parent
_CACHE = Path(os.environ.get("STEPSERVE_TOOLS", _ROOT / "target/tools")).resolve()


class NoInstaller(Exception):
    pass


def tools(*specs: str) -> Path:
    """The `bin` folder of an environment with these packages.

    When nothing can install them, the calling test is skipped; with the variable CI set, it fails.
    """
    import pytest

    try:
        return _environment(specs) / "bin"
    except NoInstaller as error:
        reason = str(error)
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _environment(specs):
    specs = sorted(specs)
    prefix = _CACHE / hashlib.sha256(" ".join(specs).encode()).hexdigest()[:12]
    # An environment cannot be moved into place, so a file written last marks it as whole.
    marker = prefix / "installed"
    if marker.exists():
        return prefix
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise NoInstaller(
            f"needs {', '.join(specs)} from conda-forge: put micromamba, mamba or conda on PATH"
        )
    _CACHE.mkdir(parents=True, exist_ok=True)
    # One lock for all environments, since they share the installer's package cache.
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            command = [installer, "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge"]
            done = subprocess.run(
                [*command, *specs], stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
            if done.returncode != 0:
                raise RuntimeError(f"cannot install {', '.join(specs)}:\n{done.stdout}{done.stderr}")
            marker.write_text("\n".join(specs) + "\n")
    return prefix


if __name__ == "__main__":
    try:
        for name, packages in ENVIRONMENTS.items():
            print(f"{name}: {_environment(packages)}", flush=True)
    except (NoInstaller, RuntimeError) as error:
        sys.exit(str(error))
