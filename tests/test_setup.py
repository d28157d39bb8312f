"""The tests run a binary that checks itself, under the settings that users have."""

import re

import pytest
from harness import BINARY, run


# The compiler includes each of these messages only along with the checks that print it.
@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ("debug assertions", b"unsafe precondition(s) violated"),
        ("overflow checks", b"attempt to multiply with overflow"),
    ],
)
def test_binary_was_built_with_its_checks(checks, message):
    if message not in BINARY.read_bytes():
        pytest.fail(f"{BINARY} has no {checks}: `make test` builds one that has")


def test_servers_threads_spin_as_they_do_for_users():
    settings = run("--version", env={"OMP_DISPLAY_ENV": "VERBOSE"}).stderr
    assert int(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", settings)[-1]) > 0
