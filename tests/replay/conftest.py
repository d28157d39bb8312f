"""One set of models, one server of them, and one recording of mixed traffic."""

import pytest
from harness import Server

from replay import traffic


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    return traffic.write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="package")
def server(models):
    with Server(models, args=traffic.ENGINE) as server:
        yield server
        server.assert_sound()


@pytest.fixture(scope="package")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("mixed")


@pytest.fixture
def mixed(models, recordings, transport):
    """It is recorded once for each transport."""
    path = recordings / f"{transport}.mcap"
    if not path.exists():
        with Server(models, args=[*traffic.ENGINE, "--record", path]) as server:
            traffic.send_mixed(server)
    return path
