"""Rows, models and processes that share a GPU, on the mock, which runs libtorch's own allocator."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.programs import Drift, Peeker, Sized
from cuda.standins import Calls, Mock
from harness import wait_until
from server.calls import Sequence, f32, fails, infer
from server.compilable import Gru
from server.folders import write_model
from server.gauges import MIB, wait_for_value

BUDGET_MIB = 512


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    model = write_model(folder / "sized", Sized())
    with Mock(folder).serve(model, args=["--memory", f"{BUDGET_MIB}MiB"]) as server:
        yield server
        server.assert_sound()


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return Mock(tmp_path_factory.mktemp("shared"), total_mib=16000, others_mib=8000)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "drift", Drift()).parent


@pytest.fixture(scope="module")
def server_beside_others(gpu, models):
    with gpu.serve(models, args=["--admin"]) as server:
        yield server
        server.assert_sound()


def sized(scratch=1, keep=1):
    lengths = {"scratch": scratch, "keep": keep, "state": 1}
    return {name: np.zeros((1, length), np.uint8) for name, length in lengths.items()}


def most_bytes_allocated(gpu):
    """As the driver saw it, which does not depend on the server's own books."""
    signs = {"allocate": 1, "free": -1}
    return max(itertools.accumulate(signs[call.kind] * int(call.detail) for call in gpu.calls().of(*signs)))


@pytest.mark.parametrize("variable", [None, "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_allocator_is_capped_at_the_budget_even_beside_the_users_own_settings(tmp_path, variable):
    gpu, model = Mock(tmp_path), write_model(tmp_path / "sized", Sized())
    env = {variable: "garbage_collection_threshold:0.9"} if variable else {}
    with gpu.serve(model, args=["--memory", f"{BUDGET_MIB}MiB"], env=env) as server:
        # The GPU has room for both, and only the allocator sees a program's scratch.
        infer(server.client(), "sized", sized(scratch=BUDGET_MIB - 50))
        with fails("RESOURCE_EXHAUSTED"):
            infer(server.client(), "sized", sized(scratch=BUDGET_MIB + 10))
    assert (BUDGET_MIB - 50) * MIB <= most_bytes_allocated(gpu) <= BUDGET_MIB * MIB


@pytest.mark.parametrize("part", ["scratch", "keep"])
def test_a_row_that_can_never_fit_is_not_blamed_on_a_small_neighbour(client, part):
    neighbour = Sequence(client, "sized", 1)
    neighbour(sized())
    with fails("RESOURCE_EXHAUSTED"):
        infer(client, "sized", sized(**{part: BUDGET_MIB + 10}), steps=2)
    assert neighbour().parameters["position"] == 2
    neighbour.end()


def test_rows_of_many_sizes_keep_running(client):
    # With fixed segments, each row that stays pins the segment that the last scratch tensor left behind.
    staying = [Sequence(client, "sized", 10 + index) for index in range(3)]
    for index, sequence in enumerate(staying):
        answer = sequence(sized(scratch=260 + 20 * index, keep=22 + 2 * index), steps=5)
        assert answer.parameters["position"] == 5
    for sequence in staying:
        assert sequence().parameters["position"] == 6
        sequence.end()


def test_the_default_budget_is_a_share_of_what_is_free(server_beside_others):
    limit = server_beside_others.metric("stepserve_memory_limit_bytes", device="cuda:0")
    assert limit == pytest.approx(0.9 * 8000 * MIB, rel=0.01)


def test_a_load_has_a_stream_of_its_own_and_disturbs_no_capture(server_beside_others, gpu, models):
    server, push = server_beside_others, {"push": f32([[1] * 4])}
    write_model(models / "late", Gru(), max_batch=4)
    before = len(gpu.calls())
    with ThreadPoolExecutor(2) as pool:
        with gpu.holding_captures():
            rollout = pool.submit(infer, server.client(), "drift", push, steps=8)
            [capture] = wait_until(lambda: Calls(gpu.calls()[before:]).of("capture"), "a capture to begin")
            with gpu.watch() as during:
                load = pool.submit(server.client().load_model, "late")
                wait_until(load.done, "the load")
        load.result()
        rollout.result()
    streams = {call.stream for call in during.of("launch", "copy", "synchronize")}
    assert streams and not streams & {0, capture.stream}
    assert not Calls(gpu.calls()[before:]).of("illegal")
    with gpu.watch() as after:
        infer(server.client(), "drift", push, steps=8)
    assert after.count("replay") >= 7


def test_a_capture_that_fails_leaves_the_gpu_usable_and_its_memory_free(server_beside_others, gpu, models):
    server, push = server_beside_others, {"push": f32([[1] * 4])}
    client = server.client()
    for name, module, is_captured in (("peeker", Peeker(), False), ("after", Drift(), True)):
        write_model(models / name, module)
        before = server.active_bytes()
        client.load_model(name)
        with gpu.watch() as calls:
            infer(client, name, push, steps=8)
        assert (calls.count("replay") > 0) == is_captured
        client.unload_model(name)
        wait_for_value(server.active_bytes, before, "active bytes")


def test_a_step_is_captured_although_the_allocators_cache_has_filled_the_budget(tmp_path):
    models, gpu = (
        [write_model(tmp_path / "sized", Sized()), write_model(tmp_path / "drift", Drift())],
        Mock(tmp_path),
    )
    with gpu.serve(*models, args=["--memory", "263MiB"]) as server:
        infer(server.client(), "sized", sized(scratch=250))
        assert server.metric("stepserve_memory_reserved_bytes", device="cuda:0") > 261 * MIB
        with gpu.watch() as calls:
            infer(server.client(), "drift", {"push": f32([[1] * 4])}, steps=8)
    assert calls.count("replay") >= 7
