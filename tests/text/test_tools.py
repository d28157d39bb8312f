"""Tool calls through `Generate`: what the template is given, what is parsed, and what can be forced."""

import json
import re

import pytest
from harness import Server

import stepserve
from text import tool_models
from text.calls import refused


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


CITY = {
    "$defs": {"City": {"enum": ["Zoë", "Oslo"]}},
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
}
# The same name under `$defs` means something else here.
ROUTE = {**CITY, "$defs": {"City": {"const": 7}}}
TOOLS = [tool("weather", parameters=CITY), tool("now"), tool("weather.route", parameters=ROUTE)]
WEATHER, NOW = ("weather", '{"city": "Zoë"}'), ("now", "{}")
VALID = {WEATHER, NOW, ("weather", '{"city": "Oslo"}'), ("weather.route", '{"city": 7}')}

HELLO = [{"role": "user", "content": "Hello"}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zoë"}}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": "call_1"},
    {"role": "user", "content": "So?"},
]
HISTORY_AS_TEXT = (
    'Hello\n[assistant] <tool_call>\n{"name": "weather", "arguments": {"city": "Zoë"}}\n</tool_call>\n'
    "[user] <tool_response>\nRain\n</tool_response>\nSo?\n"
)
FAMILIES = ["hermes", "llama", "mistral-list", "mistral", "plain"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    return folder, tool_models.write_all(folder)


@pytest.fixture(scope="module")
def server(written):
    with Server(written[0], args=["--device", "cpu", "--kv-tokens", 4096]) as server:
        yield server
        server.assert_sound()


@pytest.fixture(scope="module")
def client(server):
    with stepserve.Client(server.target) as client:
        yield client


@pytest.fixture
def say(client):
    def say(model, cue, messages=HELLO, **options):
        options = {"tools": TOOLS, "temperature": 0, "max_tokens": 400, **options}
        return list(client.generate(model, messages, chat_template_kwargs={"cue": cue}, **options))

    return say


@pytest.fixture
def prompt(say, written):
    def prompt(model, messages, **options):
        (token,) = say(model, "", messages, max_tokens=1, prompt_logprobs=0, **options)
        # Nothing predicts the first token, so its id is not among the logprobs.
        ids = [next(iter(place)) for place in token.prompt_logprobs[1:]]
        return written[1].decode(ids, skip_special_tokens=False)

    return prompt


def answer(tokens, index=0):
    """The text, each call's name and arguments, and the reason."""
    tokens, calls = [token for token in tokens if token.index == index], []
    for part in (part for token in tokens for part in token.tool_calls):
        if part.name:
            calls.append((part.name, ""))
        assert part.index == len(calls) - 1 and bool(part.id) == bool(part.name)
        calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
    return "".join(token.text for token in tokens), calls, tokens[-1].finish_reason


@pytest.mark.parametrize(
    ("model", "cue", "text", "calls"),
    [
        ("hermes", "1", "On it.\n", [WEATHER, NOW]),
        ("plain", "1", "On it.\n", [WEATHER, NOW]),
        ("llama", "2", "", [WEATHER]),
        ("mistral", "3", "", [WEATHER, NOW]),
        ("mistral-list", "4", "", [WEATHER, NOW]),
    ],
)
def test_each_familys_calls_are_parsed(say, model, cue, text, calls):
    assert answer(say(model, cue)) == (text, calls, "tool_calls")
    assert answer(say(model, cue, parallel_tool_calls=False)) == (text, calls[:1], "tool_calls")


def test_text_that_is_no_call_of_this_model_stays_whole(say):
    for cue in "45":
        assert answer(say("hermes", cue)) == ("".join(tool_models.SCRIPTS[cue]), [], "stop")


def test_choice_of_none_leaves_calls_as_text(say):
    assert answer(say("mistral-list", "4", tool_choice="none")) == (
        "".join(tool_models.SCRIPTS["4"]),
        [],
        "stop",
    )


def test_other_special_tokens_are_skipped_only_if_asked(say):
    assert answer(say("hermes", "1", skip_special_tokens=False))[:2] == ("On it.<hidden>\n", [WEATHER, NOW])


def test_arguments_stream_and_a_call_that_is_cut_is_not_reported_as_made(say):
    parts = [part.arguments for token in say("hermes", "1") for part in token.tool_calls]
    assert parts == ['{"ci', 'ty": "Zoë"}', "{}"]
    assert answer(say("hermes", "1", max_tokens=5)) == ("On it.\n", [("weather", '{"ci')], "length")
    assert answer(say("hermes", "1", stop="Zo")) == ("On it.\n", [("weather", '{"city": "')], "stop")


def test_each_answer_is_parsed_apart_and_ids_differ_but_follow_the_seed(say):
    def ids(tokens):
        return {part.id for token in tokens for part in token.tool_calls if part.id}

    tokens = say("hermes", "1", n=2, seed=1)
    assert answer(tokens, 0) == answer(tokens, 1) == ("On it.\n", [WEATHER, NOW], "tool_calls")
    assert len(ids(tokens)) == 4 and all(re.fullmatch("[a-zA-Z0-9]{9}", id) for id in ids(tokens))
    assert ids(say("hermes", "1", n=2, seed=1)) == ids(tokens)
    assert not ids(tokens) & (ids(say("hermes", "1", n=2, seed=9)) | ids(say("hermes", "1", HISTORY, seed=1)))


def at_random(say, model, **options):
    """At this temperature the script counts for nothing."""
    tokens = say(model, "", temperature=100, seed=0, n=12, max_tokens=800, **options)
    return [answer(tokens, index) for index in range(12)]


@pytest.mark.parametrize("model", FAMILIES)
def test_required_calls_follow_their_schemas(say, model):
    answers = at_random(say, model, tool_choice="required")
    assert {(text, reason) for text, _, reason in answers} == {("", "tool_calls")}
    made = {call for _, calls, _ in answers for call in calls}
    assert len(made) > 1 and made <= VALID
    assert any(len(calls) > 1 for _, calls, _ in answers) == (model != "llama")


@pytest.mark.parametrize("model", FAMILIES)
def test_named_tool_is_called_once(say, model):
    answers = at_random(say, model, tool_choice=tool("weather.route"), regex="unused")
    assert answers == [("", [("weather.route", '{"city": 7}')], "tool_calls")] * 12


@pytest.mark.parametrize("model", FAMILIES)
def test_with_a_schema_the_answer_is_a_call_or_follows_it(say, model):
    schema = {"properties": {"name": {"const": 1}}, "required": ["name"], "additionalProperties": False}
    answers = at_random(
        say, model, tools=[tool("now")], json_schema={**schema, "type": "object"}, parallel_tool_calls=False
    )
    assert {(text, *calls, reason) for text, calls, reason in answers} == {
        ('{"name": 1}', "stop"),
        ("", NOW, "tool_calls"),
    }


def test_template_that_knows_tools_is_given_them_with_ids_that_it_accepts(prompt):
    text = prompt("hermes", HISTORY)
    assert json.dumps(tool("now", description="", parameters={"type": "object", "properties": {}})) in text
    assert "[tool]call_1 Rain" in text and "<tool_response>" not in text
    for options in ({}, {"tools": []}):
        assert re.search(
            r"(?s)\[CALL_ID\]([a-zA-Z0-9]{9})\[ARGS\].*\[tool\]\1 ", prompt("mistral", HISTORY, **options)
        )


@pytest.mark.parametrize("model", ["plain", "unknown"])
def test_other_templates_get_tools_in_the_system_message_and_calls_as_text(prompt, model):
    text = prompt(model, [{"role": "system", "content": "Be brief."}, *HISTORY])
    assert text.startswith("system] Be brief.\n\nYou can use these tools")
    assert all(text.count(json.dumps(one["function"], ensure_ascii=False)) == 1 for one in TOOLS)
    assert text.endswith(f"\n[user] {HISTORY_AS_TEXT}")


def test_template_without_a_system_role_gets_tools_from_the_user(prompt):
    text = prompt("no-system", HISTORY)
    assert text.startswith("user] You can use these tools") and text.endswith(f"\n\n{HISTORY_AS_TEXT}")


def test_earlier_calls_are_kept_in_a_chat_whose_list_of_tools_is_empty(prompt):
    assert "<tool_call>" not in prompt("plain", [*HELLO, {**HISTORY[1], "content": ""}], tools=None)
    assert prompt("plain", HISTORY, tools=[]) == f"user] {HISTORY_AS_TEXT}"
    written_by_template = prompt("unknown", [*HELLO, {**HISTORY[1], "content": ""}], tools=[])
    assert "<tool_call>weather(" in written_by_template


def defining(*tools, **fields):
    return {"tools": {"definitions_json": json.dumps(tools), **fields}}


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        ({"tools": {"definitions_json": "{}"}}, ["`tools`", "expected a JSON list"]),
        ({"tools": {"definitions_json": " " * (2**20 + 1)}}, ["`tools`", "at most 1048576 bytes"]),
        (defining(tool("f"), 5), ["tool 1", "`type`"]),
        (defining({"type": "function", "function": 5}), ["tool 0", "`function.name`"]),
        (defining(tool("a b")), ["`function.name`", "a b"]),
        (defining(tool("f", parameters={"type": "string"})), ["`function.parameters`", "string"]),
        (defining(tool("f"), tool("f")), ["two tools are named `f`"]),
        (defining(choice=2), ["at least 1"]),
        (defining(tool("f"), choice=7), ["`tools.choice`", 7]),
        (defining(tool("f"), name="f"), ["TOOL_CHOICE_REQUIRED"]),
        (defining(tool("weather"), choice=2, name="wether"), ["wether", "weather"]),
        (defining(tool("f", parameters={"$ref": "#/$defs/Absent"}), choice=2), ["Absent"]),
        ({**defining(tool("f")), "template_kwargs_json": '{"tools": []}'}, ["`tools` would replace"]),
        (
            {**defining(), "messages": [{"extra_json": '{"tool_calls": [1]}'}]},
            ["`messages[0]`", "`function.name`"],
        ),
    ],
)
def test_bad_tools_are_named(typed, chat, words):
    with refused("INVALID_ARGUMENT", *words):
        typed.generate(model="plain", chat={"messages": HELLO, **chat})


def test_only_a_schema_can_constrain_a_model_that_may_call(typed):
    with refused("INVALID_ARGUMENT", "`constraint`", "JSON Schema"):
        typed.generate(
            model="plain", chat={"messages": HELLO, **defining(tool("f"))}, constraint={"regex": "a"}
        )


def test_schema_beside_tools_is_bounded_before_it_is_parsed(typed):
    chat, unparsable = {"messages": HELLO, **defining(tool("f"))}, "[" * (2**19 + 1)
    with refused("INVALID_ARGUMENT", "JSON Schema", "at most 524288 bytes"):
        typed.generate(model="plain", chat=chat, constraint={"json_schema": unparsable})
