"""The bundle of `make test-gpu`, on the CPU and the fake GPU. Compiling and racing are too slow for here."""

import os
import signal
import sys
import time
import zipfile

import pytest
import torch
from cuda.standins import Fake
from gpu import checks, programs, runner, text
from gpu.host import Failed, Host, Skipped, count_captures
from gpu.llama import TINY, Llama
from harness import BINARY, environment

from packages.installed import call, pack


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return pack("bundle.py", tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def host(tmp_path):
    (tmp_path / "stepserve").symlink_to(BINARY)
    return Host(torch.device("cpu"), tmp_path)


@pytest.fixture
def fake_host(host, monkeypatch):
    for name, value in Fake(host.folder).env.items():
        monkeypatch.setenv(name, value)
    return Host(host.device, host.folder, stand_in="cuda")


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
        text.greedy_parity(s, reference, margin=1e-3)


def test_sampling_check_passes_on_the_fake(fake_host):
    assert text.samplers_match(fake_host, Llama(torch.bfloat16), count=4).startswith("6 of 6")


def test_text_race_gives_a_ratio(host):
    (line,) = text.races(host, Llama(torch.float32).save(host.folder / "m"), TINY, (2,), 3, 2)
    assert "transformers" in line and "ratio" in line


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


def test_graphs_check_passes_on_the_fake(fake_host):
    assert "of uncaptured steps" in checks.graphs_match(fake_host, programs.scripted(fake_host), steps=3)


def test_noise_check_passes_on_the_fake(fake_host):
    assert "uniform noise is the CPU's" in checks.noise(fake_host)


def test_memory_check_allows_for_the_buffers_that_graphs_keep(fake_host):
    with fake_host.serve(programs.scripted(fake_host)) as server:
        checks.flat_memory(fake_host, server, steps=50)
        assert count_captures(server)


class Peeking(programs.Forecaster):
    def forward(self, window, hidden):
        return window[:, 0] + float(hidden.sum()), hidden


def test_graphs_check_fails_when_a_step_runs_uncaptured(fake_host):
    folder = programs.scripted(fake_host, Peeking)
    with pytest.raises(Failed, match="runs uncaptured"), fake_host.serve(folder) as server:
        server.infer({"window": Peeking.start(1, fake_host.device)[0]}, "--steps", 3)
        count_captures(server)


def test_noise_check_allows_only_a_rare_last_bit():
    values = torch.linspace(1, 2, 10_000)

    def check(name, count, bits):
        changed = values.clone()
        changed.view(torch.int32)[:count] += bits
        same = {"normal": values, "uniform": values}
        return checks.noise_matches({**same, name: changed}, same)

    assert "1 of 10,000" in check("normal", 1, 1)
    for wrong in (("normal", 1, 2), ("normal", 100, 1), ("uniform", 1, 1)):
        with pytest.raises(Failed, match=wrong[0]):
            check(*wrong)


def test_every_result_is_printed_after_a_failure_or_a_crash(capsys):
    def raising(error):
        raise error

    planted = {
        "fails": lambda: raising(Failed("wrong")),
        "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "skips": lambda: raising(Skipped("no compiler")),
        "passes": lambda: "fine",
    }
    assert runner.run_all(planted, time.monotonic() + 600) == {"FAILED": 2, "skipped": 1, "passed": 1}
    assert [line.split(None, 2) for line in capsys.readouterr().out.splitlines()] == [
        ["FAILED", "fails", "Failed: wrong"],
        ["FAILED", "crashes", "its process ended with -9"],
        ["skipped", "skips", "no compiler"],
        ["passed", "passes", "fine"],
    ]


def test_checks_that_hang_are_ended_by_the_deadline(capsys):
    assert runner.run_all({"one": signal.pause, "two": signal.pause}, time.monotonic() + 0.1) == {"FAILED": 2}
    assert capsys.readouterr().out.count("did not end") == 2
