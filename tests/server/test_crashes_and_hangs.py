"""A program that crashes or hangs is named, and no load waits for one that is stuck or downloading."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import PATIENCE, Server, run, wait_until
from torch import nn

from server.artifacts import ops_library
from server.calls import assert_names, f32, fails, i64, infer
from server.folders import write_model
from server.programs import Counter
from server.refusals import refusal
from server.wire import Wire

ONE = {"add": f32([[1, 1]])}
WATCH = ["--watch", "--watch-interval", "20ms"]
IMPATIENT = ["--stuck-after", "200ms"]


class Crashing(nn.Module):
    tensors = """
        input = [
            { name = "way", dtype = "int64", shape = [], range = [0, 5] },
            { name = "image", dtype = "float32", shape = [3, 8], init = "zeros" },
        ]
        output = [{ name = "survived", dtype = "int64", shape = [] }]
    """

    def forward(self, way, image):
        return way + torch.ops.testing.crash(int(way[0]))


def write_crashing(folder, way_in_warm_up=0):
    library, module = str(ops_library()), Crashing()
    module.tensors = module.tensors.replace("[0, 5]", '[0, 5], example = "way.npy"')
    return write_model(
        folder, module, ops=[library], max_batch=4, arrays={"way.npy": np.array(way_in_warm_up)}
    )


def status(server):
    return json.loads(run("status", "--json", "--target", server.target).stdout)


def problems(server):
    return [(problem["model"], problem["version"], problem["kind"]) for problem in status(server)["problems"]]


@pytest.mark.parametrize(
    ("way", "name"),
    [(2, "SIGSEGV"), (3, "SIGABRT"), (4, "SIGSEGV"), (5, "SIGSEGV")],
    ids=["bad address", "abort", "another thread", "stack overflow"],
)
def test_a_crash_leaves_one_line_with_the_signal_the_version_and_the_batch(tmp_path, way, name):
    write_crashing(tmp_path / 'the "bad" one/7')
    with Server(tmp_path) as server:
        with fails("UNAVAILABLE"):
            infer(server.client(), 'the "bad" one', {"way": i64([way] * 3)})
        assert server.wait_for_exit() == -signal.Signals[name]
        (crash,) = (record for record in server.log if record["message"] == "crashed")
        assert crash.pop("timestamp")[:16] >= server.log[0]["timestamp"][:16]
        assert crash == {
            "level": "ERROR",
            "message": "crashed",
            "signal": name,
            "model": 'the "bad" one',
            "version": 7,
            "during": "step",
            "rows": 3,
            "shapes": "[3] [3, 3, 8]",
        }


def test_a_crash_in_a_warm_up_is_named_in_a_log_of_text(tmp_path):
    done = run(
        "serve", write_crashing(tmp_path / "bad", 2), "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"
    )
    assert done.returncode == -signal.SIGSEGV
    fields = 'signal="SIGSEGV" model="bad" version=1 during="warm-up" rows=1 shapes="[1] [1, 3, 8]"'
    assert re.fullmatch(rf"\S+Z ERROR crashed {re.escape(fields)}", done.stderr.splitlines()[-1])


def test_a_crash_between_steps_blames_no_model(tmp_path):
    with Server(write_model(tmp_path / "counter", Counter())) as server:
        infer(server.client(), "counter", ONE)
        server.process.send_signal(signal.SIGBUS)
        assert server.wait_for_exit() == -signal.SIGBUS
        assert server.log[-1].keys() == {"timestamp", "level", "message", "signal"}


def test_a_stuck_step_is_named_in_the_log_and_the_status_until_it_ends(tmp_path, gate):
    gate.write_model(tmp_path / "gate/3")
    with Server(tmp_path, args=IMPATIENT) as server, Wire(server) as wire:
        with gate.worker_busy(wire):
            record = server.wait_for_log("stuck", lambda record: record["during"] == "step")
            assert (record["model"], record["version"], record["shapes"]) == ("gate", 3, "[1]")
            assert (status(server)["state"], problems(server)) == ("stuck", [("gate", 3, "stuck")])
            assert "Model `gate` version 3 is stuck" in run("status", "--target", server.target).stdout
            assert [record for record in server.log if record.get("during") == "step"] == [record]
        wait_until(lambda: status(server)["state"] == "ready", "the step to end")
        assert (problems(server), server.log[-1]["message"]) == ([], "no longer stuck")


def test_other_models_start_beside_a_stuck_warm_up_which_may_yet_finish(tmp_path, gate):
    gate.write_model(tmp_path / "a")
    write_model(tmp_path / "b", Counter())
    server = Server(tmp_path, args=IMPATIENT, wait=False)
    try:
        with gate.held(0):
            server.__enter__()
            wait_until(lambda: server.client().is_model_ready("b"), "the other model")
            wait_until(lambda: problems(server) == [("a", 1, "stuck")], "the status to name it")
            assert server.wait_for_log("stuck", lambda record: record["model"] == "a")["version"] == 1
            assert not server.client().is_server_ready()
        server.wait_for_log("ready")
        assert server.client().is_model_ready("a")
    finally:
        server.stop()


def test_a_stuck_reload_holds_up_no_other_change_and_never_undoes_a_later_one(tmp_path, gate):
    for name in "ab":
        write_model(tmp_path / name, Counter())
    with Server(tmp_path, args=["--admin", *IMPATIENT]) as server, ThreadPoolExecutor() as threads:
        client, warm_ups = server.client(), len(gate.journal())
        gate.write_model(tmp_path / "a")
        with gate.held(0):
            stuck = threads.submit(server.client().load_model, "a")
            wait_until(lambda: len(gate.journal()) > warm_ups, "the warm-up")
            client.load_model("b", client_timeout=PATIENCE)
            wait_until(lambda: problems(server) == [("a", 1, "stuck")], "the status to name it")
            write_model(tmp_path / "a", Counter(), max_batch=2)
            client.load_model("a", client_timeout=PATIENCE)
        with fails("ABORTED", "a", "stuck"):
            stuck.result()
        assert infer(client, "a", ONE)["sum"].tolist() == [[1, 1]]
        assert problems(server) == []


def test_a_watching_server_starts_and_follows_changes_beside_a_version_that_hangs(tmp_path, gate):
    write_model(tmp_path / "a/1", Counter())
    gate.write_model(tmp_path / "a/2")
    with gate.held(0), Server(tmp_path, args=[*WATCH, *IMPATIENT]) as server:
        client = server.client()
        wait_until(lambda: problems(server) == [("a", 2, "stuck")], "the status to name it")
        assert infer(client, "a", ONE).response.model_version == "1"
        gate.write_model(tmp_path / ".b").rename(tmp_path / "b")
        wait_until(lambda: ("b", 1, "stuck") in problems(server), "a second stuck load")
        write_model(tmp_path / ".c", Counter()).rename(tmp_path / "c")
        wait_until(lambda: client.is_model_ready("c"), "the next change")


def test_a_download_holds_up_no_other_load(tmp_path):
    folder = write_model(tmp_path / "z", Counter())
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": tmp_path / "cache",
        }
        env |= {"HF_HUB_ETAG_TIMEOUT": 3600}
        silent_hub.settimeout(PATIENCE)
        with (
            Server("hf:org/a", folder, args=["--admin"], env=env, wait=False) as server,
            silent_hub.accept()[0],
        ):
            assert server.client().is_model_ready("z")
            server.client().load_model("z", client_timeout=PATIENCE)
            assert server.metric("stepserve_loads_total", model="z", outcome="ok") == 2


def test_under_watch_a_restart_serves_the_versions_that_load_and_reports_the_others(tmp_path):
    for version in ("mixed/1", "mixed/2", "broken/1"):
        write_model(tmp_path / version, Counter())
    for version in ("mixed/2", "broken/1"):
        (tmp_path / version / "model.pt").write_bytes(b"")
    assert "is empty" in refusal(tmp_path / "mixed")
    assert "is empty" in refusal(tmp_path / "broken", *WATCH)

    with Server(tmp_path, args=WATCH) as server:
        client = server.client()
        assert infer(client, "mixed", ONE).response.model_version == "1"
        assert problems(server) == [("broken", 1, "load_failed"), ("mixed", 2, "load_failed")]
        record = server.wait_for_log("a model did not load", lambda record: record["model"] == "mixed")
        assert_names(record["error"], "mixed/2/model.pt")
        assert server.metric("stepserve_loads_total", outcome="invalid_argument") == 2
        assert "Model `mixed` version 2 did not load" in run("status", "--target", server.target).stdout

        write_model(tmp_path / "mixed/2", Counter())
        wait_until(lambda: client.is_model_ready("mixed", "2"), "the mended version")
        assert problems(server) == [("broken", 1, "load_failed")]
