import pytest
from text import folders

from hub.mock import Hub


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    folders.write_random(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path):
    with Hub(files, tmp_path) as hub:
        yield hub
