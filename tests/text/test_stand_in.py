"""The portable back end on the stand-in for a GPU that computes. It is no GPU."""

from cuda.standins import Fake
from harness import Server
from server.gauges import wait_for_value

from text.calls import GREEDY, complete_all

# One long sequence among short ones.
PROMPTS = ["ab" * 450, *"cdefghijklmnopqr"]
SAMPLING = {**GREEDY, "max_tokens": 6}


def tokens(server):
    return [answer.tokens for answer in complete_all(server.client(), "random", PROMPTS, SAMPLING)]


def test_text_equals_the_cpus_before_and_after_a_reload_that_resizes_the_cache(folder, tmp_path):
    with Server(folder / "random", args=["--device", "cpu", "--backend", "portable"]) as server:
        expected = tokens(server)
    with Fake(tmp_path).serve(folder / "random", args=["--admin", "--memory", "64MiB"]) as server:
        capacity = server.metric("stepserve_kv_capacity_tokens")
        assert tokens(server) == expected
        server.client().load_model("random")
        server.wait_for_log("resized the KV cache", lambda record: record["kv_tokens"] == capacity)
        wait_for_value(lambda: server.metric("stepserve_kv_capacity_tokens"), capacity, "the cache's tokens")
        assert tokens(server) == expected
