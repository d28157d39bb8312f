"""Which connections a drain sends away, and what a stop says of the work that it loses."""

import signal
import time

import grpc
import pytest
from harness import PATIENCE, Server, wait_until
from transports import both_transports

from server import http2
from server.calls import Sequence, f32, fails
from server.folders import write_model
from server.gate import enqueue
from server.gauges import batches_run, steady, wait_for_sequences
from server.http2 import GOAWAY, HEADERS, PING
from server.programs import Clock, Counter
from server.wire import STATUS_ERRORS, Wire, request

ONE = {"add": f32([[1, 1]])}
ENDLESS = {"steps": 10_000_000, "every": 10_000_000}


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "counter", Counter(), max_batch=4)
    write_model(folder / "clock", Clock())
    gate.write_model(folder / "gate")
    return folder


class Connection(http2.Peer):
    """It never answers GOAWAY's ping, so the server keeps it open and goes on answering its own."""

    streams = 0

    def infer(self, **parameters):
        """The kinds of the frames that came before the answer."""
        self.streams += 1
        stream = 2 * self.streams - 1
        self.send(
            http2.call(stream, "ModelInfer"), http2.message(stream, request("counter", ONE, **parameters))
        )
        kinds = []
        for kind, on, _ in self.frames():
            if (kind, on) == (HEADERS, stream):
                return kinds
            kinds.append(kind)
        raise AssertionError("the connection ended before its answer")

    def has_goaway(self):
        self.send(http2.frame(PING, payload=bytes(8)))
        return GOAWAY in self.until(PING)


def test_goaway_comes_at_once_unless_the_connection_has_carried_a_sequence_that_is_still_live(models):
    with Server(models / "counter", args=["--drain-timeout", "1h"]) as server, Wire(server) as wire:
        _silent, stateless, finished, two, joined = peers = [Connection(server) for _ in range(5)]
        stateless.infer()
        finished.infer(sequence_id=1, sequence_start=True, sequence_end=True)
        for id in (2, 3):
            two.infer(sequence_id=id, sequence_start=True)
        joined.infer(sequence_id=2)
        wire.infer(request("counter", ONE, sequence_id="last", sequence_start=True))
        assert not any(peer.has_goaway() for peer in peers)

        server.terminate()
        server.wait_for_log("draining")
        assert [peer.has_goaway() for peer in peers] == [True, True, True, False, False]
        assert GOAWAY not in two.infer(sequence_id=2)
        wire.infer(request("counter", sequence_id=2, steps=0, sequence_end=True))
        joined.until(GOAWAY)
        assert not two.has_goaway()
        wire.infer(request("counter", sequence_id=3, steps=0, sequence_end=True))
        two.until(GOAWAY)

        # The listener is still open. A newcomer is sent away once it has brought new work, or none.
        with Connection(server) as late:
            assert GOAWAY in late.infer() or late.has_goaway()
        with Connection(server) as idle:
            idle.until(GOAWAY)
        wire.infer(request("counter", sequence_id="last", steps=0, sequence_end=True))
        for peer in peers:
            peer.__exit__()
        assert server.wait_for_exit() == 0
        assert "lost" not in server.log_text


def test_a_stream_whose_first_request_is_refused_has_no_headers_so_that_grpc_may_retry_it(models):
    with Server(models / "counter", args=["--drain-timeout", "1h"]) as server, Wire(server) as wire:
        wire.infer(request("counter", ONE, sequence_id=1, sequence_start=True))
        server.terminate()
        server.wait_for_log("draining")

        def is_refused_without_headers():
            call = wire.stub.ModelStreamInfer(iter([request("counter", ONE)]), PATIENCE, STATUS_ERRORS)
            with fails("UNAVAILABLE", "draining"):
                next(call)
            return (
                "stepserve-reason",
                "stopping",
            ) in call.trailing_metadata() and not call.initial_metadata()

        # The server waits only briefly for the first request, which a busy machine may send later.
        wait_until(is_refused_without_headers, "a refusal without headers", timeout=10)


def lost(server, what, *fields):
    records = [record for record in server.log if record["message"] == f"lost {what}"]
    return sorted(tuple(record.get(field, "") for field in fields) for record in records)


@both_transports
@pytest.mark.parametrize(
    ("stop", "cause"),
    [(signal.SIGTERM, "the drain ran out of time"), (signal.SIGINT, "the server was interrupted")],
    ids=["drain", "interrupt"],
)
def test_each_request_and_sequence_that_a_stop_loses_is_logged_and_counted(models, stop, cause):
    with (
        Server(models, args=["--drain-timeout", "300ms"]) as server,
        Wire(server) as wire,
        Wire(server) as deaf,
    ):
        Sequence(server.client(), "counter", 'idle\n"')(ONE)
        unread = deaf.stream(request("clock", id="unread", steps=50_000))
        wait_until(lambda: batches_run(server, "clock") > 0, "the stream to begin")
        steady(lambda: batches_run(server, "clock"))
        calls = [
            wire.begin(request("counter", ONE, id="running", sequence_id=7, sequence_start=True, **ENDLESS))
        ]
        wait_for_sequences(server, "counter", 2)
        calls.append(enqueue(server, wire, request("counter", id="behind", sequence_id=7)))
        server.process.send_signal(stop)
        assert server.wait_for_exit() == 0
        assert all(call.exception() for call in calls)
        unread.cancel()
        assert lost(server, "a request", "model", "version", "id", "sequence") == [
            ("clock", 1, "unread", ""),
            ("counter", 1, "behind", "7"),
            ("counter", 1, "running", "7"),
        ]
        assert lost(server, "a sequence", "model", "sequence") == [("counter", "7"), ("counter", 'idle\n"')]
        assert lost(server, "work", "model", "requests", "sequences", "cause") == [
            ("clock", 1, 0, cause),
            ("counter", 2, 2, cause),
        ]


@both_transports
def test_losses_are_logged_even_when_a_step_never_returns(models, gate):
    with Server(models, args=["--drain-timeout", "200ms"]) as server, Wire(server) as wire:
        Sequence(server.client(), "counter", "idle")(ONE)
        with gate.held(ticket := gate.ticket()):
            stuck = wire.begin(gate.request(ticket))
            gate.wait_for(ticket)
            server.terminate()
            assert server.wait_for_exit() == 0
        assert stuck.code() == grpc.StatusCode.UNAVAILABLE
        assert lost(server, "work", "model", "requests", "sequences") == [("counter", 0, 1), ("gate", 1, 0)]


def test_a_drain_waits_for_a_streams_last_large_answer_and_logs_it_if_it_is_cut_off(models):
    with (
        Server(models / "clock", args=["--drain-timeout", "4s", "--access-log"]) as server,
        http2.Peer(server) as deaf,
    ):
        deaf.send(http2.call(1, "ModelStreamInfer"), http2.message(1, request("clock", steps=64, chunk=64)))
        server.wait_for_log("request", lambda record: record["outcome"] == "ok")
        began = time.monotonic()
        server.terminate()
        assert server.wait_for_exit() == 0
        # A server that is empty gives its clients only 3 s.
        assert time.monotonic() - began > 3.5
        assert server.wait_for_log("lost an answer that was being sent")["peer"].startswith("127.0.0.1:")


@both_transports
def test_an_unload_logs_the_sequences_that_it_ends(models):
    with Server(models / "counter", args=["--admin"]) as server:
        Sequence(server.client(), "counter", "idle")(ONE)
        server.client().unload_model("counter")
        record = server.wait_for_log("lost a sequence")
        assert (record["model"], record["sequence"]) == ("counter", "idle")
