"""Finds what install.sh installs, and runs other people's programs."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT
from tools import ENVIRONMENTS, tools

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


def path_with(*folders):
    return os.pathsep.join([*map(str, folders), os.environ["PATH"]])


def copy_examples(root):
    """As a fresh checkout at `root` has them."""
    shutil.copytree(ROOT / "proto", root / "proto")
    built = shutil.ignore_patterns("gen", "node_modules", "target", "*_pb2*")
    return shutil.copytree(EXAMPLES, root / "examples/clients", ignore=built)


def build_go(examples):
    """Against Debian's sources of the modules in go.mod, which need GOPATH mode."""
    debian = installed("go_libraries") / "usr"
    env = {"PATH": path_with(debian / "bin", tools(*ENVIRONMENTS["clients"]))}
    output("buf", "generate", cwd=examples / "go", env=env)
    package = shutil.copytree(examples / "go", examples / "gopath/src/example/stepserve")
    env |= {"GO111MODULE": "off", "GOPATH": f"{examples / 'gopath'}:{debian / 'share/gocode'}"}
    env |= {"CGO_ENABLED": 0, "GOCACHE": ROOT / "target/clients/go-cache"}
    assert output("gofmt", "-l", "main.go", cwd=package, env=env) == ""
    # One at a time, so that the standard library is compiled once. That is quicker without optimisation.
    with (ROOT / "target/clients/go-cache.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        output("go", "build", "-gcflags=all=-N -l -dwarf=false", "-o", "client", cwd=package, env=env)
    return package / "client"
