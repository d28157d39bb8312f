"""Chooses the shared libraries that an archive carries."""

import re
import sys
from pathlib import Path

from binary import Binary, output

# Every host has its own C and C++ runtime and zlib, and the NVIDIA driver must be the host's.
HOST = re.compile(r"(ld-linux.*|lib(c|m|z|dl|rt|util|pthread|gcc_s|stdc\+\+|cuda|nvidia-ml))\.so")

# Opened by name while running, so ldd does not list them.
CUDA_PLUGINS = (
    "libtorch_cuda*.so",
    "libcaffe2_nvrtc.so",
    "libcudnn*.so.*",
    "libnvrtc-builtins*.so.*",
    "libnvJitLink*.so.*",
)


def needed(binary: Binary, device: str) -> dict[str, Path]:
    """Each library, by the name under which it is loaded."""
    found = _closure(binary.path, binary)
    if device == "cuda":
        cuda = binary.libraries / "libtorch_cuda.so"
        if not cuda.exists():
            sys.exit(f"error: {cuda} is missing; build against a PyTorch with CUDA, or use DEVICE=cpu")
        folders = {path.parent for path in _closure(cuda, binary).values()}
        for plugin in sorted(path for f in folders for pattern in CUDA_PLUGINS for path in f.glob(pattern)):
            found |= {plugin.name: plugin, **_closure(plugin, binary)}
    return dict(sorted(found.items()))


def _closure(path: Path, binary: Binary) -> dict[str, Path]:
    listing = output("ldd", path, LD_LIBRARY_PATH=str(binary.libraries))
    found = {}
    for name, place in re.findall(r"^\s(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE):
        if HOST.match(Path(name).name):
            continue
        if place == "not found":
            sys.exit(f"error: {path} needs {name}, which was not found; install PyTorch again")
        found[name] = Path(place)
    return found
