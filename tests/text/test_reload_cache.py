"""A KV cache of the default size, through reloads under a `--memory` that can't hold two."""

import pytest
from harness import Server, wait_until
from server.gauges import wait_for_value

from text.calls import GREEDY, Stream, complete, refused
from text.folders import CONTEXT, LONG_CONTEXT, RARE

ARGS = ["--device", "cpu", "--threads", 1, "--admin"]


def wait_for_cache(server, tokens):
    wait_for_value(lambda: server.metric("stepserve_kv_capacity_tokens"), tokens, "the cache's tokens")


def resizes(server):
    return [record["kv_tokens"] for record in server.log if record["message"] == "resized the KV cache"]


@pytest.mark.parametrize(
    ("backend", "memory", "old_shrinks"),
    [("tuned", "12MiB", False), ("tuned", "3MiB", True), ("portable", "20MiB", True)],
)
def test_cache_has_its_old_size_after_each_reload(folder, backend, memory, old_shrinks):
    with Server(folder / "random", args=[*ARGS, "--backend", backend, "--memory", memory]) as server:
        client, tokens = server.client(), server.metric("stepserve_kv_capacity_tokens")
        active_bytes, expected = server.active_bytes(), complete(client, "random", "a" * 40, GREEDY).tokens
        for _ in range(2):
            client.load_model("random")
            wait_for_value(server.active_bytes, active_bytes, "active bytes")
            wait_for_cache(server, tokens)
            assert complete(client, "random", "a" * 40, GREEDY).tokens == expected
        assert (CONTEXT in resizes(server)) == old_shrinks


def test_old_model_goes_on_in_one_context_and_the_new_cache_grows_once_it_has_gone(folder):
    with Server(folder / "scripted", args=[*ARGS, "--memory", "64MiB"]) as server:
        client, tokens = server.client(), server.metric("stepserve_kv_capacity_tokens")
        with Stream(server.client()) as stream:
            stream.send("scripted", "#", {"max_tokens": 60000}, stream=True)
            text = stream.receive().text
            client.load_model("scripted")
            assert complete(client, "scripted", ">").text == "xabcde"
            steps = server.metric("stepserve_generated_tokens_total")
            text += "".join(stream.receive().text for _ in range(int(steps) + 20))
            assert text == (RARE * len(text))[: len(text)]
            assert resizes(server) == [LONG_CONTEXT]
        wait_until(lambda: resizes(server) == [LONG_CONTEXT, tokens], "the new cache to grow")
        wait_for_cache(server, tokens)


def test_old_cache_grows_back_when_the_reload_fails_all_the_same(folder):
    with Server(folder / "random", args=[*ARGS, "--memory", "2MiB"]) as server:
        client, tokens = server.client(), server.metric("stepserve_kv_capacity_tokens")
        with refused("RESOURCE_EXHAUSTED", "raise --memory"):
            client.load_model("random")
        wait_until(lambda: resizes(server) == [CONTEXT, tokens], "the cache to shrink and grow back")
        assert complete(client, "random", "a", GREEDY).tokens
