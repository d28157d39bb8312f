"""TorchScript and AOTInductor programs equal an eager PyTorch loop, alone and batched."""

import numpy as np
import pytest

from server.artifacts import package
from server.calls import Answer, Sequence, assert_close, assert_same, f32, fails, i64, infer, normal, streamed
from server.compilable import Bag, Gru, Lookup
from server.folders import write_model
from server.gauges import batches_run, rows_run
from server.oracle import eager, gru_rollout
from server.wire import request


@pytest.fixture(scope="module")
def models(folder, gate):
    for name, module in {"gru": Gru(), "lookup": Lookup(), "bag": Bag()}.items():
        write_model(folder / f"{name}-script", module, max_batch=8)
        write_model(folder / f"{name}-compiled", module, package=package(module), max_batch=8)
    gate.write_model(folder / "gate")


@pytest.fixture(scope="module")
def server_args():
    # A bad index aborts a compiled lookup's whole process only when it runs on several threads.
    return ["--threads", "2"]


@pytest.fixture(params=["gru-script", "gru-compiled"])
def gru(request):
    return request.param


@pytest.fixture(params=["lookup-script", "lookup-compiled"])
def lookup(request):
    return request.param


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 19])
def test_one_step_equals_eager(client, gru, rows):
    x, hidden = normal(1, rows, 8), normal(2, rows, 16)
    answer = infer(client, gru, {"x": x, "hidden": hidden}, ["y", "hidden_next"])
    y, hidden_next = eager(Gru(), x, hidden)
    assert_close(answer["y"], y)
    assert_close(answer["hidden_next"], hidden_next)


@pytest.mark.parametrize("rows", [1, 5, 19])
def test_rollout_equals_an_eager_loop(client, gru, rows):
    x = normal(3, rows, 8)
    assert_close(infer(client, gru, {"x": x}, steps=30)["y"], gru_rollout(Gru(), x, 30))


@pytest.mark.parametrize("rows", [1, 11])
def test_streamed_rollout_equals_an_eager_loop(client, gru, rows):
    x = normal(4, rows, 8)
    answers = streamed(client, gru, {"x": x}, steps=20)
    assert_close(np.stack([answer["y"] for answer in answers], 1), gru_rollout(Gru(), x, 20))


def test_client_driven_sequence_equals_an_eager_loop(client, gru):
    module, hidden = Gru(), np.zeros((1, 16), np.float32)
    sequence = Sequence(client, gru, 1)
    for step, x in enumerate(normal(5, 20, 1, 8)):
        y, hidden = eager(module, x, hidden)
        assert_close(sequence({"x": x}, sequence_end=step == 19)["y"], y)


def test_unrelated_rollouts_share_batches_and_each_equals_its_eager_loop(server, wire, gate, gru):
    lengths = [3, 30, 7, 12, 1, 25]
    starts = normal(6, len(lengths), 1, 8)
    batches, rows = batches_run(server, gru), rows_run(server, gru)
    messages = [request(gru, {"x": x}, steps=steps) for x, steps in zip(starts, lengths, strict=True)]
    for call, x, steps in zip(gate.together(server, wire, messages), starts, lengths, strict=True):
        assert_close(Answer(call.result())["y"], gru_rollout(Gru(), x, steps))
    assert batches_run(server, gru) - batches == max(lengths)
    assert rows_run(server, gru) - rows == sum(lengths)


def test_sequences_keep_their_own_state_as_batches_change_around_them(server, wire, gate, gru):
    module, random = Gru(), np.random.default_rng(7)
    hidden = {}
    batches = batches_run(server, gru)
    for turn in range(6):
        ids = [int(id) for id in random.permutation(np.arange(100, 107))[:5]]
        xs = normal(turn, 5, 1, 8)
        messages = [
            request(gru, {"x": x}, sequence_id=id, sequence_start=id not in hidden)
            for id, x in zip(ids, xs, strict=True)
        ]
        for id, x, call in zip(ids, xs, gate.together(server, wire, messages), strict=True):
            y, hidden[id] = eager(module, x, hidden.get(id, np.zeros((1, 16), np.float32)))
            assert_close(Answer(call.result())["y"], y)
    assert batches_run(server, gru) - batches == 6


@pytest.mark.parametrize("rows", [1, 3])
def test_transposed_view_is_returned_and_fed_back_in_logical_order(client, lookup, rows):
    token, stride = np.random.default_rng(8).integers(0, 5, (rows, 64)), np.ones((rows, 1), np.int64)
    grid = normal(9, rows, 64, 64)
    answer = infer(client, lookup, {"token": token, "stride": stride, "grid": grid}, steps=4)
    for step in range(4):
        token, grid = eager(Lookup(), token, stride, grid)
        assert_close(answer["grid_next"][:, step], grid)
        assert_same(answer["token_next"][:, step], token)


def tokens(last, stride):
    return {"token": i64([[5] * 63 + [last]]), "stride": i64([[stride]])}


@pytest.mark.parametrize("index", [-1, 10, 2**40, -(2**63)])
def test_index_sent_out_of_range_fails_before_the_program_runs(server, client, lookup, index):
    batches = batches_run(server, lookup)
    with fails("INVALID_ARGUMENT", "token", 0, 9, index):
        infer(client, lookup, tokens(index, 0))
    assert batches_run(server, lookup) == batches


def test_range_includes_both_of_its_ends(client, lookup):
    for index in (0, 9):
        assert infer(client, lookup, tokens(index, 0))["token_next"][0, -1] == index


def test_index_fed_back_out_of_range_fails_that_rollout_alone(server, wire, gate, lookup):
    messages = [request(lookup, tokens(last, stride), steps=4) for last, stride in [(5, 1), (8, 1), (1, -1)]]
    innocent, too_high, too_low = gate.together(server, wire, messages)
    with fails("INVALID_ARGUMENT", "token", 10):
        too_high.result()
    with fails("INVALID_ARGUMENT", "token", -1):
        too_low.result()
    assert_same(Answer(innocent.result())["token_next"][0, :, -1], i64([6, 7, 8, 9]))


def test_step_that_leaves_the_range_commits_and_the_client_may_override_the_value(client, lookup):
    sequence = Sequence(client, lookup, "stray")
    assert sequence(tokens(9, 2))["token_next"][0, -1] == 11
    with fails("INVALID_ARGUMENT", "token", 11, "stray"):
        sequence()
    answer = sequence({"token": i64([[3] * 64])}, sequence_end=True)
    assert_same(answer["token_next"], i64([[5] * 64]))
    assert answer.parameters["position"] == 2


@pytest.mark.parametrize("model", ["bag-script", "bag-compiled"])
def test_error_of_an_operator_keeps_its_cause(client, model):
    with fails("INTERNAL", "not in the valid range"):
        infer(client, model, {"ids": i64([[1, 7]])})
    assert_same(infer(client, model, {"ids": i64([[1, 3]])})["sum"], f32([[4]]))
