"""The Trim call and `--low-memory` give resident memory back, and leave state alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import Server, run, wait_until
from server.calls import Sequence, f32, infer
from server.folders import write_model
from torch import nn

MIB = 1 << 20


class Bulky(nn.Module):
    """Both its messages and its tensors are as large as `ballast`."""

    tensors = """
        input = [
            { name = "ballast", dtype = "float32", shape = [-1], max_shape = [16777216] },
            { name = "count", dtype = "float32", shape = [], feed = "counted", init = "zeros" },
        ]
        output = [
            { name = "echo", dtype = "float32", shape = [-1] },
            { name = "counted", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, ballast, count):
        return torch.neg(ballast), count + 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("trim") / "bulky", Bulky())


def burst(server):
    """Returns resident bytes from before it."""
    infer(server.client(), "bulky", {"ballast": f32([[1]])})
    resident = server.resident_bytes()
    infer(server.client(), "bulky", {"ballast": np.ones((1, 8 * MIB), np.float32)})
    return resident


def test_trim_returns_tensors_and_messages_to_the_system_between_steps(model):
    with Server(model, args=["--device", "cpu", "--admin"]) as server:
        resident = burst(server)
        # The two cached tensors are 64 MiB, and the heap moves by a few on its own.
        assert server.resident_bytes() - resident > 56 * MIB
        trimmed = json.loads(run("trim", "--target", server.target, "--json").stdout)

        assert trimmed["reserved_bytes_before"] > 64 * MIB and trimmed["reserved_bytes_after"] < MIB
        assert trimmed["resident_bytes_before"] - trimmed["resident_bytes_after"] > 56 * MIB
        assert server.resident_bytes() - resident < 12 * MIB
        assert server.metric("stepserve_memory_reserved_bytes") == trimmed["reserved_bytes_after"]

        sequence = Sequence(server.client(), "bulky", 1)
        sequence({"ballast": f32([[1]])})
        with ThreadPoolExecutor() as pool:
            trimming = pool.submit(run, "trim", "--target", server.target)
            while not trimming.done():
                answer = sequence(steps=1000, every=1000)
        assert "Steps paused for" in trimming.result().stdout
        assert answer["counted"][0, 0] == answer.parameters["position"]


def test_low_memory_returns_them_unasked_and_trim_needs_admin(model):
    with Server(model, args=["--device", "cpu", "--low-memory"]) as server:
        resident = burst(server)
        assert server.metric("stepserve_memory_peak_bytes") >= 64 * MIB
        wait_until(lambda: server.resident_bytes() - resident < 12 * MIB, "the pages to go back")

        refused = run("trim", "--target", server.target)
        assert refused.returncode == 1
        assert "start the server with --admin (PermissionDenied)" in refused.stderr
