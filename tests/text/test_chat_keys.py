"""A message's other keys and a chat's variables reach the template, as they do in transformers."""

import json
import shutil

import pytest
import transformers
from harness import Server, run
from replay.runs import exchanges, read_lines, replay, write_lines

from text.calls import refused

# A response does not show its prompt, so the template itself compares its text with the expected one.
TEMPLATE = """\
{% set text %}NAME {{ bos_token }} {{ add_generation_prompt }} {{ enable_thinking }} {{ documents }}
{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}
{% for message in messages %}{{ message | tojson }} {{ message }}{% endfor %}{% endset %}
{% if expected is undefined %}{{ text }}{% elif text == expected %}same{% else %}
{{ raise_exception(text) }}{% endif %}"""

HELLO = {"role": "user", "content": "Hello"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": [1, 2.0, 1e-7, None]}}}
TOOLS = [{"name": "f", "parameters": {"required": [], "properties": {"z": {"minimum": -(2**63)}, "a": {}}}}]
CHATS = {
    "other keys": ([{**HELLO, "name": "Ann", "age": 2**64 - 1}], {}),
    "another order": ([{"content": "Hello", "name": "Ann", "role": "user"}], {}),
    "parts": ([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}], {}),
    "calls": ([HELLO, {"role": "assistant", "content": None, "tool_calls": [CALL]}], {"tools": TOOLS}),
    "no content": ([{"role": "assistant", "tool_calls": [CALL], "refusal": None}], {"tools": None}),
    "reasoning": ([{**HELLO, "reasoning": "a"}, {**HELLO, "thinking": "b", "reasoning_content": "c"}], {}),
    "variables": ([HELLO], {"enable_thinking": False, "documents": [{"title": "b", "text": "a"}]}),
    "overrides": ([HELLO], {"add_generation_prompt": False, "bos_token": "[first]"}),
}


@pytest.fixture(scope="module")
def models(folder, tmp_path_factory):
    models = tmp_path_factory.mktemp("keys")
    templates = {name: TEMPLATE.replace("NAME", name) for name in ("default", "tool_use")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "scripted", chat_template=templates)
    for name in ("files", "config"):
        shutil.copytree(folder / "scripted", models / name, ignore=shutil.ignore_patterns("*.jinja"))
        tokenizer.save_pretrained(models / name, save_jinja_files=name == "files")
    return models


@pytest.fixture(scope="module")
def with_expected(models):
    """Adds transformers' text to a chat's variables."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "files")

    def add(messages, variables):
        arguments = {"tokenize": False, "add_generation_prompt": True, **variables}
        return {**variables, "expected": tokenizer.apply_chat_template(messages, **arguments)}

    return add


@pytest.fixture(scope="module")
def server(models):
    with Server(models, args=["--device", "cpu", "--kv-tokens", 64, "--max-queue", "16MiB"]) as server:
        yield server
        server.assert_sound()


def prompt_tokens(typed, extra, variables, model="files"):
    chat = {"messages": [HELLO, {**HELLO, "extra_json": extra}], "template_kwargs_json": variables}
    return typed.generate(model=model, chat=chat, sampling={"max_tokens": 1})[0].prompt_tokens


@pytest.mark.parametrize("model", ["files", "config"])
@pytest.mark.parametrize("variables", [{"enable_thinking": True}, {"tools": TOOLS}])
def test_the_two_json_fields_reach_the_template_for_their_chat(typed, with_expected, model, variables):
    extra = {"content": None, "tool_calls": [CALL]}
    variables = with_expected([HELLO, {**HELLO, **extra}], variables)
    assert prompt_tokens(typed, json.dumps(extra), json.dumps(variables), model) == len("same")
    with refused("INVALID_ARGUMENT", "the chat template refused"):
        prompt_tokens(typed, "", json.dumps(variables), model)


def test_lines_and_their_recording_give_the_text_of_transformers(server, with_expected, tmp_path):
    lines = []
    for name, (messages, variables) in CHATS.items():
        variables = with_expected(messages, variables)
        beside = {key: variables.pop(key, None) for key in ("tools", "documents")}
        line = {"id": name, "messages": messages, "chat_template_kwargs": variables, "max_tokens": 1}
        lines.append({**line, **beside})
    flags = ["--target", server.target, "--name", "files", "--speed", "max"]
    replay(write_lines(tmp_path / "chats", lines), *flags, "--output", tmp_path / "first.mcap")
    assert json.loads(exchanges(tmp_path / "first.mcap")[0].request.generate.chat.messages[0].extra_json)
    replay(tmp_path / "first.mcap", *flags, "--verify", "--output", tmp_path / "again")
    assert [result["input_tokens"] for result in read_lines(tmp_path / "again")] == [len("same")] * len(CHATS)


def test_the_command_passes_variables(server, with_expected):
    variables = json.dumps(with_expected([HELLO], {"enable_thinking": False}))
    flags = ["--model", "files", "--target", server.target, "-n", 1, "--stats"]
    assert run("generate", "Hello", "--template-kwargs", variables, *flags).stderr.startswith("4 tokens in")


def nested(depth, inner=""):
    return '{"a": ' + "[" * depth + inner + "]" * depth + "}"


@pytest.mark.parametrize(
    ("extra", "variables", "phrases"),
    [
        ('{"name": }', "", ["`messages[1].extra_json`", "column 10"]),
        ("[]", "", ["`messages[1].extra_json`: expected a JSON object, got `[]`"]),
        pytest.param(nested(64), "", ["at most 64 levels"], id="deep"),
        pytest.param("", nested(100_000), ["`template_kwargs_json`", "recursion limit"], id="deeper"),
        pytest.param(nested(1, "0," * 600_000 + "0"), "", ["bytes", "the context holds"], id="long"),
        ("", "{'a': 1}", ["`template_kwargs_json`: expected a JSON object"]),
        ("", '{"messages": []}', ["`messages` would replace"]),
        ("", '{"tools": ["f"]}', ["`tools`: expected a list of objects"]),
        ("", '{"continue_final_message": true}', ["`continue_final_message` is not supported"]),
    ],
)
def test_bad_json_is_refused_with_its_place(typed, extra, variables, phrases):
    with refused("INVALID_ARGUMENT", *phrases):
        prompt_tokens(typed, extra, variables)


def test_a_small_chat_that_the_template_makes_huge_is_not_tokenized(typed):
    tool = nested(60, "0," * 2000 + "0")
    with refused("RESOURCE_EXHAUSTED", "tokenizing the prompt"):
        prompt_tokens(typed, "", f'{{"tools": [{tool}]}}')
