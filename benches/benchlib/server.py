"""Servers of the Open Inference Protocol on loopback, all started and timed in the same way."""

import contextlib
import http.client
import json
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tritonclient.grpc as grpcclient

from benchlib import BINARY, BenchError
from benchlib.install import run
from benchlib.process import Child, launch

HOST = "127.0.0.1"
# Long enough to download a model.
_PATIENCE_SECONDS = 600
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Server:
    child: Child
    target: str
    model: str
    client: grpcclient.InferenceServerClient
    ready_seconds: float

    @property
    def version(self) -> str:
        return str(self.client.get_server_metadata().version)

    def metric(self, name: str) -> float:
        """The sum of the samples that stepserve has of a metric."""
        command = self.child.process.args
        assert isinstance(command, list)
        with contextlib.closing(
            http.client.HTTPConnection(command[command.index("--metrics") + 1])
        ) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        if not (values := [float(line.split()[-1]) for line in lines if line.startswith(f"{name}{{")]):
            raise BenchError(f"stepserve has no metric {name}")
        return sum(values)

    def ask(self, subcommand: str) -> Any:
        """The JSON that `stepserve SUBCOMMAND` prints about this server."""
        return json.loads(run(BINARY, subcommand, "--target", self.target, "--json"))


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def serve(
    name: str, command: Sequence[object], port: int, model: str, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Launches `command` and waits until it says that `model` is ready."""
    target = f"{HOST}:{port}"
    with launch(name, command, env) as child:
        # A gRPC channel backs off for a second after a refusal, so wait on the bare port first.
        while not _is_open(port):
            _pause(child)
        with grpcclient.InferenceServerClient(target) as client:
            while not _is_ready(client, model):
                _pause(child)
            yield Server(child, target, model, client, time.perf_counter() - child.launched)


def stepserve(
    source: object, model: str, *flags: object, name: str = "stepserve", env: Mapping[str, str] | None = None
) -> contextlib.AbstractContextManager[Server]:
    if not BINARY.is_file():
        raise BenchError(f"{BINARY} is missing: run `make build`")
    port, metrics = free_ports(2)
    addresses = ["--listen", f"{HOST}:{port}", "--metrics", f"{HOST}:{metrics}"]
    return serve(name, [BINARY, "serve", source, *addresses, *flags], port, model, env)


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _is_ready(client: grpcclient.InferenceServerClient, model: str) -> bool:
    try:
        return bool(client.is_model_ready(model))
    except grpcclient.InferenceServerException:
        return False  # A server whose model fails to load exits, and its log says why.


def _pause(child: Child) -> None:
    if child.process.poll() is not None:
        raise child.failure(f"exited with {child.process.returncode}")
    if time.perf_counter() - child.launched > _PATIENCE_SECONDS:
        raise child.failure(f"was not ready after {_PATIENCE_SECONDS} s")
    time.sleep(_POLL_SECONDS)
