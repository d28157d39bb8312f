"""Installs the last commit from a git URL, and the wheels. Both are slow, so `make test-install` runs it."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT

from packages.installed import RELEASE, call, fake_torch, pack, serve_every_kind_of_model, succeed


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


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An empty venv after `pip install` of the two wheels, which brings a PyTorch of its own."""
    folder = tmp_path_factory.mktemp("wheels")
    try:
        (folder / "stepserve_server-0.0.1+torch2.0-py3-none-any.whl").touch()
        pack("wheels.py", folder)
        succeed(sys.executable, "-m", "venv", folder / "venv")
        succeed(folder / "venv/bin/pip", "install", "--no-compile", *folder.glob("*.whl"), cwd=folder)
        yield folder / "venv"
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("compiler", [False, True])
def test_wheels_run_the_readmes_python_example(venv, tmp_path, compiler):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    if compiler:
        example, removed = re.subn(r', format="torchscript"', "", example)
        assert removed
    (tmp_path / "example.py").write_text(example)
    # With no PATH at all, the system would still look for a compiler in its default folders.
    env = {"PATH": os.defpath if compiler else str(tmp_path)}
    printed = succeed(venv / "bin/python", "example.py", env=env, cwd=tmp_path)
    levels = printed.splitlines()[-1].strip("[]").split()
    np.testing.assert_allclose(np.array(levels, float), 1 + np.array([-1, 4]) * 0.9**30, rtol=1e-5)
    if not compiler:
        assert succeed(venv / "bin/python", "example.py", env={}, cwd=tmp_path) == printed
        succeed(venv / "bin/stepserve", "check", "models/decay", env={}, cwd=tmp_path)


def test_wheels_command_serves_with_the_venvs_libtorch(venv, tmp_path):
    mapped = serve_every_kind_of_model(venv / "bin/stepserve", tmp_path)
    assert [path for path in mapped if path.name == "libtorch_cpu.so" and path.is_relative_to(venv)]
    assert not [path for path in mapped if path.is_relative_to(ROOT) or path.name == "libtorch.so"]


def test_server_wheel_has_its_licences_and_no_run_path_of_this_machine(venv):
    (site,) = venv.glob("lib/*/site-packages")
    dynamic = succeed("readelf", "--dynamic", site / "stepserve_server/stepserve")
    assert re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic) == ["$ORIGIN"]
    (about,) = site.glob("stepserve_server-*.dist-info")
    assert re.search(r"Tag: py3-none-(many)?linux", (about / "WHEEL").read_text())
    assert (about / "licenses/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert "tonic" in (about / "licenses/LICENSE-crates").read_text()
    assert "From PyTorch:" in (about / "licenses/LICENSE-libraries").read_text()


def test_serve_says_which_pytorch_to_install(venv, tmp_path):
    fake_torch(tmp_path, "2.1.0")
    done = call(venv / "bin/python", "-c", "import stepserve; stepserve.serve('.')", env={}, cwd=tmp_path)
    assert f"RuntimeError: stepserve-server needs PyTorch {RELEASE}, but {tmp_path}/torch is" in done.stderr
