"""The bundle of `make test-gpu`, on the CPU. Its compiled programs and benchmark are too slow for here."""

import sys
import zipfile

import pytest
import torch
from gpu import checks, programs
from gpu.host import Failed, Host
from gpu.llama import Llama
from harness import BINARY, environment

from packages.installed import call, pack


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return pack("bundle.py", tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def host(tmp_path):
    (tmp_path / "stepserve").symlink_to(BINARY)
    return Host(torch.device("cpu"), tmp_path)


def test_bundle_passes_on_the_cpu_and_says_that_it_tested_no_gpu(bundle):
    names = ["torchscript", "language", "out-of-memory"]
    done = call(sys.executable, "-I", bundle, "--device", "cpu", *names, env=environment(), cwd=bundle.parent)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1] == "3 passed on the CPU, with no GPU tested"


def test_bundle_names_a_python_without_pytorch(bundle):
    done = call(sys.executable, "-I", "-S", bundle, env=environment())
    assert done.returncode == 2
    assert "has no PyTorch; run this with a Python that has PyTorch 2." in done.stderr


def test_bundle_is_small_and_carries_no_libraries(bundle):
    assert bundle.stat().st_size < 50 << 20
    assert not [name for name in zipfile.ZipFile(bundle).namelist() if ".so" in name]


def test_language_check_fails_when_one_matrix_differs(host):
    served, reference = Llama(torch.float32), Llama(torch.float32)
    served.weights["model.layers.1.self_attn.k_proj"] *= 0.9
    with pytest.raises(Failed, match="below PyTorch's best"), host.serve(served.save(host.folder / "m")) as s:
        checks.greedy_parity(s, reference, margin=1e-3)


class Leaky(programs.Forecaster):
    kept: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.kept = []

    def forward(self, window, hidden):
        self.kept.append(hidden + 1)
        return window[:, 0], hidden


def test_memory_check_fails_when_the_program_leaks(host):
    with pytest.raises(Failed, match="active bytes went"), host.serve(programs.scripted(host, Leaky)) as s:
        checks.flat_memory(host, s, steps=100)
