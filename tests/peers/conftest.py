"""These tests install their peers with the benchmarks' own code."""

import sys

from harness import ROOT

sys.path.append(str(ROOT / "benches"))
