"""`stepserve.serve`: starting the real binary, and never leaving it behind."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import BINARY, PATIENCE, ROOT, wait_until
from server.folders import write_model
from server.programs import Decay

import stepserve

LEVEL = {"level": np.float32([[0, 5]])}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "decay", Decay())


@pytest.fixture(autouse=True)
def on_path(tmp_path, monkeypatch):
    (tmp_path / "stepserve").symlink_to(BINARY)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    # An installed wheel would go first.
    monkeypatch.setitem(sys.modules, "stepserve_server", None)


def assert_serves(client, name="decay"):
    np.testing.assert_allclose(client.step(name, LEVEL)["next"], [[0.1, 4.6]], rtol=1e-6)


def processes(naming, parent=None):
    """The supervisor and the server whose command lines hold this text."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if str(naming) in " ".join(child.cmdline()):
                found.append(child)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sockets(target):
    return Path(target.removeprefix("unix:")).parent


def test_two_servers_run_at_once_in_private_and_quietly_until_each_is_closed(model, tmp_path, capfd):
    other = write_model(tmp_path / "other", Decay())
    # The thread that starts it ends before it is used.
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(stepserve.serve, model, str(other))
        with stepserve.serve(model) as first:
            thread.shutdown()
            second, running = starting.result(), processes(first.target)
            assert_serves(first)
            assert len(running) == 2
            assert not [port for process in running for port in process.net_connections("inet")]
            assert sockets(first.target).stat().st_mode & 0o777 == 0o700
    assert not any(map(is_alive, running))
    assert not sockets(first.target).exists()
    assert "stopped" in first.log

    with stepserve.Client(second.target) as guest:
        assert_serves(guest, "other")
    assert_serves(second)
    second.close()
    second.close()
    assert not processes(model)
    assert capfd.readouterr() == ("", "")


def test_keywords_become_flags(model, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("\nfirst\nsecond\n")
    monkeypatch.setenv("STEPSERVE_WATCH", "1")
    # No socket can be made in here.
    (awkward := tmp_path / ("a,b" * 40)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    flags = {"name": "-x", "memory": "1GiB", "threads": 1, "access_log": True, "watch": False, "record": None}
    flags |= {"log_format": "json", "token_file": tmp_path / "tokens", "listen": ["127.0.0.1:0"] * 2}
    with stepserve.serve(model, **flags) as client:
        assert_serves(client, "-x")
        assert "STEPSERVE_WATCH" not in processes(client.target)[-1].environ()
    records = [json.loads(line) for line in client.log.splitlines() if line.startswith("{")]
    (starting,) = (record for record in records if record["message"] == "starting")
    assert (starting["memory"], starting["threads"]) == ("1.0 GiB", 1)
    assert [record["message"] for record in records].count("listening") == 3
    assert "request" in [record["message"] for record in records]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_failed_load_raises_the_servers_message_alone(tmp_path, log_format):
    (tmp_path / "model.toml").write_text("program = [")
    with pytest.raises(RuntimeError) as raised:
        stepserve.serve(tmp_path, log_format=log_format)
    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"the server did not start: {tmp_path}/model.toml:1: unclosed array")


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ({"memroy": "1GiB"}, RuntimeError, "a similar argument exists: '--memory'"),
        ({"cuda_graphs": False}, TypeError, "--cuda-graphs takes a value"),
        ({"memory": {}}, TypeError, "memory: expected text"),
        ({"folder": Decay()}, TypeError, "got Decay; stepserve.export writes"),
        ({"tls_cert": "cert.pem"}, ValueError, "private socket has no TLS"),
        ({"timeout": 0}, TimeoutError, "not ready after 0 s"),
    ],
)
def test_refusal_names_its_cause_and_leaves_nothing_running(model, flags, kind, message):
    with pytest.raises(kind, match=message):
        stepserve.serve(**{"folder": model, **flags})
    assert not processes(model)


def test_without_a_server_it_says_what_to_install(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    with pytest.raises(FileNotFoundError, match=r"stepserve-server wheel.*on PATH"):
        stepserve.serve(model)


def test_server_lasts_as_long_as_anything_can_use_it(model):
    sequence = stepserve.serve(model).sequence("decay")
    gc.collect()
    assert sequence.step(LEVEL)["next"].shape == (1, 2)
    del sequence
    gc.collect()
    assert not processes(model)


OWNER = """
import os, signal, sys, time, numpy, stepserve

sys.modules["stepserve_server"] = None
# If the tests run as a background job, we inherit an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
client = stepserve.serve(sys.argv[1])
try:
    os.killpg(0, signal.SIGINT)
    while True:
        time.sleep(0.01)
except KeyboardInterrupt:
    pass
client.step("decay", {"level": numpy.float32([[0, 5]])})
# Like a data loader's worker, the child holds our files open and outlives us.
if os.fork():
    print(client.target, flush=True)
os.read(0, 1)
os._exit(0)
"""


def test_server_survives_an_interrupt_but_not_the_killing_of_python(model):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, model],
        env={**os.environ, "PYTHONPATH": str(ROOT / "python")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as owner:
        target = owner.stdout.readline().strip()
        assert target.startswith("unix:")
        running = processes(target, owner.pid)
        assert len(running) == 2
        assert owner.pid not in [os.getpgid(process.pid) for process in running]
        owner.kill()
        owner.wait(PATIENCE)
        wait_until(lambda: not any(map(is_alive, running)), "the server to stop")
        assert not sockets(target).exists()


def test_server_that_is_killed_is_explained_in_the_log(model):
    with stepserve.serve(model) as client:
        supervisor, server = processes(client.target)
        server.send_signal(signal.SIGKILL)
        wait_until(lambda: not is_alive(supervisor), "the supervisor to end")
        assert "ended by signal 9 (Killed), perhaps for lack of memory" in client.log


def test_server_does_not_outlive_its_supervisor(model):
    with stepserve.serve(model) as client:
        supervisor, server = processes(client.target)
        supervisor.kill()
        wait_until(lambda: not is_alive(server), "the server to end")
    assert not sockets(client.target).exists()
