"""With default flags the process stays inside its memory limit, and large and small requests share it."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import torch
from harness import PATIENCE, Server, doubling, wait_until
from torch import nn
from transports import both_transports

from server.calls import Sequence, assert_names, assert_same, f32, fails
from server.folders import write_model
from server.gate import enqueue
from server.gauges import MIB, batches_run, steady, wait_for_empty_queue
from server.memory_limit import limited_to, peak_bytes
from server.programs import Counter, Echo
from server.wire import Wire, request

LIMIT = 1024 * MIB
MB = 1_000_000
ONE = {"add": f32([[1, 1]])}
ENDLESS = {"steps": 10_000_000, "every": 10_000_000}


class Last(nn.Module):
    """Takes much and returns little."""

    def __init__(self, keys="shape = [-1], max_shape = [100_000_000]"):
        super().__init__()
        self.tensors = f"""
            input = [{{ name = "x", dtype = "float32", {keys} }}]
            output = [{{ name = "y", dtype = "float32", shape = [] }}]
        """

    def forward(self, x):
        return x[:, -1].clone()


class Frames(nn.Module):
    """Takes little and returns 5 MB at each step."""

    tensors = """
        input = [{ name = "time", dtype = "float32", shape = [1], feed = "next", init = "zeros" }]
        output = [
            { name = "next", dtype = "float32", shape = [1] },
            { name = "frame", dtype = "float32", shape = [1_250_000] },
        ]
    """

    def forward(self, time):
        return time + 1, time + torch.arange(1_250_000)


class Ballast(nn.Module):
    """Each sequence keeps 20 MB."""

    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [5_000_000], feed = "y", init = "zeros" }]
        output = [{ name = "y", dtype = "float32", shape = [5_000_000], send = false }]
    """

    def forward(self, x):
        return x + 1


@pytest.fixture(scope="module")
def models(folder, gate):
    echo = Echo()
    echo.tensors = Echo.tensors.replace("100000", "100_000_000")
    write_model(folder / "echo", echo)
    write_model(folder / "last", Last())
    write_model(folder / "ranged", Last("shape = [-1], max_shape = [100_000_000], range = [-1, 1]"))
    write_model(folder / "padded", Last("shape = [-1], pad = 7, pad_to = [2, 1_000_000]"))
    write_model(folder / "frames", Frames())
    write_model(folder / "ballast", Ballast(), idle_timeout="1h")
    write_model(folder / "counter", Counter())
    gate.write_model(folder / "gate")


@pytest.fixture(scope="module")
def server(models, folder, tmp_path_factory):
    environment = limited_to(LIMIT, tmp_path_factory.mktemp("limit"))
    with Server(folder, args=["--device", "cpu"], env=environment) as server:
        yield server
        server.assert_sound()


def sized(size, model="last", **parameters):
    return request(model, {"x": np.ones((1, size // 4), np.float32)}, **parameters)


def typed(size):
    message = request("last")
    message.inputs.add(name="x", datatype="FP32", shape=[1, size // 4])
    # Field 6 of the contents, as packed floats. Python would take seconds to add them one by one.
    length = bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21])
    message.inputs[0].contents.MergeFromString(b"\x32" + length + bytes(size))
    return message


def all_at_once(server, message, clients, compression=None):
    """Sends it on several connections, and returns how many ran. The rest must be refused clearly."""

    def runs(_):
        with Wire(server) as wire:
            try:
                wire.stub.ModelInfer(message, PATIENCE, compression=compression)
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAVAILABLE, error
                return False
        return True

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(runs, range(clients)))


@both_transports
def test_requests_of_250_mb_are_served_inside_the_limit(server):
    assert all_at_once(server, sized(250 * MB), 2) > 0
    assert peak_bytes(server) < LIMIT


@pytest.fixture(scope="class")
def crowded(server):
    """Sequences hold all the state that `--memory` allows."""
    client = server.client()
    with fails("UNAVAILABLE", "--memory"):
        for number in itertools.count(1):
            Sequence(client, "ballast", number)()
    yield server
    with Wire(server) as wire:
        for id in range(1, number):
            wire.infer(request("ballast", sequence_id=id, sequence_end=True, steps=0))


class TestBesideAFullMemory:
    def test_streams_that_carry_50_mb_each_way_stay_inside_the_limit_and_keep_none_of_it(self, crowded):
        message = sized(50 * MB, "echo")
        with Wire(crowded) as wire, ThreadPoolExecutor(8) as pool:
            streams = [wire.stream(message) for _ in range(8)]
            errors = list(pool.map(lambda stream: stream.read().error, streams))
            assert "" in errors and all(" is full" in error for error in errors if error)
            assert peak_bytes(crowded) < LIMIT
            resident = steady(lambda: crowded.resident_bytes() // MB)
            assert all(stream.finish() == [] for stream in streams)
            assert resident - steady(lambda: crowded.resident_bytes() // MB) < 50

    @both_transports
    @pytest.mark.parametrize(
        ("message", "compression"),
        [
            pytest.param(lambda: sized(30 * MB), grpc.Compression.Gzip, id="compressed"),
            pytest.param(lambda: typed(20 * MB), None, id="typed contents"),
            pytest.param(lambda: request("padded", {"x": np.ones((40, 3), np.float32)}), None, id="padding"),
            pytest.param(lambda: request("frames", steps=30), None, id="150 MB answers"),
        ],
    )
    def test_requests_that_grow_in_the_server_stay_inside_the_limit(self, crowded, message, compression):
        assert all_at_once(crowded, message(), 3, compression) > 0
        assert peak_bytes(crowded) < LIMIT

    @both_transports
    def test_streams_that_nobody_reads_stay_inside_the_limit(self, crowded):
        before = batches_run(crowded, "frames")
        with Wire(crowded) as wire:
            streams = [wire.stream(request("frames", steps=100, chunk=8)) for _ in range(8)]
            wait_until(lambda: batches_run(crowded, "frames") > before + 8, "a chunk to be made")
            steady(lambda: batches_run(crowded, "frames"), pause=0.3)
            assert peak_bytes(crowded) < LIMIT
            for stream in streams:
                stream.cancel()
        wait_for_empty_queue(crowded)


def test_request_that_can_never_fit_is_told_what_it_needs_and_what_there_is(wire):
    with fails("RESOURCE_EXHAUSTED", "host memory", "--memory", "MiB"):
        wire.infer(typed(70 * MB))
    # The answer's size shows only at the first step. It would just fit --max-message.
    with fails("RESOURCE_EXHAUSTED", "host memory", "--memory", "MiB"):
        wire.infer(sized(4 * MB, "echo", steps=67))


@both_transports
def test_timeout_applies_while_a_request_waits_for_host_memory(server, wire):
    holder = wire.begin(sized(200 * MB, **ENDLESS))
    wait_until(lambda: server.metric("stepserve_sequences_active", model="last"), "it to run")
    with fails("UNAVAILABLE", "`timeout`"):
        wire.infer(request("frames", steps=45, timeout=1000))
    holder.cancel()
    wait_for_empty_queue(server)


def test_large_tensors_arrive_whole_between_small_ones(wire):
    stream = wire.stream(request("frames", steps=2, id="frames"))
    for step, answer in enumerate(stream.finish()):
        assert_same(answer["next"], f32([[step + 1]]))
        assert_same(answer["frame"][0], np.arange(1_250_000, dtype=np.float32) + step)
    assert step == 1


def test_stream_keeps_its_order_around_a_request_that_is_checked_on_another_thread(wire):
    x = np.zeros((1, 2 * MB), np.float32)
    stream = wire.stream(
        request("ranged", {"x": x + 0.5}, sequence_id=1, sequence_start=True),
        request("ranged", sequence_id=1, expect_position=1),
        request("ranged", {"x": np.append(x, f32([[1.5, 2]]), axis=1)}, sequence_id=1),
        request("ranged", sequence_id=1, expect_position=2, sequence_end=True),
    )
    first, second, failure, last = stream.finish()
    assert [answer["y"] for answer in (first, second, last)] == [0.5] * 3
    assert_names(failure.error, "x", 1.5)


def test_scan_of_a_range_costs_little_beside_receiving_the_input(server, wire):
    x = np.zeros((1, 16 * MB), np.float32)
    x[0, -1] = 2

    def cost(status, model):
        """CPU seconds of the main thread, which on a few cores is the one that answers probes."""

        def used():
            return sum(t.user_time for t in psutil.Process(server.pid).threads() if t.id == server.pid)

        before = used()
        with fails(status):
            wire.infer(request(model, {"x": x}))
        return used() - before

    assert cost("INVALID_ARGUMENT", "ranged") < 2 * cost("NOT_FOUND", "nobody") + 0.1


@pytest.fixture(scope="module")
def narrow(models, folder):
    names = ["counter", "gate", "last", "padded"]
    flags = ["--device", "cpu", "--max-queue", "2MiB", "--max-message", "3.5MB"]
    with Server(*(folder / name for name in names), args=flags) as server:
        yield server
        server.assert_sound()


@both_transports
def test_small_requests_go_on_while_one_large_request_fills_the_queue(narrow):
    wait_for_empty_queue(narrow)
    with Wire(narrow) as wire:
        large = wire.begin(sized(3 * MB, **ENDLESS))
        wait_until(lambda: narrow.metric("stepserve_sequences_active", model="last"), "it to run")
        assert_same(wire.infer(request("counter", ONE))["sum"], ONE["add"])
        with fails("UNAVAILABLE", "--max-queue"):
            wire.infer(sized(MB))
        assert large.cancel()


@both_transports
def test_large_request_gets_into_a_queue_that_small_ones_keep_full(narrow, gate):
    wait_for_empty_queue(narrow)
    with Wire(narrow) as wire:
        with gate.worker_busy(wire):
            small = [enqueue(narrow, wire, sized(200_000)) for _ in range(10)]
            assert small[-1].code() == grpc.StatusCode.UNAVAILABLE
            large = enqueue(narrow, wire, sized(3 * MB))
        assert large.code() == grpc.StatusCode.OK


def test_sequence_whose_client_is_being_refused_does_not_expire(tmp_path):
    for idle in doubling(0.5):
        model = write_model(tmp_path / "last", Last(), idle_timeout=f"{idle}s")
        with Server(model, args=["--device", "cpu", "--max-queue", "2MiB"]) as server, Wire(server) as wire:
            times = [time.monotonic()]
            wire.infer(sized(4, sequence_id=1, sequence_start=True))
            large = wire.begin(sized(3 * MB, **ENDLESS))
            wait_until(lambda: batches_run(server, "last") > 1, "the large request to run")
            while times[-1] < times[0] + 2 * idle:
                times.append(time.monotonic())
                with fails("UNAVAILABLE", "--max-queue"):
                    wire.infer(sized(MB, sequence_id=1))
            large.cancel()
            wait_for_empty_queue(server)
            last = wire.begin(request("last", sequence_id=1, expect_position=1))
            code, times = last.code(), np.array([*times, time.monotonic()])
        # Otherwise the machine was so slow that the sequence was idle after all.
        if max(times[2:] - times[:-2]) < idle:
            assert code == grpc.StatusCode.OK, last.details()
            return


@both_transports
def test_row_that_padding_takes_past_the_limit_is_told_what_it_needs(narrow):
    with Wire(narrow) as wire, fails("RESOURCE_EXHAUSTED", "one row needs 3.8 MiB", "3.3 MiB") as caught:
        wire.infer(sized(12, "padded"))
    assert "fewer rows" not in caught.value.details()
