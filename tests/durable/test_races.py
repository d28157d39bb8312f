"""Requests that end, wait or compete while the store is still at work for them."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_until
from safetensors import safe_open
from server.calls import arguments, fails, infer, pipeline
from server.folders import write_model
from server.gauges import wait_for_sequences
from server.wire import Wire, request
from torch import nn
from tritonclient.utils import InferenceServerException

from durable.calls import NEVER, ONE, kill, total
from durable.stores import S3
from stepserve import Client


def position(server, id, model="counter"):
    return infer(server.client(), model, sequence_id=id, steps=0).parameters["position"]


@contextlib.contextmanager
def all_rows_taken(server):
    """By a rollout of `few`, for which others wait."""
    with Wire(server) as wire:
        call = wire.begin(request("few", {"add": ONE["add"].repeat(3, 0)}, steps=10**7, every=10**7))
        wait_for_sequences(server, "few", 3)
        yield
        call.cancel()


def test_a_start_that_has_timed_out_takes_nothing_from_its_retry(folder_store, models):
    with folder_store.serve(models / "counter", args=NEVER) as server:
        for id in range(1, 60):
            start = {"sequence_id": id, "sequence_start": True}
            tries = [arguments(ONE, timeout=10 * id, **start), arguments(ONE, checkpoint=True, **start)]
            answer = pipeline(server.client(), [("counter", given) for given in tries])[-1]
            assert not isinstance(answer, Exception), answer
            assert total(server, id) == 2
        assert server.metric("stepserve_claims_lost_total") == 0


def test_a_deletion_that_is_retried_spares_newer_state_and_gets_a_last_try_at_a_stop(folder_store, models):
    with folder_store.serve(models / "counter") as first, folder_store.serve(models / "counter") as second:
        total(second, "old", sequence_start=True, checkpoint=True)
        folder_store.stop()
        for id in ("old", "new"):
            total(first, id, sequence_start=True, sequence_end=True, durable=False)
        wait_until(lambda: first.metric("stepserve_store_write_failures_total") >= 1, "a write to fail")
        folder_store.start()
        total(second, "new", sequence_start=True, checkpoint=True)
        first.terminate()
        assert first.wait_for_exit() == 0
        assert total(second, "new") == 2
        with fails("INVALID_ARGUMENT", "unknown"):
            total(second, "old")


class Vast(nn.Module):
    """Its step is brief, and one snapshot fills the bound on writes."""

    tensors = """
        input = [{ name = "field", dtype = "float32", shape = [16777216], feed = "next", init = "zeros" }]
        output = [{ name = "next", dtype = "float32", shape = [16777216] }]
    """

    def forward(self, field):
        return field + 1


def test_clients_that_wait_for_checkpoints_take_turns(folder_store, tmp_path):
    def client(index):
        with Wire(server) as wire:
            while min(answers) < 2 and max(answers) < 8:
                wire.infer(request("vast", None, ["next[0]"], sequence_id=index + 1, checkpoint=True))
                answers[index] += 1

    answers, model = [0] * 5, write_model(tmp_path / "vast", Vast(), durable=True)
    with folder_store.serve(model, args=NEVER) as server, ThreadPoolExecutor(5) as pool:
        for id in range(1, 6):
            infer(server.client(), "vast", None, ["next[0]"], sequence_id=id, sequence_start=True)
        list(pool.map(client, range(5)))
        kill(server)
    assert min(answers) >= 2, answers


def test_a_volume_that_returns_during_a_write_does_not_pass_off_an_earlier_try(folder_store, tmp_path):
    def step(**parameters):
        return request("vast", None, ["next[0]"], sequence_id=1, checkpoint=True, **parameters)

    model = write_model(tmp_path / "vast", Vast(), durable=True)
    with folder_store.serve(model, args=NEVER) as server, Wire(server) as wire:
        wire.infer(step(sequence_start=True))
        (first,) = folder_store.entries("vast", 1)
        # What a write leaves behind if the volume goes away in the middle of it.
        temporary = first.with_name(f"{int(first.stem) + 1:020}.safetensors#1")
        temporary.hardlink_to(first)
        folder_store.stop()
        call = wire.begin(step(expect_position=1))
        while not (temporary.exists() or call.done()):
            time.sleep(0.001)
        folder_store.start()
        # If the volume came back too late for this write, it fails, and has confirmed nothing.
        if call.exception() is None:
            with safe_open(folder_store.entries("vast", 1)[-1], "np") as newest:
                assert newest.metadata()["position"] == "2"


def test_an_end_that_fails_does_not_let_a_checkpoint_resume_in_silence(folder_store, models):
    with folder_store.serve(models / "few", args=NEVER) as server:
        total(server, 1, "few", sequence_start=True, checkpoint=True)
        total(server, 1, "few")
        kill(server)
    with folder_store.serve(models / "few") as server:
        with all_rows_taken(server), fails("UNAVAILABLE", "timeout"):
            infer(server.client(), "few", sequence_id=1, sequence_end=True, steps=0, timeout=200_000)
        with fails("FAILED_PRECONDITION", "a checkpoint at position 1"):
            total(server, 1, "few")


def test_a_sequence_that_is_loaded_and_never_admitted_takes_no_room(folder_store, models):
    with folder_store.serve(models / "few") as server:
        for id in range(1, 6):
            total(server, id, "few", sequence_start=True)
    with folder_store.serve(models / "few") as server:
        with all_rows_taken(server):
            for id in range(1, 6):
                with fails("UNAVAILABLE", "timeout"):
                    total(server, id, "few", timeout=100_000)
            assert server.metric("stepserve_sequences_active") == 3
        assert [total(server, id, "few") for id in range(1, 6)] == [2] * 5
        assert server.metric("stepserve_sequences_active") <= 3


@pytest.mark.parametrize("starts", [False, True])
def test_a_request_that_ends_during_its_claim_leaves_the_snapshot_closed(folder_store, models, starts):
    ids = range(1, 60)
    with folder_store.serve(models / "counter") as server:
        for id in ids:
            total(server, id, sequence_start=True)
    with folder_store.serve(models / "counter") as server:
        # From too short for a load to long enough for a step.
        for id in ids:
            with contextlib.suppress(InferenceServerException):
                total(server, id, sequence_start=starts, timeout=id * id * 3)
    with folder_store.serve(models / "counter") as server:
        for id in ids:
            assert total(server, id) == position(server, id)


def test_starts_that_have_waited_for_a_rollout_make_room_for_each_other(folder_store, models):
    with folder_store.serve(models / "few") as server, Wire(server) as wire:
        with all_rows_taken(server):
            calls = [
                wire.begin(request("few", ONE, sequence_id=id, sequence_start=True)) for id in range(1, 7)
            ]
            wait_until(lambda: all(folder_store.entries("few", id) for id in range(1, 7)), "their claims")
        assert [call.exception() for call in calls] == [None] * 6


def test_a_request_that_meets_its_own_eviction_gives_up_the_room(tmp_path, models):
    all_rows = {"add": ONE["add"].repeat(3, 0)}
    with (
        contextlib.closing(S3(tmp_path)) as store,
        store.serve(models / "few") as server,
        Wire(server) as wire,
    ):
        wire.infer(request("few", all_rows, sequence_id=1, sequence_start=True))
        calls = []
        with store.frozen():
            for id in (2, 1):
                calls.append(wire.begin(request("few", all_rows, sequence_id=id, sequence_start=id == 2)))
                # Any order must succeed. This only makes the hard one likely.
                time.sleep(0.2)
        assert [call.exception() for call in calls] == [None] * 2
        assert [position(server, id, "few") for id in (1, 2)] == [2, 1]


@pytest.mark.parametrize(("model", "args"), [("few", []), ("smoke", ["--memory", "8MiB"])])
def test_reads_of_stored_sequences_wait_for_each_other(folder_store, models, model, args):
    def positions(inputs, **parameters):
        requests = [(model, arguments(inputs, sequence_id=id, **parameters)) for id in range(1, 25)]
        answers = pipeline(server.client(), requests)
        return [each if isinstance(each, Exception) else each.parameters["position"] for each in answers]

    with folder_store.serve(models / model, args=args) as server:
        assert positions(ONE if model == "few" else None, sequence_start=True) == [1] * 24
    with folder_store.serve(models / model, args=args) as server:
        for _ in range(5):
            assert positions(None, steps=0) == [1] * 24


def test_a_busy_sequence_outlives_a_ttl_that_is_shorter_than_the_checkpoint_interval(folder_store, models):
    with folder_store.serve(models / "counter", args=[*NEVER, "--state-ttl", "4s"]) as server:
        total(server, "busy", sequence_start=True, checkpoint=True)
        (first,) = folder_store.entries("counter", "busy")
        steps, deadline = 1, time.monotonic() + 30
        while first.exists() and time.monotonic() < deadline:
            steps += 1
            assert total(server, "busy") == steps
        assert folder_store.entries("counter", "busy") and total(server, "busy") == steps + 1


@pytest.fixture
def pair(folder_store, models):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(folder_store.serve(models / "counter", args=NEVER)) for _ in range(2)]
        yield servers, [stack.enter_context(Client(server.target)) for server in servers]


def test_the_python_client_loses_no_stored_state(pair):
    (first, second), (here, there) = pair
    unused = there.sequence("counter", id="sensor")
    sequence = here.sequence("counter", id="sensor")
    sequence.rollout(ONE, steps=5)
    assert there.sequence("counter", id="sensor").position == 5
    unused.close()
    assert position(second, "sensor") == 5
    sequence.move(there)
    kill(second)
    assert position(first, sequence.id) == 5
