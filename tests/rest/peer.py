"""HTTP/1.1 by hand, for what no client will do: lie about a length, stop half way, or read nothing."""

import http.client
import json
import select
import socket
from dataclasses import dataclass

from harness import PATIENCE

from rest.messages import read_error

COUNT = "/v2/models/counter/infer"
ADD = {"name": "add", "datatype": "FP32", "shape": [1, 2], "data": [1, 10]}
ENDLESS = {"steps": 10_000_000, "every": 10_000_000}


def counting(**parameters):
    """A body for the model `counter`."""
    return {"inputs": [ADD], "parameters": parameters}


def head(method, path, headers=None):
    """A header whose value is None is left out."""
    fields = {"Host": "localhost", **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items() if v is not None)]
    return "\r\n".join([*lines, "", ""]).encode()


def post(path, body, headers=None):
    """A whole request. A body that is not bytes is sent as JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head("POST", path, {"Content-Length": len(body), **(headers or {})}) + body


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert (self.status, self.headers["content-type"]) == (200, "application/json"), self.body
        return json.loads(self.body)

    def data(self):
        """Of the first output."""
        return self.json()["outputs"][0]["data"]

    def error(self, status):
        """The message."""
        assert (self.status, self.headers["content-type"]) == (status, "application/json"), self.body[:500]
        if status not in (405, 415):
            read_error(status, self.headers, self.body)
        return json.loads(self.body)["error"]


class Peer:
    """Its buffer is small, so it takes little of an answer that it does not read."""

    def __init__(self, target):
        if target.startswith("unix:"):
            self.socket, address = socket.socket(socket.AF_UNIX), target.removeprefix("unix:")
        else:
            host, port = target.split(":")
            self.socket, address = socket.socket(), (host, int(port))
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(address)
        self._response = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._response:
            self._response.close()
        self.socket.close()

    def send(self, *parts):
        self.socket.sendall(b"".join(parts))

    def response(self, method=None):
        """The next response, of which only the head has been read."""
        self._response = http.client.HTTPResponse(self.socket, method=method)
        self._response.begin()
        return self._response

    def reply(self, method=None):
        response = self.response(method)
        return Reply(response.status, response.headers, response.read())

    def ask(self, method, path, headers=None):
        self.send(head(method, path, headers))
        return self.reply(method)

    def post(self, path, body, headers=None):
        self.send(post(path, body, headers))
        return self.reply()

    def has_news(self, seconds=0):
        """Whether the server has sent anything, or closed the connection."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def rest(self):
        """Whatever comes until the server closes the connection."""
        received = bytearray()
        try:
            while data := self.socket.recv(1 << 20):
                received += data
        except ConnectionResetError:
            pass
        return bytes(received)
