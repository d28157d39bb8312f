"""Tokenizing is charged for the memory that it takes."""

from harness import Server
from server.gauges import MIB
from server.memory_limit import peak_bytes

from text.calls import GREEDY, complete, refused

QUEUE = 128 * MIB


def test_no_prompt_takes_more_to_tokenize_than_the_queue_allows(folder):
    args = ["--device", "cpu", "--kv-tokens", 1024, "--max-queue", QUEUE]
    with Server(folder / "scripted", args=args) as server:
        client, before = server.client(), peak_bytes(server)
        # Every byte is a word and a token, which is the most that a text can cost.
        with refused("INVALID_ARGUMENT", "tokens", "context"):
            complete(client, "scripted", "a." * 140_000, GREEDY)
        with refused("RESOURCE_EXHAUSTED", "tokenizing", "--max-queue"):
            complete(client, "scripted", "a." * 400_000, GREEDY)
        assert peak_bytes(server) - before < QUEUE
