"""One server for most tests, with tiny language models beside two step models."""

import pytest
from harness import Server

pytest.register_assert_rewrite("text.calls")

from server.folders import write_model  # noqa: E402
from server.gate import Gate  # noqa: E402
from server.programs import Counter  # noqa: E402
from server.wire import Wire  # noqa: E402

from text import folders  # noqa: E402
from text.calls import STEP_TOKENS, Typed  # noqa: E402


@pytest.fixture(scope="package")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="package")
def folder(tmp_path_factory, gate):
    folder = tmp_path_factory.mktemp("models")
    folders.write_random(folder / "random")
    folders.write_scripted(folder / "scripted")
    write_model(folder / "counter", Counter())
    gate.write_model(folder / "gate")
    return folder


@pytest.fixture(scope="package")
def server(folder):
    args = ["--device", "cpu", "--step-tokens", STEP_TOKENS, "--memory", "2GiB"]
    with Server(folder, args=args) as server:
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


@pytest.fixture
def typed(server):
    with Typed(server) as typed:
        yield typed
