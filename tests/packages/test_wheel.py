"""The launcher of the stepserve-server wheel. slow_install.py builds and installs the wheel itself."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import BINARY, ROOT, environment

from packages.installed import RELEASE, call, fake_torch


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with a space")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "packaging")
        import wheels

        wheels.write_package(wheels.Binary(BINARY), folder)
    yield folder
    shutil.rmtree(folder)


def launch(site, other_site, *args):
    """Runs the command in a Python that has only these two folders of packages."""
    python = [sys.executable, "-S", "-c", "from stepserve_server import main; main()"]
    return call(*python, *args, env=environment({"PYTHONPATH": f"{site}:{other_site}"}), cwd=other_site)


def test_launcher_runs_the_binary_on_the_installed_pytorch_without_importing_it(site, tmp_path):
    assert "libtorch_cpu.so" in call(site / "stepserve_server/stepserve", env=environment()).stderr
    fake_torch(tmp_path, f"{RELEASE}.1+cpu")
    (tmp_path / "torch/lib").symlink_to(Path(torch.__file__).parent / "lib")
    done = launch(site, tmp_path, "serve", "no such folder")
    assert done.returncode == 2
    assert "no such folder: No such file or directory" in done.stderr


@pytest.mark.parametrize(
    ("version", "problem"),
    [
        (None, "none is installed"),
        ("2.1.0+cu121", "torch is 2.1.0+cu121"),
        (f"{RELEASE}.0", "torch has no lib/libtorch_cpu.so"),
    ],
)
def test_launcher_says_which_pytorch_to_install(site, tmp_path, version, problem):
    if version:
        fake_torch(tmp_path, version)
    done = launch(site, tmp_path, "--version")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert line.startswith(f"error: stepserve-server needs PyTorch {RELEASE}, but ")
    assert line.endswith(f"{problem}; install it with: {sys.executable} -m pip install 'torch=={RELEASE}.*'")
