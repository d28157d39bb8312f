"""One server for each test file: the file's `models` fixture fills a folder, and `server` serves it."""

import pytest
import torch
from harness import Server

pytest.register_assert_rewrite("server.calls", "server.gauges", "server.refusals")

from server.gate import Gate  # noqa: E402
from server.wire import Wire  # noqa: E402


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server_args():
    return []


@pytest.fixture(scope="module")
def server(models, folder, server_args):
    # AOTInductor packages are compiled for the CPU, and several tests compare bits with eager CPU results.
    with Server(folder, args=["--device", "cpu", *server_args]) as server:
        yield server
        assert server.process.poll() is None, f"the server died:\n{server.log_tail()}"
        assert "panicked" not in server.log_text


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def wire(server):
    with Wire(server) as wire:
        yield wire


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
