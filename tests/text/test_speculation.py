"""Guessed tokens save steps and change nothing else. The shared server speculates, by default."""

import pytest
from harness import Server

from text.calls import GREEDY, Typed, complete, counting, some_ids, streamed
from text.folders import CONTEXT, RARE
from text.test_batching import cramped, together
from text.test_choices import by_choice

LOOP = "#" + RARE * 2
# With so few likely tokens, repeats are common, and some guesses are right by chance.
FEW = {"logit_bias": {7: 12, 8: 11, 9: 9}, "ignore_eos": True, "max_tokens": 60, "logprobs": 3}


@pytest.fixture(scope="module")
def plain(folder):
    with Server(
        folder / "random", folder / "scripted", args=["--device", "cpu", "--speculate", "off"]
    ) as server:
        yield server
        assert not any(guesses(server, model) for model in ("random", "scripted"))


def guesses(server, model):
    return server.metric("stepserve_speculated_tokens_total", model=model)


def answers(server, **request):
    """Each choice's responses, as text, since each connection has message classes of its own."""
    with Typed(server) as typed:
        return [[str(piece) for piece in choice] for choice in by_choice(typed.generate(**request))]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1.5},
        {"top_k": 2, "top_p": 0.9},
        {"frequency_penalty": 0.05, "presence_penalty": 0.5, "repetition_penalty": 1.1},
        {"n": 3, "prompt_logprobs": 1},
        {"stop_token_ids": [8], "min_tokens": 40},
    ],
    ids=lambda sampling: "+".join(sampling),
)
def test_every_response_is_the_same_whether_guesses_are_right_or_wrong(server, plain, sampling):
    with counting(server, "random") as risen:
        for seed in range(4):
            ids = [7 + id for id in some_ids(30 + seed, seed, below=3)]
            request = {"token_ids": {"ids": ids}, "sampling": {**FEW, **sampling, "seed": seed}}
            assert answers(server, model="random", **request) == answers(plain, model="random", **request)
        assert 0 < risen("speculation_accepted_total") < risen("speculated_tokens_total")


@pytest.mark.parametrize(
    "ending",
    [
        {"max_tokens": 9},
        {"stop": ["é"]},
        {"stop": ["䶵龘"], "include_stop_str_in_output": True},
        {"stop_token_ids": ["é".encode()[0]]},
    ],
    ids=lambda ending: "+".join(ending),
)
def test_a_text_ends_in_the_same_place_among_right_guesses(server, plain, ending):
    request = {
        "model": "scripted",
        "prompt": LOOP + "龘",
        "sampling": {"temperature": 0, "seed": 0, **ending},
    }
    with counting(server, "scripted") as risen:
        (pieces,) = answers(server, **request)
        assert [pieces] == answers(plain, **request)
        assert risen("generated_tokens_total") == len(pieces)
        assert risen("speculation_accepted_total") == len(pieces) - risen("steps_total") > 0


def test_guesses_stop_at_the_end_of_the_context(server, plain):
    sampling = {**GREEDY, "seed": 0, "logit_bias": {7: 100}, "logprobs": 1}
    request = {"model": "random", "token_ids": {"ids": [7] * (CONTEXT - 20)}, "sampling": sampling}
    with counting(server, "random") as risen:
        (pieces,) = answers(server, **request)
        assert risen("speculation_accepted_total") == risen("speculated_tokens_total") > 10
    assert len(pieces) == 20 and [pieces] == answers(plain, **request)


def test_a_copy_takes_few_steps_and_still_has_a_response_for_each_token(server, client):
    with counting(server, "scripted") as risen:
        pieces = streamed(client, "scripted", LOOP, {**GREEDY, "max_tokens": 240})
        assert (len(pieces), "".join(piece.text for piece in pieces)) == (240, RARE * 20)
        assert risen("steps_total") == 240 - risen("speculation_accepted_total") < 24
        assert (risen("generated_tokens_total"), risen("time_between_tokens_seconds_count")) == (240, 239)
        computed = risen("prompt_tokens_total") - risen("prefix_hit_tokens_total") + 239
        assert risen("batch_tokens_sum") == computed


def test_a_full_batch_runs_no_guesses(folder, gate):
    # The shared server's steps are too small to have room for any.
    with (
        Server(folder / "scripted", folder / "gate", args=["--device", "cpu"]) as server,
        counting(server, "scripted") as risen,
    ):
        together(server, gate, "scripted", [([ord("#")], {**GREEDY, "max_tokens": 48})] * 16)
        assert (risen("steps_total"), risen("speculated_tokens_total")) == (48, 0)


def test_guesses_leave_no_trace_in_pages_that_are_preempted_or_shared(folder, gate, plain):
    def results(answer):
        return answer.tokens, answer["logprobs"]

    requests = [([7, 8] * 9, {**FEW, "seed": seed}) for seed in range(4)]
    with cramped(folder) as server:
        client, plain_client = server.client(), plain.client()
        for (prompt, sampling), answer in zip(
            requests, together(server, gate, "random", requests), strict=True
        ):
            assert results(answer) == results(complete(plain_client, "random", prompt, sampling))
        assert server.metric("stepserve_preemptions_total", model="random") > 0 < guesses(server, "random")
        with counting(server, "random") as risen:
            follow_up = ("random", prompt + answer.tokens, {**sampling, "max_tokens": 8})
            assert results(complete(client, *follow_up)) == results(complete(plain_client, *follow_up))
            assert risen("prefix_hit_tokens_total") == 64


def test_the_portable_back_end_never_guesses(folder):
    with Server(folder / "scripted", args=["--device", "cpu", "--backend", "portable"]) as server:
        assert complete(server.client(), "scripted", LOOP, {**GREEDY, "max_tokens": 24}).text == RARE * 2
        assert guesses(server, "scripted") == 0
