"""`steps`, `chunk`, `every`, `per_step` and `done`."""

import numpy as np
import pytest
from transports import both_transports

from server.calls import Sequence, assert_same, f32, fails, i64, infer, streamed
from server.folders import write_model
from server.gauges import rows_run, wait_for_sequences
from server.programs import Clock, Countdown, Counter, Fragile
from server.wire import request

pytestmark = both_transports

ADD = f32([[1, 10], [2, 20], [3, 30]])


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "counter", Counter(), max_batch=4)
    write_model(folder / "short", Counter(), max_steps=25)
    write_model(folder / "clock", Clock())
    write_model(folder / "countdown", Countdown(), max_batch=2)
    write_model(folder / "fragile", Fragile(), max_batch=4)


def sums(steps, add=ADD):
    """The counter's output at these steps."""
    return np.stack([add * (step + 1) for step in steps], 1)


def test_plain_request_is_one_step_with_no_step_axis(client):
    assert_same(infer(client, "counter", {"add": ADD})["sum"], ADD)


def test_plain_requests_share_no_state(client):
    infer(client, "counter", {"add": ADD, "total": ADD})
    assert_same(infer(client, "counter", {"add": ADD})["sum"], ADD)


@pytest.mark.parametrize("steps", [1, 2, 3, 100])
def test_unary_rollout_has_a_step_axis_even_for_one_step(client, steps):
    assert_same(infer(client, "counter", {"add": ADD}, steps=steps)["sum"], sums(range(steps)))


@pytest.mark.parametrize("steps", [1, 5])
def test_stream_sends_each_step_without_a_step_axis(client, steps):
    answers = streamed(client, "counter", {"add": ADD}, steps=steps)
    assert [answer.parameters["step"] for answer in answers] == list(range(steps))
    for step, answer in enumerate(answers):
        assert_same(answer["sum"], ADD * (step + 1))


@pytest.mark.parametrize(
    ("parameters", "messages"),
    [
        ({"steps": 2, "chunk": 1}, [[0], [1]]),
        ({"steps": 6, "chunk": 3}, [[0, 1, 2], [3, 4, 5]]),
        ({"steps": 7, "chunk": 3}, [[0, 1, 2], [3, 4, 5], [6]]),
        ({"steps": 2, "chunk": 50}, [[0, 1]]),
        ({"chunk": 1}, [[0]]),
        ({"steps": 14, "chunk": 2, "every": 3}, [[2, 5], [8, 11], [13]]),
    ],
    ids=str,
)
def test_chunk_groups_the_returned_steps(client, parameters, messages):
    answers = streamed(client, "counter", {"add": ADD}, **parameters)
    assert [answer.parameters["step"] for answer in answers] == [steps[0] for steps in messages]
    for answer, steps in zip(answers, messages, strict=True):
        assert_same(answer["sum"], sums(steps))


@pytest.mark.parametrize(
    ("steps", "every", "returned"),
    [(9, 3, [2, 5, 8]), (10, 3, [2, 5, 8, 9]), (3, 1, [0, 1, 2]), (4, 4, [3]), (4, 1000, [3])],
)
def test_every_returns_each_kth_step_and_the_last(client, steps, every, returned):
    assert_same(infer(client, "counter", {"add": ADD}, steps=steps, every=every)["sum"], sums(returned))
    answers = streamed(client, "counter", {"add": ADD}, steps=steps, every=every)
    assert [answer.parameters["step"] for answer in answers] == returned
    assert_same(np.stack([answer["sum"] for answer in answers], 1), sums(returned))


def test_per_step_input_gives_each_step_its_own_value(client):
    add = np.arange(6 * 5 * 2, dtype=np.float32).reshape(6, 5, 2)
    assert_same(infer(client, "counter", {"add": add}, steps=5)["sum"], add.cumsum(1))
    answers = streamed(client, "counter", {"add": add}, steps=5, every=2)
    assert_same(np.stack([answer["sum"] for answer in answers], 1), add.cumsum(1)[:, [1, 3, 4]])


@pytest.mark.parametrize("given", [4, 6])
def test_per_step_input_must_have_as_many_values_as_steps(client, given):
    with fails("INVALID_ARGUMENT", "add", 5, given):
        infer(client, "counter", {"add": np.ones((1, given, 2), np.float32)}, steps=5)


def test_only_a_per_step_input_takes_a_step_axis(client):
    with fails("INVALID_ARGUMENT", "total"):
        infer(client, "counter", {"add": ADD[:1], "total": np.ones((1, 5, 2), np.float32)}, steps=5)


def test_per_step_value_out_of_range_at_a_late_step_is_refused(client):
    with fails("INVALID_ARGUMENT", "poison", 21):
        infer(client, "fragile", {"poison": i64([[0, 0, 21]])}, steps=3)


def test_request_with_no_inputs_has_one_row(client):
    assert_same(infer(client, "clock")["frame"], np.ones((1, 8192), np.float32))
    assert_same(infer(client, "clock", steps=3)["frame"][:, :, 0], f32([[1, 2, 3]]))


def test_rows_beyond_max_batch_are_split_and_come_back_in_order(client):
    add = np.arange(22, dtype=np.float32).reshape(11, 2)
    answer = infer(client, "counter", {"add": add}, ["sum", "batch"], steps=6)
    assert_same(answer["sum"], sums(range(6), add))
    assert answer["batch"].max() == 4


def test_max_batch_defaults_to_one(client):
    assert_same(infer(client, "short", {"add": ADD}, ["batch"])["batch"], i64([1, 1, 1]))


def test_numeric_parameters_may_arrive_as_strings(client):
    answers = streamed(client, "counter", {"add": ADD}, steps="6", every="2", chunk="3", seed="11")
    assert_same(answers[0]["sum"], sums([1, 3, 5]))


def test_max_steps_bounds_one_request_and_not_a_sequence(client):
    with fails("INVALID_ARGUMENT", "max_steps", 25, 26):
        infer(client, "short", {"add": ADD}, steps=26)
    sequence = Sequence(client, "short", 1)
    sequence({"add": ADD[:1]}, steps=25)
    assert sequence(steps=25, sequence_end=True).parameters["position"] == 50


def test_max_steps_defaults_to_ten_million(client):
    left = {"left": f32([[2]])}
    assert_same(infer(client, "countdown", left, steps=10_000_000)["steps_run"], i64([2]))
    with fails("INVALID_ARGUMENT", "max_steps"):
        infer(client, "countdown", left, steps=10_000_001)


def test_rollout_ends_with_its_last_row_and_pads_the_others_with_zeros(server, client):
    rows = rows_run(server, "countdown")
    answer = infer(client, "countdown", {"left": f32([[2], [4], [1]])}, steps=10)
    assert_same(answer["was"][..., 0], f32([[2, 1, 0, 0], [4, 3, 2, 1], [1, 0, 0, 0]]))
    assert answer["finished"][..., 1].tolist() == [[0, 1, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0]]
    assert_same(answer["steps_run"], i64([2, 4, 1]))
    assert rows_run(server, "countdown") - rows == 7


def test_steps_ends_a_row_that_is_not_yet_done(client):
    answer = infer(client, "countdown", {"left": f32([[9], [2]])}, steps=3)
    assert_same(answer["was"][..., 0], f32([[9, 8, 7], [2, 1, 0]]))
    assert_same(answer["steps_run"], i64([3, 2]))


def test_stream_flags_the_step_at_which_the_last_row_is_done(client):
    answers = streamed(client, "countdown", {"left": f32([[1], [3]])}, steps=10)
    assert [answer["was"][:, 0].tolist() for answer in answers] == [[1, 3], [0, 2], [0, 1]]
    assert_same(answers[-1]["steps_run"], i64([1, 3]))


def test_done_cuts_the_last_chunk_short(client):
    answers = streamed(client, "countdown", {"left": f32([[5]])}, steps=100, chunk=3)
    assert [answer["was"].ravel().tolist() for answer in answers] == [[5, 4, 3], [2, 1]]


def test_every_still_returns_the_step_that_ends_the_rollout(client):
    answer = infer(client, "countdown", {"left": f32([[7], [4]])}, steps=100, every=3)
    assert_same(answer["was"][..., 0], f32([[5, 2, 1], [2, 1, 0]]))
    assert_same(answer["steps_run"], i64([7, 4]))


@pytest.mark.parametrize("steps", [8, 100])
@pytest.mark.parametrize("every", [2, 3, 5, 50])
def test_row_that_ends_between_returned_steps_leaves_its_last_output_in_the_next(client, steps, every):
    """The rows take several batches, and end before, on and after returned steps."""
    lengths = [4, 1, 11, 6, 10, 2, 9]
    inputs, ran = {"left": f32(lengths)[:, None]}, min(steps, max(lengths))
    expected = np.zeros((len(lengths), -(-ran // every)), np.float32)
    for row, length in enumerate(lengths):
        for step in range(min(length, ran)):
            expected[row, step // every] = length - step

    parameters = {"steps": steps, "every": every}
    answer = infer(client, "countdown", inputs, **parameters)
    assert_same(answer["was"][..., 0], expected)
    assert_same(answer["finished"][..., 1], expected == 1)
    assert_same(answer["steps_run"], np.minimum(lengths, steps))
    single = streamed(client, "countdown", inputs, **parameters)
    assert_same(np.hstack([answer["was"] for answer in single]), expected)
    chunks = streamed(client, "countdown", inputs, chunk=2, **parameters)
    assert_same(np.hstack([answer["was"][..., 0] for answer in chunks]), expected)


def test_done_works_when_its_output_is_not_requested(client):
    answer = infer(client, "countdown", {"left": f32([[3]])}, ["was"], steps=10)
    assert list(answer) == ["was"]
    assert_same(answer["was"].ravel(), f32([3, 2, 1]))


def test_steps_run_is_sent_without_a_done_only_when_named(client):
    assert list(infer(client, "counter", {"add": ADD}, steps=4)) == ["sum"]
    assert_same(infer(client, "counter", {"add": ADD}, ["steps_run"], steps=4)["steps_run"], i64([4, 4, 4]))


def test_done_ends_a_client_driven_sequence_and_releases_its_id(server, client):
    sequence = Sequence(client, "countdown", 41)
    sequence({"left": f32([[3]])})
    answer = sequence(steps=10)
    assert_same(answer["was"].ravel(), f32([2, 1]))
    assert answer.parameters["position"] == 3
    with fails("INVALID_ARGUMENT", 41):
        sequence()
    wait_for_sequences(server, "countdown", 0)


def test_one_failed_row_fails_its_whole_request_and_frees_the_other_rows(server, client):
    poison = np.zeros((6, 5), np.int64)
    poison[4, 2] = 13
    with fails("INTERNAL", "unlucky number"):
        infer(client, "fragile", {"poison": poison}, steps=5)
    wait_for_sequences(server, "fragile", 0)


def test_stream_delivers_the_committed_steps_before_the_error(wire):
    *steps, failure = wire.stream(request("fragile", {"poison": i64([[0, 0, 13, 0]])}, steps=4)).finish()
    assert [(step["counted"][0, 0], step.final) for step in steps] == [(1, False), (2, False)]
    assert "unlucky number" in failure.error
    assert failure.final is True
