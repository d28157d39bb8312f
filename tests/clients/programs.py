"""Finds what install.sh installs, and runs other people's programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT

EXAMPLES = ROOT / "examples/clients"


def _missing(what):
    reason = f"needs {what}: run tests/clients/install.sh"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def installed(step):
    """The folder that a step of install.sh has filled."""
    folder = ROOT / "target/clients" / step
    return folder if (folder / "installed").exists() else _missing(folder.relative_to(ROOT))


def program(name):
    return shutil.which(name) or _missing(name)


def jar(name):
    path = Path("/usr/share/java", f"{name}.jar")
    return path if path.exists() else _missing(path)


def attempt(*command, cwd=None, env=None, input=""):
    """Output is decoded here, since text mode would change a model's carriage returns."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env = {**inherited, "LC_ALL": "C.UTF-8", **{name: str(value) for name, value in (env or {}).items()}}
    command = list(map(str, command))
    done = subprocess.run(
        command, cwd=cwd, env=env, input=input.encode(), capture_output=True, timeout=10 * PATIENCE
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def output(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout
