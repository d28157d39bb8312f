"""`serve`, and the client that owns its server."""

import math
import time
import weakref

from .._client.client import Client
from .._client.connection import RequestError
from .command import Command, Flag, Model
from .process import Process

_POLL_SECONDS = 0.01
# How long a probe may take before we look again at whether the server has ended.
_PROBE_SECONDS = 0.2


class LocalClient(Client):
    """A `Client` with a server of its own, which `close` stops. `stepserve.serve` makes one."""

    def __init__(self, process: Process, token: str | None) -> None:
        super().__init__(process.target, token=token)
        self._process = process
        # Sequences and streams hold the connection, and may outlive this object. This also runs at exit.
        self._stop = weakref.finalize(self._connection, process.stop)

    @property
    def target(self) -> str:
        """The server's address, `unix:PATH`, for an `AsyncClient` or any other client."""
        return self._process.target

    @property
    def log(self) -> str:
        """The last mebibyte of the server's log. It can still be read after `close`."""
        return self._process.log()

    def close(self) -> None:
        """Cancels the calls in progress, stops the server, and waits until it has ended."""
        try:
            super().close()
        finally:
            self._stop()


def serve(folder: Model, *others: Model, timeout: float | None = None, **flags: Flag) -> LocalClient:
    """Starts a server on a private socket, and returns its client once the models are ready.

    The server stops when the client is closed, as at the end of a `with` block, or is no longer referred
    to, and when Python ends in any way. An interrupt does not stop it.

    Args:
        folder, others: Each is a model folder, a GGUF file, a folder of those, or `hf:ORG/NAME[:FILE.gguf]`.
        timeout: Seconds to wait for the models. By default there is no limit.
        flags: Those of `stepserve serve`, such as `memory="1GiB"` or `state_dir="state"`. True turns a
            switch on, a list repeats a flag, and None leaves it out. `listen` adds to the private socket.

    Raises:
        RuntimeError: The server did not start. The message is its own.
        FileNotFoundError: There is neither a stepserve-server wheel nor a `stepserve` on `PATH`.
        TimeoutError: The models were not ready in time.
    """
    if timeout is not None and not isinstance(timeout, int | float):
        raise TypeError(f"timeout: expected seconds as a number, got {timeout!r}")
    command = Command([folder, *others], flags)
    process = Process(command)
    deadline = math.inf if timeout is None else time.monotonic() + timeout

    def pause() -> None:
        if process.has_ended():
            raise RuntimeError(f"the server did not start: {process.problems() or 'it gave no reason'}")
        if time.monotonic() >= deadline:
            last = "\n".join(process.log().splitlines()[-3:]) or "(nothing)"
            raise TimeoutError(f"the server was not ready after {timeout} s; its log ends with:\n{last}")
        time.sleep(_POLL_SECONDS)

    stop = process.stop
    try:
        # gRPC would wait for a second after a failure to connect.
        while not process.socket.exists():
            pause()
        client = LocalClient(process, command.token())
        stop = client.close
        while not _is_ready(client):
            pause()
    except BaseException:
        stop()
        raise
    return client


def _is_ready(client: Client) -> bool:
    try:
        client.wait_ready(_PROBE_SECONDS)
    except RequestError as error:
        # Any other status may come from a server that is failing its start, and is about to say why.
        if error.code == "UNAUTHENTICATED":
            raise
        return False
    return True
