"""What ends a text, and what is left of the token that ended it."""

import json
import shutil

import pytest
from harness import Server

from text.calls import GREEDY, Typed, complete, refused, streamed
from text.folders import AB, DE, END

LENGTH = 2
KEEP = {"include_stop_str_in_output": True}


@pytest.fixture(scope="module")
def small(folder, tmp_path_factory):
    """A cache of 32 tokens, and a scripted model whose config ends a text with `z`, which follows `<end>`."""
    model = shutil.copytree(folder / "scripted", tmp_path_factory.mktemp("stopping") / "tuned")
    for path in (model / "config.json", model / "generation_config.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token_id": ord("z")}))
    with Server(model, folder / "random", args=["--device", "cpu", "--kv-tokens", 32]) as server:
        yield server
        server.assert_sound()


@pytest.mark.parametrize("prompt_tokens", [1, 10, 32])
def test_without_max_tokens_a_full_cache_ends_the_text_with_length(small, prompt_tokens):
    with Typed(small) as typed:
        responses = typed.generate(model="random", token_ids={"ids": [3] * prompt_tokens}, sampling=GREEDY)
    # The last token is never computed, so it needs no room.
    assert (prompt_tokens + len(responses), responses[-1].finish_reason) == (33, LENGTH)


@pytest.mark.parametrize(
    ("prompt_tokens", "sampling", "phrase"),
    [(33, {}, "33 tokens and one new token"), (10, {"min_tokens": 30}, "10 tokens and `min_tokens` of 30")],
)
def test_a_refusal_does_not_blame_a_max_tokens_that_was_not_sent(small, prompt_tokens, sampling, phrase):
    with Typed(small) as typed, refused("RESOURCE_EXHAUSTED", phrase, "--kv-tokens"):
        typed.generate(model="random", token_ids={"ids": [3] * prompt_tokens}, sampling=sampling)


@pytest.mark.parametrize(
    ("sampling", "text"),
    [
        ({"stop_token_ids": [AB]}, "x"),
        ({"stop_token_ids": [AB], **KEEP}, "xab"),
        ({"stop_token_ids": [AB], "max_tokens": 2, **KEEP}, "xab"),
        ({"stop_token_ids": [DE], "stop": "cd", **KEEP}, "xabcd"),
        ({"stop_token_ids": [DE], "stop": "cd"}, "xabc"),
        (KEEP, "xabcde"),
        ({"skip_special_tokens": False}, "xabcde"),
        ({"skip_special_tokens": False, **KEEP}, "xabcde<end>"),
    ],
)
def test_include_stop_str_in_output_keeps_the_token_that_ended_the_text(client, typed, sampling, text):
    whole, parts = complete(client, "scripted", ">", sampling), streamed(client, "scripted", ">", sampling)
    assert (whole.text, whole["finish_reason"]) == (text, "stop")
    assert "".join(part.text for part in parts) == text
    fields = {**sampling, "stop": [sampling["stop"]] if "stop" in sampling else []}
    assert (
        "".join(part.text for part in typed.generate(model="scripted", prompt=">", sampling=fields)) == text
    )


@pytest.mark.parametrize(("prompt", "last"), [(">", END), ("z", ord("z"))])
def test_the_tokenizers_end_token_and_the_configs_both_stop_it(small, prompt, last):
    answer = complete(small.client(), "tuned", prompt)
    assert (answer.tokens[-1], answer["finish_reason"]) == (last, "stop")


def test_ignore_eos_and_min_tokens_cover_both_end_tokens(small):
    assert complete(small.client(), "tuned", ">", {**GREEDY, "max_tokens": 7}).text == "xabcdezz"
    tokens = complete(small.client(), "tuned", ">", {"temperature": 0, "min_tokens": 16}).tokens
    assert (len(tokens), {END, ord("z")} & set(tokens)) == (16, set())
