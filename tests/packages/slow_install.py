"""Installs the last commit from a git URL. It compiles everything again, so `make test-install` runs it."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT

from packages.installed import call, serve_every_kind_of_model, succeed


@pytest.fixture
def clone(tmp_path):
    succeed("git", "clone", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def test_cargo_install_asks_for_libtorch_and_then_serves_without_the_checkout(clone, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("LIBTORCH")}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    folders = ["--root", tmp_path, "--target-dir", ROOT / "target/install"]
    (documented,) = re.findall(r"cargo install --.*", (clone / "docs/install.md").read_text())
    install = [*documented.replace("URL", clone.as_uri()).split(), *folders]

    refused = call(*install, env=env, cwd=tmp_path)
    assert refused.returncode != 0
    assert "Cannot find a libtorch install" in refused.stderr
    assert "LIBTORCH_USE_PYTORCH=1" in refused.stderr

    succeed(*install, env={**env, "LIBTORCH_USE_PYTORCH": "1"}, cwd=tmp_path)
    shutil.rmtree(clone)
    mapped = serve_every_kind_of_model(tmp_path / "bin/stepserve", tmp_path / "models")
    assert not [path for path in mapped if path.is_relative_to(ROOT / "target")]


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_python_package_installs_without_pytorch_or_the_checkout(clone, tmp_path, source):
    succeed(sys.executable, "-m", "venv", tmp_path / "venv")
    python, wanted = tmp_path / "venv/bin/python", f"git+{clone.as_uri()}#subdirectory=python"
    if source == "wheel":
        succeed(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone / "python")
        (wanted,) = tmp_path.glob("stepserve-*.whl")
    succeed(python, "-m", "pip", "install", wanted)
    shutil.rmtree(clone)

    script = (
        "import importlib.util as u, stepserve; print(stepserve.Input(window=0).window, u.find_spec('torch'))"
    )
    assert succeed(python, "-I", "-c", script) == "0 None"
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/stepserve")
    assert modules(installed) == modules(ROOT / "python/stepserve")


def modules(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}
