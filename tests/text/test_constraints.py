"""Answers that follow a JSON Schema, a regular expression or a grammar, from models with random weights."""

import json
import re

import jsonschema
import pytest
import tokenizers
import torch
import transformers
from harness import Server, run

from text import folders
from text.calls import Typed, refused
from text.folders import AB, BEGIN, END
from text.test_choices import by_choice
from text.test_tokenizers import write_old_sentencepiece

STOP, LENGTH = 1, 2
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        "code": {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}]},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["red", "grün", "龘", True, 1.5]}},
}
# In the SentencePiece tokenizer.
OTHER_EOS, ADDED = 0, 136


def answers(typed, constraint, model="random", prompt="a", **sampling):
    sampling = {"seed": 1, "n": 8, "max_tokens": 600, **sampling}
    request = {"prompt": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    return by_choice(typed.generate(model=model, constraint=constraint, sampling=sampling, **request))


def text(pieces):
    return "".join(piece.text for piece in pieces)


def tokens(pieces):
    return [piece.token_id for piece in pieces]


def test_every_choice_follows_the_schema_and_ends(typed):
    choices = answers(typed, {"json_schema": json.dumps(PERSON)}, n=24)
    assert len({text(choice) for choice in choices}) == 24
    for choice in choices:
        assert (choice[-1].token_id, choice[-1].finish_reason) == (END, STOP)
        jsonschema.validate(json.loads(text(choice)), PERSON)
    assert answers(typed, {"json_schema": json.dumps(PERSON)}, n=1) == choices[:1]


def test_a_model_that_loves_whitespace_still_ends_its_json(typed):
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    for choice in answers(
        typed, {"json_schema": json.dumps(schema)}, logit_bias=dict.fromkeys(b" \t\n\r", 100)
    ):
        assert (json.loads(text(choice)), choice[-1].finish_reason) == ([None, None], STOP)


def test_greedy_decoding_takes_the_likeliest_allowed_token(typed, folder):
    [choice] = answers(typed, {"regex": "[0-9]{12}"}, prompt=[1, 2], n=1, temperature=0, logprobs=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "random")
    with torch.no_grad():
        rows = model(torch.tensor([[1, 2, *tokens(choice)]])).logits[0, 1:13].log_softmax(-1)
    reported = torch.tensor([piece.logprobs[0].logprob for piece in choice[:12]])
    torch.testing.assert_close(reported, rows[:, ord("0") : ord("9") + 1].max(-1).values, atol=0.02, rtol=0)


def test_a_text_may_be_spelled_with_any_tokens(typed):
    spellings = {tuple(tokens(choice)) for choice in answers(typed, {"regex": "ab"}, n=32, temperature=50)}
    assert spellings == {(AB, END), (ord("a"), ord("b"), END)}


@pytest.mark.parametrize(
    ("sampling", "expected", "reason"),
    [
        ({"logit_bias": {END: 100}}, "xx", STOP),
        ({"logit_bias": {END: 100}, "min_tokens": 4}, "xxxx", STOP),
        ({"logit_bias": {END: 100}, "min_tokens": 9}, "xxxxxx", STOP),
        ({"logit_bias": {END: 100}, "ignore_eos": True}, "xxxxxx", STOP),
        ({"logit_bias": {END: -100, ord("y"): 100}}, "xxxxxx", STOP),
        ({"logit_bias": {END: -100}, "stop": ["xxx"]}, "", STOP),
        ({"max_tokens": 1}, "x", LENGTH),
    ],
)
def test_sampling_options_act_within_the_constraint(typed, sampling, expected, reason):
    for choice in answers(typed, {"regex": "x{2,6}"}, n=2, **sampling):
        assert (text(choice), choice[-1].finish_reason) == (expected, reason)


def test_a_special_token_comes_only_where_a_grammar_names_it(typed):
    lark = f'start: <[{BEGIN}]> "=" %json {{"enum": [1, 2]}} <poison>'
    for choice in answers(typed, {"lark": lark}, skip_special_tokens=False):
        assert re.fullmatch("<begin>=[12]<poison>", text(choice)) and tokens(choice)[0] == BEGIN
    for choice in answers(typed, {"regex": "<begin>.?"}, logit_bias={BEGIN: 100}):
        assert BEGIN not in tokens(choice)


def test_sentencepiece_with_added_tokens_a_padded_vocabulary_and_two_ends(tmp_path):
    folders.random_model("llama", bos_token_id=1, eos_token_id=[2, OTHER_EOS]).save_pretrained(tmp_path)
    write_old_sentencepiece(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken("<tool_call>", normalized=False)])
    tokenizer.decoder = tokenizers.decoders.Sequence(
        [tokenizer.decoder, tokenizers.decoders.Fuse(), tokenizers.decoders.Strip(" ", 1)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with Server(tmp_path, args=["--device", "cpu"]) as server, Typed(server) as typed:
        # After a prompt of special tokens, the decoder would drop the first space.
        choices = answers(typed, {"regex": " a[ -~]{3}"}, "", [1], n=32, temperature=50)
        assert all(re.fullmatch(" a[ -~]{3}", text(choice)) for choice in choices)
        assert {choice[-1].token_id for choice in choices} == {2, OTHER_EOS}
        assert max(token for choice in choices for token in tokens(choice)) <= ADDED
        for lark in [f'start: <[{ADDED}]> "b"', 'start: "<tool_call>b"']:
            for choice in answers(typed, {"lark": lark}, "", logit_bias={ADDED: 100}):
                assert (text(choice), tokens(choice)[0]) == ("<tool_call>b", ADDED)
        # It has no bytes beyond ASCII.
        for regex in ["é", "aé"]:
            with refused("INVALID_ARGUMENT", "no token of this model satisfies it"):
                answers(typed, {"regex": regex}, "")


@pytest.mark.parametrize(
    ("constraint", "phrases"),
    [
        ({"json_schema": "{"}, ["the JSON Schema", "not JSON", "column 1"]),
        ({"json_schema": "[]"}, ["the JSON Schema", "object"]),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, ["uniqueItems"]),
        ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, ["Unsatisfiable", "minimum"]),
        ({"json_schema": '{"$ref": "#/$defs/lost"}'}, ["lost"]),
        ({"json_schema": " " * 2**19 + "{}"}, ["at most 524288 bytes, got 524290"]),
        ({"regex": "(a"}, ["the regular expression", "unclosed group"]),
        ({"regex": "(" * 1000 + ")" * 1000}, ["the regular expression"]),
        ({"lark": "start: lost"}, ["the grammar", "lost"]),
        ({"lark": "start: <[999]>"}, ["the grammar", "999"]),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(typed, constraint, phrases):
    with refused("INVALID_ARGUMENT", *phrases):
        answers(typed, constraint)


def test_a_long_chain_of_rules_does_not_overflow_the_stack(typed):
    rules = "".join(f"R{index}: R{index + 1}\n" for index in range(5000))
    [choice] = answers(typed, {"lark": f'start: R0\n{rules}R5000: "x"'}, n=1)
    assert text(choice) == "x"


@pytest.mark.parametrize(
    "flag", [("--json-schema", '{"const": 12}'), ("--regex", "12"), ("--lark", 'start: "12"')]
)
def test_the_command_takes_a_constraint(server, flag):
    result = run("generate", "a", "--model", "random", "--target", server.target, *flag)
    assert (result.returncode, result.stdout) == (0, "12\n"), result.stderr
