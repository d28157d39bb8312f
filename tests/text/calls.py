"""Text requests through an unmodified tritonclient, and `Generate` through the server's reflection."""

import contextlib
import json
import queue
import random

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from harness import PATIENCE
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

STEP_TOKENS = 32
GREEDY = {"temperature": 0, "ignore_eos": True}
EXTRAS = ["finish_reason", "num_input_tokens", "num_output_tokens", "cumulative_logprob", "logprobs"]
EVERYTHING = {f"return_{name}": True for name in EXTRAS}
TOKEN_IDS = [triton.InferRequestedOutput("token_ids")]


def some_ids(count, seed, below=256):
    return random.Random(seed).choices(range(below), k=count)


def tensor(name, value):
    if isinstance(value, str | bytes):
        value = np.array([value.encode() if isinstance(value, str) else value], object)
    elif not isinstance(value, np.ndarray):
        value = np.array([value]) if isinstance(value, bool) else np.array(value, np.int32)
    return triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value)


def inputs(prompt, sampling=None, **others):
    """`prompt` is text, or a list of ids."""
    if prompt is not None:
        others["text_input" if isinstance(prompt, str | bytes) else "input_ids"] = prompt
    if sampling is not None:
        others["sampling_parameters"] = json.dumps(sampling)
    return [tensor(name, value) for name, value in others.items()]


class Answer:
    """One response. Decoding its text is strict, so every test checks the UTF-8."""

    def __init__(self, result):
        self.response = result.get_response()
        self.outputs = {output.name: result.as_numpy(output.name) for output in self.response.outputs}
        self.text = self.outputs["text_output"].item().decode()
        self.tokens = self.outputs.get("token_ids", np.array([])).tolist()
        self.seed = self.response.parameters["seed"].int64_param
        self.final = self.response.parameters["triton_final_response"].bool_param

    def __getitem__(self, name):
        value = self.outputs[name].item()
        value = value.decode() if isinstance(value, bytes) else value
        return json.loads(value) if name == "logprobs" else value


def complete(client, model, prompt, sampling=None, parameters=None, **others):
    """A unary call for the new text alone, with every output."""
    tensors = inputs(prompt, sampling, **{"exclude_input_in_output": True, **EVERYTHING, **others})
    return Answer(
        client.infer(model, tensors, outputs=TOKEN_IDS, parameters=parameters, client_timeout=PATIENCE)
    )


class Stream:
    """A stream that is cancelled when its `with` block ends."""

    def __init__(self, client):
        self._client = client
        self._events = queue.SimpleQueue()
        self._sent = 0

    def __enter__(self):
        self._client.start_stream(lambda result, error: self._events.put(error or result))
        return self

    def __exit__(self, *_):
        self._client.stop_stream(cancel_requests=True)

    def send(self, model, prompt, sampling=None, options=None, **others):
        """Returns the request's id. Ids count from 0."""
        id, self._sent = str(self._sent), self._sent + 1
        tensors = inputs(prompt, sampling, **{**EVERYTHING, **others})
        self._client.async_stream_infer(model, tensors, outputs=TOKEN_IDS, request_id=id, **(options or {}))
        return id

    def receive(self):
        event = self._events.get(timeout=PATIENCE)
        if isinstance(event, Exception):
            raise event
        return Answer(event)

    def collect(self, count=None):
        """The answers of each request by id, in the order that they finished."""
        answers, finished = {}, {}
        while len(finished) < (count or self._sent):
            answer = self.receive()
            answers.setdefault(answer.response.id, []).append(answer)
            if answer.final:
                finished[answer.response.id] = answers[answer.response.id]
        return finished


def streamed(client, model, prompt, sampling=None):
    with Stream(client) as stream:
        id = stream.send(model, prompt, sampling, stream=True)
        return stream.collect()[id]


def complete_all(client, model, prompts, sampling):
    """An answer for each prompt, all of which are sent at once."""
    with Stream(client) as stream:
        ids = [stream.send(model, prompt, sampling, exclude_input_in_output=True) for prompt in prompts]
        answers = stream.collect()
    return [answers[id][0] for id in ids]


@contextlib.contextmanager
def refused(code, *phrases):
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        yield
    error = caught.value
    typed = isinstance(error, grpc.RpcError)
    status, message = (error.code(), error.details()) if typed else (error.status(), error.message())
    assert str(status) == f"StatusCode.{code}", message
    for phrase in phrases:
        assert str(phrase) in message


@contextlib.contextmanager
def counting(server, model):
    """Gives a function that says how far a metric has risen since the block began."""
    before = server.metrics_text()

    def risen(name, **labels):
        wanted = [f"stepserve_{name}{{", f'model="{model}"', *(f'{k}="{v}"' for k, v in labels.items())]

        def total(page):
            return sum(
                float(line.split()[-1]) for line in page.splitlines() if all(w in line for w in wanted)
            )

        now = server.metrics_text()
        assert wanted[0] in now
        return total(now) - total(before)

    yield risen


class Typed:
    """`stepserve.v1.GenerationService`, on a connection whose window stays small."""

    def __init__(self, server):
        self._channel = grpc.insecure_channel(server.target, [("grpc.http2.bdp_probe", 0)])
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(self._channel))
        method = pool.FindServiceByName("stepserve.v1.GenerationService").methods_by_name["Generate"]
        self._request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        self._call = self._channel.unary_stream(
            "/stepserve.v1.GenerationService/Generate", self._request.SerializeToString, response.FromString
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    def begin(self, timeout=PATIENCE, **fields):
        return self._call(self._request(**fields), timeout=timeout)

    def generate(self, **fields):
        return list(self.begin(**fields))
