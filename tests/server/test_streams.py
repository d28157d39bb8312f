"""ModelStreamInfer: order, final flags, errors, cancellation and clients that don't read."""

import asyncio
import time

import grpc
import pytest
import tritonclient.grpc.aio as triton_aio
from harness import PATIENCE, doubling, wait_until
from transports import both_transports

from server.calls import Sequence, arguments, assert_names, assert_same, f32, fails, i64, infer, pipeline
from server.folders import write_model
from server.gauges import (
    MIB,
    batches_run,
    steady,
    steps_before_it_ends,
    wait_for_baseline,
    wait_for_sequences,
)
from server.memory_limit import grows_less_than
from server.programs import Clock, Counter, Fragile
from server.wire import STATUS_ERRORS, request

ONE = {"add": f32([[1, 1]])}
ENDLESS = {"steps": 10_000_000, "every": 10_000_000}


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "counter", Counter(), max_batch=4)
    write_model(folder / "patient", Counter(), max_batch=4, max_wait="300ms")
    write_model(folder / "brief", Clock(), stall_timeout="200ms")
    write_model(folder / "waits", Counter(), max_batch=2, max_wait="1m")
    write_model(folder / "fragile", Fragile(), max_batch=4)
    write_model(folder / "clock", Clock(), max_batch=4)
    write_model(folder / "touchy", Clock(), stall_timeout="1s")
    gate.write_model(folder / "gate")


@pytest.fixture(autouse=True)
def baseline(server):
    """However a stream ends, everything that it held is freed."""
    active_bytes = steady(server.active_bytes, pause=0.02)
    yield
    wait_for_baseline(server, active_bytes)


def test_one_step_requests_answer_in_order_across_models_and_errors(wire):
    messages = [
        request("patient", ONE, id="slow"),
        request("nobody", ONE, id="unknown"),
        request("counter", ONE, id="urgent", priority=1),
        request("fragile", {"poison": i64([13])}, id="raises"),
        request("counter", id="invalid"),
        request("clock", id="last"),
    ]
    answers = wire.stream(*messages).finish()
    assert [answer.id for answer in answers] == [message.id for message in messages]
    assert [answer.id for answer in answers if answer.error] == ["unknown", "raises", "invalid"]
    assert all(answer.final is True for answer in answers)


def test_rollout_does_not_hold_up_later_requests_on_its_stream(wire):
    stream = wire.stream(
        request("counter", ONE, id="endless", **ENDLESS),
        request("counter", ONE, id="short", steps=3, every=3),
        request("counter", ONE, id="plain"),
    )
    assert {stream.read().id, stream.read().id} == {"short", "plain"}
    stream.cancel()


@pytest.mark.parametrize("opt_in", [False, True])
def test_half_close_finishes_interleaved_rollouts_and_flags_each_once(client, opt_in):
    lengths = {"a": 200, "b": 1, "c": 37}
    requests = [
        ("counter", arguments(ONE, request_id=id, steps=steps, enable_empty_final_response=opt_in))
        for id, steps in lengths.items()
    ]
    answers = pipeline(client, requests)
    for id, steps in lengths.items():
        own = [answer for answer in answers if answer.id == id]
        assert [answer.final for answer in own] == [False] * (len(own) - 1) + [True]
        if opt_in and not own[-1]:
            own.pop()
        assert [answer["sum"][0, 0] for answer in own] == list(range(1, steps + 1))


def test_stream_with_no_requests_ends_with_ok(wire):
    stream = wire.stream()
    assert stream.finish() == []
    assert stream.call.code() == grpc.StatusCode.OK


def test_tritonclient_learns_which_request_failed_from_the_text(client):
    error, answer = pipeline(client, [("counter", arguments(request_id="r-17")), ("counter", arguments(ONE))])
    assert_names(error.message(), "r-17", "add")
    assert_same(answer["sum"], ONE["add"])


def test_asyncio_client_streams_a_rollout(server):
    async def requests():
        yield {"model_name": "counter", **arguments(ONE, steps=3)}

    async def totals():
        async with triton_aio.InferenceServerClient(server.target) as client:
            responses = client.stream_infer(requests(), stream_timeout=PATIENCE)
            return [error or result.as_numpy("sum")[0, 0] async for result, error in responses]

    assert asyncio.run(totals()) == [1, 2, 3]


def test_triton_grpc_error_ends_the_stream_at_the_first_failure_and_cancels_the_rest(wire):
    stream = wire.stream(
        request("counter", ONE, **ENDLESS),
        request("counter", ONE, id="fine"),
        request("fragile", {"poison": i64([13])}),
        request("nobody"),
        headers=STATUS_ERRORS,
    )
    assert stream.read().id == "fine"
    with fails("INTERNAL", "unlucky number"):
        stream.read()


def test_triton_grpc_error_false_keeps_errors_in_messages(wire):
    (failure,) = wire.stream(request("nobody"), headers=[("triton_grpc_error", "false")]).finish()
    assert_names(failure.error, "nobody")


@both_transports
@pytest.mark.parametrize("how", ["cancel", "disconnect", "deadline"])
def test_lost_stream_stops_rollouts_that_have_nothing_to_send_yet(server, wire, how):
    batches = batches_run(server, "counter")
    for deadline in doubling(0.25) if how == "deadline" else [600]:
        stream = wire.stream(*[request("counter", ONE, **ENDLESS)] * 3, deadline=deadline)
        if steps_before_it_ends(server, "counter", stream.call, since=batches):
            break
    if how == "cancel":
        stream.cancel()
    elif how == "disconnect":
        wire.channel.close()
    wait_for_sequences(server, "counter", 0)
    assert steady(lambda: batches_run(server, "counter")) - batches < ENDLESS["steps"]


def wait_for_pause(server, model, since):
    """How many steps ran before the unread stream paused its rollout."""
    wait_until(lambda: batches_run(server, model) > since, "the rollout to begin")
    return int(steady(lambda: batches_run(server, model), pause=0.3) - since)


@both_transports
def test_unread_stream_pauses_only_its_own_rollout_and_loses_no_step(server, client, wire):
    batches = batches_run(server, "clock")
    with grows_less_than(server, 64 * MIB):
        stream = wire.stream(request("clock", steps=50_000))  # 1.5 GiB in all.
        ran = wait_for_pause(server, "clock", batches)
    assert ran < 2000

    assert_same(infer(client, "clock", steps=50)["frame"][0, :, 0], f32(range(1, 51)))
    assert_same(wire.infer(request("clock"))["frame"][0, :1], f32([1]))

    for step in range(ran + 500):
        answer = stream.read()
        assert (answer.parameters["step"], answer["frame"][0, -1]) == (step, step + 1)
    stream.cancel()


@both_transports
def test_stream_that_nobody_reads_is_aborted_after_stall_timeout(server, wire):
    batches = batches_run(server, "touchy")
    stream = wire.stream(request("touchy", steps=50_000), headers=STATUS_ERRORS)
    wait_for_pause(server, "touchy", batches)
    wait_for_sequences(server, "touchy", 0)
    with fails("ABORTED", "stall_timeout"):
        stream.finish()


@both_transports
def test_sequence_outlives_a_stall_and_the_error_says_where_it_stands(server, client, wire):
    sequence = Sequence(client, "touchy", "stalled")
    sequence()
    batches = batches_run(server, "touchy")
    stream = wire.stream(request("touchy", sequence_id="stalled", steps=50_000, sequence_end=True))
    wait_for_pause(server, "touchy", batches)
    # This waits its turn behind the stalled request.
    position = sequence.end().parameters["position"]
    *steps, failure = stream.finish()
    assert [step.parameters["position"] for step in steps] == list(range(2, position + 1))
    assert_names(failure.error, "stalled", position)


def held_rollout(model):
    """The rollout's answer must wait for that of `waits`, which runs once a second row has joined it."""
    start = request(model, sequence_id="held", sequence_start=True)
    return (
        request("waits", ONE),
        start,
        request(model, id="rollout", sequence_id="held", sequence_end=True, steps=40),
    )


def test_a_prompt_reader_is_not_blamed_for_an_answer_that_its_stream_holds_back(server, wire):
    before = batches_run(server, "touchy")
    stream = wire.stream(*held_rollout("touchy"))
    wait_until(lambda: batches_run(server, "touchy") > before + 1, "the rollout to begin")
    time.sleep(1.5)
    wire.infer(request("waits", ONE))
    answers = stream.finish()
    assert [answer.error for answer in answers] == [""] * 42
    assert answers[-1]["frame"][0, 0] == 41


def test_a_held_answer_is_still_given_up_when_its_stream_goes_unread(server, wire):
    def aborted():
        samples = server.samples("stepserve_requests_total")
        return ({"model": "brief", "outcome": "aborted"}, 1) in samples

    stream = wire.stream(*held_rollout("brief"), request("clock", steps=50_000))
    wait_until(aborted, "the held rollout to be given up")
    stream.cancel()
    wire.infer(request("brief", sequence_id="held", steps=0, sequence_end=True))
