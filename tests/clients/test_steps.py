"""The NumPy client's steps, rollouts and streams."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from server.calls import assert_same, f32, i64, infer
from server.gauges import rows_run, steady, wait_for_sequences
from server.programs import DTYPES

from clients.calls import fails

ONE = {"add": f32([[1, 10]])}
DRIFT = {"drift": f32([[1, 2, 3, 4]])}
ENDLESS = 10_000_000


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_goes_there_and_back(client, dtype):
    x = np.array([[0, 1, 100]]).astype(DTYPES[dtype])
    assert_same(client.step(dtype, {"x": x})["y"], x[:, ::-1])


@pytest.mark.parametrize(
    "add",
    [f32([[1, 3], [2, 4]]).T, f32([[1, 2], [3, 4]]).astype(">f4"), torch.tensor([[1.0, 2], [3, 4]])],
    ids=["transposed", "big-endian", "torch"],
)
def test_arrays_are_sent_by_value_whatever_their_layout(client, add):
    assert_same(client.step("counter", {"add": add})["sum"], f32([[1, 2], [3, 4]]))


def test_result_is_a_dict_of_writable_arrays_that_pickles(client):
    result = client.step("counter", ONE, seed=5)
    result["sum"] += 1
    copy = pickle.loads(pickle.dumps(result))
    assert (copy["sum"].tolist(), copy.step, copy.seed, copy.version) == ([[2, 11]], 0, 5, 1)


def test_rollout_takes_a_value_for_each_step_and_returns_every_kth(client):
    add = np.arange(20, dtype=np.float32).reshape(2, 5, 2)
    assert_same(client.rollout("counter", {"add": add}, steps=5)["sum"], add.cumsum(1))
    assert_same(client.rollout("counter", {"add": add}, steps=5, every=2)["sum"], add.cumsum(1)[:, [1, 3, 4]])


def test_describe_gives_a_models_tensors_and_options(client):
    model = client.describe("countdown")
    assert (model.inputs["left"].dtype, model.inputs["left"].shape) == ("float32", (1,))
    assert repr(model).splitlines() == [
        "countdown, version 1 (pytorch_libtorch)",
        "  input   left       float32   [rows, 1]",
        "  output  was        float32   [rows, 1]",
        "  output  finished   bool      [rows, 2]",
        "  output  steps_run  int64     [rows]",
        "  output  left_next  float32   [rows, 1]  on request",
        "  max_batch = 2, max_wait = 0",
    ]
    assert (
        repr(client.describe("counter")).splitlines()[2] == "  input   total  float32   [rows, 2]  optional"
    )
    assert list(client.describe("counter").optional_outputs) == ["batch"]
    assert client.describe("random").inputs["text_input"].dtype == "bytes"
    with fails("NOT_FOUND", "version 9"):
        client.describe("countdown", version=9)


def test_outputs_are_chosen_by_name(client):
    assert list(client.rollout("counter", ONE, steps=2, outputs=["total", "batch"])) == ["total", "batch"]
    assert list(client.step("counter", ONE, outputs="batch")) == ["batch"]


@pytest.mark.parametrize("seed", [0, np.int64(7), 2**64 - 1, None])
def test_reported_seed_gives_tritonclient_the_same_rollout(client, server, seed):
    result = client.rollout("walk", DRIFT, steps=4, seed=seed)
    assert seed is None or result.seed == seed
    assert_same(
        result["place"], infer(server.client(), "walk", DRIFT, steps=4, seed=str(result.seed))["place"]
    )


def test_answer_may_exceed_the_4_mib_that_grpc_allows_by_default(client):
    frames = client.rollout("clock", steps=200)["frame"]
    assert frames.nbytes > 4 << 20
    assert frames[0, :, -1].tolist() == list(range(1, 201))


def test_stream_yields_the_rollouts_steps_singly_or_in_chunks(client):
    whole = client.rollout("walk", DRIFT, steps=10, seed=1)["place"]
    assert_same(
        np.stack([step["place"] for step in client.stream("walk", DRIFT, steps=10, seed=1)], 1), whole
    )
    chunks = list(client.stream("walk", DRIFT, steps=10, every=2, chunk=3, seed=1))
    assert [chunk.step for chunk in chunks] == [1, 7]
    assert_same(np.concatenate([chunk["place"] for chunk in chunks], 1), whole[:, 1::2])


def test_stream_yields_the_committed_steps_before_it_raises(client):
    counts = []
    with fails("INTERNAL", "unlucky number"):
        for step in client.stream("fragile", {"poison": i64([[0, 0, 13, 0]])}, steps=4):
            counts.append(step["counted"][0, 0])
    assert counts == [1, 2]


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_stream_that_is_left_cancels_its_rollout(client, server, closed):
    before = rows_run(server, "counter")
    stream = client.stream("counter", ONE, steps=ENDLESS, every=1000)
    assert next(stream).step == 999
    if closed:
        stream.close()
    else:
        del stream
    wait_for_sequences(server, "counter", 0)
    assert steady(lambda: rows_run(server, "counter")) - before < ENDLESS


def test_timeout_ends_a_rollout_and_a_stream(client):
    with fails("DEADLINE_EXCEEDED"):
        client.rollout("counter", ONE, steps=ENDLESS, every=ENDLESS, timeout=0.05)
    with fails("DEADLINE_EXCEEDED"):
        list(client.stream("counter", ONE, steps=ENDLESS, every=ENDLESS, timeout=0.05))


def test_threads_share_a_client(client):
    def total(add):
        return client.rollout("counter", {"add": f32([[add, 0]])}, steps=10)["sum"][0, -1, 0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(total, range(32))) == list(range(0, 320, 10))


@pytest.mark.parametrize(
    ("model", "options", "code", "word"),
    [
        ("absent", {}, "NOT_FOUND", "absent"),
        ("counter", {"version": 9}, "NOT_FOUND", "version 9"),
        ("counter", {"priority": -1}, "INVALID_ARGUMENT", "priority"),
        ("counter", {"inputs": {"add": [[0.5, 1, 2]]}}, "INVALID_ARGUMENT", "shape"),
    ],
)
def test_servers_refusal_keeps_its_status_and_reason(client, model, options, code, word):
    options = {"inputs": ONE, **options}
    with fails(code, word):
        client.step(model, **options)
    with fails(code, word):
        client.rollout(model, steps=2, **options)
    with fails(code, word) as caught:
        next(client.stream(model, steps=2, **options))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"inputs": f32([[1, 2]])}, TypeError, "inputs: expected a dict of arrays by name, got ndarray"),
        ({"inputs": {"add": ["a"]}}, TypeError, "input `add`: expected an array of real numbers"),
        ({"steps": 2.5}, TypeError, "steps: expected a 64-bit integer, got 2.5"),
        ({"seed": 2**64}, ValueError, "seed: expected a 64-bit integer"),
    ],
)
def test_argument_that_cannot_be_sent_is_named_at_the_call(client, options, error, words):
    with pytest.raises(error, match=words):
        client.stream("counter", **{"inputs": ONE, "steps": 1, **options})


def test_bfloat16_output_without_ml_dtypes_says_what_to_install(client, monkeypatch):
    x = np.zeros((1, 3), DTYPES["bfloat16"])
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(TypeError, match="pip install ml_dtypes"):
        client.step("bfloat16", {"x": x})
