"""`--watch`, and changing or draining a server that is under load."""

import contextlib
import itertools
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import Server, wait_until
from torch import nn
from tritonclient.utils import InferenceServerException

from server.calls import Sequence, assert_names, assert_same, infer, streamed
from server.folders import write_model

WATCH = ["--watch", "--watch-interval", "20ms"]


class Stride(nn.Module):
    """Its results show which weights made them."""

    tensors = """
        input = [{ name = "place", dtype = "float32", shape = [], feed = "next", init = "zeros" }]
        output = [{ name = "next", dtype = "float32", shape = [] }]
    """

    def __init__(self, stride):
        super().__init__()
        self.stride = float(stride)

    def forward(self, place):
        return place + self.stride


def publish(destination, stride):
    """Writes beside the destination under a hidden name, and renames."""
    draft = write_model(destination.with_name(".draft"), Stride(stride), max_batch=8)
    draft.rename(destination)


def publish_as_config_map(folder, stride):
    """The kubelet's way: files are links through `..data`, which is swapped in one rename."""
    old = (folder / "..data").resolve() if (folder / "..data").exists() else None
    write_model(folder / f"..{stride}", Stride(stride), max_batch=8)
    (folder / "..new").symlink_to(f"..{stride}")
    os.rename(folder / "..new", folder / "..data")
    for name in ("model.toml", "model.pt"):
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)


def stride_of(client, model):
    return infer(client, model)["next"].item() if client.is_model_ready(model) else None


def wait_for_stride(client, model, stride):
    wait_until(lambda: stride_of(client, model) == stride, f"{model} to have the stride {stride}")


def test_models_come_and_go_with_their_folders(tmp_path):
    with Server(tmp_path, args=WATCH) as server:
        client = server.client()
        publish(tmp_path / "first", 1)
        publish(tmp_path / "second", 2)
        wait_for_stride(client, "first", 1)
        wait_for_stride(client, "second", 2)
        for name in ("first", "second"):
            (tmp_path / name).rename(tmp_path / f".{name}")
            wait_until(lambda: not client.is_model_ready(name), "the model to go")  # noqa: B023
        (tmp_path / ".first").rename(tmp_path / "first")
        wait_for_stride(client, "first", 1)


def test_bad_version_leaves_the_old_one_serving_until_it_is_mended(tmp_path):
    publish(tmp_path / "model" / "1", 1)
    with Server(tmp_path, args=WATCH) as server:
        client = server.client()
        draft = write_model(tmp_path / ".draft", Stride(2))
        whole = (draft / "model.pt").read_bytes()
        (draft / "model.pt").write_bytes(whole[:100])
        draft.rename(tmp_path / "model" / "2")
        assert_names(server.wait_for_log("a changed model did not load")["error"], "2/model.pt")
        assert stride_of(client, "model") == 1

        publish(tmp_path / "other", 7)
        wait_for_stride(client, "other", 7)
        assert server.log_text.count("a changed model did not load") == 1
        (tmp_path / "model" / "2" / "model.pt").write_bytes(whole)
        wait_for_stride(client, "model", 2)


def test_volume_that_goes_away_unloads_nothing(tmp_path):
    publish(tmp_path / "volume" / "model", 1)
    with Server(tmp_path / "volume", args=WATCH) as server:
        (tmp_path / "volume").rename(tmp_path / "away")
        server.wait_for_log("cannot watch the models")
        assert stride_of(server.client(), "model") == 1


def unary(client, name):
    return infer(client, "model", steps=40)["next"][0]


def stream(client, name):
    return np.concatenate([answer["next"] for answer in streamed(client, "model", steps=40)])


def driven(client, name):
    sequence = Sequence(client, "model", name)
    return np.concatenate([sequence(steps=4, sequence_end=call == 9)["next"][0] for call in range(10)])


@contextlib.contextmanager
def load(server, bear=lambda error: False):
    """Six clients loop until the block ends or `bear` accepts an error. Counts results by stride."""
    strides, stop = Counter(), threading.Event()

    def loop(kind, number):
        client = server.client()
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            try:
                places = kind(client, f"{number}-{turn}")
            except InferenceServerException as error:
                if bear(error):
                    return
                raise
            # One version from first step to last, and no step lost.
            assert_same(places, places[0] * np.arange(1, 41, dtype=np.float32))
            strides[places[0]] += 1

    with ThreadPoolExecutor(6) as pool:
        loops = [pool.submit(loop, kind, n) for n, kind in enumerate([unary, stream, driven] * 2)]
        try:
            yield strides
        finally:
            stop.set()
        for finished in loops:
            finished.result()


@pytest.mark.parametrize("way", ["version folders", "config map", "repository call"])
def test_twenty_swaps_under_load_fail_no_request(tmp_path, way):
    model = tmp_path / "model"

    def swap(stride):
        if way == "config map":
            return publish_as_config_map(model, stride)
        publish(model / str(stride), stride)
        if stride > 1:
            (model / str(stride - 1)).rename(model / f".{stride - 1}")

    swap(1)
    with Server(model, args=["--admin"] if way == "repository call" else WATCH) as server:
        baseline = server.active_bytes()
        with load(server) as strides:
            for stride in range(2, 22):
                swap(stride)
                if way == "repository call":
                    server.client().load_model("model")
                wait_until(lambda: strides[stride], f"a result of version {stride}")  # noqa: B023
        assert server.metric("stepserve_requests_total") == server.metric(
            "stepserve_requests_total", outcome="ok"
        )
        wait_until(lambda: server.active_bytes() == baseline, "the old versions to be freed")


def test_drain_under_load_ends_every_request_with_a_result_or_a_retryable_status(tmp_path):
    publish(tmp_path / "model", 1)
    refusals = []

    def retryable(error):
        refusals.append(error)
        return error.status() == "StatusCode.UNAVAILABLE" or "draining" in error.message()

    with Server(tmp_path, args=["--drain-timeout", "1h"]) as server, load(server, retryable) as strides:
        wait_until(lambda: strides[1] > 30, "the load to build up")
        server.terminate()
        assert server.wait_for_exit() == 0
        wait_until(lambda: len(refusals) == 6, "every client to be turned away")
