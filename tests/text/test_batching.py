"""Requests that share a model, its cache and the worker. A gate holds the worker while they line up."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import Server, wait_until
from server.gauges import steady
from server.wire import Wire, request

from text.calls import GREEDY, STEP_TOKENS, Stream, Typed, complete, counting, refused, some_ids, triton
from text.folders import POISON, RARE, VOCAB_SIZE, write_random

ENDLESS = {"max_tokens": 60000}
# Responses of a few kilobytes soon fill a connection.
BULKY = {"model": "scripted", "prompt": "#", "sampling": {"max_tokens": 3000, "logprobs": 100}}


def gauge(server, name, model):
    return server.metric(f"stepserve_{name}", model=model)


def wait_until_idle(server, model):
    names = ("sequences_active", "requests_waiting", "kv_used_tokens")
    wait_until(lambda: not any(gauge(server, name, model) for name in names), "the gauges to reach 0")


def together(server, gate, model, requests):
    """One answer for each `(prompt, sampling)`. All are queued, in order, before the first step."""
    with Wire(server) as wire, Stream(server.client()) as stream:
        with gate.worker_busy(wire):
            # A prompt that is echoed would be prepared on another thread, and could be overtaken.
            ids = [stream.send(model, *each, exclude_input_in_output=True) for each in requests]
            wait_until(lambda: gauge(server, "requests_waiting", model) == len(ids), "all to arrive")
            # The gauge rises just before a request is queued, and this is answered only after.
            stream.send("nobody", "a")
            with pytest.raises(triton.InferenceServerException, match="nobody"):
                stream.receive()
        answers = stream.collect(len(ids))
    return [answers[id][0] for id in ids]


@contextlib.contextmanager
def cramped(folder, *args):
    with Server(
        folder / "random", folder / "gate", args=["--device", "cpu", "--kv-tokens", 128, *args]
    ) as server:
        yield server


def test_a_prompt_gets_the_same_logprobs_alone_and_as_eight_copies_among_others(server, gate, client):
    prompt, sampling = some_ids(50, "copied"), {**GREEDY, "max_tokens": 30, "logprobs": 20}
    alone = complete(client, "random", prompt, sampling)
    prompts = [prompt if index % 2 else some_ids(5 + 7 * index, index) for index in range(16)]
    with counting(server, "random") as risen:
        answers = together(server, gate, "random", [(prompt, sampling) for prompt in prompts])
        assert risen("batch_size_sum") / risen("batch_size_count") > 8
        assert risen("prefix_hit_tokens_total") == 8 * 48
    for answer in answers[1::2]:
        assert (answer.tokens, answer["logprobs"]) == (alone.tokens, alone["logprobs"])


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt(server, gate):
    # A stream that repeated itself would save steps by speculation.
    unrepeated = {**GREEDY, "max_tokens": 40, "frequency_penalty": 2}
    requests = [([1], unrepeated), (some_ids(900, "long"), {"max_tokens": 1})]
    with counting(server, "random") as risen:
        together(server, gate, "random", requests)
        assert risen("steps_total") == risen("batch_tokens_bucket", le=f"{STEP_TOKENS}.0") == 40
        assert (risen("batch_tokens_sum"), risen("prompt_tokens_total")) == (940, 901)
        assert risen("time_to_first_token_seconds_count") == 2
        assert (risen("time_between_tokens_seconds_count"), risen("generated_tokens_total")) == (39, 41)
    assert gauge(server, "kv_used_tokens", "random") == 0
    assert 900 < gauge(server, "kv_cached_tokens", "random") < gauge(server, "kv_capacity_tokens", "random")


def test_preempted_requests_give_the_same_seeded_text_as_alone(folder, gate):
    sampling = {"max_tokens": 60, "ignore_eos": True, "top_k": 20, "frequency_penalty": 0.5, "logprobs": 5}
    requests = [(some_ids(10 + seed, seed), {**sampling, "seed": seed}) for seed in range(6)]
    with cramped(folder) as server:
        crowded = together(server, gate, "random", requests)
        assert gauge(server, "preemptions_total", "random") > 0
        client = server.client()
        for (prompt, sampling), answer in zip(requests, crowded, strict=True):
            alone = complete(client, "random", prompt, sampling)
            assert (answer.tokens, answer["logprobs"]) == (alone.tokens, alone["logprobs"])


def test_a_prompt_larger_than_the_cache_is_refused_at_once_and_the_next_runs(folder, gate):
    with cramped(folder) as server, Wire(server) as wire:
        client = server.client()
        with gate.worker_busy(wire), refused("RESOURCE_EXHAUSTED", 200, 128, "--kv-tokens"):
            complete(client, "random", [1] * 200)
        assert len(complete(client, "random", [1] * 120, {**GREEDY, "max_tokens": 9}).tokens) == 9
        with Typed(server) as typed:
            assert len(typed.generate(token_ids={"ids": [1] * 100}, sampling=GREEDY)) == 29


@pytest.mark.parametrize("backend", ["tuned", "portable"])
def test_nan_fails_its_own_request_and_leaves_no_trace_in_the_pages_that_it_frees(folder, tmp_path, backend):
    write_random(tmp_path / "random", poisoned=True)
    (tmp_path / "gate").symlink_to(folder / "gate")
    # One thread, since libtorch's last bits depend on how many share a step.
    with cramped(tmp_path, "--backend", backend, "--threads", 1) as server:
        client, sampling = server.client(), {**GREEDY, "logprobs": 20}
        before = complete(client, "random", some_ids(21, 0), sampling)
        with refused("INTERNAL", "NaN"):
            complete(client, "random", [POISON] * 128, {"max_tokens": 1})
        after = complete(client, "random", some_ids(21, 0), sampling)
        assert gauge(server, "prefix_hit_tokens_total", "random") == 0
        assert after["logprobs"] == before["logprobs"]


def test_thousand_failures_and_cancels_leave_memory_and_the_gauges_as_they_were(server, client, typed):
    baseline = steady(server.active_bytes)
    bad = [{"prompt": ""}, {"token_ids": {"ids": [VOCAB_SIZE]}}, {"prompt": "a" * 2000}, {"chat": {}}]
    for turn in range(200):
        for fields in bad:
            with refused("INVALID_ARGUMENT"):
                typed.generate(model="random", **fields)
        abandoned = typed.begin(model="scripted", prompt=f"{turn:40}#")
        next(abandoned)
        abandoned.cancel()
    for model in ("random", "scripted"):
        wait_until_idle(server, model)
    assert server.active_bytes() == baseline
    assert complete(client, "scripted", ">").text == "xabcde"


def test_an_urgent_request_overtakes_one_that_holds_the_whole_cache(folder):
    args = ["--device", "cpu", "--kv-tokens", 60016]
    with Server(folder / "scripted", args=args) as server, Stream(server.client()) as stream:
        stream.send("scripted", [ord("#")] * 60000, {"max_tokens": 1})
        wait_until(lambda: gauge(server, "kv_used_tokens", "scripted"), "the first to begin")
        stream.send("scripted", [ord(">")] * 40)
        urgent = stream.send("scripted", [ord(">")] * 40, options={"priority": 1})
        assert list(stream.collect(1)) == [urgent]


def test_a_queue_timeout_fires_during_another_models_step(server, gate, wire, client):
    with counting(server, "random") as risen:
        with gate.worker_busy(wire), Stream(client) as stream:
            stream.send("random", "a", options={"timeout": 1000})
            with pytest.raises(triton.InferenceServerException, match="`timeout` passed"):
                stream.receive()
        wait_until(lambda: risen("requests_total"), "the request to end")
        assert risen("steps_total") == 0


def test_a_language_model_and_a_step_model_both_advance_beside_the_other(server, wire, client):
    add = {"add": np.ones((1, 2), np.float32)}
    with Stream(server.client()) as stream:
        stream.send("scripted", "#", ENDLESS)
        wait_until(lambda: gauge(server, "sequences_active", "scripted"), "the text to begin")
        wire.begin(request("counter", add, steps=500, every=500)).result()
        assert gauge(server, "sequences_active", "scripted") == 1
    wait_until_idle(server, "scripted")

    rollout = wire.begin(request("counter", add, steps=10**7, every=10**7))
    wait_until(lambda: gauge(server, "sequences_active", "counter"), "the rollout to begin")
    assert complete(client, "scripted", "#", {"max_tokens": 480}).text == RARE * 40
    assert rollout.cancel()


def test_a_slow_reader_pauses_alone_and_loses_no_token(server, typed, client):
    def others_step_without_it():
        with counting(server, "scripted") as risen:
            return len(complete(client, "scripted", ">").tokens) == risen("generated_tokens_total")

    call = typed.begin(**BULKY)
    first = next(call)
    wait_until(others_step_without_it, "the unread request to pause")
    assert gauge(server, "sequences_active", "scripted") == 1
    assert "".join(response.text for response in [first, *call]) == RARE * 250


def test_a_reader_that_never_catches_up_is_aborted(folder):
    with Server(folder / "scripted", args=["--stall-timeout", "100ms"]) as server, Typed(server) as typed:
        call = typed.begin(**BULKY)
        wait_until(lambda: 'outcome="aborted"' in server.metrics_text(), "the stall timeout")
        wait_until_idle(server, "scripted")
        with refused("ABORTED", "--stall-timeout"):
            list(call)


def test_draining_refuses_new_text_and_aborts_what_outlasts_it(folder):
    with (
        Server(folder / "scripted", args=["--drain-timeout", "2s"]) as server,
        Typed(server) as typed,
        ThreadPoolExecutor() as pool,
    ):
        # Unary, since a stream's status would wait behind its unread tokens, and the exit does not.
        call = pool.submit(complete, server.client(), "scripted", "#", ENDLESS)
        wait_until(lambda: gauge(server, "generated_tokens_total", "scripted"), "the text to begin")
        server.terminate()
        server.wait_for_log("draining")
        with refused("UNAVAILABLE", "draining"):
            typed.generate(prompt=">")
        with refused("ABORTED", "shutting down"):
            call.result()
        assert server.wait_for_exit() == 0
