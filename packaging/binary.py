"""What a built stepserve says about itself, and a copy of it that can move."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def output(*command: str | Path, **variables: str) -> str:
    # The caller's library path must not decide what is packed.
    env = {**os.environ, "LD_LIBRARY_PATH": "", "LC_ALL": "C", **variables}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {command[0]} failed: {done.stderr.strip()}")
    return done.stdout


class Binary:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        rpath = re.search(r"Library rpath: \[(/.+)\]", output("readelf", "--dynamic", self.path))
        if not rpath:
            sys.exit(f"error: {path} names no libtorch; expected the binary that `make build` leaves")
        self.libraries = Path(rpath[1])
        self.version = output(self.path, "--version").split()[-1]
        header = (self.libraries.parent / "include/torch/headeronly/version.h").read_text()
        self.torch = ".".join(re.findall(r"#define TORCH_VERSION_M(?:AJ|IN)OR (\d+)", header))

    def name(self, kind: str) -> str:
        return f"stepserve-{self.version}-torch{self.torch}-{os.uname().machine}-{kind}"

    def relocatable(self) -> bytes:
        """The same binary, looking for libraries beside itself and not where it was built.

        The new path fits in the old one's place, so this needs neither a second link nor patchelf.
        """
        old, new = b"\0%b\0" % bytes(self.libraries), b"\0$ORIGIN\0"
        if len(old) < len(new):
            sys.exit(f"error: cannot relocate from {self.libraries}; build with libtorch at a longer path")
        # The first match is in the dynamic string table, which comes before any data.
        return self.path.read_bytes().replace(old, new + old[len(new) :], 1)
