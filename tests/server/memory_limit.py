"""Limits on a server's resident memory. Nothing enforces them, so tests read the peak."""

import contextlib
import os
import re
import subprocess
from pathlib import Path


def limited_to(size, folder):
    """The environment that tells a server that its cgroup has this memory limit."""
    library, file = folder / "memory_limit.so", folder / "memory.max"
    file.write_text(f"{size}\n")
    source = Path(__file__).with_suffix(".cpp")
    compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC"]
    subprocess.run([*compiler, source, "-o", library, "-ldl"], check=True)
    return {"LD_PRELOAD": library, "MEMORY_LIMIT_FILE": file}


def peak_bytes(server):
    """The most resident memory that the server has had."""
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@contextlib.contextmanager
def grows_less_than(server, size):
    """Resident memory must never rise by `size` during the block, even if it has fallen again by the end."""
    # This lowers the kernel's record of the peak to what is resident now.
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")
    before = peak_bytes(server)
    yield
    assert peak_bytes(server) - before < size
