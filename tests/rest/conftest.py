"""One server for most tests, on a port and on a Unix socket."""

import tempfile

import pytest
from harness import Server
from server.folders import write_model
from server.programs import DTYPES, Clock, Counter, Echo, Fragile, Reverse
from text.folders import write_scripted

from rest.peer import Peer

FLAGS = [
    *("--device", "cpu", "--memory", "1GiB", "--admin", "--max-message", "8MiB"),
    *("--allow-origin", "https://app.test", "--allow-origin", "http://localhost:3000"),
    *("--allow-host", "models.test", "--allow-host", "other.test"),
]


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for program in (Clock, Counter, Echo, Fragile):
        write_model(folder / program.__name__.lower(), program(), max_batch=4)
    for name in ("twice/1", "twice/2", "naïve name?", "spare"):
        write_model(folder / name, Counter(), advertise="sequence")
    for dtype in DTYPES:
        write_model(folder / dtype, Reverse(dtype))
    write_scripted(folder / "scripted")
    return folder


@pytest.fixture(scope="package")
def socket_path():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory() as sockets:
        yield f"{sockets}/s"


@pytest.fixture(scope="package")
def server(folder, socket_path):
    with Server(folder, args=[*FLAGS, "--listen", f"unix:{socket_path}"]) as server:
        yield server
        server.assert_sound()


@pytest.fixture
def peer(server):
    with Peer(server.target) as peer:
        yield peer
