"""How long OpenMP's threads spin, as libgomp itself reports it."""

import re
import subprocess

import pytest
from harness import BINARY, PATIENCE


@pytest.mark.parametrize(
    ("variables", "spins"),
    [({}, 1000), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)],
)
def test_threads_spin_briefly_unless_the_user_says_otherwise(variables, spins):
    env = {"OMP_DISPLAY_ENV": "VERBOSE", **variables}
    result = subprocess.run([BINARY, "--version"], env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr) == [str(spins)]
