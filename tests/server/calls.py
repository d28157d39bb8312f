"""Short ways to call the server through unmodified tritonclient, and to check what comes back."""

import contextlib
import queue
import re

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import PATIENCE
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

# tritonclient takes these as arguments and refuses them among `parameters`.
_ARGUMENTS = (
    "model_version",
    "request_id",
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "priority",
    "timeout",
    "headers",
    "compression_algorithm",
    "enable_empty_final_response",
)


class Answer(dict):
    """One response: its outputs by name, as arrays."""

    def __init__(self, response):
        result = triton.InferResult(response)
        super().__init__((output.name, result.as_numpy(output.name)) for output in response.outputs)
        self.response = response
        self.id = response.id
        self.parameters = {
            key: getattr(value, value.WhichOneof("parameter_choice"))
            for key, value in response.parameters.items()
        }
        self.final = self.parameters.get("triton_final_response")


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def arguments(inputs=None, outputs=None, **parameters):
    """Arrays by name, output names and parameters, as tritonclient's keyword arguments."""
    given = {key: parameters.pop(key) for key in _ARGUMENTS if key in parameters}
    given["inputs"] = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in (inputs or {}).items()
    ]
    if outputs is not None:
        given["outputs"] = [triton.InferRequestedOutput(o) if isinstance(o, str) else o for o in outputs]
    return {**given, "parameters": parameters}


def infer(client, model, inputs=None, outputs=None, deadline=PATIENCE, **parameters):
    result = client.infer(model, client_timeout=deadline, **arguments(inputs, outputs, **parameters))
    return Answer(result.get_response())


def pipeline(client, requests, **stream_options):
    """Sends `(model, arguments)` pairs down one stream, half-closes it, and returns answers and errors."""
    received = queue.SimpleQueue()
    client.start_stream(lambda result, error: received.put(error or result), PATIENCE, **stream_options)
    try:
        for model, given in requests:
            client.async_stream_infer(model, **given)
    except InferenceServerException as error:
        # A send on a stream that has already ended says only that. The cause goes to the callback.
        if "no longer in valid state" not in error.message():
            raise
    finally:
        client.stop_stream()
    items = [received.get() for _ in range(received.qsize())]
    return [item if isinstance(item, Exception) else Answer(item.get_response()) for item in items]


def streamed(client, model, inputs=None, outputs=None, **parameters):
    """Every message of one streamed request, which must succeed and flag its last message alone."""
    answers = pipeline(client, [(model, arguments(inputs, outputs, **parameters))])
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    assert [answer.final for answer in answers] == [False] * (len(answers) - 1) + [True]
    return answers


class Sequence:
    """A client-driven sequence whose first call starts it."""

    def __init__(self, client, model, id):
        self.client, self.model, self.id = client, model, id
        self._started = False

    def __call__(self, inputs=None, outputs=None, **parameters):
        parameters = {"sequence_id": self.id, "sequence_start": not self._started, **parameters}
        answer = infer(self.client, self.model, inputs, outputs, **parameters)
        self._started = True
        return answer

    def state(self):
        return self(steps=0, return_state=True)

    def end(self):
        return self(steps=0, sequence_end=True)


def assert_names(text, *words):
    """`text` holds each word whole: 7 is not found in 17, nor `x` in `expected`."""
    for word in words:
        assert re.search(rf"(?<![\w]){re.escape(str(word))}(?![\w])", text), f"{word!r} is not in {text!r}"


@contextlib.contextmanager
def fails(status, *words):
    """The block must fail with this gRPC status, in a message that holds these words."""
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        yield caught
    error = caught.value
    if isinstance(error, grpc.RpcError):
        code, text = str(error.code()), error.details()
    else:
        code, text = error.status(), error.message()
    assert code == f"StatusCode.{status}", text
    assert_names(text, *words)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
