"""Chats and completions that succeed, against `Generate` and transformers."""

import enum
import json
import re

import pydantic
import pytest
import torch
import transformers
from text.calls import some_ids
from text.folders import AB, BEGIN, END, RARE

from openai_api.calls import HELLO, text_of

TOLERANCE = 0.02
SAMPLED = {"seed": 5, "max_tokens": 12, "ignore_eos": True}


def by_index(chunks):
    choices = {}
    for chunk in chunks:
        for choice in chunk.choices:
            choices.setdefault(choice.index, []).append(choice)
    return [choices[index] for index in range(len(choices))]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"temperature": 0.5, "top_p": 0.7},
        {"top_k": 3},
        {"min_p": 0.4},
        {"presence_penalty": -2, "frequency_penalty": -1, "repetition_penalty": 0.5},
        {"logit_bias": {65: 5, 66: 4}},
        {"n": 3},
    ],
)
def test_both_routes_say_what_generate_says(api, typed, keys):
    keys, choices = {**SAMPLED, **keys}, range(keys.get("n", 1))
    expected = typed.generate(model="random", chat={"messages": HELLO}, sampling=keys)
    answer = api.chat(**keys)
    assert [(c.index, c.message.content, c.finish_reason) for c in answer.choices] == [
        (index, text_of(expected, index), "length") for index in choices
    ]
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected[0].prompt_tokens, len(expected))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens

    *chunks, last = api.chat(stream=True, stream_options={"include_usage": True}, **keys)
    assert (last.choices, last.usage) == ([], usage)
    assert not any(chunk.usage for chunk in chunks)
    for parts, whole in zip(by_index(chunks), answer.choices, strict=True):
        assert "".join(part.delta.content or "" for part in parts) == whole.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]

    expected = typed.generate(model="random", prompt="Hello", sampling=keys)
    assert [choice.text for choice in api.complete(**keys).choices] == [text_of(expected, i) for i in choices]


def test_defaults_come_from_the_generation_config_on_these_routes_alone(api, typed):
    def generated(model, **keys):
        return text_of(typed.generate(model=model, prompt="Hello", sampling={**SAMPLED, **keys}))

    def completed(model, **keys):
        return api.complete(model, **SAMPLED, **keys).choices[0].text

    # Its `top_p` is out of range.
    advice = {"temperature": 0.6, "top_k": 7, "repetition_penalty": 1.4}
    assert completed("advised", top_k=None) == generated("random", **advice) != generated("advised")
    assert completed("advised", temperature=1, top_k=-1, repetition_penalty=1) == generated("random")
    assert generated("advised") == generated("random")
    assert completed("greedy") == generated("random", temperature=0) == completed("random", top_p=0)
    assert completed("advised", do_sample=False, repetition_penalty=1) == completed("greedy")
    assert completed("greedy", temperature=1) == generated("random")


def test_seeds_may_be_negative_and_minus_one_is_none(api, typed):
    sampling = {**SAMPLED, "seed": 2**64 - 7}
    expected = text_of(typed.generate(model="random", chat={"messages": HELLO}, sampling=sampling))
    assert api.says(**{**SAMPLED, "seed": -7}) == expected
    assert len({api.says(**{**SAMPLED, "seed": -1}) for _ in range(2)}) == 2


def test_lengths_and_stops(api):
    def ends(prompt, **keys):
        answer = api.complete("scripted", prompt, temperature=0, **keys)
        return answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens

    assert ends(">") == ends(">", stop="") == ends(">", stop=[""]) == ("xabcde", "stop", 5)
    assert ends(">", stop="bc") == ends(">", stop=["q", "bc"]) == ("xa", "stop", 3)
    assert ends(">", stop_token_ids=[AB], include_stop_str_in_output=True) == ("xab", "stop", 2)
    assert ends("#")[1:] == ("length", 16)
    assert api.chat(max_tokens=9, max_completion_tokens=3, ignore_eos=True).usage.completion_tokens == 3
    # With no limit, a chat fills the context.
    long = [{"role": "user", "content": "a" * 960}]
    assert api.chat(messages=long, ignore_eos=True).usage.total_tokens == 1024


def test_usage_can_come_with_every_event(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = api.complete("scripted", ">", stream=True, stream_options=options, temperature=0)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 5, 5]


def test_what_chat_tools_send_besides_changes_nothing(api):
    harmless = {
        **{"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "chat_id": "7"},
        **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "functions": [], "stop": []},
        **{"n": 1, "best_of": 1, "logit_bias": {}, "logprobs": False, "top_logprobs": 0, "echo": False},
        **{"response_format": {"type": "text"}, "modalities": ["text"], "length_penalty": 1.0},
        **dict.fromkeys(["temperature", "audio", "suffix", "stream_options", "max_completion_tokens"]),
    }
    assert api.says(**SAMPLED, **harmless) == api.says(**SAMPLED)


def test_chat_logprobs_have_true_bytes_and_survive_the_stream_helper(api, typed):
    keys = {"seed": 3, "max_tokens": 20}
    expected = typed.generate(model="random", chat={"messages": HELLO}, sampling={**keys, "logprobs": 2})
    assert any(response.logprobs[0].rank > 2 for response in expected)
    assert any(127 < response.token_id < 256 for response in expected)
    content = api.chat(logprobs=True, top_logprobs=2, **keys).choices[0].logprobs.content
    for entry, response in zip(content, expected, strict=True):
        chosen, top = response.logprobs[0], sorted(response.logprobs, key=lambda other: other.rank)[:2]
        assert (entry.token, entry.logprob) == (chosen.text, pytest.approx(chosen.logprob, abs=TOLERANCE))
        assert entry.bytes == ([chosen.token_id] if chosen.token_id < 256 else list(chosen.text.encode()))
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(
            [o.logprob for o in top], abs=TOLERANCE
        )

    with api.client.chat.completions.stream(model="random", messages=HELLO, logprobs=True, **keys) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot.choices[0].logprobs.content
    assert [(entry.bytes, entry.top_logprobs) for entry in streamed] == [(e.bytes, []) for e in content]


def test_offsets_count_characters_and_parts_of_them_keep_distinct_names(api):
    keys = {"prompt": "é#", "echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 9}
    choice = api.complete("scripted", **keys).choices[0]
    assert choice.text == "é#" + RARE[:3]
    parts = [f"bytes:\\x{byte:02x}" for byte in choice.text.encode()]
    assert choice.logprobs.tokens == ["<begin>", *parts[:2], "#", *parts[3:]]
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4]

    [streamed] = by_index(api.complete("scripted", stream=True, **keys))
    assert "".join(part.text for part in streamed) == choice.text
    assert [place for part in streamed for place in part.logprobs.text_offset] == choice.logprobs.text_offset

    given = api.complete("spaced", "aé a", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert (given.tokens, given.text_offset) == (["<s>", " a", "é", " a"], [0, 0, 1, 2])

    # Random bytes are often no character at all.
    choice = api.complete(logprobs=0, seed=1, max_tokens=60, ignore_eos=True).choices[0]
    assert "\ufffd" in choice.text
    for token, place in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert re.match("bytes:|<.+>", token) or choice.text.startswith(token, place)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_lists_of_token_ids_as_transformers_does(api, folder, tokenizer, max_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "random")
    prompts = [[BEGIN, *some_ids(count, seed=count, below=128)] for count in (5, 40, 0)]
    keys = {"echo": True, "logprobs": 1, "temperature": 0, "seed": 1234, "n": 2, "prompt_logprobs": 3}
    answer = api.complete(prompt=prompts, max_tokens=max_tokens, **keys)
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (48, 6 * max_tokens)
    for choice in answer.choices:
        prompt, given = prompts[choice.index // 2], choice.logprobs
        with torch.no_grad():
            scores = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        tokens = prompt + [scores[-1].argmax().item()] * max_tokens
        rows = list(zip(scores, tokens[1:], strict=False))
        assert choice.text.startswith(tokenizer.decode(prompt))
        assert (choice.text == tokenizer.decode(prompt)) == (max_tokens == 0)
        assert given.token_logprobs == pytest.approx(
            [None] + [row[id].item() for row, id in rows], abs=TOLERANCE
        )
        assert given.top_logprobs[0] is choice.prompt_logprobs[0] is None
        for top, (row, id) in zip(given.top_logprobs[1:], rows, strict=True):
            assert len(top) <= 2
            assert [min(top.values()), max(top.values())] == pytest.approx(
                [row[id].item(), row.max().item()], abs=TOLERANCE
            )
        for top, (row, id) in zip(choice.prompt_logprobs[1:], rows[: len(prompt) - 1], strict=True):
            assert str(id) in top
            assert {entry["rank"] for entry in top.values()} == {1, 2, 3, top[str(id)]["rank"]}
            for key, entry in top.items():
                expected = [row[int(key)].item(), row.topk(entry["rank"]).values[-1].item()]
                assert [entry["logprob"]] * 2 == pytest.approx(expected, abs=2 * TOLERANCE)


def test_a_chat_has_its_prompt_logprobs_beside_its_choices(api, tokenizer):
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    first, *rest = api.chat(max_tokens=1, prompt_logprobs=0).prompt_logprobs
    assert (first, [list(top) for top in rest]) == (None, [[str(id)] for id in ids[1:]])


def test_a_list_longer_than_runs_at_once_keeps_its_order(api):
    prompts = [f"{number}{'>#'[number % 2]}" for number in range(70)]
    expected = [prompt + ("xabcde", RARE[:2])[prompt[-1] == "#"] for prompt in prompts]
    keys = {"echo": True, "temperature": 0, "max_tokens": 7}
    assert [choice.text for choice in api.complete("scripted", prompts, **keys).choices] == expected
    streamed = by_index(api.complete("scripted", prompts, stream=True, **keys))
    assert ["".join(part.text for part in parts) for parts in streamed] == expected


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Paint(pydantic.BaseModel):
    colour: Colour
    glossy: bool


def test_parse_and_stream_helpers_give_the_asked_type(api):
    keys = {"model": "random", "messages": HELLO, "response_format": Paint, "seed": 2, "n": 3}
    parsed = api.client.chat.completions.parse(**keys).choices
    assert [type(choice.message.parsed) for choice in parsed] == [Paint] * 3
    with api.client.chat.completions.stream(**keys) as stream:
        streamed = stream.get_final_completion().choices
    assert [choice.message.parsed for choice in streamed] == [choice.message.parsed for choice in parsed]


@pytest.mark.parametrize(
    "keys, pattern",
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 50}}, r"\{\s*\}"),
        ({"structured_outputs": {"json": {"enum": [1, 2]}}}, "1|2"),
        ({"guided_json": '{"const": true}'}, "true"),
        ({"structured_outputs": {"regex": "[0-9]{3}", "disable_fallback": False}}, "[0-9]{3}"),
        ({"guided_choice": ["a.b", "(c) #-&~"]}, r"a\.b|\(c\) #-&~"),
        ({"structured_outputs": {"grammar": 'start: "x" /[yz]/'}}, "x[yz]"),
    ],
)
def test_each_kind_of_constraint_holds(api, keys, pattern):
    for choice in api.chat(seed=1, n=4, max_tokens=50, **keys).choices:
        assert re.fullmatch(pattern, choice.message.content.strip())


def function(name, **keys):
    return {"type": "function", "function": {"name": name, **keys}}


CITY = {"type": "object", "properties": {"city": {"enum": ["Zoë"]}}, "required": ["city"]}
TOOLS = [function("weather", parameters=CITY), function("now")]
CALLING = {"model": "hermes", "messages": HELLO, "tools": TOOLS, "temperature": 0, "seed": 1}
CUE = {"chat_template_kwargs": {"cue": "1"}}


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_tool_calls_are_the_same_whole_and_streamed_and_can_be_sent_back(api):
    [whole] = api.chat(**CALLING, **CUE).choices
    assert calls_of(whole) == [("weather", {"city": "Zoë"}), ("now", {})]
    assert (whole.message.content.strip(), whole.finish_reason) == ("On it.", "tool_calls")
    assert api.chat(**CALLING, **CUE, stream=True)[-1].choices[0].finish_reason == "tool_calls"
    with api.client.chat.completions.stream(**CALLING, extra_body=CUE) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (calls_of(streamed), streamed.message.content) == (calls_of(whole), whole.message.content)
    ids = [call.id for call in streamed.message.tool_calls]
    assert ids == [call.id for call in whole.message.tool_calls]

    history = [*HELLO, streamed.message, {"role": "tool", "tool_call_id": ids[0], "content": "Rain"}]
    tokens = api.post("/tokenize", model="hermes", messages=history)["tokens"]
    prompt = api.post("/detokenize", model="hermes", tokens=tokens)["prompt"]
    assert '{"name": "weather", "arguments": {"city": "Zoë"}}' in prompt
    assert f"[tool]{ids[0]} Rain" in prompt


def test_a_call_that_was_cut_short_can_be_sent_back(api):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Os'}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]
    tokens = api.post("/tokenize", model="hermes", messages=history)["tokens"]
    assert json.dumps('{"city": "Os') in api.post("/detokenize", model="hermes", tokens=tokens)["prompt"]


def test_tool_choice(api):
    def choice(**keys):
        return api.chat(**{**CALLING, **CUE, "max_tokens": 200, **keys}).choices[0]

    assert choice(tool_choice="none").message.tool_calls is None
    assert calls_of(choice(parallel_tool_calls=False)) == [("weather", {"city": "Zoë"})]
    named = choice(tool_choice=function("now"))
    assert (named.message.content, calls_of(named)) == (None, [("now", {})])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [function("now")]}}
    assert calls_of(choice(tool_choice=allowed, parallel_tool_calls=False)) == [("now", {})]
    required = choice(tool_choice="required", parallel_tool_calls=False)
    assert (required.message.content, len(calls_of(required))) == (None, 1)


def test_messages_reach_the_template_in_its_own_form(api):
    def given(messages, **keys):
        tokens = api.post("/tokenize", model="greedy", messages=messages, **keys)["tokens"]
        assert api.chat("greedy", messages, max_tokens=1, **keys).usage.prompt_tokens == len(tokens)
        return json.loads(api.post("/detokenize", model="greedy", tokens=tokens)["prompt"])

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "name": "Al", "tool_calls": [], "refusal": None},
    ]
    assert given(messages, chat_template_kwargs={"mood": [1]}, reasoning_effort="none") == {
        "messages": [
            {"role": "system", "content": "a\nb"},
            {"role": "assistant", "content": "", "name": "Al"},
        ],
        "think": False,
        "mood": [1],
    }
    assert given(HELLO, chat_template_kwargs={"enable_thinking": True}, reasoning_effort="none")["think"]


def test_tokenize_agrees_with_transformers_even_beyond_the_context(api, tokenizer):
    text = "Zoë <end>" * 300
    ids = tokenizer.encode(text)
    assert api.post("/tokenize", model="random", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 1024,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert api.post("/tokenize", model="random", prompt=text, add_special_tokens=False)["tokens"] == ids[1:]
    assert api.post("/detokenize", model="random", tokens=[*ids, END]) == {"prompt": f"<begin>{text}<end>"}
    for adds in (True, False):
        expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=adds)["input_ids"]
        assert (
            api.post("/tokenize", model="random", messages=HELLO, add_generation_prompt=adds)["tokens"]
            == expected
        )
