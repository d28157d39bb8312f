"""Fixtures that are slow to compile, kept under target/test-models by source and PyTorch version."""

import fcntl
import functools
import hashlib
import inspect
import os
import subprocess
from pathlib import Path

import torch
from harness import ROOT

CACHE = ROOT / "target/test-models"


def cached(name, source, build):
    target = torch.backends.cpu.get_cpu_capability() + os.environ.get("TORCHINDUCTOR_CPP_MARCH", "")
    recipe = (source + torch.__version__ + target).encode()
    path = CACHE / f"{hashlib.sha256(recipe).hexdigest()[:16]}-{name}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            # Renamed when whole, so that an interrupted build is never taken for a finished one.
            partial = path.with_name(f"partial-{name}")
            build(partial)
            partial.rename(path)
    return path


def export(module):
    example = module.example()
    batch = torch.export.Dim("batch")
    return torch.export.export(module.eval(), example, dynamic_shapes=[{0: batch} for _ in example])


def package(module):
    """`module` compiled by AOTInductor with PyTorch's default settings."""

    def build(path):
        torch._inductor.aoti_compile_and_package(export(module), package_path=str(path))

    source = inspect.getsource(inspect.getmodule(module)) + inspect.getsource(export)
    return cached(f"{type(module).__name__.lower()}.pt2", source, build)


@functools.cache
def ops_library():
    """The library of ops.cpp, loaded into this process too so that programs which call it can be scripted."""
    source = Path(__file__).with_name("ops.cpp")
    home = Path(torch.__file__).parent

    def build(path):
        compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", f"-I{home}/include"]
        libraries = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiler, source, "-o", path, *libraries], check=True)

    path = cached("libtesting.so", source.read_text(), build)
    torch.ops.load_library(path)
    return path
