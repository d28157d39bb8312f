"""What a connection to a server is, whether it blocks or not: its credentials, its calls and their errors."""

import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import grpc

from . import schema
from .schema import Method

T = TypeVar("T")
File = str | PathLike[str]

_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Behind a load balancer a connection is a replica, so clients share none, and none is closed when idle.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    # By default, a server that has just started is found after a pause of 1 to 120 s.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
)


class RequestError(Exception):
    """The server refused or failed a request, or could not be reached.

    Attributes:
        code: The name of the gRPC status, such as `"NOT_FOUND"`.
        reason: The cause where the server names one, such as `"unknown_sequence"`, and otherwise None.
    """

    def __init__(self, code: str, message: str, reason: str | None = None) -> None:
        super().__init__(code, message)
        self.code, self.reason = code, reason

    def __str__(self) -> str:
        return f"{self.code}: {self.args[1]}"

    def about(self, subject: str) -> "RequestError":
        return RequestError(self.code, f"{subject}: {self.args[1]}", self.reason)


def credentials(ca: File | None, cert: File | None, key: File | None) -> Any:
    """gRPC would report a bad file only as a failure to connect, so `ssl` reads each first."""
    if (cert is None) != (key is None):
        raise ValueError("tls_cert and tls_key go together: give both or neither")
    contents = [None if file is None else Path(file).read_bytes() for file in (ca, key, cert)]
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca is not None:
            trial.load_verify_locations(ca)
    except ssl.SSLError as error:
        raise ValueError(f"tls_ca: expected PEM certificates in {ca}") from error
    try:
        if cert is not None:
            trial.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise ValueError(
            f"tls_cert, tls_key: expected a PEM certificate in {cert} and its unencrypted key in {key}"
        ) from error
    return grpc.ssl_channel_credentials(*contents)


def _token_headers(token: str | None) -> tuple[tuple[str, str], ...]:
    if token is None:
        return ()
    # A token that was read from a file ends with a newline.
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("token: expected one line of ASCII text")
    return (("authorization", f"Bearer {token}"),)


class Deadline:
    """One `timeout` over several calls."""

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)


class Connection(ABC):
    """Takes and returns protobuf messages. A call in progress is gRPC's own object, which has `cancel`."""

    def __init__(self, target: str, tls: Any, server_name: str | None, token: str | None) -> None:
        if not target or target.lower().startswith(("http://", "https://", "grpc://")):
            raise ValueError(f"target: expected HOST:PORT or unix:PATH, got {target!r}")
        self._headers = _token_headers(token)
        self._target, self._tls, self._server_name = target, tls, server_name
        self.closed = False

    async def call(self, method: Method, request: Any, timeout: float | None) -> Any:
        """The response to a unary call."""
        return await self.finish(self.start(method, request, timeout))

    @abstractmethod
    def start(self, method: Method, request: Any, timeout: float | None) -> Any:
        """Begins a unary call."""

    @abstractmethod
    async def finish(self, call: Any) -> Any:
        """The response to a call that `start` began."""

    def open(self, method: Method, request: Any, timeout: float | None) -> Any:
        """Begins a streaming call."""
        # With this header a failure has a status, and not only a text.
        headers = (*self._headers, ("triton_grpc_error", "true"))
        return self._stub(method)(request, timeout=timeout, metadata=headers)

    @abstractmethod
    async def read(self, call: Any) -> Any:
        """The next response to a call that `open` began, or None after the last."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Does slow work, such as writing a file, where it holds up no event loop."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _stub(self, method: Method) -> Any: ...

    def _connect(self, library: Any) -> tuple[Any, dict[str, Any]]:
        """A channel of `grpc` or `grpc.aio`, and its stubs by path."""
        if self._tls is None:
            channel = library.insecure_channel(self._target, _OPTIONS)
        else:
            # gRPC would take a socket's path for a host name.
            name = self._server_name or ("localhost" if self._target.startswith("unix:") else None)
            naming = [("grpc.ssl_target_name_override", name)] if name else []
            channel = library.secure_channel(self._target, self._tls, [*_OPTIONS, *naming])
        stubs = {
            path: make(path, request.SerializeToString, response.FromString)
            for make, methods in (
                (channel.unary_unary, schema.UNARY),
                (channel.unary_stream, schema.STREAMING),
            )
            for path, request, response in methods
        }
        return channel, stubs

    def _explain(self, error: Any) -> RequestError:
        code, message = error.code().name, error.details() or ""
        if code == "UNAVAILABLE" and message.startswith("failed to connect"):
            cause = message.rpartition("last error: ")[2].removeprefix("UNKNOWN: ")
            advice = "check that a server listens there, and that its TLS settings are the same"
            route = f"{self._target} {'without' if self._tls is None else 'with'} TLS"
            message = f"cannot connect to {route}: {advice} ({cause})"
        trailers = {key: value for key, value in error.trailing_metadata() or ()}
        return RequestError(code, message, trailers.get("stepserve-reason"))
