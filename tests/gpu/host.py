"""The machine under test: its device, its tools, and servers on it."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PATIENCE_SECONDS = 120
MIB = 1 << 20
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failed(Exception):
    """The server did the wrong thing."""


class Skipped(Exception):
    """The host lacks something that the check needs."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        expect(time.monotonic() < deadline, f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(0.02)


@dataclass(frozen=True)
class Host:
    device: torch.device
    folder: Path
    # Where servers run, if not where PyTorch does: a stand-in for a GPU can serve but can't host Python.
    stand_in: str | None = None

    @property
    def server_device(self) -> str:
        return self.stand_in or self.device.type

    @property
    def binary(self) -> Path:
        return self.folder / "stepserve"

    @property
    def environment(self) -> dict[str, str]:
        """Lends the binary this Python's libtorch. The host's own path may be what finds the driver."""
        paths = [str(Path(torch.__file__).parent / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
        kept = {name: value for name, value in os.environ.items() if not name.startswith("STEPSERVE_")}
        return {**kept, "LD_LIBRARY_PATH": ":".join(filter(None, paths)), "RUST_LOG": "info"}

    def install(self) -> None:
        self.binary.write_bytes(resources.files(__package__).joinpath("stepserve").read_bytes())
        self.binary.chmod(0o755)
        self.run("--version")

    def run(self, *args: object) -> str:
        done = subprocess.run(
            [self.binary, *map(str, args)], env=self.environment, capture_output=True, text=True, timeout=600
        )
        expect(done.returncode == 0, f"stepserve {args[0]}: {done.stderr.strip()}")
        return done.stdout

    @contextmanager
    def serve(self, model: Path, *args: object, device: str | None = None) -> Iterator["Server"]:
        """The device is named, so that a server which cannot use the GPU fails and does not fall back."""
        flags = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--log-format", "json"]
        flags += ["--device", device or self.server_device, "--threads", "1"]
        command = [self.binary, "serve", model, *flags, *args]
        with tempfile.NamedTemporaryFile(dir=self.folder) as log:
            process = subprocess.Popen(list(map(str, command)), env=self.environment, stdout=log, stderr=log)
            try:
                yield Server(self, model.name, process, Path(log.name))
            except Exception as error:
                ending = "\n".join(Path(log.name).read_text(errors="replace").splitlines()[-10:])
                raise Failed(f"{error}\nThe server's log ends:\n{ending}") from error
            finally:
                process.kill()
                process.wait()


class Server:
    """A ready server of one model. Its own command line is the client, since the host has no gRPC library."""

    def __init__(self, host: Host, model: str, process: subprocess.Popen[bytes], log: Path) -> None:
        self._host, self._model, self._pid, self._log = host, model, process.pid, log

        def ready() -> bool:
            expect(process.poll() is None, f"the server exited with {process.returncode}")
            return bool(self.logged("ready"))

        wait_until(ready, "the server to be ready")
        self._target = self.logged("listening")[-1]["address"]
        self._metrics = f"http://{self.logged('serving metrics')[-1]['address']}/metrics"

    def logged(self, message: str) -> list[dict[str, Any]]:
        lines = self._log.read_text(errors="replace").split("\n")[:-1]
        records = (json.loads(line) for line in lines if line.startswith("{"))
        return [record for record in records if record.get("message") == message]

    def call(self, command: str, *args: object) -> str:
        return self._host.run(command, "--target", self._target, *args)

    def infer(self, inputs: dict[str, Tensor], *args: object) -> dict[str, Tensor]:
        with tempfile.NamedTemporaryFile("w", suffix=".json", dir=self._host.folder) as file:
            json.dump({name: value.tolist() for name, value in inputs.items()}, file)
            file.flush()
            answer = json.loads(self.call("infer", *(["--input", file.name] if inputs else []), *args))
        return {name: torch.tensor(value) for name, value in answer["outputs"].items()}

    def complete(self, prompts: list[list[int]], **settings: object) -> list[list[int]]:
        """The new tokens of each prompt, all sent at once to a model whose words are its token ids."""
        body = json.dumps({"model": self._model, "prompt": prompts, "ignore_eos": True, **settings}).encode()
        url, headers = f"http://{self._target}/v1/completions", {"content-type": "application/json"}
        with NO_PROXY.open(urllib.request.Request(url, body, headers), timeout=PATIENCE_SECONDS) as answer:
            return [[int(word) for word in choice["text"].split()] for choice in json.load(answer)["choices"]]

    def metric(self, name: str) -> float:
        with NO_PROXY.open(self._metrics) as page:
            values = re.findall(rf"^stepserve_{name}(?:\{{.*\}})? (\S+)$", page.read().decode(), re.MULTILINE)
        expect(values, f"there is no metric {name}")
        return sum(map(float, values))

    def active_bytes(self) -> int:
        """Memory is released just after an answer is sent, so this waits for the gauge to hold still."""
        readings: list[float] = []

        def still() -> bool:
            readings.append(self.metric("memory_active_bytes"))
            return readings[-6:] == readings[-1:] * 6

        wait_until(still, "active bytes to hold still")
        return int(readings[-1])

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self._pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def count_captures(server: Server) -> int:
    """Fails unless every step that the server tried to capture was captured."""
    causes = [record.get("cause") for record in server.logged("running uncaptured")]
    expect(not causes, f"a step runs uncaptured: {causes[:1]}")
    count = len(server.logged("captured"))
    expect(count > 0, "no step was captured")
    return count
