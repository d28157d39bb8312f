"""The Python package: its schema against proto/, its neighbours in a process, and its installation."""

import re
import shutil
import sys

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from harness import ROOT

import stepserve
from clients.programs import EXAMPLES, attempt, output
from stepserve._client import schema, text


@pytest.fixture(scope="module")
def protos(tmp_path_factory):
    path, folder = tmp_path_factory.mktemp("protos") / "set", ROOT / "proto"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "--include_imports", f"--descriptor_set_out={path}"]
    output(*protoc, f"-I{folder}", *folder.rglob("*.proto"))
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file:
        pool.Add(file)
    return pool


def assert_subset(ours, theirs):
    def describe(field):
        kind = field.TYPE_INT32 if field.enum_type else field.type
        return field.number, kind, field.is_repeated, field.has_presence

    assert ours.GetOptions().map_entry == theirs.GetOptions().map_entry, theirs.full_name
    for field in ours.fields:
        original = theirs.fields_by_name[field.name]
        assert describe(field) == describe(original), original.full_name
        if field.message_type:
            assert_subset(field.message_type, original.message_type)


@pytest.mark.parametrize(("path", "request_type", "response_type"), [*schema.UNARY, *schema.STREAMING])
def test_every_field_of_the_clients_schema_is_as_in_proto(protos, path, request_type, response_type):
    method = protos.FindMethodByName(path[1:].replace("/", "."))
    assert_subset(request_type.DESCRIPTOR, method.input_type)
    assert_subset(response_type.DESCRIPTOR, method.output_type)


def test_client_knows_every_sampling_key_and_finish_reason(protos):
    keys = set(protos.FindMessageTypeByName("stepserve.v1.Sampling").fields_by_name)
    assert set(text.Sampling.__annotations__) == keys
    assert set(schema.GENERATE.request().sampling.DESCRIPTOR.fields_by_name) == keys
    reasons = protos.FindEnumTypeByName("stepserve.v1.FinishReason").values[1:]
    names = {reason.number: reason.name.removeprefix("FINISH_REASON_").lower() for reason in reasons}
    assert names == schema.FINISH_REASONS


def test_every_public_name_is_there_and_documented():
    assert all(getattr(stepserve, name).__doc__ for name in stepserve.__all__)


def in_python(code):
    return output(sys.executable, "-c", code, env={"PYTHONPATH": ROOT / "python"})


def test_client_may_be_imported_before_tritonclient(server):
    """The other tests import them the other way round."""
    code = f"""
from stepserve import Client
import tritonclient.grpc as triton
print(triton.InferenceServerClient("{server.target}").is_model_ready("clock"))
print(Client("{server.target}").step("clock")["frame"][0, 0])
"""
    assert in_python(code) == "True\n1.0\n"


def test_exporters_options_need_no_grpc():
    assert in_python("import sys, stepserve; stepserve.Input(); print('grpc' in sys.modules)") == "False\n"


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    output(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_package_installs_and_runs_without_pytorch(source, bare_python, server, story, tmp_path):
    checkout = tmp_path / "checkout"
    built = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "python", checkout / "python", ignore=built)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    if source == "wheel":
        output(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout / "python")
        (requirement,) = tmp_path.glob("stepserve-*-py3-none-any.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
            output(*git, *command)
        requirement = f"git+file://{checkout}#subdirectory=python"
    output(*pip, "--python", bare_python, "install", "--no-compile", requirement)
    shutil.rmtree(checkout)

    printed = output(bare_python, EXAMPLES / "python/numpy_client.py", server.target, cwd=tmp_path)
    assert printed.endswith(f"sequence position 3: 2.50 0.00\ntext: {story}\n")
    mapped = f"import stepserve; print(len(stepserve.Client('{server.target}').map('trend', [[1], [1, 2]])))"
    assert output(bare_python, "-c", mapped) == "2\n"
    (site,) = bare_python.parent.parent.glob("lib/*/site-packages")
    assert (site / "stepserve/py.typed").exists()
    assert "export needs PyTorch" in attempt(bare_python, "-c", "from stepserve import export").stderr
    # The next source must install it afresh.
    for folder in site.glob("stepserve*"):
        shutil.rmtree(folder)


@pytest.mark.parametrize(("page", "promises"), [("clients.md", 5), ("concepts.md", 3)])
def test_manuals_python_prints_what_its_comments_say(
    server, story, capsys, monkeypatch, tmp_path, page, promises
):
    monkeypatch.chdir(tmp_path)
    code = "".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text()))
    exec(re.sub(r"127\.0\.0\.1:\d+", server.target, code).replace('"chronos"', '"trend"'), {})
    printed, promised = capsys.readouterr().out, re.findall(r"print.*  # (.*)", code)
    assert len(promised) == promises
    assert all(text in printed for text in promised)
    assert (story in printed) == (page == "clients.md")
