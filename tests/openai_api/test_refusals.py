"""Models, errors, limits and cancellation."""

import http.client
import json

import openai
import pytest
from harness import Server, wait_until
from openai.types import Model
from server.memory_limit import limited_to, peak_bytes
from text.calls import counting
from text.folders import POISON

from openai_api.calls import HELLO, Api, refused, strictly


def test_language_models_are_listed_and_named(api, guarded):
    listed = [strictly(Model, body) for body in api.client.get("/models", cast_to=object)["data"]]
    assert [model.id for model in listed] == [
        "advised",
        "greedy",
        "hermes",
        "poisoned",
        "random",
        "scripted",
        "spaced",
    ]
    assert api.client.models.retrieve("random").max_model_len == 1024
    assert guarded.client.models.retrieve("org/tiny").id == "org/tiny"
    assert guarded.client.get("/models/org/tiny", cast_to=object)["id"] == "org/tiny"
    assert guarded.post("/v1/completions", prompt=">")["model"] == "org/tiny"
    for call in (
        api.client.models.retrieve,
        api.chat,
        lambda name: api.post("/tokenize", model=name, prompt=""),
    ):
        with refused(404, "`other`", code="model_not_found", param="model"):
            call("other")
    with refused(400, "step program"):
        api.chat("counter")


def user(content):
    return {"messages": [*HELLO, {"role": "user", "content": content}]}


BAD_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": 7}}
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": None}, "messages"),
    ({"messages": [{"role": "usr", "content": ""}]}, "messages[0].role"),
    (user(None), "messages[1].content"),
    (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[1].content[0].type"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]},
        "messages[0].tool_calls[0].function.arguments",
    ),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
    ({"guided_grammar": 'root ::= "a"'}, "guided_grammar"),
    ({"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs"),
    ({"logit_bias": {"7": 101}}, "logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
    *(
        ({key: value}, key)
        for key, value in {
            **{"temperature": -1, "top_p": "much", "n": 0, "max_completion_tokens": 0, "top_logprobs": 2},
            **{"best_of": 2, "echo": True, "functions": [{"name": "f"}], "modalities": ["text", "audio"]},
            **{"use_beam_search": True, "continue_final_message": True, "add_special_tokens": True},
            **{"temprature": 0, "max_new_tokens": 5, "maxTokens": 5},
        }.items()
    ),
]
BAD_COMPLETIONS = [
    ({"suffix": "x"}, "suffix"),
    ({"logprobs": 101}, "logprobs"),
    ({"logprobs": 21, "echo": True}, "logprobs"),
    ({"prompt": [[1], [2, -3]]}, "prompt[1][1]"),
    ({"prompt": ["a"] * 2049}, "prompt"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
]


def test_a_wrong_or_unsupported_key_is_named(api):
    for call, cases in (api.chat, BAD_CHATS), (api.complete, BAD_COMPLETIONS):
        for keys, param in cases:
            with refused(400, f"`{param}`", param=param, type="invalid_request_error"):
                call(**keys)


@pytest.mark.parametrize("stream", [False, True])
def test_errors_before_the_first_token_have_a_status(api, stream):
    overflow = 400, "This model's maximum context length is 1024 tokens"
    for keys in ({"max_tokens": 1024}, user("a" * 1024), user("a" * 100_000)):
        with refused(*overflow, code="context_length_exceeded"):
            api.chat(stream=stream, **keys)
    with refused(*overflow, "`prompt[1]`", code="context_length_exceeded"):
        api.complete(prompt=[[1], [1] * 1025], stream=stream)
    with refused(400, "no such role"):
        api.chat(messages=[{"role": "tool", "content": ""}], stream=stream)
    with refused(500, type="server_error"):
        api.complete("poisoned", [POISON], stream=stream)


def test_a_later_error_is_an_event(api):
    stream = api.client.completions.create(
        model="poisoned", prompt="a", stream=True, logit_bias={POISON: 100}, logprobs=0
    )
    assert next(stream).choices[0].logprobs.tokens == ["<poison>"]
    with pytest.raises(openai.APIError) as caught:
        next(stream)
    assert (caught.value.type, caught.value.code) == ("server_error", "internal")


def test_the_routers_refusals_have_openais_body(api, guarded):
    with refused(401, code="invalid_api_key"):
        guarded.client.with_options(api_key="wrong").models.list()
    with refused(403, type="permission_error"):
        api.client.models.list(extra_headers={"Origin": "http://localhost:1"})
    with refused(404, "/v1/embeddings", code="not_found"):
        api.client.embeddings.create(model="random", input="a")
    with refused(405, "POST"):
        api.client.get(f"{api.root}/tokenize", cast_to=object)
    with refused(413, "--max-message"):
        guarded.complete("org/tiny", "a" * 70_000)
    for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 1000):
        with refused(400, "JSON"):
            api.client.post("/completions", content=body, cast_to=object)


def test_a_whole_answer_is_bounded_and_a_stream_is_not(guarded):
    keys = {"model": "org/tiny", "prompt": ["#"] * 4, "max_tokens": 20, "logprobs": 100, "temperature": 0}
    with refused(413, "--max-message is 64", "stream it"):
        guarded.complete(**keys)
    assert len(guarded.complete(stream=True, **keys)) == 80
    with refused(413, "the answer has reached"):
        guarded.post("/tokenize", prompt="z" * 30_000)


def test_a_whole_answer_counts_in_the_hosts_memory(folder, tmp_path):
    """Each choice repeats the prompt's logprobs, so a small request asks for over 200 MB."""
    limit, args = 640 << 20, ["--device", "cpu", "--max-message", "1GiB", "--kv-tokens", 4096]
    with Server(folder / "random", args=args, env=limited_to(limit, tmp_path)) as server:
        keys = {"prompt": [1] * 1000, "echo": True, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 0}
        with refused(413, "writing the answer", "host memory"):
            Api(server).complete(n=128, **keys)
        assert peak_bytes(server) < limit
        assert len(Api(server).complete(**keys).choices) == 1


def test_tokenizing_is_bounded_as_a_prompt_is(api):
    with refused(413, "tokenizing", "--max-queue"):
        api.post("/tokenize", model="random", prompt="a" * (1 << 20))
    with refused(400, "0 to 260, got 261 at index 1"):
        api.post("/detokenize", model="random", tokens=[1, 261])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_each_prompt(server, stream):
    body = {
        "model": "scripted",
        "prompt": ["#", "a#"],
        "max_tokens": 60_000,
        "temperature": 0,
        "stream": stream,
    }
    connection = http.client.HTTPConnection(server.target)
    with counting(server, "scripted") as risen:
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: server.metric("stepserve_sequences_active", model="scripted") == 2, "both to run")
        connection.close()
        wait_until(lambda: risen("requests_total", outcome="cancelled") == 2, "both to end")
    assert server.metric("stepserve_kv_used_tokens", model="scripted") == 0
