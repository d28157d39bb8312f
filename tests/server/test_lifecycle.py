"""From launch to exit: flags, readiness, health, tracing and the drain."""

import contextlib
import os
import socket
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import PATIENCE, Server, run, wait_until
from transports import both_transports

from server.calls import Answer, Sequence, assert_names, assert_same, f32, fails, i64, infer
from server.folders import write_model
from server.gate import Gated, enqueue
from server.gauges import batches_run, steady, wait_for_sequences
from server.programs import Clock, Counter, Reverse, Walk
from server.refusals import refusal
from server.wire import Wire, request

ONE = {"add": f32([[1, 1]])}
Health = health_pb2.HealthCheckResponse


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "counter", Counter(), max_batch=4)
    write_model(folder / "clock", Clock())
    write_model(folder / "unbounded", Reverse("int64"))
    gate.write_model(folder / "gate")


@pytest.fixture(scope="module")
def server_args():
    return ["--threads", "3", "--log-level", "debug"]


def check(wire, service):
    health = health_pb2_grpc.HealthStub(wire.channel)
    return health.Check(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE).status


def watch(server, service):
    """Over gRPC, since it has no REST form."""
    health = health_pb2_grpc.HealthStub(grpc.insecure_channel(server.target))
    return health.Watch(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE)


def test_health_knows_readiness_and_liveness_and_nothing_else(client, wire):
    assert (check(wire, ""), check(wire, "liveness")) == (Health.SERVING, Health.SERVING)
    for service in ("inference.GRPCInferenceService", "stepserve.v1.GenerationService"):
        assert check(wire, service) == Health.SERVING
    assert client.is_server_live() and client.is_server_ready()
    with fails("NOT_FOUND"):
        check(wire, "other")


def test_a_call_that_is_not_offered_is_named(client, wire):
    with fails("UNIMPLEMENTED", "LogSettings"):
        client.get_log_settings()
    with fails("UNIMPLEMENTED", "other.Service/Call"):
        wire.channel.unary_unary("/other.Service/Call")(b"", timeout=PATIENCE)


def test_watching_an_unknown_service_says_so(server):
    assert next(watch(server, "other")).status == Health.SERVICE_UNKNOWN


def test_log_states_the_compute_threads(server):
    assert {record["threads"] for record in server.log if "threads" in record} == {3}


def test_threads_default_to_the_cpus_that_the_process_may_use(models, folder):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        with Server(folder / "counter") as server:
            assert server.wait_for_log("starting")["threads"] == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_integer_input_without_a_range_draws_a_warning(server):
    warnings = [str(record) for record in server.log if record["level"] == "WARN" and "range" in str(record)]
    assert len(warnings) == 1
    assert_names(warnings[0], "unbounded", "x")


@both_transports
@pytest.mark.parametrize("kind", ["unary", "stream"])
def test_traceparent_puts_the_callers_trace_id_in_the_log(server, wire, transport, kind):
    trace_id = (transport + kind).encode().hex().ljust(32, "a")
    headers = [("traceparent", f"00-{trace_id}-00f067aa0ba902b7-01")]
    if kind == "unary":
        wire.stub.ModelInfer(request("counter", ONE), metadata=headers)
    else:
        wire.stream(request("counter", ONE), headers=headers).finish()
    wait_until(lambda: trace_id in server.log_text, "the trace id in the log")


@both_transports
def test_malformed_traceparent_is_ignored(client):
    assert_same(infer(client, "counter", ONE, headers={"traceparent": "00-zz"})["sum"], ONE["add"])


@both_transports
def test_ready_means_warmed_with_the_manifests_example(gate, tmp_path):
    ticket, module = gate.ticket(), Gated(gate.folder)
    module.tensors = module.tensors.replace("per_step = true", 'example = "ticket.npy"')
    model = gate.write_model(tmp_path / "gate", module, arrays={"ticket.npy": np.array(ticket)})
    with contextlib.ExitStack() as stack:
        with gate.held(ticket):
            server = stack.enter_context(Server(model, wait=False))
            wire, client = stack.enter_context(Wire(server)), server.client()
            gate.wait_for(ticket)
            assert (check(wire, ""), check(wire, "liveness")) == (Health.NOT_SERVING, Health.SERVING)
            answers = client.is_server_live(), client.is_server_ready(), client.is_model_ready("gate")
            assert answers == (True, False, False)
            assert [model.state for model in client.get_model_repository_index().models] == ["LOADING"]
            with fails("UNAVAILABLE"):
                wire.infer(gate.request(0))
        wait_until(lambda: check(wire, "") == Health.SERVING, "readiness")
        assert gate.journal().count(ticket) >= 2
        assert_same(wire.infer(gate.request(0))["passed"], i64([0]))


def test_torchscript_compiles_nothing_after_ready_at_any_batch_size(tmp_path):
    """Left to itself it profiles one call and optimises on a later one. Its executors' log shows both."""
    executors = ":".join(f">>{kind}_graph_executor_impl" for kind in ("profiling", "simple"))
    model = write_model(tmp_path / "walk", Walk(), max_batch=8)
    with Server(model, env={"PYTORCH_JIT_LOG_LEVEL": executors}) as server:
        compiled = server.log_text.count("graph_executor_impl")
        for rows in range(1, 9):
            infer(server.client(), "walk", {"drift": np.zeros((rows, 4), np.float32)}, steps=25)
        assert server.log_text.count("graph_executor_impl") == compiled > 0
        assert "prim::profile" not in server.log_text


def test_flags_can_come_from_the_environment(models, folder):
    with Server(folder / "counter", env={"STEPSERVE_NAME": "renamed"}) as server:
        assert_same(infer(server.client(), "renamed", ONE)["sum"], ONE["add"])
        assert not server.client().is_model_ready("counter")


# By default gRPC's C core sends the socket's path, percent-encoded, as the HTTP/2 authority.
@pytest.mark.parametrize("options", [None, [("grpc.default_authority", "localhost")]], ids=["stock", "named"])
def test_unix_socket_and_tcp_port_serve_the_same_sequences(models, folder, options):
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory() as sockets:
        address = f"unix:{sockets}/s"
        with Server(folder / "counter", args=["--listen", address]) as server:
            with triton.InferenceServerClient(address, channel_args=options) as local:
                Sequence(local, "counter", 1)(ONE)
            assert_same(infer(server.client(), "counter", sequence_id=1)["sum"], f32([[2, 2]]))


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--memory", "lots"], "--memory"),
        (["--device", "abacus"], "--device"),
        (["--device", "cuda:99"], "cuda"),
        (["--threads", "0"], "--threads"),
        (["--name", "one-of-many"], "--name"),
    ],
    ids=str,
)
def test_bad_flag_exits_with_two(models, folder, flags, word):
    assert word in refusal(folder, *flags).lower()


def test_stale_socket_file_is_replaced_and_a_live_one_or_a_plain_file_is_not(models, folder):
    with tempfile.TemporaryDirectory() as sockets:
        path = Path(sockets, "s")
        listen = ["--listen", f"unix:{path}"]
        path.write_text("precious")
        assert_names(refusal(folder / "counter", *listen), "--listen")
        assert path.read_text() == "precious"
        path.unlink()
        with socket.socket(socket.AF_UNIX) as crashed:
            crashed.bind(str(path))
        with Server(folder / "counter", args=listen):
            assert_names(refusal(folder / "counter", *listen), "--listen")
            assert run("health", "--target", f"unix:{path}").returncode == 0
        assert not path.exists()


def test_address_in_use_is_named(server, folder):
    result = run("serve", folder / "counter", "--listen", server.target, "--metrics", "127.0.0.1:0")
    assert result.returncode == 2
    assert_names(result.stderr, server.target)


@both_transports
def test_drain_refuses_new_work_lets_live_sequences_finish_or_move_and_then_exits(models, folder, gate):
    with Server(folder, args=["--drain-timeout", "1h"]) as server, Wire(server) as wire:
        for id in ("finisher", "mover"):
            Sequence(server.client(), "counter", id)(ONE)
        readiness = watch(server, "")
        assert next(readiness).status == Health.SERVING

        with gate.held(ticket := gate.ticket()):
            rollout = wire.begin(gate.request(ticket, steps=3))
            gate.wait_for(ticket)
            server.terminate()
            assert next(readiness).status == Health.NOT_SERVING
        assert_same(Answer(rollout.result())["passed"], i64([[ticket] * 3]))

        with Wire(server) as late:
            assert (check(late, ""), check(late, "liveness")) == (Health.NOT_SERVING, Health.SERVING)
            assert check(late, "inference.GRPCInferenceService") == Health.NOT_SERVING
            assert not server.client().is_server_ready()
            for new in ({}, {"steps": 2}, {"sequence_id": "new", "sequence_start": True}):
                with fails("UNAVAILABLE"):
                    late.infer(request("counter", ONE, **new))
            assert late.infer(request("counter", sequence_id="finisher", sequence_end=True))["sum"][0, 0] == 2
            state = late.infer(
                request("counter", sequence_id="mover", steps=0, return_state=True, sequence_end=True)
            )
            assert_same(state["total"], f32([[1, 1]]))
        assert server.wait_for_exit() == 0


@both_transports
def test_drain_timeout_fails_what_is_left_despite_silent_and_unread_connections(models, folder):
    with Server(folder, args=["--drain-timeout", "1s"]) as server, Wire(server) as wire, Wire(server) as deaf:
        host, port = server.target.split(":")
        Sequence(server.client(), "counter", "idle")(ONE)
        unread = deaf.stream(request("clock", steps=50_000))
        wait_until(lambda: batches_run(server, "clock") > 0, "the stream to begin")
        steady(lambda: batches_run(server, "clock"))
        endless = {"steps": 10_000_000, "every": 10_000_000}
        running = wire.begin(request("counter", ONE, sequence_id="busy", sequence_start=True, **endless))
        wait_for_sequences(server, "counter", 2)
        behind = enqueue(server, wire, request("counter", sequence_id="busy"))
        readiness = watch(server, "")
        assert next(readiness).status == Health.SERVING

        with socket.create_connection((host, int(port))):
            began = time.monotonic()
            server.terminate()
            assert next(readiness).status == Health.NOT_SERVING
            with fails("ABORTED", "busy"):
                running.result()
            # The server must be gone by the timeout, so it may use the end of it to say why.
            assert time.monotonic() - began >= 0.5
            with fails("UNAVAILABLE", "busy"):
                behind.result()
            # Far beyond the flag, but short of its default and of the stall and idle timeouts.
            assert server.wait_for_exit(timeout=20) == 0
        unread.cancel()


@both_transports
def test_drain_timeout_holds_even_when_a_step_never_returns(models, folder, gate):
    with Server(folder / "gate", args=["--drain-timeout", "200ms"]) as server, Wire(server) as wire:
        with gate.held(ticket := gate.ticket()):
            stuck = wire.begin(gate.request(ticket))
            gate.wait_for(ticket)
            server.terminate()
            assert server.wait_for_exit(timeout=20) == 0
        with fails("UNAVAILABLE"):
            stuck.result()
