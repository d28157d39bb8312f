"""The manifest keys `finite` and `required`."""

import numpy as np
import pytest
from harness import run
from torch import nn

from server.calls import Sequence, arguments, assert_same, f32, fails, infer, pipeline
from server.folders import write_model
from server.programs import DTYPES, Counter


class Ratio(nn.Module):
    """Its warm-up divides zero by zero."""

    def __init__(self, dtype="float32"):
        super().__init__()
        self.tensors = f"""
            input = [
                {{ name = "by", dtype = "{dtype}", shape = [3], per_step = true }},
                {{ name = "level", dtype = "{dtype}", shape = [3], feed = "lower" }},
            ]
            output = [
                {{ name = "unchecked", dtype = "{dtype}", shape = [3] }},
                {{ name = "lower", dtype = "{dtype}", shape = [3], finite = true, send = false }},
            ]
        """

    def forward(self, by, level):
        return (-level).sqrt(), level / by


class Strict(Counter):
    tensors = Counter.tensors.replace("per_step = true", "per_step = true, required = true")


FLOATS = ["float32", "float64", "float16", "bfloat16"]


@pytest.fixture(scope="module")
def models(folder):
    for dtype in FLOATS:
        write_model(folder / dtype, Ratio(dtype), max_batch=4)
    write_model(folder / "strict", Strict())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("by", "made"), [(0.0, "infinity"), (-0.0, "infinity"), (np.nan, "NaN")])
def test_a_step_that_is_not_finite_is_not_committed(client, dtype, by, made):
    sequence, divisors = Sequence(client, dtype, 1), np.full((2, 3, 5, 3), 2.0)
    sequence({"by": np.ones((2, 3), DTYPES[dtype]), "level": np.full((2, 3), 64, DTYPES[dtype])}, members=3)
    divisors[1, 2, 3, 1] = by
    with fails("OUT_OF_RANGE", "lower", made, "row 1, member 2", "position 4"):
        sequence({"by": divisors.astype(DTYPES[dtype])}, steps=5, every=5)
    assert_same(sequence.state()["level"], np.full((2, 3, 3), 8, DTYPES[dtype]))
    sequence.end()


def test_only_its_own_request_fails_and_a_stream_keeps_its_good_steps(client):
    level, by = f32([[3e38] * 3]), np.ones((1, 30, 3), np.float32)
    by[0, 20] = 0.5
    requests = [
        ("float32", arguments({"by": divisors, "level": level}, ["lower"], steps=30, request_id=id))
        for id, divisors in (("bad", by), ("good", by[:, 0]))
    ]
    answers = pipeline(client, requests)
    [failure] = [answer for answer in answers if isinstance(answer, Exception)]
    assert "position 20 made infinity in row 0" in failure.message()
    ids = [answer.id for answer in answers if answer is not failure]
    assert (ids.count("bad"), ids.count("good")) == (20, 30)


def test_a_required_input_is_never_held(client):
    sequence, add = Sequence(client, "strict", 1), f32([[1, 2]])
    sequence(steps=0)
    assert_same(sequence({"add": add}, steps=3)["sum"][:, -1], 3 * add)
    for parameters in ({"sequence_id": 1}, {"from_sequence": 1}):
        with fails("INVALID_ARGUMENT", "missing input `add`", "every request that steps"):
            infer(client, "strict", **parameters)
    with fails("INVALID_ARGUMENT", "add", "required"):
        sequence(None, ["add"], steps=0)
    assert list(sequence.state()) == ["total"]
    assert_same(sequence({"add": np.stack([add, 2 * add], 1)}, steps=2)["sum"][:, -1], 6 * add)
    sequence.end()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('init = "zeros"', 'init = "zeros", required = true', "cannot have `feed`, `init` or `fill`"),
        ("send = false", "finite = true", "int64 is always finite"),
    ],
)
def test_a_guard_that_makes_no_sense_is_refused(tmp_path, old, new, words):
    module = Counter()
    module.tensors = Counter.tensors.replace(old, new)
    refused = run("check", write_model(tmp_path / "counter", module))
    assert refused.returncode == 2
    assert words in refused.stderr and "model.toml:" in refused.stderr
