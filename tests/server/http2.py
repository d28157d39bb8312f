"""HTTP/2 by hand, for what no gRPC client will do: stop inside a message, or pass a stated limit."""

import socket
import struct

from harness import PATIENCE

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY = 0, 1, 3, 4, 6, 7
END_STREAM, END_HEADERS = 1, 4
REFUSED_STREAM, CANCEL = 7, 8


def connect(target):
    host, port = target.split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def frame(kind, stream=0, payload=b"", flags=0):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def call(stream, method):
    """The headers that open a call. Clients number their streams 1, 3, 5 and so on."""
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/inference.GRPCInferenceService/{method}",
        "content-type": "application/grpc",
    }
    return headers(stream, fields)


def headers(stream, fields):
    block = b"".join(
        bytes([0, len(name), *name.encode(), len(value), *value.encode()]) for name, value in fields.items()
    )
    return frame(HEADERS, stream, block, END_HEADERS)


def announce(stream, size):
    """The prefix of a message, without the message."""
    return frame(DATA, stream, struct.pack(">BI", 0, size))


def message(stream, request):
    """A whole small message, which ends the client's side of the call."""
    data = request.SerializeToString()
    return announce(stream, len(data)) + frame(DATA, stream, data, END_STREAM)


class Peer:
    """It never widens a window, so it takes only the first 64 KiB of an answer."""

    def __init__(self, server):
        self._socket = connect(server.target)
        self._reader = self._socket.makefile("rb")
        self.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", frame(SETTINGS))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._reader.close()
        self._socket.close()

    def send(self, *frames):
        self._socket.sendall(b"".join(frames))

    def frames(self):
        """Each `(kind, stream, payload)` until the server closes the connection."""
        while len(head := self._reader.read(9)) == 9:
            yield head[3], int.from_bytes(head[5:], "big"), self._reader.read(int.from_bytes(head[:3], "big"))

    def first(self, wanted):
        """The stream and payload of the next frame of this kind, or None if the connection ends first."""
        return next(((stream, payload) for kind, stream, payload in self.frames() if kind == wanted), None)

    def until(self, wanted):
        """The kinds of the frames that come before the next one of this kind."""
        kinds = []
        for kind, _, _ in self.frames():
            if kind == wanted:
                return kinds
            kinds.append(kind)
        raise AssertionError(f"the connection ended before a frame of kind {wanted}")

    def is_open(self):
        self.send(frame(PING, payload=bytes(8)))
        return self.first(PING) is not None
