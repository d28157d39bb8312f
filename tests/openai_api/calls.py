"""Calls through the stock client. It takes any body, so each is also checked against the client's types."""

import contextlib
import json

import openai
import pydantic
import pytest
from harness import PATIENCE
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

TOKEN = "a-secret"
HELLO = [{"role": "user", "content": "Hello"}]
# vLLM's.
EXTRA_KEYS = {"prompt_logprobs", "max_model_len"}


def strictly(kind, body):
    def check_keys(value):
        if isinstance(value, pydantic.BaseModel):
            assert set(value.model_extra) <= EXTRA_KEYS
            value = [getattr(value, name) for name in type(value).model_fields]
        for item in value if isinstance(value, list) else []:
            check_keys(item)

    parsed = kind.model_validate(body, strict=True)
    check_keys(parsed)
    return parsed


def check_completion(body):
    """OpenAI's own answers break its types twice: in a prompt's first logprob, and an unfinished choice."""
    body = json.loads(json.dumps(body))
    for choice in body["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        if (logprobs := choice["logprobs"]) and logprobs["token_logprobs"][:1] == [None]:
            del logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]
    strictly(Completion, body)


def events(response):
    *sent, done, rest = response.http_response.read().decode().split("\n\n")
    assert response.headers["content-type"] == "text/event-stream"
    assert (done, rest) == ("data: [DONE]", "")
    bodies = [json.loads(event.removeprefix("data: ")) for event in sent]
    assert len({(body["id"], body["created"]) for body in bodies}) == 1
    return bodies


class Api:
    """Its methods send their keys as they are, so that tests can send vLLM's keys and wrong ones."""

    def __init__(self, server):
        self.root = f"http://{server.target}"
        self.client = openai.OpenAI(
            base_url=f"{self.root}/v1",
            api_key=TOKEN,
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def post(self, path, **body):
        return self.client.post(self.root + path, body=body, cast_to=object)

    def chat(self, model="random", messages=HELLO, stream=False, **keys):
        create = self.client.chat.completions.with_raw_response.create
        response = create(model=model, messages=messages, stream=stream, extra_body=keys)
        if stream:
            return [strictly(ChatCompletionChunk, body) for body in events(response)]
        return strictly(ChatCompletion, response.http_response.json())

    def complete(self, model="random", prompt="Hello", stream=False, **keys):
        create = self.client.completions.with_raw_response.create
        response = create(model=model, prompt=prompt, stream=stream, extra_body=keys)
        bodies = events(response) if stream else [response.http_response.json()]
        for body in bodies:
            check_completion(body)
        return [Completion.construct(**body) for body in bodies] if stream else response.parse()

    def says(self, *args, **keys):
        return self.chat(*args, **keys).choices[0].message.content


@contextlib.contextmanager
def refused(status, *phrases, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        yield
    assert caught.value.status_code == status, caught.value
    body = caught.value.response.json()["error"]
    assert set(body) == {"message", "type", "param", "code"}
    error = strictly(ErrorObject, body)
    assert {name: body[name] for name in fields} == fields, error.message
    for phrase in phrases:
        assert str(phrase) in error.message


def text_of(responses, index=0):
    return "".join(response.text for response in responses if response.index == index)
