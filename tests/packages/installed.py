"""What any installed copy of the server must do."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import harness
import torch
from gpu.llama import Llama
from server.artifacts import package
from server.calls import assert_close, infer, normal
from server.compilable import Gru
from server.folders import write_model
from server.oracle import gru_rollout

RELEASE = ".".join(torch.__version__.split(".")[:2])


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def succeed(*command, **options):
    done = call(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def pack(script, folder, *args):
    return Path(succeed(sys.executable, harness.ROOT / "packaging" / script, harness.BINARY, folder, *args))


def fake_torch(folder, version):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    (folder / "torch/version.py").write_text(f"__all__ = ['__version__']\n__version__ = '{version}'\n")


def serve_every_kind_of_model(binary, folder):
    """Checks the answers against PyTorch, and returns the files that the server had mapped."""
    gru, llama = Gru(), Llama(torch.float32)
    write_model(folder / "scripted", gru, max_batch=4)
    write_model(folder / "compiled", gru, package=package(gru), max_batch=4)
    llama.save(folder / "llama")
    x, tokens = normal(0, 3, 8), [1, 2, 3]
    for _ in range(8):
        tokens.append(int(llama.logits(tokens)[-1].argmax()))

    args = ["--device", "cpu", "--threads", "1"]
    with mock.patch("harness.BINARY", binary), harness.Server(folder, args=args) as server:
        for model in ("scripted", "compiled"):
            assert_close(infer(server.client(), model, {"x": x}, steps=5)["y"], gru_rollout(gru, x, 5))
        said = harness.run("generate", "1 2 3", "--temperature", 0, "-n", 8, "--target", server.target)
        assert said.stdout.split() == [str(token) for token in tokens[3:]], said.stderr
        lines = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
    return {Path(line[line.index("/") :]) for line in lines if "/" in line and "(deleted)" not in line}
