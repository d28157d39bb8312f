import pytest
from server.ensembles import Race
from server.folders import write_model
from server.programs import Counter, Walk

from durable.crashes import Smoke
from durable.stores import S3, Folder


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder / "walk", Walk(), max_batch=4)
    write_model(folder / "race", Race(), max_batch=2)
    write_model(folder / "counter", Counter(), durable=True, max_batch=8)
    write_model(folder / "brief", Counter(), durable=True, idle_timeout="100ms")
    write_model(folder / "few", Counter(), durable=True, max_sequences=3)
    write_model(folder / "smoke", Smoke(), durable=True, max_batch=4)
    return folder


@pytest.fixture
def folder_store(tmp_path):
    return Folder(tmp_path)


@pytest.fixture(params=[Folder, S3])
def store(request, tmp_path):
    store = request.param(tmp_path)
    yield store
    store.close()
