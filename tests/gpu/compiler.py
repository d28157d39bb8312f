"""What AOTInductor needs beside PyTorch: a C++ compiler and, for a GPU, something like a CUDA toolkit."""

import os
import re
import shutil
from importlib import util
from pathlib import Path

from .host import Host, Skipped

# CUDA's 16-bit types use one macro from a header that Triton lacks. Host code takes its second branch,
# which may or may not be in brackets.
_NV_TARGET = """\
#pragma once
#define NV_MARK(...) NV_MARK __VA_ARGS__
#define NV_NO_NV_MARK
#define NV_PASTE(...) NV_NO_##__VA_ARGS__
#define NV_UNMARK(...) NV_PASTE(__VA_ARGS__)
#define NV_IF_ELSE_TARGET(condition, device, host) { NV_UNMARK(NV_MARK host) }
"""


def need_compiler(host: Host) -> None:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise Skipped("AOTInductor needs a C++ compiler; install g++")
    toolkit = {"CUDA_HOME", "CUDA_PATH"} & os.environ.keys() or shutil.which("nvcc")
    if host.device.type == "cpu" or toolkit or Path("/usr/local/cuda/include/cuda.h").exists():
        return
    # Triton comes with PyTorch, and has CUDA's headers.
    triton = util.find_spec("triton")
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())
    if not (triton and triton.origin and driver):
        raise Skipped("AOTInductor needs CUDA's headers; set CUDA_HOME to a CUDA toolkit")
    home = host.folder / "cuda"
    if not home.exists():
        write_headers(Path(triton.origin).parent, home / "include")
        (home / "lib64").mkdir()
        (home / "lib64/libcuda.so").symlink_to(driver[0])
    os.environ["CUDA_HOME"] = str(home)


def write_headers(triton: Path, folder: Path) -> None:
    shutil.copytree(triton / "backends/nvidia/include", folder)
    (folder / "nv").mkdir(exist_ok=True)
    if not (folder / "nv/target").exists():
        (folder / "nv/target").write_text(_NV_TARGET)
