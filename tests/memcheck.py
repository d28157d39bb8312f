"""Runs the native code under valgrind: its unit tests, and then a server. `make memcheck` calls it.

The one argument is the executable of the library's unit tests.
"""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# valgrind has no AVX-512, so no package may be compiled for it.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
os.environ["TORCHINDUCTOR_CPP_MARCH"] = "x86-64-v3"
os.environ.setdefault("STEPSERVE_TEST_PATIENCE", "300")

import numpy as np
import torch
from harness import Server
from server import artifacts
from server.calls import Sequence, assert_close, assert_same, fails, i64, infer, normal
from server.compilable import Gru
from server.folders import write_model
from server.oracle import eager
from server.programs import Echo, Fragile
from server.test_odd_outputs import Flat
from text import folders
from text.calls import GREEDY, complete_all, some_ids

FOUND_ERRORS = 99
VALGRIND = [
    "valgrind",
    "--quiet",
    f"--error-exitcode={FOUND_ERRORS}",
    # Or a thread that spins would starve the one that it waits for.
    "--fair-sched=yes",
    "--read-inline-info=no",
    # By default a vector's load may run past a buffer's end.
    "--partial-loads-ok=no",
    f"--suppressions={Path(__file__).with_suffix('.supp').resolve()}",
]
LEAKS = ["--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]
UNIT_TESTS = ["torch::", "kernels::", "llm::model::tests::tuned_", "llm::model::tests::invalid_steps"]


def check_the_checker(executable):
    """These tests stray on purpose: one byte past each kind of buffer, and into a freed tensor."""
    command = [*VALGRIND, "--show-error-list=yes", executable, "--ignored", "stray_accesses"]
    result = subprocess.run(command, capture_output=True, text=True)
    seen = set(re.findall(r"Invalid (\w+ of size \d+)", result.stderr))
    assert seen == {"write of size 1", "read of size 1", "read of size 4"}, (
        f"valgrind missed a stray access. Were its headers installed before the build?\n{result.stderr}"
    )
    assert "ERROR SUMMARY: 5 errors" in result.stderr, result.stderr


def check_unit_tests(executable):
    subprocess.run([*VALGRIND, executable, "--test-threads=1", *UNIT_TESTS], check=True)


class CheckedServer(Server):
    def __init__(self, *models, args):
        super().__init__(*models, args=args)
        self._command = [*VALGRIND, *LEAKS, *self._command]


class Greedy(Echo):
    def forward(self, x):
        return x.repeat(1, x.size(1))


def write_models(root):
    write_model(root / "package", Gru(), package=artifacts.package(Gru()), max_batch=3)
    for name, module in {"echo": Echo(), "fragile": Fragile(), "flat": Flat(), "greedy": Greedy()}.items():
        write_model(root / name, module, max_batch=3)
    folders.write_random(root / "llama")


def run_steps(client):
    x = normal(1, 5, 8)
    assert_close(infer(client, "package", {"x": x})["y"], eager(Gru(), x, np.zeros((5, 16), np.float32))[0])
    # The widest is mapped on its own.
    for width in (1, 17, 1025, 40001):
        x = normal(width, 2, width)
        assert_same(infer(client, "echo", {"x": x})["y"], x)
    assert not infer(client, "flat", {"x": normal(2, 2, 3)})["slope"].any()
    sequence = Sequence(client, "fragile", 1)
    sequence({"poison": i64([0])}, steps=3)
    with fails("INTERNAL", "unlucky"):
        sequence({"poison": i64([13])})
    sequence.end()
    with fails("RESOURCE_EXHAUSTED", "--memory"):
        infer(client, "greedy", {"x": normal(3, 1, 9999)})
    prompts = [some_ids(length, length) for length in (1, 15, 33)]
    answers = complete_all(client, "llama", prompts, {**GREEDY, "max_tokens": 3})
    assert [len(answer.tokens) for answer in answers] == [3] * len(prompts)


def change_models(client, root):
    client.load_model("package")
    # It passes for TorchScript, so libtorch itself refuses it.
    with zipfile.ZipFile(root / "echo/model.pt", "w") as program:
        program.writestr("model/constants.pkl", "")
    with fails("INVALID_ARGUMENT", "does not load"):
        client.load_model("echo")
    for folder in root.iterdir():
        client.unload_model(folder.name)


def check_server(_):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_models(root)
        args = ["--device", "cpu", "--threads", 2, "--memory", "32MiB", "--step-tokens", 19, "--admin"]
        with CheckedServer(root, args=args) as server:
            with server.client() as client:
                run_steps(client)
                change_models(client, root)
            server.terminate()
            exit_code = server.wait_for_exit()
        assert exit_code == 0, server.log_text


if __name__ == "__main__":
    for check in (check_the_checker, check_unit_tests, check_server):
        check(sys.argv[1])
        print(f"{check.__name__}: ok", flush=True)
