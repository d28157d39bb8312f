"""Set-up shared by every end-to-end test."""

import os
from unittest import mock

import pytest

# Servers are started while gRPC's threads run, and its fork handlers can hang the child.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# Tests run side by side, so this process's OpenMP threads must not spin on cores that the others need.
# PyTorch reads the setting as it loads. It is then removed, so that no server inherits it.
with mock.patch.dict(os.environ, OMP_WAIT_POLICY="PASSIVE"):
    import torch  # noqa: F401

# Here, since the folders import each other's helpers.
pytest.register_assert_rewrite(
    "harness",
    "clients",
    "deploy",
    "durable",
    "hub",
    "openai_api",
    "packages",
    "replay",
    "rest",
    "server",
    "text",
)

from harness import Server  # noqa: E402
from rest.channel import Channel  # noqa: E402
from rest.client import Client  # noqa: E402
from server.wire import Wire  # noqa: E402


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if marked("both_transports") and not marked("grpc_only"):
        metafunc.parametrize("transport", ["grpc", "http"], indirect=True)


def pytest_collection_modifyitems(items):
    """For a `grpc_only` on one of a test's parameters."""

    def is_exempt(item):
        return item.get_closest_marker("grpc_only") and item.callspec.params.get("transport") == "http"

    items[:] = [item for item in items if not (hasattr(item, "callspec") and is_exempt(item))]


@pytest.fixture(autouse=True)
def transport(request):
    """The name of the transport that this test's clients use. See transports.py."""
    name, before = getattr(request, "param", "grpc"), Channel.requests_made
    with mock.patch.object(Server, "client_class", Client if name == "http" else Server.client_class):
        yield name
    assert name == "grpc" or Channel.requests_made > before, "it made no HTTP request: mark it `grpc_only`"


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def wire(server):
    with Wire(server) as wire:
        yield wire


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Adds to a failure's report the end of the log of each server that the test's fixtures started."""
    report = yield
    if report.failed:
        for name, value in getattr(item, "funcargs", {}).items():
            if hasattr(value, "log_tail"):
                report.sections.append((f"log of `{name}`", value.log_tail()))
    return report
