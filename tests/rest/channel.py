"""A stand-in for a gRPC channel, which makes each call in its REST form. Generated stubs work over it."""

import gzip
import json
import socket
import zlib
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import quote

import grpc
from google.protobuf import json_format
from grpc_health.v1.health_pb2 import HealthCheckResponse
from tritonclient.grpc import service_pb2

from rest.calls import Call, Refusal, StreamCall
from rest.messages import (
    JSON_LENGTH,
    read_body,
    read_error,
    write_request,
)

ROUTES = {
    "ServerLive": "GET /v2/health/live",
    "ServerReady": "GET /v2/health/ready",
    "ServerMetadata": "GET /v2",
    "ModelReady": "GET /v2/models{model}/ready",
    "ModelMetadata": "GET /v2/models{model}",
    "ModelConfig": "GET /v2/models{model}/config",
    "ModelStatistics": "GET /v2/models{model}/stats",
    "ModelInfer": "POST /v2/models{model}/infer",
    "ModelStreamInfer": "POST /v2/models{model}/infer_stream",
    "RepositoryIndex": "POST /v2/repository/index",
    "RepositoryModelLoad": "POST /v2/repository/models{model}/load",
    "RepositoryModelUnload": "POST /v2/repository/models{model}/unload",
}
COMPRESSIONS = {grpc.Compression.Gzip: ("gzip", gzip), grpc.Compression.Deflate: ("deflate", zlib)}


def connect(target, tls=None):
    """An open `HTTPConnection` to `HOST:PORT` or `unix:PATH`. `tls` is an `SSLContext`."""
    if target.startswith("unix:"):
        connection = HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(target.removeprefix("unix:"))
    else:
        connection = HTTPSConnection(target, context=tls) if tls else HTTPConnection(target)
        connection.connect()
    connection.auto_open = False
    return connection


class Channel:
    """It keeps its connections alive, and opens one more for each call that overlaps the others."""

    # Of every channel and `Client`, so that a test which claims to use HTTP can be held to it.
    requests_made = 0

    def __init__(self, target, tls=None):
        self._target, self._tls = target, tls
        self.idle, self.calls = [], set()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        for call in list(self.calls):
            call.cancel()
        while self.idle:
            self.idle.pop().close()

    def connection(self):
        """A connection, and whether it is new."""
        Channel.requests_made += 1
        try:
            return self.idle.pop(), False
        except IndexError:
            return connect(self._target, self._tls), True

    def unary_unary(self, method, *_, **__):
        return Method(self, method.rpartition("/")[2])

    unary_stream = stream_stream = unary_unary


class Method:
    """It takes a message, or the bytes of one, and gives a message."""

    def __init__(self, channel, name):
        self._channel, self._name = channel, name

    def __call__(self, request, timeout=None, metadata=None, compression=None):
        if self._name == "ModelStreamInfer" and not isinstance(request, bytes):
            requests = ((message, self._write(message, metadata, compression)) for message in request)
            status_errors = ("triton_grpc_error", "true") in (metadata or ())
            return StreamCall(self._channel, timeout, requests, status_errors=status_errors)
        return self.future(request, timeout, metadata, compression).result()

    def future(self, request, timeout=None, metadata=None, compression=None):
        if isinstance(request, bytes):
            request = getattr(service_pb2, f"{self._name.replace('Stream', '')}Request").FromString(request)
        written, call = self._write(request, metadata, compression), Call(self._channel, timeout)
        call.start(lambda: self._read(call, call.send(*written)))
        return call

    def _write(self, message, metadata, compression):
        body, headers = None, {}
        if self._name == "Check":
            route = ROUTES["ServerLive" if message.service == "liveness" else "ServerReady"]
        else:
            route = ROUTES[self._name]
        if self._name.endswith("Infer"):
            body, headers = write_request(message, binary_outputs=self._name == "ModelInfer")
        if compression in COMPRESSIONS:
            headers["Content-Encoding"], library = COMPRESSIONS[compression]
            body = library.compress(body, 1)
        model = ""
        for key, prefix in [("name", "/"), ("version", "/versions/")]:
            if value := getattr(message, f"model_{key}", getattr(message, key, "")):
                model += prefix + quote(value, safe="")
        return *route.format(model=model).split(), body, headers | dict(metadata or ())

    def _read(self, call, response):
        if self._name == "ModelInfer":
            return read_body(call.body(response), response.headers[JSON_LENGTH])
        if self._name.endswith(("Live", "Ready", "Check")):
            body = call.read(response)
            if response.status not in (200, 503) and (self._name, response.status) != ("ModelReady", 404):
                raise Refusal(*read_error(response.status, response.headers, body))
            if self._name == "Check":
                return HealthCheckResponse(status="SERVING" if response.status == 200 else "NOT_SERVING")
            fields = {"live" if self._name == "ServerLive" else "ready": response.status == 200}
        else:
            fields = json.loads(call.body(response) or "{}")
            if wrapper := {"ModelConfig": "config", "RepositoryIndex": "models"}.get(self._name):
                fields = {wrapper: fields}
        message = getattr(service_pb2, f"{self._name}Response")()
        return json_format.ParseDict(fields, message, ignore_unknown_fields=True)
