"""Runs `serve` on something that it must refuse."""

import re

from harness import run


def refusal(*args, env=None):
    """What `serve` says as it exits with the code for bad input."""
    result = run("serve", *args, "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", env=env)
    assert result.returncode == 2, result.stderr
    assert "panicked" not in result.stderr
    return result.stderr


def blamed_line(message, folder):
    """The line of the folder's manifest that the message points at."""
    found = re.search(rf"{re.escape(str(folder))}/model\.toml:(\d+)", message)
    assert found, f"no file and line in {message!r}"
    return int(found[1])
