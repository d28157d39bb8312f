"""Who steps next: joining batches, fairness, priority, `max_wait`, timeouts and a full queue."""

import contextlib
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import PATIENCE, doubling, wait_until
from transports import both_transports

from server.calls import Answer, Sequence, assert_same, f32, fails, i64, infer
from server.folders import write_model
from server.gate import enqueue
from server.gauges import batches_run, wait_for_value
from server.programs import Counter, Echo
from server.wire import request

ONE = {"add": f32([[1, 1]])}


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "counter", Counter(), max_batch=4)
    write_model(folder / "patient", Counter(), max_batch=3, max_wait="1h")
    write_model(folder / "brief", Counter(), max_batch=3, max_wait="300ms")
    write_model(folder / "echo", Echo())
    gate.write_model(folder / "gate")
    gate.write_model(folder / "other-gate")


@pytest.fixture(scope="module")
def server_args():
    return ["--max-queue", "4MiB"]


def test_request_joins_a_running_rollouts_batch_and_leaves_it_unharmed(server, client, wire):
    rollout = wire.stream(request("counter", ONE, steps=10_000_000, every=5000))
    rollout.read()
    answer = infer(client, "counter", {"add": f32([[7, 7]])}, ["sum", "batch"], steps=3)
    assert_same(answer["batch"], i64([[2, 2, 2]]))
    assert_same(answer["sum"][0, :, 0], f32([7, 14, 21]))
    assert [rollout.read()["sum"][0, 0] for _ in range(2)] == [10_000, 15_000]
    rollout.cancel()


@pytest.mark.parametrize("model", ["gate", "other-gate"], ids=["same model", "another model"])
def test_hundred_thousand_step_rollouts_do_not_starve_a_one_step_request(server, wire, gate, model):
    first, filler, newcomer = gate.ticket(), gate.ticket(), gate.ticket()
    with gate.held(first):
        rollouts = [wire.begin(gate.request(first, steps=100_000, every=100_000))]
        gate.wait_for(first)
        rollouts += [
            enqueue(server, wire, gate.request(filler, steps=100_000, every=100_000)) for _ in range(2)
        ]
        call = enqueue(server, wire, request(model, {"ticket": i64([newcomer])}))
    call.result()
    for rollout in rollouts:
        rollout.cancel()
    journal = gate.journal()
    assert journal.index(newcomer) - journal.index(first) <= 10


def test_rollouts_that_outnumber_max_batch_take_turns(server, wire, gate):
    tickets = [gate.ticket() for _ in range(3)]
    for call in gate.together(server, wire, [gate.request(ticket, steps=300) for ticket in tickets]):
        call.result()
    first_half = [ticket for ticket in gate.journal() if ticket in tickets][:450]
    assert all(first_half.count(ticket) >= 100 for ticket in tickets)


@both_transports
def test_lower_priority_number_runs_first_and_the_default_runs_last(server, wire, gate):
    priorities = [0, 7, 2, 0, 1, 2, 2**40]
    tickets = [gate.ticket() for _ in priorities]
    messages = [gate.request(ticket, priority=p) for ticket, p in zip(tickets, priorities, strict=True)]
    for call in gate.together(server, wire, messages):
        call.result()
    assert [tickets.index(ticket) for ticket in gate.journal() if ticket in tickets] == [4, 2, 5, 1, 6, 0, 3]


def test_tritonclients_unsigned_priority_is_accepted(client):
    assert_same(infer(client, "counter", ONE, priority=2**64 - 1)["sum"], ONE["add"])


def test_max_wait_holds_a_partial_batch_until_it_is_full(server, wire):
    def message(steps):
        return request("patient", ONE, ["batch"], steps=steps)

    early = [enqueue(server, wire, message(steps)) for steps in (4, 2)]
    wire.infer(request("counter", ONE))  # Other models go on meanwhile.
    assert not any(call.done() for call in early)
    wire.infer(message(1))
    # Later steps run in partial batches without waiting again.
    assert [Answer(call.result())["batch"].tolist() for call in early] == [[[3, 2, 1, 1]], [[3, 2]]]


def test_partial_batch_runs_once_max_wait_has_passed(client):
    began = time.monotonic()
    assert_same(infer(client, "brief", ONE, ["batch"])["batch"], i64([1]))
    assert time.monotonic() - began >= 0.3


@both_transports
def test_timeout_fires_behind_a_long_step_and_the_request_never_runs(server, client, wire, gate):
    def unavailable():
        samples = server.samples("stepserve_requests_total")
        return sum(count for labels, count in samples if labels["outcome"] == "unavailable")

    ticket, before = gate.ticket(), unavailable()
    with gate.worker_busy(wire):
        began = time.monotonic()
        with fails("UNAVAILABLE", "timeout"):
            infer(client, "gate", {"ticket": i64([ticket])}, timeout=100_000)
        assert time.monotonic() - began >= 0.1
    wire.infer(gate.request(gate.ticket()))
    assert ticket not in gate.journal()
    wait_for_value(unavailable, before + 1, "requests counted as unavailable")


@both_transports
def test_timed_out_request_leaves_its_sequence_as_it_was(client, wire, gate):
    sequence = Sequence(client, "counter", "waiter")
    sequence(ONE)
    with gate.worker_busy(wire):
        stream = wire.stream(request("counter", {"add": f32([[9, 9]])}, sequence_id="waiter", timeout=50_000))
        assert "timeout" in stream.read().error
    assert_same(sequence(expect_position=1, sequence_end=True)["sum"], f32([[2, 2]]))


@contextlib.contextmanager
def overdue_in_a_step(wire, gate, begin):
    """`begin(ticket, seconds)` makes a call, which the block finds in its first step and past its time."""
    for seconds in doubling(0.2):
        with gate.held(ticket := gate.ticket()):
            call = begin(ticket, seconds)
            if gate.begins(ticket, call):
                # This one's time began later, so the server's own clock is past both.
                with fails("UNAVAILABLE", "timeout"):
                    wire.infer(gate.request(0, timeout=int(seconds * 1e6)))
                yield ticket, call
                return


@both_transports
def test_timeout_does_not_stop_work_that_has_begun(wire, gate):
    def begin(ticket, seconds):
        return wire.begin(gate.request(ticket, steps=3, timeout=int(seconds * 1e6)))

    with overdue_in_a_step(wire, gate, begin) as (ticket, call):
        assert not call.done()
    assert_same(Answer(call.result())["passed"], i64([[ticket] * 3]))


@both_transports
def test_cancelled_request_never_runs(server, wire, gate):
    ticket = gate.ticket()
    with gate.worker_busy(wire):
        enqueue(server, wire, gate.request(ticket)).cancel()
        wait_for_value(
            lambda: server.metric("stepserve_requests_waiting", model="gate"), 0, "waiting requests"
        )
    wire.infer(gate.request(gate.ticket()))
    assert ticket not in gate.journal()


def test_servers_own_timer_for_a_deadline_says_deadline_exceeded(wire, gate):
    with gate.held(ticket := gate.ticket()):
        calls = [wire.begin(gate.request(ticket), deadline=0.2 + number / 1000) for number in range(50)]
        assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}


def test_deadline_fires_during_a_long_step_and_no_further_step_runs(wire, gate):
    def begin(ticket, seconds):
        return wire.begin(gate.request(ticket, steps=50), deadline=seconds)

    with overdue_in_a_step(wire, gate, begin) as (ticket, call):
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wire.infer(gate.request(gate.ticket()))
    assert gate.journal().count(ticket) == 1


@both_transports
def test_full_queue_refuses_excess_work_while_probes_answer(server, client, wire, gate):
    x = np.ones((1, 65536), np.float32)  # 16 of them fill the queue.
    health = health_pb2_grpc.HealthStub(wire.channel)
    batches = batches_run(server, "echo")
    with gate.worker_busy(wire):
        calls = [wire.begin(request("echo", {"x": x})) for _ in range(40)]
        wait_until(lambda: sum(call.done() for call in calls) >= 24, "the excess to be refused")
        liveness = health.Check(health_pb2.HealthCheckRequest(service="liveness"), timeout=PATIENCE)
        assert liveness.status == health_pb2.HealthCheckResponse.SERVING
        assert client.is_server_live(client_timeout=PATIENCE)
        assert client.get_model_metadata("echo", client_timeout=PATIENCE).name == "echo"
    accepted = [call for call in calls if call.code() == grpc.StatusCode.OK]
    assert 10 <= len(accepted) <= 16
    assert batches_run(server, "echo") - batches == len(accepted)
    for call in calls:
        if call not in accepted:
            with fails("UNAVAILABLE", "--max-queue"):
                call.result()
    assert_same(infer(client, "echo", {"x": x})["y"], x)
