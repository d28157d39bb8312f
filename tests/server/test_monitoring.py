"""Figures by version, the process's memory, the device's busy time, and `--access-log`."""

import json
import re
import shutil

import pytest
from harness import PATIENCE, Server, run, wait_until
from text.calls import Typed
from text.folders import write_random
from transports import both_transports

from server.calls import Sequence, f32, fails, i64, infer
from server.folders import write_heavy, write_model
from server.gauges import MIB, wait_for_value
from server.programs import Counter, Fragile
from server.wire import Wire, request

ONE = {"add": f32([[1, 1]])}
TRACE = "ab" * 16
ODD_NAME = 'a "quoted" \\name'


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "counter", Counter())
    write_model(folder / ODD_NAME, Counter())
    for version in (1, 2):
        write_model(folder / f"fragile/{version}", Fragile())
        write_heavy(folder / f"heavy/{version}", mebibytes=version)
    write_random(folder / "text")
    gate.write_model(folder / "gate")


@pytest.fixture
def server(models, folder):
    """One for each test, since they count from nothing."""
    with Server(
        folder, args=["--device", "cpu", "--admin", "--max-message", "1MiB", "--access-log"]
    ) as server:
        yield server
        server.assert_sound()


def by_version(server, name, model, **labels):
    wanted = {"model": model, **labels}.items()
    samples = server.samples(f"stepserve_version_{name}")
    return {found["version"]: value for found, value in samples if wanted <= found.items()}


@both_transports
def test_metrics_and_status_give_errors_times_and_memory_by_version(server, client):
    for version, poison in [("1", 0), ("1", 0), ("2", 0)]:
        infer(client, "fragile", {"poison": i64([poison])}, model_version=version)
    with fails("INTERNAL"):
        infer(client, "fragile", {"poison": i64([13])})
    assert by_version(server, "requests_total", "fragile", outcome="ok") == {"1": 2, "2": 1}
    assert by_version(server, "requests_total", "fragile", outcome="internal") == {"2": 1}
    for histogram in ("queue", "request", "step"):
        assert by_version(server, f"{histogram}_duration_seconds_count", "fragile") == {"1": 2, "2": 1}
    weights = by_version(server, "memory_bytes", "heavy", purpose="weights")
    assert weights == pytest.approx({"1": MIB, "2": 2 * MIB}, abs=4096)
    assert server.metric("stepserve_model_memory_bytes", model="heavy", purpose="weights") == sum(
        weights.values()
    )
    labels = {tuple(labels) for labels, _ in server.samples("stepserve_requests_total")}
    assert labels == {("model", "outcome")}

    status = json.loads(run("status", "--json", "--target", server.target).stdout)
    versions = {(version["model"], version["version"]): version for version in status["versions"]}
    assert versions["fragile", 2]["requests"] == {"ok": 1, "internal": 1}
    assert versions["heavy", 2]["memory_bytes"]["weights"] == weights["2"]
    queue_seconds = by_version(server, "queue_duration_seconds_sum", "fragile")["1"]
    assert versions["fragile", 1]["mean_queue_seconds"] == pytest.approx(queue_seconds / 2)
    assert re.search(
        r"^fragile +2 .* 1 +1 internal$", run("status", "--target", server.target).stdout, re.MULTILINE
    )


def test_a_versions_series_last_as_long_as_it_does(server, client, folder):
    write_model(folder / "daily/1", Counter())
    client.load_model("daily")
    sequence = Sequence(client, "daily", 1)
    sequence(ONE)
    client.load_model("daily")
    shutil.move(folder / "daily/1", folder / "daily/2")
    client.load_model("daily")
    sequence(ONE)
    assert by_version(server, "requests_total", "daily") == {"1": 2, "2": 0}
    assert re.search(r"^daily +1 \(retired\) ", run("status", "--target", server.target).stdout, re.MULTILINE)
    with fails("FAILED_PRECONDITION"):
        sequence(ONE, expect_position=9)
    assert access(server, model="daily", outcome="failed_precondition")["version"] == 1
    sequence.end()
    wait_for_value(lambda: by_version(server, "requests_total", "daily"), {"2": 0}, "the versions")
    wait_for_value(lambda: by_version(server, "memory_bytes", "daily").keys(), {"2"}, "the versions")


def test_a_models_name_stays_text_in_the_metrics(server):
    escaped = ODD_NAME.replace("\\", "\\\\").replace('"', '\\"')
    for name in ("stepserve_requests_total", "stepserve_version_requests_total"):
        assert escaped in {labels.get("model") for labels, _ in server.samples(name)}


def test_resident_memory_is_the_systems_figure(server):
    resident = server.metric("stepserve_process_resident_memory_bytes")
    assert resident == pytest.approx(server.resident_bytes(), rel=0.1)
    assert server.metric("stepserve_process_memory_limit_bytes") > resident


def test_busy_time_grows_during_a_step_and_not_between_steps(server, wire, gate):
    def busy():
        return server.metric("stepserve_device_busy_seconds_total", device="cpu")

    with gate.worker_busy(wire):
        began = busy()
        wait_until(lambda: busy() > began + 0.05, "a step that has not ended to count")
    wait_until(lambda: busy() == busy() == busy(), "it to stand still")


def access(server, **fields):
    return server.wait_for_log("request", lambda record: fields.items() <= record.items())


@both_transports
def test_the_access_log_has_one_line_for_each_request_however_it_ends(server, wire):
    headers = [("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01")]
    wire.stub.ModelInfer(request("counter", ONE, id="unary\nline"), PATIENCE, headers)
    line = access(
        server, id="unary\nline", model="counter", version=1, outcome="ok", responses=1, trace_id=TRACE
    )
    assert line["peer"].startswith("127.0.0.1:") and 0 < line["seconds"] < PATIENCE and "error" not in line

    streamed = request("counter", ONE, id="streamed", steps=3, sequence_id=5, sequence_start=True)
    wire.stream(streamed, request("nobody", id="unknown"), request("heavy", id="invalid")).finish()
    access(server, id="streamed", outcome="ok", responses=3, sequence="5")
    access(server, id="unknown", outcome="not_found", model="nobody")
    assert "`x`" in access(server, id="invalid", outcome="invalid_argument", version=2)["error"]

    stream = wire.stream(request("counter", ONE, id="dropped", steps=1_000_000))
    stream.read()
    stream.cancel()
    access(server, id="dropped", outcome="cancelled")
    with fails("RESOURCE_EXHAUSTED"):
        wire.infer(request("heavy", {"x": f32([[0] * MIB])}))
    assert "--max-message" in access(server, outcome="resource_exhausted")["error"]
    with Typed(server) as typed:
        typed.generate(prompt="a", sampling={"max_tokens": 2, "ignore_eos": True})
    access(server, model="text", version=1, outcome="ok", responses=2)

    ids = [record["id"] for record in server.log if record["message"] == "request" and "id" in record]
    assert ids.count("dropped") == 1 and len(ids) == len(set(ids))


@both_transports
def test_the_access_log_is_off_by_default_and_no_level_hides_it(folder, models, tmp_path):
    (tmp_path / "tokens").write_text("secret\n")
    with Server(folder / "counter") as server:
        infer(server.client(), "counter", ONE)
        assert "request" not in [record["message"] for record in server.log]
    env = {"RUST_LOG": "stepserve=error,stepserve::cli=info", "STEPSERVE_ACCESS_LOG": "true"}
    with (
        Server(folder / "counter", args=["--token-file", tmp_path / "tokens"], env=env) as server,
        Wire(server) as wire,
    ):
        with fails("UNAUTHENTICATED"):
            wire.stub.ModelInfer(request("counter", ONE), PATIENCE, [("authorization", "Bearer guess")])
        access(server, outcome="unauthenticated")
        assert "guess" not in server.log_text
