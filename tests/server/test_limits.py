"""Past each limit on connections, streams and messages comes a clear refusal, in bounded memory."""

import contextlib
import stat
import tempfile
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from harness import PATIENCE, Server, run, wait_until
from rest import peer as http1
from torch import nn
from transports import both_transports, over_http
from tritonclient.grpc import service_pb2

from server import http2
from server.calls import assert_names, f32, fails
from server.folders import write_model
from server.gate import enqueue
from server.gauges import MIB, queued_bytes, wait_for_empty_queue, wait_for_sequences
from server.http2 import Peer
from server.memory_limit import grows_less_than
from server.programs import Clock, Counter
from server.refusals import refusal
from server.wire import Wire, request

ONE = {"add": f32([[1, 1]])}
CRAMPED = ["--device", "cpu", "--max-message", "8MiB", "--max-queue", "4MiB"]
SPARE_CONNECTIONS = 64


class Length(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "uint8", shape = [-1], max_shape = [100000000], range = [0, 255] }]
        output = [{ name = "y", dtype = "int64", shape = [] }]
    """

    def forward(self, x):
        return x[:, 0].long() + x.size(1)


def sized(size, **parameters):
    return request("length", {"x": np.zeros((1, size), np.uint8)}, **parameters)


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "counter", Counter(), max_sequences=1)
    write_model(folder / "clock", Clock())
    write_model(folder / "length", Length())


@pytest.fixture(scope="module")
def cramped(models, folder):
    """Nothing counts as stalled here within a test's time."""
    with Server(folder, args=[*CRAMPED, "--stall-timeout", "1h"]) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(models, folder):
    with Server(folder, args=[*CRAMPED, "--stall-timeout", "1ms"]) as server:
        yield server


@pytest.fixture
def two_connections(models, folder):
    with Server(folder / "counter", args=["--device", "cpu", "--max-connections", 2]) as server:
        yield server


def failure(wire, message):
    call = wire.begin(message)
    return None if call.code() == grpc.StatusCode.OK else call


@both_transports
def test_connection_past_the_limit_gets_health_alone_until_another_closes(two_connections):
    with Wire(two_connections) as first, Wire(two_connections) as late:
        with Wire(two_connections) as second:
            for wire in (first, second):
                wire.infer(request("counter", ONE))
            with fails("UNAVAILABLE", "--max-connections", 2):
                late.infer(request("counter", ONE))
            assert run("health", "--target", two_connections.target).returncode == 0
        wait_until(lambda: not failure(late, request("counter", ONE)), "a connection to come free")


@both_transports
def test_silent_connections_are_closed_to_make_room_and_keep_nobody_out(two_connections):
    process = psutil.Process(two_connections.pid)
    with Wire(two_connections) as early, contextlib.ExitStack() as stack:
        endless = early.stream(request("counter", ONE, id="before"))
        assert endless.read().id == "before"
        files = process.num_fds()
        for target in (two_connections.target, two_connections.metrics_target):
            for _ in range(3 * SPARE_CONNECTIONS):
                stack.enter_context(http2.connect(target))
        with Wire(two_connections) as late:
            late.infer(request("counter", ONE))
        assert "stepserve_requests_total" in two_connections.metrics_text()
        wait_until(lambda: process.num_fds() <= files + 2 * SPARE_CONNECTIONS + 1, "the oldest to be closed")
        endless.send(request("counter", ONE, id="after"))
        assert endless.read().id == "after"


def test_more_connections_than_open_files_are_refused_at_start_up(models, folder):
    assert_names(refusal(folder / "counter", "--max-connections", 2**40), "--max-connections", "ulimit")


def test_stream_past_the_limit_is_refused_and_its_connection_lives(server):
    streams = range(1, 2 * 4097, 2)
    with grows_less_than(server, 256 * MIB), Peer(server) as peer:
        peer.send(*(http2.call(stream, "ModelInfer") for stream in streams))
        assert peer.first(http2.RESET) == (streams[-1], http2.REFUSED_STREAM.to_bytes(4, "big"))
        assert peer.is_open()


def open_stream(peer, stream):
    peer.send(http2.call(stream, "ModelStreamInfer"))
    assert peer.first(http2.HEADERS)[0] == stream


def test_idle_stream_takes_under_4_kib(models, folder):
    streams = range(3, 2 * 4000, 2)
    with Server(folder / "counter", args=CRAMPED) as server, Peer(server) as peer:
        open_stream(peer, 1)
        with grows_less_than(server, len(streams) * 4 << 10):
            for stream in streams:
                open_stream(peer, stream)


def test_idle_connection_takes_under_27_kib(models, folder):
    count = 400
    with Server(folder / "counter", args=CRAMPED) as server, contextlib.ExitStack() as stack:
        open_stream(stack.enter_context(Peer(server)), 1)
        with grows_less_than(server, count * 27 << 10):
            for _ in range(count):
                open_stream(stack.enter_context(Peer(server)), 1)


def test_cancelling_a_burst_of_new_calls_does_not_cost_the_connection(server):
    cancel = http2.CANCEL.to_bytes(4, "big")
    with Peer(server) as peer:
        streams = range(1, 1000, 2)
        peer.send(*(http2.call(n, "ModelInfer") + http2.frame(http2.RESET, n, cancel) for n in streams))
        assert peer.is_open()


@contextlib.contextmanager
def stalled_sender(server, size=7 * MIB):
    """Over gRPC it is on a stream, which waits for room rather than be refused."""
    with http1.Peer(server.target) if over_http() else Peer(server) as peer:
        if over_http():
            # The server asks for the body once it has room for it.
            headers = {"Content-Length": size, "Expect": "100-continue"}
            peer.send(http1.head("POST", "/v2/models/length/infer", headers))
            assert peer.socket.recv(100).startswith(b"HTTP/1.1 100")
        else:
            peer.send(http2.call(1, "ModelStreamInfer"), http2.announce(1, size))
        yield peer


def refusal_on_arrival(wire):
    """Tries until the stalled sender has taken its room."""

    def attempt():
        call = failure(wire, sized(2 * MIB))
        return call if call and "on their way in" in call.details() else None

    return wait_until(attempt, "a refusal")


@both_transports
def test_half_sent_message_holds_room_only_against_messages_that_do_not_fit_beside_it(cramped):
    with Wire(cramped) as wire:
        with stalled_sender(cramped):
            with fails("UNAVAILABLE", "--max-queue", "--max-message"):
                refusal_on_arrival(wire).result()
            wait_for_empty_queue(cramped)
            assert wire.infer(sized(500_000))["y"] == 500_000
            if over_http():  # Only a gRPC stream waits for room.
                return
            patient = wire.stream(sized(1, id="small"), sized(2 * MIB, id="large"))
            assert patient.read().id == "small"
        assert [(answer.id, answer["y"]) for answer in patient.finish()] == [("large", 2 * MIB)]


def test_call_to_load_gives_up_its_messages_room_before_the_load(models, folder, gate, tmp_path):
    gated = gate.write_model(tmp_path / "gate")
    with Server(folder, gated, args=[*CRAMPED, "--admin"]) as server, Wire(server) as wire:
        load = service_pb2.RepositoryModelLoadRequest(model_name="gate")
        load.parameters["ignored"].bytes_param = bytes(7 * MIB)
        with gate.warming_up(lambda: wire.stub.RepositoryModelLoad.future(load, timeout=PATIENCE)):
            assert wire.infer(sized(2 * MIB))["y"] == 2 * MIB


def test_only_eight_streams_of_a_connection_wait_for_room(cramped):
    with Wire(cramped) as wire:
        with stalled_sender(cramped, 8 * MIB - 10_000):
            refusal_on_arrival(wire)
            wait_for_empty_queue(cramped)
            assert wire.infer(sized(60_000))["y"] == 60_000
            wait_for_empty_queue(cramped)
            streams = [wire.stream(sized(100_000)) for _ in range(9)]
            (refused,) = wait_until(lambda: [each for each in streams if each.call.done()], "a refusal")
            assert refused.call.code() == grpc.StatusCode.UNAVAILABLE
        for stream in set(streams) - {refused}:
            assert [answer["y"] for answer in stream.finish()] == [100_000]


def test_sender_that_has_stalled_loses_its_connection_once_its_room_is_needed(impatient):
    with Wire(impatient) as wire, stalled_sender(impatient) as peer:

        def is_evicted():
            # Its own connection may go too, since it is no quicker than this server's patience.
            failure(wire, sized(2 * MIB))
            with contextlib.suppress(ConnectionError):
                return not peer.is_open()
            return True

        wait_until(is_evicted, "the stalled connection to be closed")
        impatient.wait_for_log("closed a connection that had stalled in a message")
        wait_until(lambda: not failure(wire, sized(2 * MIB)), "a large request to run")


@contextlib.contextmanager
def unread_answer(server):
    """200 frames of 32 KiB, which is more than the whole queue."""
    wait_for_empty_queue(server)
    with http1.Peer(server.target) if over_http() else Peer(server) as peer:
        if over_http():
            parameters = {"steps": 200, "binary_data_output": True}
            peer.send(http1.post("/v2/models/clock/infer", {"parameters": parameters}))
            assert peer.response().status == 200
        else:
            peer.send(http2.call(1, "ModelInfer"), http2.message(1, request("clock", steps=200)))
            assert peer.first(http2.DATA)
        yield peer


@both_transports
def test_unary_answer_counts_against_the_queue_until_it_has_been_sent(cramped):
    with Wire(cramped) as wire:
        with unread_answer(cramped):
            assert queued_bytes(cramped) >= 200 * 32768
            with fails("UNAVAILABLE", "--max-queue"):
                wire.infer(request("clock", steps=50))
            wire.infer(request("counter", ONE))
        wait_for_empty_queue(cramped)
        wire.infer(request("clock", steps=50))


@both_transports
def test_reader_that_has_stalled_loses_its_connection_once_its_room_is_needed(impatient):
    with Wire(impatient) as wire, unread_answer(impatient) as peer:
        wait_until(lambda: not failure(wire, request("clock", steps=50)), "a request to run")
        assert len(peer.rest()) < 199 * 32768 if over_http() else peer.first(http2.PING) is None


@both_transports
@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_message_far_past_the_limit_is_never_held_whole(cramped, compression):
    refused = fails("RESOURCE_EXHAUSTED", "--max-message")
    with Wire(cramped) as wire, grows_less_than(cramped, 48 * MIB), refused:
        wire.stub.ModelInfer(sized(96 * MIB), PATIENCE, compression=compression)


@both_transports
def test_rows_past_the_limit_are_refused(server, wire):
    rows = (1 << 20) + 1
    with grows_less_than(server, 32 * MIB), fails("INVALID_ARGUMENT", rows, rows - 1):
        wire.infer(request("length", {"x": np.zeros((rows, 1), np.uint8)}))


def test_integers_past_the_limit_are_refused_before_they_are_decoded(server, wire):
    # Input 5 of the request, whose shape is field 3: 2^25 sizes of a byte each, and of eight once decoded.
    shape = b"\x1a\x80\x80\x80\x10" + bytes(1 << 25)
    infer = wire.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    with grows_less_than(server, 128 * MIB), fails("RESOURCE_EXHAUSTED", 1 << 24, "integers"):
        infer(b"\x2a\x85\x80\x80\x10" + shape)


def test_id_past_the_limit_is_refused_and_echoed_only_in_part(wire):
    fits, too_long = wire.stream(*(request("counter", ONE, id="é" * n) for n in (512, 100_000))).finish()
    assert (fits.id, fits.error) == ("é" * 512, "")
    assert too_long.id == "é" * 512
    assert_names(too_long.error, "id", 1024, 200_000)


def test_name_of_an_unknown_model_is_echoed_only_in_part(wire):
    (answer,) = wire.stream(request("m" * MIB, ONE)).finish()
    assert "unknown model" in answer.error and answer.response.model_name == "m" * 1024


@both_transports
def test_parameter_text_past_the_limit_is_refused(wire):
    wire.infer(request("counter", ONE, note="x" * (MIB - len("note") - len("add"))))
    with fails("INVALID_ARGUMENT", "parameters", MIB):
        wire.infer(request("counter", ONE, note="x" * MIB))


@both_transports
def test_waiting_requests_do_not_keep_the_text_of_their_parameters(server, wire):
    endless = wire.begin(request("counter", ONE, steps=10_000_000, every=10_000_000))
    wait_for_sequences(server, "counter", 1)
    padded = request("counter", ONE, steps=2, note="x" * 1_000_000)
    with grows_less_than(server, 40 * MIB):
        calls = [enqueue(server, wire, padded) for _ in range(100)]
        assert not any(call.done() for call in calls)
    endless.cancel()
    assert all(call.code() == grpc.StatusCode.OK for call in calls)


@both_transports
def test_message_past_the_limit_is_not_recorded(models, folder, tmp_path):
    path, noise = tmp_path / "run.mcap", np.random.default_rng(0).integers(0, 256, (1, 9 * MIB), np.uint8)
    with Server(folder / "length", args=[*CRAMPED, "--record", path]) as server, Wire(server) as wire:
        wire.infer(request("length", {"x": noise[:, : 7 * MIB]}))
        with fails("RESOURCE_EXHAUSTED", "--max-message"):
            wire.infer(request("length", {"x": noise}))
    assert 7 * MIB < path.stat().st_size < 8 * MIB


@pytest.mark.parametrize(("flags", "mode"), [([], 0o660), (["--socket-mode", "666"], 0o666)])
def test_socket_has_its_mode_whatever_the_umask(models, folder, flags, mode):
    with tempfile.TemporaryDirectory() as sockets:
        path = Path(sockets, "s")
        with Server(folder / "counter", args=["--listen", f"unix:{path}", *flags], wait=False):
            assert stat.S_IMODE(path.stat().st_mode) == mode
