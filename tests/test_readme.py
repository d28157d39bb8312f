"""The README's blocks, pasted in order into one shell."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import huggingface_hub
import numpy as np
from harness import BINARY, PATIENCE, ROOT
from huggingface_hub.errors import LocalEntryNotFoundError

BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "README.md").read_text())
HUB_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
]
NUMBER = r"\d+(?:\.\d+)?"


def download(repository):
    for file in HUB_FILES:
        try:
            huggingface_hub.hf_hub_download(repository, file, local_files_only=True)
        except LocalEntryNotFoundError:
            huggingface_hub.hf_hub_download(repository, file)


def paste(blocks, folder):
    """Returns what each block wrote to standard output, and the commands that failed."""
    # In place of the wheels, which tests/packages/slow_install.py installs.
    (folder / "bin").mkdir()
    (folder / "bin/stepserve").symlink_to(BINARY)

    # While a port is bound and not listening, only a server that names it can have it.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{reserved.getsockname()[1]}"
    script = "trap 'echo \"$? $BASH_COMMAND\" >>failed' ERR\n"
    for index, (language, code) in enumerate(blocks):
        if language == "python":
            code = f"python - <<'EOF'\n{code}EOF\n"
        script += f"exec >{index:02}.out 2>>log\n{code}"
    assert not re.search("800[12]", script.replace("127.0.0.1:8001", ""))
    script = script.replace("127.0.0.1:8001", address)
    env = {
        **{name: value for name, value in os.environ.items() if not name.startswith("STEPSERVE_")},
        "PATH": f"{folder}/bin:{sys.prefix}/bin:{os.defpath}",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "PYTHONPATH": str(ROOT / "python"),
        "HF_HUB_OFFLINE": "1",
        "STEPSERVE_LISTEN": address,
        "STEPSERVE_TARGET": address,
        "STEPSERVE_METRICS": f"unix:{folder}/metrics",
        "STEPSERVE_WAIT": f"{PATIENCE}s",
    }
    (folder / "failed").touch()
    script += "jobs -pr >running\n"
    with (
        reserved,
        subprocess.Popen(
            ["bash", "-c", script], cwd=folder, env=env, stdin=subprocess.DEVNULL, start_new_session=True
        ) as shell,
    ):
        try:
            shell.wait(10 * PATIENCE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            printed = [path.read_text() for path in sorted(folder.glob("*.out"))]
            print(*printed, (folder / "log").read_text(), sep="\n-----\n")
    assert (folder / "running").read_text() == "", "a server was left running"
    return printed, (folder / "failed").read_text().splitlines()


def find(shown, printed):
    """The numbers of the lines `shown`, as they were printed. Their last digits depend on the CPU."""
    pattern = f"({NUMBER})".join(map(re.escape, re.split(NUMBER, shown.strip())))
    found = re.search(pattern, printed)
    assert found, f"expected {shown!r} in {printed!r}"
    numbers = np.array(found.groups(), float)
    np.testing.assert_allclose(numbers, np.array(re.findall(NUMBER, shown), float), rtol=1e-5)
    return numbers


def test_blocks_run_in_order_and_print_what_the_readme_shows(tmp_path_factory):
    # The first block builds and installs the project.
    (_, build), *rest = BLOCKS
    assert all(line.startswith(("make ", "pip install ")) for line in build.splitlines())
    commands, shown = [], {}
    for language, code in rest:
        if language == "text":
            shown[len(commands) - 1] = code
        else:
            commands.append((language, code))
            shown.update({len(commands) - 1: text for text in re.findall(r"print.*  # (.*)", code)})
        for repository in re.findall(r"hf:(\S+)", code):
            download(repository)

    printed, failed = paste(commands, tmp_path_factory.mktemp("readme"))
    assert [line.split()[:3] for line in failed] == [["1", "stepserve", "replay"]]
    last, table, *_ = [find(text, printed[index]) for index, text in shown.items()]
    assert len(shown) == 7

    _, steps, *levels = table[2:].reshape(-1, 4).T
    np.testing.assert_allclose(levels, 1 + np.outer([-1, 4], 0.9 ** (steps + 1)), rtol=1e-5)
    np.testing.assert_allclose(last, table[-2:], rtol=1e-5)
    assert np.abs(np.diff(levels)).min() > 0.05, "the example has converged"
