"""A load that lacks memory says whether waiting can help, and is counted."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import Server, wait_until
from torch import nn

from server.calls import Answer, Sequence, assert_same, fails, infer, normal
from server.folders import write_heavy, write_model
from server.gate import Gated
from server.wire import Wire, request

ARGS = ["--device", "cpu", "--memory", "32MiB", "--admin"]


class Hoard(nn.Module):
    tensors = """
        input = [{ name = "kept", dtype = "float32", shape = [500000], feed = "next", init = "zeros" }]
        output = [
            { name = "next", dtype = "float32", shape = [500000], send = false },
            { name = "first", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, kept):
        return kept + 1, kept[:, 0]


@pytest.fixture
def root(tmp_path):
    write_heavy(tmp_path / "heavy", 12)
    write_model(tmp_path / "hoard", Hoard())
    return tmp_path


def hold_memory(client):
    """Five sequences of 2 MiB, which leave no room for a second copy of the heavy model."""
    sequences = [Sequence(client, "hoard", id) for id in range(1, 6)]
    for sequence in sequences:
        sequence()
    return sequences


def loads(server):
    samples = server.samples("stepserve_loads_total")
    return {labels["outcome"]: count for labels, count in samples if labels["model"] == "heavy"}


def test_reload_is_unavailable_only_until_sequences_free_their_memory(root):
    with Server(root, args=ARGS) as server:
        client, x = server.client(), normal(1, 1, 3)
        sequences = hold_memory(client)
        with fails("UNAVAILABLE", "sequences", "--memory"):
            client.load_model("heavy")
        assert_same(infer(client, "heavy", {"x": x})["y"], x)
        for sequence in sequences:
            sequence.end()
        client.load_model("heavy")
        assert loads(server) == {"ok": 2, "unavailable": 1}


def test_reload_that_does_not_fit_an_idle_server_is_refused_for_good(root):
    with Server(root, args=ARGS) as server:
        write_heavy(root / "heavy", 24)
        with fails("RESOURCE_EXHAUSTED", "--memory"):
            server.client().load_model("heavy")
        assert loads(server) == {"ok": 1, "resource_exhausted": 1}


def test_watcher_tries_again_after_finding_no_room(root):
    with Server(root, args=[*ARGS, "--watch", "--watch-interval", "10ms"]) as server:
        sequences = hold_memory(server.client())
        (root / "heavy/model.toml").touch()
        server.wait_for_log("a changed model did not load")
        for sequence in sequences:
            sequence.end()
        server.wait_for_log("followed a change")
        assert loads(server)["ok"] == 2


@pytest.fixture
def gated(tmp_path, gate):
    """Two copies of `heavy` leave no room for a step of `hoard`."""
    module = Gated(gate.folder)
    module.register_buffer("weights", torch.zeros((14 << 20) - 4096, dtype=torch.uint8))
    gate.write_model(tmp_path / "heavy", module)
    write_model(tmp_path / "hoard", Hoard())
    with Server(tmp_path, args=ARGS) as server:
        yield server


@contextlib.contextmanager
def reload_held_in_its_warm_up(server, gate):
    client = server.client()
    with ThreadPoolExecutor() as pool, gate.warming_up(lambda: pool.submit(client.load_model, "heavy")):
        yield
    wait_until(lambda: server.active_bytes() < 24 << 20, "the first copy to go")


def test_request_that_lacks_memory_throughout_a_long_load_may_be_sent_again(gated, gate):
    with reload_held_in_its_warm_up(gated, gate), fails("UNAVAILABLE", "loading", "--memory"):
        infer(gated.client(), "hoard", steps=2)
    assert infer(gated.client(), "hoard", steps=2)["first"].tolist() == [[0, 1]]


def test_request_waits_out_a_brief_load_that_holds_its_memory(gated, gate):
    def misses():
        return gated.metric("stepserve_out_of_memory_total", model="hoard")

    def attempt():
        """On a slow machine the load may outlast the server's patience."""
        before = misses()
        with reload_held_in_its_warm_up(gated, gate):
            call = wire.begin(request("hoard", steps=2))
            wait_until(lambda: misses() > before, "a step to lack memory")
        return call.exception() is None and Answer(call.result())

    with Wire(gated) as wire:
        assert wait_until(attempt, "a request to outlast a load")["first"].tolist() == [[0, 1]]


def test_watcher_does_not_bring_back_a_model_that_was_unloaded_after_finding_no_room(root):
    with Server(root, args=[*ARGS, "--watch", "--watch-interval", "1ms"]) as server:
        client = server.client()
        hold_memory(client)
        (root / "heavy/model.toml").touch()
        server.wait_for_log("a changed model did not load")
        client.unload_model("heavy")
        # Each takes two looks, so together they outlast the wait before a retry.
        for count in range(2, 70):
            (root / f"hoard/note-{count}").touch()
            wait_until(
                lambda count=count: server.metric("stepserve_loads_total", model="hoard") >= count, "a reload"
            )
        assert not client.is_model_ready("heavy")
