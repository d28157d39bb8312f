"""Chat templates write the same text as in transformers."""

import json
import shutil

import jinja2
import pytest
import transformers
from harness import Server

from text.calls import Typed, refused
from text.constructs import CONSTRUCTS, PRELUDE, SEPARATOR, TEXTS

# Python warns of an escape that it leaves as it is, which is one of the constructs.
pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")

# What transformers refuses too, and then what only it can do.
REFUSED = {
    "{{ 'abc'.index('d') }}": "substring not found",
    "{{ 'abc'.split('') }}": "empty separator",
    "{{ ', '.join([1]) }}": "expected a string, got number",
    "{{ '{} {}'.format(1) }}": "no argument",
    "{{ 'a'.center(2**62) }}": "expected a width of at most",
    "{{ numbers.append(1) }}": "no method named append",
    "{{ absent | tojson }}": "JSON",
}
UNSUPPORTED = {
    "{{ 'a' | urlize }}": "urlize",
    "{{ '%s' % 1 }}": "% operator",
    "{{ 'a'.encode('utf-16') }}": "utf-8",
    "{{ range(99) | list | pprint }}": "pprint",
}
SOURCES = [*CONSTRUCTS.values(), *REFUSED, *UNSUPPORTED]


def template():
    """A response does not show its prompt, so the template itself compares its text with the expected one.

    The last message's role chooses the source. Its content is the expected text, or empty to print the text.
    """
    cases = (f"{{% if messages[-1].role == '{n}' %}}{s}{{% endif %}}" for n, s in enumerate(SOURCES))
    return (
        f"{PRELUDE}{{% set expected = messages[-1].content %}}"
        "{% set messages = messages[:-1] + [{'role': messages[-1].role, 'content': ''}] %}"
        f"{{% set text %}}{''.join(cases)}{{% endset %}}"
        "{% if not expected %}{{ text }}{% elif text == expected %}same{% else %}"
        f"{{% for part in text.split('{SEPARATOR}') %}}"
        f"{{% set wanted = expected.split('{SEPARATOR}')[loop.index0] %}}"
        "{{ raise_exception('part ' ~ loop.index0 ~ ': ' ~ part ~ ' is not ' ~ wanted) if part != wanted }}"
        "{% endfor %}{% endif %}"
    )


def messages(source, expected=""):
    turns = [{"role": "user", "content": text} for text in TEXTS]
    return [*turns, {"role": str(SOURCES.index(source)), "content": expected}]


@pytest.fixture(scope="module")
def models(folder, tmp_path_factory):
    models = tmp_path_factory.mktemp("templates")
    shutil.copytree(folder / "scripted", models / "constructs")
    (models / "constructs/chat_template.jinja").write_text(template(), newline="")
    # As in Qwen's folders, `config.json` numbers a first token, and the tokenizer has none.
    for name, class_name, token in [
        ("null", "GPT2Tokenizer", {"bos_token": None}),
        ("absent", "PreTrainedTokenizerFast", {}),
    ]:
        shutil.copytree(folder / "random", models / name)
        config = {"tokenizer_class": class_name, "eos_token": "<end>", **token}
        (models / name / "tokenizer_config.json").write_text(json.dumps(config))
        (models / name / "chat_template.jinja").write_text("{{ bos_token }}text{{ eos_token }}")
    return models


@pytest.fixture(scope="module")
def reference(models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "constructs")
    return lambda messages: tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


@pytest.fixture(scope="module")
def prompt_tokens(models):
    def count(messages, model="constructs"):
        return typed.generate(model=model, chat={"messages": messages}, sampling={"max_tokens": 1})[
            0
        ].prompt_tokens

    with Server(models, args=["--device", "cpu", "--kv-tokens", 64]) as server, Typed(server) as typed:
        yield count
        server.assert_sound()


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_a_construct_gives_the_text_of_transformers(reference, prompt_tokens, name):
    expected = reference(messages(CONSTRUCTS[name]))
    assert expected
    assert prompt_tokens(messages(CONSTRUCTS[name], expected)) == len("same")


def test_the_comparison_notices_another_text(prompt_tokens):
    with refused("INVALID_ARGUMENT", "part 0: ", " is not other"):
        prompt_tokens(messages(CONSTRUCTS["is none"], "other"))


def test_every_method_filter_and_test_is_among_the_constructs():
    jinja = jinja2.Environment()
    methods = [name for name in dir(str) if not name.startswith("_")]
    wanted = [f".{name}(" for name in methods] + [f"| {name}" for name in jinja.filters]
    wanted += [f"is {name}" for name in jinja.tests if name.isidentifier()]
    assert [use for use in wanted if not any(use in source for source in SOURCES)] == []


@pytest.mark.parametrize("source", REFUSED)
def test_what_transformers_refuses_is_refused(reference, prompt_tokens, source):
    with pytest.raises((jinja2.TemplateError, ValueError, TypeError, IndexError, MemoryError)):
        reference(messages(source))
    with refused("INVALID_ARGUMENT", "at its line", REFUSED[source]):
        prompt_tokens(messages(source))


@pytest.mark.parametrize("source", UNSUPPORTED)
def test_what_is_not_supported_is_named(prompt_tokens, source):
    with refused("INVALID_ARGUMENT", "at its line", UNSUPPORTED[source]):
        prompt_tokens(messages(source))


@pytest.mark.parametrize("model", ["null", "absent"])
def test_a_token_that_the_tokenizer_lacks_is_not_taken_from_the_config(models, prompt_tokens, model):
    chat = [{"role": "user", "content": "a"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / model)
    assert prompt_tokens(chat, model) == len(tokenizer.apply_chat_template(chat, return_dict=False)) == 5
