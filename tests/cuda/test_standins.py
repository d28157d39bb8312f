"""Each stand-in catches the faults that it is there for."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda.standins import Fake, Mock
from harness import PATIENCE
from server.calls import assert_close, f32, infer, normal
from server.compilable import Gru
from server.folders import write_model
from server.oracle import gru_rollout
from torch import nn

CASES = [
    "missing_wait",
    "pinned_buffer_reused_too_soon",
    "missing_wait_for_another_stream",
    "stale_pointer",
    "capture_taken_for_a_run",
]


def python(gpu, *args):
    return subprocess.run(
        [sys.executable, *args], env=gpu.env, capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.fixture(scope="module")
def readings(tmp_path_factory):
    done = python(Fake(tmp_path_factory.mktemp("fake")), Path(__file__).with_name("planted.py"), *CASES)
    assert done.returncode == 0, done.stderr
    values = [float(word) for word in done.stdout.split()]
    return dict(zip(CASES, zip(values[::2], values[1::2], strict=True), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_fake_turns_a_planted_fault_into_a_wrong_number(readings, case):
    sound, faulty = readings[case]
    assert sound == 7
    assert faulty != 7


def test_the_fake_computes_what_the_cpu_does(tmp_path):
    x = normal(0, 3, 8)
    with Fake(tmp_path).serve(write_model(tmp_path / "gru", Gru(), max_batch=4)) as server:
        assert_close(infer(server.client(), "gru", {"x": x}, steps=5)["y"], gru_rollout(Gru(), x, 5))


class Planted(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [1] }]
        output = [{ name = "y", dtype = "float32", shape = [1] }]
    """

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        if self.fault == "synchronize":
            return x + float(x.sum())
        if self.fault == "pageable":
            return x + torch.ones(1).to(x.device, non_blocking=True)
        return x + 1


def test_the_mock_counts_a_planted_synchronisation_and_a_pageable_copy(tmp_path):
    gpu, counts = Mock(tmp_path), {}
    folders = [
        write_model(tmp_path / fault, Planted(fault)) for fault in ("sound", "synchronize", "pageable")
    ]
    with gpu.serve(*folders) as server:
        for folder in folders:
            with gpu.watch() as calls:
                infer(server.client(), folder.name, {"x": f32([[1]])})
            counts[folder.name] = (calls.count("synchronize"), calls.pageable_copies)
    synchronisations, copies = counts["sound"]
    assert counts["synchronize"] == (synchronisations + 1, copies)
    assert counts["pageable"] == (synchronisations, copies + 1)


def test_the_mock_faults_when_the_host_reads_device_memory(tmp_path):
    script = """if True:
        import ctypes
        address = ctypes.c_void_p()
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(address), ctypes.c_size_t(4)) == 0
        print("allocated", flush=True)
        ctypes.string_at(address, 4)
    """
    done = python(Mock(tmp_path), "-c", script)
    assert (done.stdout, done.returncode) == ("allocated\n", -signal.SIGSEGV)
