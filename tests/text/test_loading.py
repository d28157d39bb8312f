"""Finding language models, and fitting them into `--memory`."""

import json
import shutil

import pytest
import torch
from harness import Server, wait_until
from server.folders import write_model
from server.programs import Echo
from server.refusals import refusal

from text.calls import GREEDY, Stream, complete, complete_all, refused
from text.folders import CONTEXT

# Keys and values of the model `random`: 3 layers, 2 heads of 12.
KV_VALUES_PER_TOKEN = 2 * 3 * 2 * 12
CPU = ["--device", "cpu"]


@pytest.mark.parametrize(("backend", "value_bytes"), [("tuned", 2), ("portable", 4)])
def test_weights_and_cache_count_as_active_memory_until_the_model_is_unloaded(folder, backend, value_bytes):
    with Server(
        folder / "random", args=[*CPU, "--backend", backend, "--kv-tokens", 50000, "--admin"]
    ) as server:
        client, loaded = server.client(), server.active_bytes()
        weight_bytes = (folder / "random/model.safetensors").stat().st_size
        assert 1 <= loaded / (weight_bytes * 0.9 + 50000 * KV_VALUES_PER_TOKEN * value_bytes) < 1.5
        held = {labels["purpose"]: size for labels, size in server.samples("stepserve_model_memory_bytes")}
        assert held["weights"] == pytest.approx(weight_bytes, rel=0.05)
        assert ("scratch" in held) == (backend == "tuned")
        assert held["weights"] + held["kv_cache"] + held.get("scratch", 0) == pytest.approx(loaded, abs=1024)
        complete(client, "random", "a" * 500, GREEDY)
        assert server.active_bytes() == loaded
        client.unload_model("random")
        wait_until(lambda: server.active_bytes() == 0, "the model's memory to be freed")
        wait_until(lambda: server.metric("stepserve_kv_capacity_tokens") == 0, "its cache to go")
        wait_until(lambda: server.metric("stepserve_model_memory_bytes") == 0, "its ledger to be empty")


def test_default_caches_share_a_small_budget_and_leave_room(folder, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(folder / "random", tmp_path / name)
    with Server(tmp_path, folder / "counter", args=[*CPU, "--memory", "16MiB", "--threads", 2]) as server:
        first, second = (
            server.metric("stepserve_kv_capacity_tokens", model=name) for name in ("first", "second")
        )
        assert CONTEXT < min(first, second) <= max(first, second) < 2 * min(first, second)
        assert server.active_bytes() < 0.75 * (16 << 20)


def test_a_step_that_runs_out_of_memory_is_retried_in_smaller_pieces(folder, tmp_path):
    ballast = Echo()
    ballast.register_buffer("weights", torch.zeros((22 << 20) - 64, dtype=torch.uint8))
    # Models load in the order of their names, so this one takes what the other's long steps need.
    write_model(tmp_path / "z", ballast)
    args = [*CPU, "--backend", "portable", "--kv-tokens", CONTEXT]
    prompts = ["a", "b" * 500, "cd" * 100]
    with Server(folder / "random", args=args) as roomy:
        expected = complete_all(roomy.client(), "random", prompts, GREEDY)
    with Server(folder / "random", tmp_path, args=[*args, "--memory", "24MiB"]) as server:
        answers = complete_all(server.client(), "random", prompts, GREEDY)
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
        assert server.metric("stepserve_out_of_memory_total") > 0
        assert server.metric("stepserve_kv_used_tokens") == 0


def test_a_reload_serves_new_requests_while_the_old_model_finishes_its_own(folder):
    with Server(folder / "scripted", args=[*CPU, "--admin", "--kv-tokens", 65536]) as server:
        client, loaded = server.client(), server.active_bytes()
        with Stream(server.client()) as stream:
            stream.send("scripted", "#", {"max_tokens": 60000})
            wait_until(lambda: server.metric("stepserve_sequences_active"), "the text to begin")
            client.load_model("scripted")
            assert complete(client, "scripted", ">").text == "xabcde"
            assert (server.metric("stepserve_sequences_active"), server.active_bytes()) == (1, 2 * loaded)
        wait_until(lambda: server.active_bytes() == loaded, "the old model to be freed")


def test_numbered_folders_are_versions(folder, tmp_path):
    for number, name in enumerate(["random", "scripted"], 1):
        shutil.copytree(folder / name, tmp_path / str(number))
    with Server(tmp_path, args=["--name", "both"]) as server:
        client = server.client()
        answer = complete(client, "both", ">")
        assert (answer.text, answer.response.model_version) == ("xabcde", "2")
        assert client.get_model_metadata("both").versions == ["1", "2"]


def test_an_answer_too_large_for_one_message_is_refused_with_a_pointer_to_streaming(folder):
    with (
        Server(folder / "random", args=["--max-message", "64KiB"]) as server,
        refused("RESOURCE_EXHAUSTED", "--max-message", "stream"),
    ):
        complete(server.client(), "random", "a", {"max_tokens": 500, "logprobs": 20})


@pytest.mark.parametrize("args", [["--memory", "300KiB"], ["--memory", "64MiB", "--kv-tokens", 10**7]])
def test_a_model_that_does_not_fit_is_refused_with_its_sizes(folder, args):
    message = refusal(folder / "random", *CPU, *args)
    assert all(phrase in message for phrase in ("for weights", "KV cache of", "raise --memory"))


def test_an_unsupported_or_incomplete_folder_is_refused_by_name(folder, tmp_path):
    model = shutil.copytree(folder / "random", tmp_path / "model")
    (model / "tokenizer.json").unlink()
    assert "tokenizer.json" in refusal(model)
    (model / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert "mamba" in refusal(tmp_path)


def test_a_token_that_can_never_be_computed_is_refused_for_good(folder, tmp_path):
    ballast = Echo()
    ballast.register_buffer("weights", torch.zeros((22 << 20) - 64, dtype=torch.uint8))
    write_model(tmp_path / "z", ballast)
    # This leaves enough for a short sequence's step, but not to copy the keys and values of a long one.
    args = [*CPU, "--backend", "portable", "--threads", 1, "--kv-tokens", CONTEXT, "--step-tokens", 1]
    with Server(folder / "random", tmp_path, args=[*args, "--memory", "23560KiB"]) as server:
        with refused("RESOURCE_EXHAUSTED", "--memory", "position"):
            complete(server.client(), "random", "a" * 1000, GREEDY)
        assert complete(server.client(), "random", "a", GREEDY).tokens
