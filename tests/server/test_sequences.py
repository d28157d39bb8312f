"""Client-driven sequences: their state, ids, positions and failures."""

import numpy as np
import pytest
from harness import wait_until
from torch import nn
from transports import both_transports

from server.calls import (
    Answer,
    Sequence,
    arguments,
    assert_same,
    f32,
    fails,
    i64,
    infer,
    pipeline,
    streamed,
)
from server.folders import write_model
from server.gauges import batches_run, steady
from server.programs import Counter, Fragile
from server.wire import Wire, request

pytestmark = both_transports

ONE = {"add": f32([[1, 10]])}


class Digest(nn.Module):
    """Any two requests that swap places change every later result."""

    tensors = """
        input = [
            { name = "data", dtype = "float64", shape = [-1], max_shape = [50000] },
            { name = "state", dtype = "float64", shape = [], feed = "digest", init = "zeros" },
        ]
        output = [{ name = "digest", dtype = "float64", shape = [] }]
    """

    def forward(self, data, state):
        return (state * 31 + data.sum(1)) % 1000003


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "counter", Counter(), max_batch=8)
    write_model(folder / "other", Counter())
    write_model(folder / "fragile", Fragile(), max_batch=8)
    write_model(folder / "digest", Digest(), max_batch=8)
    gate.write_model(folder / "gate")


@pytest.fixture
def counter(client, request):
    return Sequence(client, "counter", request.node.name)


def test_input_keeps_its_last_value_until_another_is_sent(counter):
    assert_same(counter(ONE)["sum"], f32([[1, 10]]))
    assert_same(counter()["sum"], f32([[2, 20]]))
    assert_same(counter({"add": f32([[100, 0]])})["sum"], f32([[102, 20]]))
    assert_same(counter()["sum"], f32([[202, 20]]))


def test_per_step_input_keeps_the_value_of_its_last_step(counter):
    counter({"add": f32([[[1, 0], [2, 0], [4, 0]]])}, steps=3)
    assert_same(counter()["sum"], f32([[11, 0]]))


def test_sending_a_fed_back_input_overrides_it_for_one_step(counter):
    counter(ONE)
    assert_same(counter({"total": f32([[50, 50]])}, steps=2)["sum"], f32([[[51, 60], [52, 70]]]))


def test_position_counts_steps_across_requests_and_step_counts_within_one(client, counter):
    assert counter(ONE).parameters["position"] == 1
    assert counter(steps=4).parameters["position"] == 5
    answers = streamed(client, "counter", sequence_id=counter.id, steps=5, chunk=2)
    assert [(a.parameters["step"], a.parameters["position"]) for a in answers] == [(0, 7), (2, 9), (4, 10)]


def test_start_on_a_live_id_restarts_it(counter):
    counter(ONE, steps=5)
    answer = counter({"add": f32([[2, 2]])}, sequence_start=True)
    assert_same(answer["sum"], f32([[2, 2]]))
    assert answer.parameters["position"] == 1


def test_restart_inherits_no_input_and_changes_nothing_when_refused(counter):
    counter(ONE, steps=2)
    with fails("INVALID_ARGUMENT", "add"):
        counter(sequence_start=True)
    assert_same(counter()["sum"], f32([[3, 30]]))


def test_restart_whose_first_step_raises_leaves_the_old_sequence(client):
    sequence = Sequence(client, "fragile", "restarted")
    sequence({"poison": i64([0])}, steps=3)
    with fails("INTERNAL"):
        sequence({"poison": i64([13])}, sequence_start=True)
    assert sequence()["counted"][0, 0] == 4


def test_start_whose_first_step_raises_leaves_no_sequence(client):
    with fails("INTERNAL"):
        infer(client, "fragile", {"poison": i64([13])}, sequence_id=77, sequence_start=True)
    with fails("INVALID_ARGUMENT", 77):
        infer(client, "fragile", {"poison": i64([0])}, sequence_id=77)


def test_ended_sequence_is_an_error_and_never_fresh_state(counter):
    counter(ONE)
    assert_same(counter(sequence_end=True)["sum"], f32([[2, 20]]))
    with fails("INVALID_ARGUMENT", counter.id):
        counter(ONE)


def test_start_and_end_may_come_together(counter):
    assert_same(counter(ONE, sequence_end=True)["sum"], f32([[1, 10]]))
    with fails("INVALID_ARGUMENT", counter.id):
        counter(ONE)


def test_id_that_never_started_is_refused(client):
    with fails("INVALID_ARGUMENT", 424242):
        infer(client, "counter", ONE, sequence_id=424242)


def test_integer_and_string_ids_and_models_are_separate_name_spaces(client):
    sequences = [Sequence(client, *key) for key in [("counter", 7), ("counter", "7"), ("other", 7)]]
    for amount, sequence in enumerate(sequences, 1):
        sequence({"add": f32([[amount, 0]])})
    assert [sequence()["sum"][0, 0] for sequence in sequences] == [2, 4, 6]


@pytest.mark.parametrize("id", [0, ""], ids=repr)
def test_zero_and_empty_ids_mean_no_sequence(wire, id):
    flags = {"sequence_id": id, "sequence_start": False, "sequence_end": False}
    two_rows = f32([[1, 2], [3, 4]])
    assert_same(wire.infer(request("counter", {"add": two_rows}, **flags))["sum"], two_rows)


def test_first_request_fixes_the_rows(counter):
    counter(ONE)
    with fails("INVALID_ARGUMENT", 2):
        counter({"add": f32([[1, 2], [3, 4]])})


def test_sequence_outlives_the_connection_that_started_it(server, client):
    with Wire(server) as first:
        first.stream(request("counter", ONE, sequence_id="roaming", sequence_start=True)).finish()
    assert_same(infer(client, "counter", sequence_id="roaming")["sum"], f32([[2, 20]]))


def test_expect_position_makes_a_retry_safe(counter):
    counter(ONE, steps=3)
    counter(expect_position=3, steps=2)
    for stale in (3, 6):
        with fails("FAILED_PRECONDITION", counter.id, stale, 5):
            counter({"add": f32([[9, 9]])}, expect_position=stale, sequence_end=True)
    assert_same(counter(expect_position=5)["sum"], f32([[6, 60]]))


def test_expect_position_is_checked_when_the_request_reaches_its_turn(client, counter):
    counter(ONE)
    requests = [("counter", arguments(sequence_id=counter.id, expect_position=p)) for p in (1, 2, 2, 3)]
    results = pipeline(client, requests)
    assert [isinstance(result, Exception) for result in results] == [False, False, True, False]
    assert results[-1].parameters["position"] == 4


def test_request_that_fails_at_its_first_step_commits_no_input_and_does_not_end(client):
    sequence = Sequence(client, "fragile", "careful")
    sequence({"poison": i64([2])}, steps=6)
    with fails("INTERNAL", "careful", 6, "unlucky number"):
        sequence({"poison": i64([13]), "count": f32([[90] * 4])}, sequence_end=True)
    state = sequence.state()
    assert_same(state["poison"], i64([2]))
    assert_same(state["count"], f32([[6] * 4]))


def test_steps_committed_before_a_failure_stay_committed(client):
    sequence = Sequence(client, "fragile", "partial")
    sequence({"poison": i64([0])}, steps=40)
    with fails("INTERNAL", "partial", 42):
        sequence({"poison": i64([[1, 2, 13, 4]])}, steps=4, sequence_end=True)
    assert sequence({"poison": i64([0])}, expect_position=42)["counted"][0, 0] == 43


def test_validation_error_names_the_sequence_and_its_position(counter):
    counter(ONE, steps=17)
    with fails("INVALID_ARGUMENT", "add", counter.id, 17):
        counter({"add": f32([[1, 2, 3]])})


def test_program_that_writes_its_state_then_raises_fails_one_row_of_eight(server, client, wire, gate):
    sequences = [Sequence(client, "fragile", 800 + row) for row in range(8)]
    for row, sequence in enumerate(sequences):
        sequence({"poison": i64([0]), "count": f32([[100 * row] * 4])})
    messages = [
        request("fragile", {"poison": i64([13 if sequence.id == 805 else 0])}, sequence_id=sequence.id)
        for sequence in sequences
    ]
    calls = gate.together(server, wire, messages)
    with fails("INTERNAL", 805, "unlucky number"):
        calls[5].result()
    for row, (sequence, call) in enumerate(zip(sequences, calls, strict=True)):
        position = 1 if row == 5 else 2
        expected = f32([[100 * row + position] * 4])
        if row != 5:
            assert_same(Answer(call.result())["counted"], expected)
        state = sequence.state()
        assert_same(state["count"], expected)
        assert state.parameters["position"] == position


def test_sequence_outlives_a_cancelled_request_at_a_whole_step(server, wire, counter):
    counter({"add": f32([[1, 1]])})
    batches = batches_run(server, "counter")
    endless = {"steps": 10_000_000, "every": 10_000_000}
    call = wire.begin(request("counter", sequence_id=counter.id, sequence_end=True, **endless))
    wait_until(lambda: batches_run(server, "counter") > batches + 10, "the rollout to begin")
    call.cancel()
    state = counter.state()
    position = state.parameters["position"]
    assert 10 < position < 10_000_000
    assert_same(state["total"], f32([[position, position]]))
    assert steady(lambda: batches_run(server, "counter")) - batches == position - 1


def test_pipelined_requests_of_eight_sequences_run_and_answer_in_the_order_sent(client):
    random = np.random.default_rng(1)
    states, sent, requests, expected = [0] * 8, [0] * 8, [], []
    for row in random.permutation(np.repeat(np.arange(8), 100)):
        data = random.integers(0, 100, (1, random.choice([1, 3, 50000], p=[0.45, 0.45, 0.1])))
        flags = {"sequence_start": sent[row] == 0, "sequence_end": sent[row] == 99}
        sent[row] += 1
        states[row] = (states[row] * 31 + int(data.sum())) % 1000003
        id = f"{row}-{sent[row]}"
        given = arguments({"data": data.astype(np.float64)}, sequence_id=int(row) + 1, request_id=id, **flags)
        requests.append(("digest", given))
        expected.append((id, sent[row], states[row]))
    answers = pipeline(client, requests)
    assert [(a.id, a.parameters["position"], a["digest"][0]) for a in answers] == expected


def test_pipelined_rollouts_end_and_restart_one_id_in_order(client):
    id = {"sequence_id": "reused"}
    requests = [
        arguments(ONE, steps=300, every=300, sequence_start=True, **id),
        arguments(sequence_end=True, **id),
        arguments(ONE, **id),
        arguments(ONE, steps=2, every=2, sequence_start=True, **id),
        arguments(**id),
    ]
    results = pipeline(client, [("counter", given) for given in requests])
    assert [None if isinstance(r, Exception) else r["sum"][0, 0] for r in results] == [300, 301, None, 2, 3]
