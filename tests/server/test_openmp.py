"""How long OpenMP's threads spin, as libgomp itself reports it."""

import re
import subprocess

import pytest
from harness import BINARY, PATIENCE


def spins(variables):
    env = {"OMP_DISPLAY_ENV": "VERBOSE", **variables}
    result = subprocess.run([BINARY, "--version"], env=env, capture_output=True, text=True, timeout=PATIENCE)
    (count,) = re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)
    return int(count)


def test_threads_spin_across_the_gaps_of_a_step_but_not_for_a_time_slice():
    assert 2_000 <= spins({}) <= 100_000


@pytest.mark.parametrize(
    ("variables", "count"), [({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)]
)
def test_the_users_setting_wins(variables, count):
    assert spins(variables) == count
