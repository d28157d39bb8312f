"""The wheel tag of the oldest Linux that can run a binary."""

import os
import re
from pathlib import Path

from binary import output

# A manylinux tag names only glibc, but also promises a C++ runtime. By glibc's minor version, these are
# the newest symbols that the binary may ask of that runtime.
RUNTIMES = {
    28: {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    31: {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    34: {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    35: {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    39: {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}


def platform_tag(binary: Path) -> str:
    symbols = re.findall(r"Name: (\S+) +Flags", output("readelf", "--version-info", "--wide", binary))
    for glibc, runtime in RUNTIMES.items():
        if all(_provides({**runtime, "GLIBC": (2, glibc)}, symbol) for symbol in symbols):
            return f"manylinux_2_{glibc}_{os.uname().machine}"
    # This tag promises nothing about other machines.
    return f"linux_{os.uname().machine}"


def _provides(newest: dict[str, tuple[int, ...]], symbol: str) -> bool:
    library, _, version = symbol.rpartition("_")
    return (
        library in newest
        and re.fullmatch(r"[\d.]+", version) is not None
        and tuple(map(int, version.split("."))) <= newest[library]
    )
