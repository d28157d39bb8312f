"""One server for each test file: the file's `models` fixture fills a folder, and `server` serves it."""

import pytest
import torch
from harness import Server

from server.gate import Gate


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
        server.assert_sound()


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
