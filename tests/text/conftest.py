"""One server for most tests, with tiny language models beside two step models."""

import pytest
from harness import Server
from server.folders import write_model
from server.gate import Gate
from server.programs import Counter

from text import folders
from text.calls import STEP_TOKENS, Typed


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
        server.assert_sound()


@pytest.fixture
def typed(server):
    with Typed(server) as typed:
        yield typed
