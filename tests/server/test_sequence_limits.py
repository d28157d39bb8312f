"""`idle_timeout` and `max_sequences`."""

import time

import grpc
import pytest
from harness import Server, wait_until

from server.calls import Answer, Sequence, assert_names, assert_same, f32, fails, infer
from server.folders import write_model
from server.gate import enqueue
from server.gauges import batches_run, steady, wait_for_baseline, wait_for_sequences
from server.programs import Counter
from server.wire import Wire, request

ONE = {"add": f32([[1, 1]])}
ENDLESS = {"steps": 10_000_000, "every": 10_000_000}
IDLE_SECONDS = 1.5


@pytest.fixture(scope="module")
def models(folder, gate):
    idle_timeout = f"{IDLE_SECONDS * 1000:.0f}ms"
    write_model(folder / "forgetful", Counter(), max_batch=4, max_sequences=2, idle_timeout=idle_timeout)
    write_model(folder / "cramped", Counter(), max_batch=4, max_sequences=2)
    gate.write_model(folder / "gate")


@pytest.fixture(autouse=True)
def baseline(server):
    """Every case must leave the books as it found them."""
    active_bytes = steady(server.active_bytes)
    yield
    wait_for_baseline(server, active_bytes)


def start(model, id, amount=1, **parameters):
    return request(model, {"add": f32([[amount, amount]])}, sequence_id=id, sequence_start=True, **parameters)


def test_end_after_expiry_is_an_error_with_the_requests_id_and_the_stream_closes(server, wire):
    began = time.monotonic()
    stream = wire.stream(start("forgetful", 31))
    assert not stream.read().error
    wait_for_sequences(server, "forgetful", 0)
    assert time.monotonic() - began >= IDLE_SECONDS
    stream.send(request("forgetful", ONE, id="too-late", sequence_id=31, sequence_end=True))
    (failure,) = stream.finish()
    assert (failure.id, failure.final) == ("too-late", True)
    assert_names(failure.error, "too-late", 31)


def test_sequence_with_a_request_queued_does_not_expire(server, wire, gate):
    wire.infer(start("forgetful", 1))
    with gate.worker_busy(wire):
        queued = enqueue(server, wire, request("forgetful", sequence_id=1, sequence_end=True))
        time.sleep(IDLE_SECONDS)
    assert_same(Answer(queued.result())["sum"], f32([[2, 2]]))


def test_cancelled_then_expired_sequence_releases_its_slot_once(server, wire):
    stream = wire.stream(start("forgetful", 1, steps=10_000_000))
    stream.read()
    stream.cancel()
    wait_for_sequences(server, "forgetful", 0)

    ends = [request("forgetful", sequence_id=id, sequence_end=True) for id in (2, 3)]
    stream = wire.stream(start("forgetful", 2, 20), start("forgetful", 3, 300), start("forgetful", 4), *ends)
    results = [None if answer.error else answer["sum"][0, 0] for answer in stream.finish()]
    assert results == [20, 300, None, 40, 600]


def test_abandoned_sequences_are_refused_or_expire_and_the_server_goes_idle(server, client, wire, gate):
    expired = server.metric("stepserve_sequences_expired_total", model="forgetful")
    calls = gate.together(server, wire, [start("forgetful", id) for id in range(1, 9)])
    assert [call.code() for call in calls] == [grpc.StatusCode.OK] * 2 + [grpc.StatusCode.UNAVAILABLE] * 6
    wait_for_sequences(server, "forgetful", 0)

    cpu_seconds = server.cpu_seconds()
    time.sleep(1)
    assert server.cpu_seconds() - cpu_seconds < 0.1
    assert server.metric("stepserve_sequences_expired_total", model="forgetful") == expired + 2

    with fails("INVALID_ARGUMENT", 1):
        infer(client, "forgetful", ONE, sequence_id=1)
    assert_same(Sequence(client, "forgetful", 9)(ONE, sequence_end=True)["sum"], f32([[1, 1]]))


@pytest.fixture
def full(client):
    """Client-driven sequences hold all of `cramped`."""
    sequences = [Sequence(client, "cramped", id) for id in (1, 2)]
    for sequence in sequences:
        sequence(ONE)
    yield sequences
    for sequence in sequences:
        sequence(ONE, sequence_start=True, sequence_end=True)


def test_new_row_does_not_wait_for_room_that_clients_hold(client, full):
    with fails("UNAVAILABLE", "max_sequences"):
        Sequence(client, "cramped", 3)(ONE)
    with fails("UNAVAILABLE", "max_sequences"):
        infer(client, "cramped", ONE, steps=5)
    full[0].end()
    assert_same(infer(client, "cramped", ONE, steps=5)["sum"][0, -1], f32([5, 5]))


def test_one_step_requests_need_no_room(client, full):
    add = f32([[1, 2]] * 7)
    assert_same(infer(client, "cramped", {"add": add})["sum"], add)


def test_restart_needs_no_more_room(full):
    assert_same(full[0]({"add": f32([[5, 5]])}, sequence_start=True)["sum"], f32([[5, 5]]))


def test_rollout_with_more_rows_than_max_sequences_can_never_fit(client):
    with fails("RESOURCE_EXHAUSTED", "max_sequences", 2, 3):
        infer(client, "cramped", {"add": f32([[1, 1]] * 3)}, steps=2)


def test_new_rows_wait_for_running_rollouts(server, wire):
    running = wire.begin(request("cramped", {"add": f32([[1, 1]] * 2)}, **ENDLESS))
    wait_for_sequences(server, "cramped", 2)
    waiting = [wire.begin(request("cramped", ONE, steps=3)), wire.begin(start("cramped", 5, steps=3))]
    wait_until(lambda: server.metric("stepserve_requests_waiting", model="cramped") >= 2, "both to wait")
    batches = batches_run(server, "cramped")
    wait_until(lambda: batches_run(server, "cramped") > batches + 1000, "the rollout to go on")
    assert not any(call.done() for call in waiting)
    running.cancel()
    for call in waiting:
        assert_same(Answer(call.result())["sum"][0, -1], f32([3, 3]))
    wire.infer(request("cramped", sequence_id=5, sequence_end=True))


def test_timeout_ends_the_wait_for_room(server, client, wire):
    running = wire.begin(request("cramped", {"add": f32([[1, 1]] * 2)}, **ENDLESS))
    wait_for_sequences(server, "cramped", 2)
    with fails("UNAVAILABLE", "timeout"):
        infer(client, "cramped", ONE, steps=3, timeout=50_000)
    running.cancel()


def test_live_sequence_with_an_input_still_at_its_init_never_waits_for_room(tmp_path):
    module = Counter()
    module.tensors = Counter.tensors.replace("per_step = true", 'init = "zeros"')
    with Server(write_model(tmp_path / "m", module, max_sequences=2)) as server, Wire(server) as wire:
        sequence = Sequence(server.client(), "m", "live")
        sequence()
        endless = [wire.begin(request("m", steps=10_000_000, every=10_000_000)) for _ in range(2)]
        wait_for_sequences(server, "m", 2)
        wait_until(lambda: server.metric("stepserve_requests_waiting") == 1, "a rollout to wait for room")
        assert sequence().parameters["position"] == 2
        assert not any(rollout.done() for rollout in endless)
