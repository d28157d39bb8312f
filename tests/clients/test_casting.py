"""What the client makes of an input that is not an array of the model's dtype."""

import sys

import numpy as np
import pytest
import torch
from harness import Server
from server.calls import assert_same, f32
from server.folders import write_model
from server.programs import DTYPES, Reverse

from clients.calls import fails
from stepserve import Client, RequestError
from stepserve._client.transports import BlockingConnection

MASKED = np.ma.array([[1, 2, 3]], mask=[[0, 1, 0]])


@pytest.fixture(scope="module")
def client(server):
    """Casting does no I/O, so one kind of client will do."""
    with Client(server.target) as client:
        yield client


@pytest.mark.parametrize(
    ("dtype", "x", "expected"),
    [
        ("float32", [[0.1, 2, 1e-60]], [0.1, 2, 0]),
        ("float32", np.array([[np.inf, np.nan, 3.4e38]], ">f8"), [np.inf, np.nan, 3.4e38]),
        ("float32", [[2**70, True, 2**24 + 1]], [2.0**70, 1, 2**24]),
        ("float16", [[65519, -0.1, 0]], [65504, -0.1, 0]),
        ("bfloat16", f32([[1 + 2**-8, 1 + 3 * 2**-8, np.nan]]), [1, 1 + 2**-6, np.nan]),
        ("float64", np.array([[0.5, 1, 2]], DTYPES["bfloat16"]), [0.5, 1, 2]),
        ("int64", [[-(2.0**63), 2.0**62, -0.0]], [-(2**63), 2**62, 0]),
        ("int64", np.uint64([[2**63 - 1, 0, 1]]), [2**63 - 1, 0, 1]),
        ("int64", [[2**60 + 1, 1.0, 2]], [2**60 + 1, 1, 2]),
        ("int64", [[np.uint64(2**60 + 1), -1, 2]], [2**60 + 1, -1, 2]),
        ("int8", [[-128, 127, 0]], [-128, 127, 0]),
        ("uint8", [[True, False, True]], [1, 0, 1]),
        ("bool", [[0, 1, 1.0]], [False, True, True]),
        ("float32", torch.tensor([[1.0, 2, 3]], requires_grad=True) * 2, [2, 4, 6]),
        ("float32", [torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True)], [1, 2, 3]),
        ("bfloat16", torch.tensor([[1e38, -3, 2**-130]], dtype=torch.bfloat16), [1e38, -3, 2**-130]),
        ("int32", torch.tensor([[0, 5, 0]]).to_sparse(), [0, 5, 0]),
        ("float32", MASKED.astype(np.float32), [1, np.nan, 3]),
        ("float32", MASKED, [1, np.nan, 3]),
        ("float32", [MASKED[0]], [1, np.nan, 3]),
        ("int64", np.ma.array([[2**60 + 1, 2, 3]], mask=False), [2**60 + 1, 2, 3]),
    ],
)
def test_value_that_fits_is_cast(client, dtype, x, expected):
    y = client.step(dtype, {"x": x})["y"]
    assert y.tobytes() == np.array(expected[::-1], DTYPES[dtype]).tobytes()


@pytest.mark.parametrize(
    ("dtype", "x", "shown"),
    [
        ("int64", [[1, 1.5, 2]], "1.5"),
        ("int64", [[1, 2.0**63, 2]], "9.22"),
        ("int64", np.uint64([[1, 2**63, 2]]), str(2**63)),
        ("int64", [[1, 2**70, 2]], "1.18"),
        ("int32", [[1, np.inf, 2]], "inf"),
        ("int32", MASKED.astype(np.int32), "a NaN or masked value"),
        ("bool", MASKED.astype(bool), "a NaN or masked value"),
        ("int8", [[1, 128, 2]], "128"),
        ("uint8", np.int8([[1, -1, 2]]), "-1"),
        ("bool", [[1, 2, 0]], "2"),
        ("float32", [[1, -1e39, 2]], "-1e"),
        ("float16", [[1, 65520, 2]], "65520"),
        ("bfloat16", f32([[1, 3.4e38, 2]]), "3.39"),
    ],
)
def test_value_that_would_change_is_named(client, dtype, x, shown):
    words = rf"^input `x`: the model takes {dtype}, which cannot hold {shown}.* \(at \[0, 1\]\)$"
    with pytest.raises(ValueError, match=words):
        client.step(dtype, {"x": x})


@pytest.mark.parametrize(
    "x", [[[1, 2], [3]], [[10**400]], [[None]], [[1j]], torch.zeros(1, 3, device="meta")]
)
def test_value_that_is_no_array_of_numbers_is_named(client, x):
    with pytest.raises((TypeError, ValueError), match=r"^input `x`: "):
        client.step("float32", {"x": x})


def test_bfloat16_is_sent_without_ml_dtypes(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    x = torch.tensor([[1, 2, 3]], dtype=torch.bfloat16)
    assert_same(
        client.rollout("bfloat16", {"x": x}, steps=1, outputs="y[0]:sum_steps")["y[0]:sum_steps"], f32([[3]])
    )


def test_sequence_still_casts_after_it_failed_to_ask_for_the_dtypes(client, monkeypatch):
    def unavailable(*args):
        raise RequestError("UNAVAILABLE", "no connection")

    with client.sequence("counter") as sequence:
        sequence.step({"add": [[1, 2]]})
        attached = client.sequence("counter", id=sequence.id)
        with monkeypatch.context() as patch, fails("UNAVAILABLE"):
            patch.setattr(BlockingConnection, "call", unavailable)
            attached.step({"add": [[1, 2]]})
        assert attached.step({"add": [[1, 2]]})["sum"].tolist() == [[2, 4]]


def test_only_a_models_first_request_costs_further_calls(server, monkeypatch):
    calls, call = [], BlockingConnection.call

    def counted(self, method, *args):
        calls.append(method.path.rpartition("/")[2])
        return call(self, method, *args)

    monkeypatch.setattr(BlockingConnection, "call", counted)
    with Client(server.target) as client:
        for inputs in [{"add": [[1, 2]]}] * 2 + [{"add": [[1, 2]], "total": [[0, 0]]}] * 2:
            assert client.step("counter", inputs)["sum"].tolist() == [[1, 2]]
    assert calls == ["ModelMetadata"] + ["ModelInfer"] * 4


def test_reload_with_other_dtypes_is_followed_and_a_live_sequence_keeps_its_own(tmp_path, connect):
    def reload(dtype):
        write_model(tmp_path / "model", Reverse(dtype))
        server.client().load_model("model")

    write_model(tmp_path / "model", Reverse("int8"))
    with (
        Server(tmp_path / "model", args=["--device", "cpu", "--admin"]) as server,
        connect(server.target) as client,
    ):
        old = client.sequence("model")
        old.step({"x": [[1, 2, 3]]})
        reload("float32")
        assert_same(client.step("model", {"x": [[0.1, 2, 300]]})["y"], f32([[300, 2, 0.1]]))
        reload("float64")
        assert next(client.stream("model", {"x": [[0.1, 2, 3]]}, steps=1))["y"].tolist() == [[3, 2, 0.1]]
        with pytest.raises(ValueError, match="takes int8"):
            old.step({"x": [[0.1, 2, 3]]})
        assert_same(old.step({"x": [[4.0, 5, 6]]})["y"], np.int8([[6, 5, 4]]))
        assert old.position == 2
