"""The NumPy client's `generate`, against transformers."""

import shutil

import numpy as np
import pytest
import torch
from harness import Server

from clients.calls import fails

PROMPT = "Once upon a time"
GREEDY = {"max_tokens": 16, "temperature": 0}
KEYED_TEMPLATE = "{{ enable_thinking }}{{ messages | tojson(sort_keys=true) }}"


@pytest.fixture(scope="module")
def keyed(folder, tmp_path_factory):
    """The same model, with a template that shows all that it is given."""
    model = shutil.copytree(folder / "random", tmp_path_factory.mktemp("keyed") / "keyed")
    (model / "chat_template.jinja").write_text(KEYED_TEMPLATE)
    with Server(model, args=["--device", "cpu", "--backend", "portable", "--memory", "1GiB"]) as server:
        yield server


def ids(tokens):
    return [token.id for token in tokens]


def test_text_ids_and_chat_continue_as_in_transformers(client, tokenizer, greedy):
    chat = [{"role": "user", "content": "Hello"}]
    templated = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    cases = [(PROMPT, tokenizer.encode(PROMPT)), ([5, 6], [5, 6]), (np.array([7]), [7]), (chat, templated)]
    for prompt, prompt_ids in cases:
        tokens = list(client.generate("random", prompt, **GREEDY))
        assert ids(tokens) == greedy(prompt_ids, 16)
        assert tokens[0].prompt_tokens == len(prompt_ids)


def test_a_messages_other_keys_and_the_templates_variables_reach_the_template(
    keyed, connect, tokenizer, greedy
):
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Add"}], "name": "Zoë"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": 7}]},
        {"role": "assistant", "content": "", "tool_calls": [{"id": 8}]},
        {"role": "tool", "content": "3", "name": "add"},
    ]
    variables = {"enable_thinking": False}
    templated = tokenizer.apply_chat_template(
        chat, chat_template=KEYED_TEMPLATE, return_dict=False, **variables
    )
    # One that is left out is sent as empty.
    del chat[2]["content"]
    with connect(keyed.target) as client:
        tokens = list(client.generate("keyed", chat, chat_template_kwargs=variables, **GREEDY))
    assert (tokens[0].prompt_tokens, ids(tokens)) == (len(templated), greedy(templated, 16))


def test_last_token_alone_has_the_reason(client):
    tokens = list(client.generate("random", PROMPT, max_tokens=3, ignore_eos=True))
    assert [token.finish_reason for token in tokens] == [None, None, "length"]


def test_stop_is_one_string_or_a_list(client, story):
    def text(stop):
        tokens = list(client.generate("random", PROMPT, stop=stop, **GREEDY))
        return "".join(token.text for token in tokens), tokens[-1].finish_reason

    letter = next(character for character in story[1:] if character != "\ufffd")
    assert text(letter) == text(["absent", letter]) == (story.partition(letter)[0], "stop")
    assert text(f"absent{letter}") == (story, "length")


def test_reported_seed_repeats_the_text(client):
    def sample(seed):
        return list(client.generate("random", PROMPT, max_tokens=16, ignore_eos=True, seed=seed))

    first = sample(None)
    assert sample(first[0].seed) == first
    assert ids(sample(1)) != ids(sample(2))


def test_logprobs_are_those_of_transformers(client, language_model):
    (token,) = client.generate("random", [5, 6], max_tokens=1, temperature=0, logprobs=3)
    top = language_model(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(0).topk(3)
    assert list(token.logprobs) == top.indices.tolist()
    assert list(token.logprobs.values()) == pytest.approx(top.values.tolist(), abs=1e-3)


def test_choices_bias_and_the_prompts_logprobs(client, language_model):
    tokens = list(
        client.generate("random", [5, 6], max_tokens=1, n=2, logit_bias={9: 100}, prompt_logprobs=0)
    )
    assert sorted((token.index, token.id) for token in tokens) == [(0, 9), (1, 9)]
    expected = language_model(torch.tensor([[5]])).logits[0, -1].log_softmax(0)[6].item()
    assert tokens[0].prompt_logprobs == ({}, {6: pytest.approx(expected, abs=1e-3)})


@pytest.mark.parametrize(
    "constraint", [{"json_schema": {"const": 12}}, {"regex": "12"}, {"lark": 'start: "12"'}]
)
def test_each_kind_of_constraint_is_followed(client, constraint):
    assert "".join(token.text for token in client.generate("random", PROMPT, **constraint)) == "12"


@pytest.mark.parametrize(
    ("prompt", "options", "code", "word"),
    [
        ([], {}, "INVALID_ARGUMENT", "empty"),
        (PROMPT, {"top_p": 2}, "INVALID_ARGUMENT", "top_p"),
        (PROMPT, {"version": 9}, "NOT_FOUND", "version 9"),
    ],
)
def test_servers_refusal_keeps_its_status_and_reason(client, prompt, options, code, word):
    with fails(code, word):
        next(client.generate("random", prompt, **options))


@pytest.mark.parametrize(
    ("prompt", "sampling", "error", "words"),
    [
        (b"bytes", {}, TypeError, "prompt: expected a string"),
        (["two", "prompts"], {}, TypeError, "prompt: expected a string"),
        ([{"role": "user"}], {}, TypeError, "`role` and `content`"),
        ([{"role": "user", "content": 5}], {}, TypeError, "`role` and `content`"),
        ([{"role": "user", "content": "", "at": {1}}], {}, TypeError, "message 0: .* JSON can hold: .*set"),
        (PROMPT, {"chat_template_kwargs": {"a": 1}}, ValueError, "only a prompt of chat messages"),
        (PROMPT, {"tools": [{}]}, ValueError, "tools: only a prompt of chat messages"),
        ([{"role": "user", "content": ""}], {"tool_choice": "any"}, ValueError, "tool_choice: .*'any'"),
        (PROMPT, {"regex": "a", "json_schema": {}}, ValueError, "at most one .* json_schema and regex"),
        (PROMPT, {"max_new_tokens": 1}, TypeError, "unknown sampling key `max_new_tokens`.*max_tokens"),
        (PROMPT, {"max_tokens": -1}, ValueError, "`max_tokens` cannot be -1"),
    ],
)
def test_argument_that_cannot_be_sent_is_named_at_the_call(client, prompt, sampling, error, words):
    with pytest.raises(error, match=words):
        client.generate("random", prompt, **sampling)
