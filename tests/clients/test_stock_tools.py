"""kserve's clients, grpcurl and buf, as they come."""

import base64
import json
import re
import shutil
import struct
from pathlib import Path

import pytest
from harness import ROOT
from tools import ENVIRONMENTS, tools

from clients.programs import attempt, installed, output

INFERENCE = "inference.GRPCInferenceService"
READING = {"name": "reading", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [8, 16]}}


@pytest.fixture(scope="module")
def printed(server):
    script = Path(__file__).with_name("kserve_calls.py")
    python = installed("kserve") / "bin/python"
    return json.loads(output(python, script, server.target, env={"PYTHONPATH": ROOT / "python"}))


@pytest.fixture(params=["grpc", "rest"])
def kserve(request, printed):
    return printed[request.param]


def test_kserve_reads_health_and_statuses(kserve):
    assert (kserve["health"], kserve["models"], kserve["error"]) == ([True, True], [True, False], "NOT_FOUND")


def test_kserve_runs_steps_rollouts_and_sequences(kserve):
    assert kserve["list"] == kserve["array"] == kserve["binary"] == [[4, 8]]
    assert kserve["rollout"] == [[[4, 8], [6, 12], [7, 14]]]
    assert kserve["sequence"] == [[[4, 8]], [[2, 6]]]


def test_kserve_generates_text(kserve, story):
    assert kserve["text"] == f"Once upon a time{story}"


def test_numpy_client_shares_a_process_with_kserve(printed):
    assert printed["ours"] == [[4, 8]]


@pytest.fixture
def programs():
    return tools(*ENVIRONMENTS["clients"])


@pytest.fixture
def grpcurl(programs, server):
    """The responses to one request, with the server's reflection for a schema."""

    def call(method, request):
        command = [programs / "grpcurl", "-plaintext", "-d", "@", server.target, method]
        printed = output(*command, input=json.dumps(request))
        return json.loads("[" + re.sub(r"(?m)^}\n{", "},{", printed) + "]")

    return call


def floats(response):
    return struct.unpack("<2f", base64.b64decode(response["rawOutputContents"][0]))


def test_grpcurl_lists_the_services(programs, server):
    services = output(programs / "grpcurl", "-plaintext", server.target, "list").split()
    ours = {"stepserve.v1.AdminService", "stepserve.v1.GenerationService"}
    assert {INFERENCE, "grpc.health.v1.Health", *ours} <= set(services)


def test_grpcurl_reads_health_and_status(grpcurl):
    assert grpcurl("grpc.health.v1.Health/Check", {}) == [{"status": "SERVING"}]
    assert grpcurl("stepserve.v1.AdminService/Status", {})[0]["state"] == "ready"


def test_grpcurl_runs_a_step_and_streams_a_rollout(grpcurl):
    request = {"model_name": "smooth", "inputs": [READING]}
    assert list(map(floats, grpcurl(f"{INFERENCE}/ModelInfer", request))) == [(4, 8)]
    messages = grpcurl(
        f"{INFERENCE}/ModelStreamInfer", request | {"parameters": {"steps": {"int64_param": 3}}}
    )
    assert [floats(message["inferResponse"]) for message in messages] == [(4, 8), (6, 12), (7, 14)]


def test_grpcurl_generates_text(grpcurl, story):
    request = {"prompt": "Once upon a time", "sampling": {"max_tokens": 16, "temperature": 0}}
    responses = grpcurl("stepserve.v1.GenerationService/Generate", request)
    assert "".join(response.get("text", "") for response in responses) == story


def test_buf_lint_passes(programs):
    assert output(programs / "buf", "lint", cwd=ROOT) == ""


def test_buf_lint_reaches_our_package(programs, tmp_path):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    with (tmp_path / "proto/stepserve/v1/admin.proto").open("a") as file:
        file.write("service Unsuffixed {}\n")
    done = attempt(programs / "buf", "lint", cwd=tmp_path)
    assert done.returncode != 0
    assert "Unsuffixed" in done.stdout
