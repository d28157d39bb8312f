"""Programs that the tests need, mostly from conda-forge, installed on first use and then kept.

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
    "s3": ("minio-server",),
}

_ROOT = Path(__file__).resolve().parent.parent
_CACHE = Path(os.environ.get("STEPSERVE_TOOLS", _ROOT / "target/tools")).resolve()


class Unavailable(Exception):
    pass


def tools(*specs: str) -> Path:
    """The `bin` folder of an environment with these packages.

    When nothing can install them, the calling test is skipped; with the variable CI set, it fails.
    """
    return _or_skip(_environment, specs) / "bin"


def promtool() -> Path:
    """The one on PATH, or else Debian's: conda-forge's Prometheus comes without it."""
    return _or_skip(_promtool)


def _or_skip(find, *args):
    import pytest

    try:
        return find(*args)
    except Unavailable as error:
        reason = str(error)
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _environment(specs):
    def install(prefix):
        installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if installer is None:
            raise Unavailable(
                f"needs {', '.join(specs)} from conda-forge: put micromamba, mamba or conda on PATH"
            )
        done = _run(
            installer, "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", *specs
        )
        if done.returncode != 0:
            raise RuntimeError(f"cannot install {', '.join(specs)}:\n{done.stdout}{done.stderr}")

    return _cached(hashlib.sha256(" ".join(sorted(specs)).encode()).hexdigest()[:12], install)


def _promtool():
    # Unpacked, not installed: that needs no root, and starts no service.
    def unpack(prefix):
        prefix.mkdir()
        # It has a package of its own from Debian 13 on.
        for name in ("promtool", "prometheus") if shutil.which("apt-get") else ():
            _run("apt-get", "download", name, cwd=prefix)
            for package in list(prefix.glob("*.deb")):
                _run("dpkg-deb", "--extract", package, prefix).check_returncode()
                package.unlink()
            if (prefix / "usr/bin/promtool").exists():
                return
        raise Unavailable("needs promtool: put it on PATH, or on Debian or Ubuntu run `apt-get update`")

    return Path(shutil.which("promtool") or _cached("promtool", unpack) / "usr/bin/promtool")


def _cached(name, install):
    prefix = _CACHE / name
    # An environment cannot be moved into place, so a file written last marks it as whole.
    marker = prefix / "installed"
    if not marker.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        # One lock for all environments, since they share the installer's package cache.
        with (_CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not marker.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                install(prefix)
                marker.touch()
    return prefix


def _run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)


if __name__ == "__main__":
    try:
        for name, packages in ENVIRONMENTS.items():
            print(f"{name}: {_environment(packages)}", flush=True)
        print(f"promtool: {_promtool()}")
    except (Unavailable, RuntimeError) as error:
        sys.exit(str(error))
