"""The typed `Generate` call, and `stepserve generate` over it."""

import re

import pytest
import transformers
from harness import Server, run, wait_until

from text.calls import GREEDY, complete, counting, refused
from text.folders import CONTEXT, END, RARE, VOCAB_SIZE

STOP, LENGTH = 1, 2
CONVERSATIONS = [
    [("user", "Hello")],
    [("system", "Say 🦀."), ("user", "  Why?\n"), ("assistant", "Because."), ("user", "{{ 1 + 1 }}")],
]


def chat_ids(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "random")
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("input", [{"prompt": ">"}, {"token_ids": {"ids": [1, ord(">")]}}])
def test_each_token_gets_a_response(typed, input):
    responses = typed.generate(model="scripted", sampling={"seed": 2**63 + 1}, **input)
    assert [response.text for response in responses] == ["x", "ab", "c", "de", ""]
    assert [response.finish_reason for response in responses] == [0, 0, 0, 0, STOP]
    assert [response.generated_tokens for response in responses] == [1, 2, 3, 4, 5]
    assert (responses[-1].token_id, responses[-1].prompt_tokens, responses[-1].seed) == (END, 2, 2**63 + 1)


def test_sampling_fields_mean_what_tritons_keys_do(typed, client):
    sampling = {
        "max_tokens": 40,
        "min_tokens": 40,
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": 30,
        "min_p": 0.1,
    }
    sampling |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": -0.4}
    sampling |= {"seed": 5, "logprobs": 2}
    responses = typed.generate(model="random", prompt="Hi", sampling=sampling)
    answer = complete(client, "random", "Hi", sampling)
    assert [response.token_id for response in responses] == answer.tokens
    assert responses[-1].cumulative_logprob == answer["cumulative_logprob"]
    for response, step in zip(responses, answer["logprobs"], strict=True):
        assert response.logprobs[0].token_id == response.token_id
        assert {str(entry.token_id): entry.rank for entry in response.logprobs} == {
            id: entry["rank"] for id, entry in step.items()
        }


def test_without_max_tokens_it_goes_on_until_the_context_is_full(typed):
    responses = typed.generate(model="random", token_ids={"ids": [3] * (CONTEXT - 30)}, sampling=GREEDY)
    assert (len(responses), responses[-1].finish_reason) == (30, LENGTH)


@pytest.mark.parametrize("turns", CONVERSATIONS)
def test_chat_is_the_prompt_of_apply_chat_template(folder, typed, turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    # Equal log-probabilities, to the bit, come only from equal prompts.
    options = {"model": "random", "sampling": {**GREEDY, "max_tokens": 3, "logprobs": 10, "seed": 0}}
    by_ids = typed.generate(token_ids={"ids": chat_ids(folder, messages)}, **options)
    assert typed.generate(chat={"messages": messages}, **options) == by_ids


@pytest.mark.parametrize(
    ("fields", "code", "phrase"),
    [
        ({"model": "random"}, "INVALID_ARGUMENT", "got none"),
        ({"model": "random", "prompt": ""}, "INVALID_ARGUMENT", "empty"),
        ({"model": "random", "prompt": "a" * CONTEXT}, "INVALID_ARGUMENT", CONTEXT + 1),
        ({"model": "random", "token_ids": {"ids": [VOCAB_SIZE]}}, "INVALID_ARGUMENT", VOCAB_SIZE),
        ({"model": "random", "chat": {}}, "INVALID_ARGUMENT", "message"),
        (
            {"model": "random", "chat": {"messages": [{"role": "cat"}]}},
            "INVALID_ARGUMENT",
            "no such role: cat",
        ),
        ({"model": "random", "prompt": "a", "sampling": {"top_p": 0}}, "INVALID_ARGUMENT", "`top_p`"),
        (
            {"model": "random", "prompt": "a", "sampling": {"max_tokens": 0}},
            "INVALID_ARGUMENT",
            "`max_tokens`",
        ),
        ({"model": "counter", "prompt": "a"}, "INVALID_ARGUMENT", "step program"),
        ({"prompt": "a"}, "INVALID_ARGUMENT", "`random`, `scripted`"),
        ({"model": "absent", "prompt": "a"}, "NOT_FOUND", "`absent`"),
        ({"model": "random", "model_version": "2", "prompt": "a"}, "NOT_FOUND", "version 2"),
    ],
)
def test_bad_requests_are_refused(typed, fields, code, phrase):
    with refused(code, phrase):
        typed.generate(**fields)


def test_cancelling_the_call_frees_its_pages(server, typed):
    with counting(server, "scripted") as risen:
        call = typed.begin(model="scripted", prompt="#")
        next(call)
        call.cancel()
        wait_until(lambda: risen("requests_total", outcome="cancelled"), "the request to end")
    assert server.metric("stepserve_kv_used_tokens", model="scripted") == 0


def test_the_command_needs_only_a_prompt_when_there_is_one_language_model(folder):
    with Server(folder / "scripted", folder / "counter") as server:
        given = run("generate", ">", "--target", server.target)
        piped = run("generate", "--target", server.target, "-n", 24, input="#")
    assert (given.returncode, given.stdout, given.stderr) == (0, "xabcde\n", "")
    assert (piped.returncode, piped.stdout) == (0, RARE * 2 + "\n")


def test_the_command_chats_and_reports_a_seed_that_repeats_it(folder, server):
    command = ["generate", "Why?", "--system", "Be odd.", "--model", "random", "--target", server.target]
    command += ["-n", 30, "--ignore-eos", "--top-k", 20]
    first = run(*command, "--stats")
    ids = chat_ids(folder, [{"role": "system", "content": "Be odd."}, {"role": "user", "content": "Why?"}])
    assert first.stderr.startswith(f"{len(ids)} tokens in, 30 out (length)")
    assert run(*command, "--seed", re.search(r"seed (\d+)", first.stderr)[1]).stdout == first.stdout
    assert run(*command).stdout != first.stdout


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        (["a"], "several"),
        (["a", "--model", "absent"], "`absent`"),
        (["--model", "random"], "empty"),
        (["a", "--model", "random", "--temperature", "-1"], "`temperature`"),
    ],
)
def test_the_command_exits_with_2_on_bad_input(server, args, phrase):
    result = run("generate", *args, "--target", server.target)
    assert (result.returncode, result.stdout) == (2, "")
    assert phrase in result.stderr


def test_infer_points_to_generate(server):
    result = run("infer", "random", "-i", "input_ids=[1]", "--target", server.target)
    assert (result.returncode, "stepserve generate" in result.stderr) == (2, True)
