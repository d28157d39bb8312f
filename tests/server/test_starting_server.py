"""The command-line clients wait for a server that is starting."""

import contextlib
import json
import socket
import subprocess

import pytest
from harness import BINARY, PATIENCE, Server, environment, run
from text.folders import write_random

from server.folders import write_model
from server.programs import Counter

TICKET = {"name": "ticket", "datatype": "INT64", "shape": [1], "data": [5]}


@contextlib.contextmanager
def running(*args):
    command, pipe = [BINARY, *map(str, args)], subprocess.PIPE
    with subprocess.Popen(command, env=environment(), stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_clients_started_before_the_server_get_their_answers(tmp_path, gate):
    models = [gate.write_model(tmp_path / "gate"), tmp_path / "text"]
    write_random(tmp_path / "text")
    (jobs := tmp_path / "jobs.jsonl").write_text(json.dumps({"inputs": [TICKET]}))
    address = f"unix:{tmp_path}/grpc"
    commands = {
        '"passed":[7]': ["infer", "gate", "-i", 7],
        "3 out": ["generate", "Why?", "-n", 3, "--ignore-eos", "--stats"],
        "Reserved memory": ["trim"],
        '"failed": 0': ["replay", jobs, "--json"],
        '"state": "loading"': ["status", "--json"],
    }
    with contextlib.ExitStack() as stack:
        flags = ["--target", address, "--wait", f"{PATIENCE}s"]
        clients = [stack.enter_context(running(*command, *flags)) for command in commands.values()]
        for client in clients:
            assert f"to listen at {address}" in client.stderr.readline()
        *waiting, status = clients
        with gate.held(0), gate.held(1):
            args = ["--device", "cpu", "--admin", "--kv-tokens", 256, "--listen", address]
            stack.enter_context(Server(*models, args=args, wait=False))
            for client in waiting:
                assert "to load its models" in client.stderr.readline()
            # Its job is to say what the server is doing.
            assert status.wait(PATIENCE) == 0
        for expected, client in zip(commands, clients, strict=True):
            printed = "".join(client.communicate(timeout=PATIENCE))
            assert client.returncode == 0 and expected.replace(" ", "") in printed.replace(" ", ""), printed


def test_client_waits_only_for_its_own_model_and_only_while_the_server_lives(tmp_path, gate):
    models = [write_model(tmp_path / "counter", Counter()), gate.write_model(tmp_path / "gate")]
    with gate.held(0), gate.held(1), Server(*models, args=["--device", "cpu"], wait=False) as server:
        target = ["--target", server.target]
        assert json.loads(run("infer", "counter", "-i", "[1, 2]", *target).stdout)["outputs"] == {
            "sum": [[1, 2]]
        }
        impatient = run("infer", "gate", "-i", 7, *target, "--wait", "0s")
        assert (impatient.returncode, "still loading" in impatient.stderr) == (1, True)
        with running("infer", "gate", "-i", 7, *target) as client:
            assert "to load its models" in client.stderr.readline()
            server.process.kill()
            assert "stopped while it was loading" in client.stderr.read()
            assert client.wait(PATIENCE) == 1


def test_wait_for_the_port_is_short_and_ends_with_the_cause(closed_port):
    with running("status", "--target", closed_port) as client:
        assert client.stderr.readline().startswith("waiting up to 5s")
    result = run("status", "--target", closed_port, env={"STEPSERVE_WAIT": "200ms"})
    assert result.returncode == 1
    assert f"cannot reach a server at {closed_port}: Connection refused" in result.stderr


def test_probe_never_waits(closed_port):
    result = run("health", "--target", closed_port, env={"STEPSERVE_WAIT": "1h"})
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot reach a server")
