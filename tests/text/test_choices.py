"""Several answers to one prompt, `logit_bias`, and the log-probabilities of a prompt."""

import contextlib

import pytest
import torch
import transformers
from harness import Server, wait_until
from replay.runs import exchanges, read_lines, replay, write_lines
from server.wire import Wire

from text.calls import GREEDY, Typed, complete, counting, refused, some_ids
from text.folders import VOCAB_SIZE

RANDOM = {"seed": 7, "ignore_eos": True, "frequency_penalty": 0.5, "logprobs": 2}
TOLERANCE = {"tuned": 1e-2, "portable": 1e-4}


def ask(ids, **sampling):
    return {"model": "random", "token_ids": {"ids": ids}, "sampling": sampling}


def by_choice(pieces):
    choices = [[piece for piece in pieces if piece.index == index] for index in range(len(pieces))]
    choices = [choice for choice in choices if choice]
    for choice in choices:
        assert [piece.generated_tokens for piece in choice] == list(range(1, len(choice) + 1))
        assert [bool(piece.finish_reason) for piece in choice] == [False] * (len(choice) - 1) + [True]
    return choices


@contextlib.contextmanager
def cramped(folder, *args):
    args = ["--device", "cpu", "--kv-tokens", 128, "--step-tokens", 12, *args]
    with Server(folder / "random", folder / "gate", args=args) as server, Typed(server) as typed:
        yield server, typed


@pytest.mark.parametrize("length", [96, 101])
def test_choices_compute_their_prompt_once_and_are_one_request(server, typed, length):
    with counting(server, "random") as risen:
        choices = by_choice(
            typed.generate(**ask(some_ids(length, f"n{length}"), n=5, max_tokens=4, **RANDOM))
        )
        assert risen("batch_tokens_sum") == length + 4 * (length % 16) + 5 * 3
        assert (risen("prompt_tokens_total"), risen("generated_tokens_total")) == (length, 20)
        assert risen("requests_total") == risen("time_to_first_token_seconds_count") == 1
    assert len({tuple(piece.token_id for piece in choice) for choice in choices}) == 5


def test_a_seed_repeats_every_choice_and_the_first_is_the_lone_answer(typed):
    sampling = {**RANDOM, "max_tokens": 30, "stop_token_ids": range(20)}
    one, three, four = (by_choice(typed.generate(**ask([1, 2, 3], n=n, **sampling))) for n in (1, 3, 4))
    assert (one, three) == (four[:1], four[:3])
    assert len({len(choice) for choice in four}) > 1


def test_cancelling_ends_every_choice(server, typed):
    with counting(server, "scripted") as risen:
        call = typed.begin(model="scripted", prompt="#", sampling={**GREEDY, "n": 4})
        next(piece for piece in call if piece.index == 3)
        call.cancel()
        wait_until(lambda: risen("requests_total") == 1, "the request to end")
    assert server.metric("stepserve_kv_used_tokens", model="scripted") == 0


def test_choices_that_take_turns_in_a_small_cache_verify_against_a_large_one(folder, server, tmp_path):
    request = ask(some_ids(40, "turns"), n=6, max_tokens=70, prompt_logprobs=1, **RANDOM)
    recording = tmp_path / "recorded.mcap"
    with cramped(folder, "--record", recording) as (small, typed):
        pieces = typed.generate(**request)
        assert small.metric("stepserve_preemptions_total", model="random") > 0
        small.terminate()
        small.wait_for_exit()
    with Typed(server) as typed:
        roomy = typed.generate(**request)
    # Each connection has message classes of its own, which never compare equal.
    assert str(by_choice(pieces)) == str(by_choice(roomy))
    assert [piece.index for piece in pieces] != [piece.index for piece in roomy]

    assert [len(exchange.responses) for exchange in exchanges(recording)] == [420]
    replay(recording, "--target", server.target, "--verify", "--output", tmp_path / "results.jsonl")
    [result] = read_lines(tmp_path / "results.jsonl")
    texts = ["".join(piece.text for piece in choice) for choice in by_choice(pieces)]
    assert (result["text"], result["texts"], result["output_tokens"]) == (texts[0], texts, 420)
    assert [response.get("index", 0) for response in result["responses"]] == [piece.index for piece in roomy]
    assert len(result["responses"][0]["prompt_logprobs"]) == 40


def test_logit_bias_moves_the_choice_and_not_the_logprobs(typed, client):
    sampling = {**GREEDY, "max_tokens": 1, "logprobs": 2}
    [plain] = typed.generate(**ask([5, 6], **sampling))
    best, second = plain.logprobs
    gap = best.logprob - second.logprob
    for bias, expected in [
        ({second.token_id: gap * 0.99}, best),
        ({second.token_id: gap * 1.01}, second),
        ({best.token_id: -100}, second),
    ]:
        [piece] = typed.generate(**ask([5, 6], logit_bias=bias, **sampling))
        assert piece.logprobs[0] == expected
        assert complete(client, "random", [5, 6], {**sampling, "logit_bias": bias}).tokens == [piece.token_id]


def test_replay_lines_take_a_bias_and_a_chat_takes_choices(server, tmp_path):
    keys = {"model": "random", "max_tokens": 3, "logit_bias": {ord("q"): 100}}
    lines = [{"prompt": "a", **keys}, {"messages": [{"role": "user", "content": "a"}], "n": 2, **keys}]
    replay(
        write_lines(tmp_path / "jobs", lines), "--target", server.target, "--output", tmp_path / "out.jsonl"
    )
    prompt, chat = read_lines(tmp_path / "out.jsonl")
    assert (prompt["text"], "texts" in prompt, chat["texts"]) == ("qqq", False, ["qqq", "qqq"])


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"n": 2**32 - 1}, "`n`: expected 1 to 128, got 4294967295"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "`logit_bias`: expected token ids from 0 to 260, got 261"),
        ({"logit_bias": {3: float("nan")}}, "`logit_bias`: expected -100 to 100 for token 3, got NaN"),
        ({"prompt_logprobs": 21}, "`prompt_logprobs`: expected 0 to 20, got 21"),
    ],
)
def test_bad_values_are_named(typed, sampling, message):
    with refused("INVALID_ARGUMENT", message):
        typed.generate(**ask([1], **sampling))


def test_the_tensor_form_has_one_choice(client):
    with refused("INVALID_ARGUMENT", "`n`: only 1 is supported, got 2"):
        complete(client, "random", "a", {"n": 2})


@pytest.mark.parametrize("backend", TOLERANCE)
def test_prompt_logprobs_match_transformers_in_chunks_from_the_cache_and_after_preemption(
    folder, gate, backend
):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "random")
    stem = some_ids(90, "scored")
    prompts = [stem, stem[:1], stem[:2], stem[:48], stem]
    sampling = {**GREEDY, "max_tokens": 30, "prompt_logprobs": 3, "n": 2}
    with cramped(folder, "--backend", backend, "--max-message", "100KiB") as (server, typed):
        with Wire(server) as wire, gate.worker_busy(wire):
            calls = [typed.begin(**ask(prompt, **sampling)) for prompt in prompts]
            wait_until(
                lambda: server.metric("stepserve_requests_waiting", model="random") == 5, "all to arrive"
            )
        answers = [list(call) for call in calls]
        assert server.metric("stepserve_preemptions_total", model="random") > 0
        with refused("RESOURCE_EXHAUSTED", "--max-message", "`prompt_logprobs`"):
            typed.generate(**ask(stem, prompt_logprobs=20))

    for prompt, (first, *later) in zip(prompts, answers, strict=True):
        assert not any(piece.prompt_logprobs for piece in later)
        assert [entry.token_id for entry in first.prompt_logprobs] == prompt
        assert not first.prompt_logprobs[0].logprobs
        with torch.no_grad():
            rows = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        close = {"abs": TOLERANCE[backend]}
        assert rows[-1, first.token_id] == pytest.approx(rows[-1].max().item(), **close)
        for row, entry in zip(rows, first.prompt_logprobs[1:], strict=False):
            assert entry.logprobs[0].token_id == entry.token_id
            assert {each.rank for each in entry.logprobs} >= {1, 2, 3}
            for each in entry.logprobs:
                assert each.logprob == pytest.approx(row[each.token_id].item(), **close)
                assert each.logprob == pytest.approx(row.sort().values[-each.rank].item(), **close)
