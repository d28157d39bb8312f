"""One connection to a server: its credentials, its three calls, and their errors."""

import ssl
from collections.abc import Generator
from os import PathLike
from pathlib import Path
from typing import Any

import grpc

from . import schema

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


class Connection:
    """Takes and returns protobuf messages."""

    def __init__(self, target: str, tls: Any, server_name: str | None, token: str | None) -> None:
        if not target or target.lower().startswith(("http://", "https://", "grpc://")):
            raise ValueError(f"target: expected HOST:PORT or unix:PATH, got {target!r}")
        self._headers = _token_headers(token)
        self._route = f"{target} {'without' if tls is None else 'with'} TLS"
        if tls is None:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        else:
            # gRPC would take a socket's path for a host name.
            server_name = server_name or ("localhost" if target.startswith("unix:") else None)
            naming = [("grpc.ssl_target_name_override", server_name)] if server_name else []
            self._channel = grpc.secure_channel(target, tls, [*_OPTIONS, *naming])
        self.closed = False
        self._infer = self._channel.unary_unary(
            schema.INFER, schema.ModelInferRequest.SerializeToString, schema.ModelInferResponse.FromString
        )
        self._stream = self._channel.stream_stream(
            schema.STREAM_INFER,
            schema.ModelInferRequest.SerializeToString,
            schema.ModelStreamInferResponse.FromString,
        )
        self._generate = self._channel.unary_stream(
            schema.GENERATE, schema.GenerateRequest.SerializeToString, schema.GenerateResponse.FromString
        )

    def close(self) -> None:
        self.closed = True
        self._channel.close()

    def is_ready(self, timeout: float | None) -> bool:
        call = self._channel.unary_unary(
            schema.READY, schema.ServerReadyRequest.SerializeToString, schema.ServerReadyResponse.FromString
        )
        try:
            return bool(call(schema.ServerReadyRequest(), timeout=timeout, metadata=self._headers).ready)
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def infer(self, request: Any, timeout: float | None) -> Any:
        try:
            return self._infer(request, timeout=timeout, metadata=self._headers)
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def stream(self, request: Any, timeout: float | None) -> Generator[Any, None, None]:
        # With this header a failure has a status, and not only a text.
        headers = (*self._headers, ("triton_grpc_error", "true"))
        call = self._stream(iter([request]), timeout=timeout, metadata=headers)
        try:
            for message in self._read(call):
                if message.error_message:
                    # A proxy has dropped the header.
                    raise RequestError("UNKNOWN", message.error_message)
                yield message.infer_response
        finally:
            call.cancel()

    def generate(self, request: Any, timeout: float | None) -> Generator[Any, None, None]:
        call = self._generate(request, timeout=timeout, metadata=self._headers)
        try:
            yield from self._read(call)
        finally:
            call.cancel()

    def _read(self, call: Any) -> Generator[Any, None, None]:
        try:
            yield from call
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def _explain(self, error: Any) -> RequestError:
        code, message = error.code().name, error.details() or ""
        if code == "UNAVAILABLE" and message.startswith("failed to connect"):
            cause = message.rpartition("last error: ")[2].removeprefix("UNKNOWN: ")
            advice = "check that a server listens there, and that its TLS settings are the same"
            message = f"cannot connect to {self._route}: {advice} ({cause})"
        return RequestError(code, message, dict(error.trailing_metadata() or ()).get("stepserve-reason"))
