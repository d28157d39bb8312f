"""Builds the two stand-ins for a GPU, and reads their log.

    gpu = Mock(tmp_path)  # or Fake(tmp_path)
    with gpu.serve(folder) as server, gpu.watch() as calls:
        ...
    assert calls.count("synchronize") == 1

The mock replaces NVIDIA's libraries under the real libtorch_cuda.so. It logs every call and computes nothing.
The fake replaces libtorch_cuda.so. It computes on the CPU, as late as CUDA may, and replays captures.
"""

import contextlib
import functools
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from harness import Server, wait_until
from server.artifacts import cached

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent


def _library(part, name, *flags):
    def build(path):
        compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O0", "-shared", "-fPIC"]
        source = HERE / part / f"{part}.cpp"
        subprocess.run([*compiler, f"-Wl,-soname,{name}", source, "-o", path, *flags], check=True)

    sources = [path.read_text() for path in sorted((HERE / part).iterdir())]
    return cached(f"{part}.so", "".join([*sources, *flags]), build)


@functools.cache
def mock_library():
    # NVIDIA's package has the runtime's headers, except for the `crt` folder that comes with Triton.
    headers = [path.parent for path in TORCH.parent.glob("nvidia/*/include/driver_types.h")]
    headers.append(TORCH.parent / "triton/backends/nvidia/include")
    if not (TORCH / "lib/libtorch_cuda.so").exists() or not headers[-1].is_dir():
        pytest.skip("the stand-ins need PyPI's PyTorch, which has CUDA's headers and libraries")
    return _library("mock", "libcuda.so.1", "-Wl,-Bsymbolic", *(f"-isystem{path}" for path in headers))


@functools.cache
def fake_library():
    libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    return _library("fake", "libtorch_cuda.so", "-DNDEBUG", f"-isystem{TORCH}/include", *libraries)


class Call(NamedTuple):
    """A line of the log.

    kind           detail
    launch         the kernel
    copy           such as `pinned>device 64`; the other places are `pageable` and `device`
    replay         the graph
    synchronize    `stream`, `device` or `event`
    capture        `begin`, `end` or `invalidated`
    recorded       a launch or a copy that a capture only recorded
    illegal        a call that a capture in progress forbids
    held           a synchronisation that the test holds up
    event          `record` or `wait`
    allocate, free, pin    the bytes

    The fake logs only `replay`, `synchronize`, `capture`, `illegal` and `held`.
    """

    thread: str
    stream: int
    kind: str
    detail: str


class Calls(list):
    def of(self, *kinds):
        return Calls(call for call in self if call.kind in kinds)

    def count(self, *kinds):
        return len(self.of(*kinds))

    @property
    def device_calls(self):
        return self.count("launch", "copy", "replay", "event")

    @property
    def pageable_copies(self):
        return sum("pageable" in call.detail for call in self.of("copy"))


class Mock:
    """One mock GPU, whose log and switches are files in `folder`. Its memory always reads as zeros."""

    def __init__(self, folder, *, total_mib=16384, others_mib=0, capability=90, gpus=1):
        self._folder = Path(folder, "gpu")
        self._folder.mkdir()
        self._log = self._folder / "calls"
        self._log.touch()
        (self._folder / "libnvidia-ml.so.1").symlink_to(mock_library())
        self.env = {
            "LD_PRELOAD": str(mock_library()),
            "LD_LIBRARY_PATH": str(self._folder),
            "MOCK_LOG": str(self._log),
            "MOCK_POISON": str(self._folder / "poison"),
            "MOCK_HOLD_CAPTURE": str(self._folder / "hold"),
            "MOCK_HOLD_WAITS": str(self._folder / "wait"),
            "MOCK_TOTAL_MIB": str(total_mib),
            "MOCK_OTHERS_MIB": str(others_mib),
            "MOCK_CAPABILITY": str(capability),
            "MOCK_GPUS": str(gpus),
        }

    def serve(self, *models, args=(), env=None, device="cuda", wait=True):
        return Server(*models, args=["--device", device, *args], env={**self.env, **(env or {})}, wait=wait)

    def calls(self, offset=0):
        lines = self._log.read_bytes()[offset:].decode().split("\n")[:-1]
        fields = (line.split("\t") for line in lines)
        return Calls(Call(thread, int(stream), kind, detail) for thread, stream, kind, detail in fields)

    @contextlib.contextmanager
    def watch(self):
        """Gives a list that, once the block has ended, holds the calls made during it."""
        offset, calls = self._log.stat().st_size, Calls()
        yield calls
        calls.extend(self.calls(offset))

    def poison(self):
        """From now on calls fail with a device-side assert."""
        (self._folder / "poison").touch()

    def holding_captures(self):
        """No capture on the mock ends before the block does."""
        return self._switched("hold")

    def together(self, server, typed, model, requests):
        """Begins a `Generate` call with each set of fields. All wait, in order, before any runs."""
        with self._switched("wait"):
            offset = self._log.stat().st_size
            first = typed.begin(model=model, token_ids={"ids": [1, 2]}, sampling={"max_tokens": 1})
            wait_until(lambda: self.calls(offset).of("held"), "a step to be held")
            calls = []
            for fields in requests:
                calls.append(typed.begin(model=model, **fields))
                wait_until(
                    lambda: server.metric("stepserve_requests_waiting", model=model) >= len(calls),
                    "the request to arrive",
                )
        list(first)
        return calls

    @contextlib.contextmanager
    def _switched(self, name):
        (self._folder / name).touch()
        try:
            yield
        finally:
            (self._folder / name).unlink()


class Fake(Mock):
    """One fake GPU, with the mock as its driver. A kernel that fails, as on a bad index, poisons it."""

    def __init__(self, folder, *, abort_on_free=False, **settings):
        """With `abort_on_free`, freeing a tensor of a poisoned device ends the process."""
        super().__init__(folder, **settings)
        if abort_on_free:
            self.env["FAKE_ABORT_ON_FREE"] = "1"
        self.env["LD_PRELOAD"] += f":{fake_library()}"
        self.env["FAKE_REFUSE_CAPTURES"] = str(self._folder / "refuse")
        self.env["FAKE_CROWDED"] = str(self._folder / "crowded")
        self.env["FAKE_LOSE_REPLAYS"] = str(self._folder / "lose")

    def crowded(self):
        """Within the block, no new tensor fits for as long as there is a graph."""
        return self._switched("crowded")

    def refusing_captures(self):
        return self._switched("refuse")

    def losing_replays(self):
        """Within the block, a replay does nothing."""
        return self._switched("lose")
