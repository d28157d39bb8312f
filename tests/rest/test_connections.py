"""Keep-alive, clients that are slow or gone, and which connections a drain closes."""

import contextlib
import itertools
import json
import re
import time

import pytest
from harness import PATIENCE, Server, doubling
from server import http2
from server.calls import assert_names
from server.gauges import batches_run, steady, wait_for_empty_queue, wait_for_sequences, wait_for_value

from rest.peer import COUNT, ENDLESS, Peer, chunk, counting, head, post

GOOD = json.dumps(counting()).encode()


@pytest.mark.parametrize(
    ("method", "path", "status", "word"),
    [
        ("GET", "/", 404, "/"),
        ("POST", "/v2/models/counter/predict", 404, "predict"),
        ("POST", "/v2/models/nobody/infer", 404, "nobody"),
        ("POST", "/v2/models/..%2Fcounter/infer", 404, "../counter"),
        ("GET", COUNT, 405, "POST"),
        ("POST", "/v2/models/counter", 405, "GET"),
        ("DELETE", "/v2/health/live", 405, "GET"),
    ],
)
def test_a_wrong_route_is_named_and_its_body_is_not_taken_for_a_request(peer, method, path, status, word):
    peer.send(head(method, path, {"Content-Length": len(GOOD)}), GOOD)
    reply = peer.reply()
    assert word in reply.error(status)
    assert status != 405 or word in reply.headers["allow"]
    assert peer.post(COUNT, GOOD).data() == [1, 10]


@pytest.mark.parametrize(
    "name", ["%ff", "%", "a%00b", "a%0d%0aSet-Cookie:%20a", "m" * 5000], ids=lambda name: name[:9]
)
def test_an_odd_name_in_a_path_stays_text(peer, name):
    reply = peer.ask("GET", f"/v2/models/{name}")
    assert reply.status in (400, 404) and len(reply.error(reply.status)) < 1500
    assert "set-cookie" not in reply.headers


def test_pipelined_requests_are_answered_in_order(peer):
    last = post(COUNT, GOOD, {"Connection": "close"})
    peer.send(post(COUNT, counting(steps=500, every=500)), post(COUNT, b"{"), head("HEAD", "/v2"), last)
    assert re.findall(rb"HTTP/1.1 (\d+)", peer.rest()) == [b"200", b"400", b"200", b"200"]


def test_a_request_that_begins_like_http2_is_still_understood(peer):
    sent = post(COUNT, GOOD)
    peer.send(sent[:1])
    assert not peer.has_news(0.05)
    peer.send(sent[1:])
    assert peer.reply().data() == [1, 10]


def test_a_head_past_the_limit_is_refused(peer):
    assert peer.ask("GET", "/v2", {"Cookie": "x" * 15_000}).status == 200
    with contextlib.suppress(ConnectionError):
        peer.send(head("GET", "/v2", {"Cookie": "x" * 1_000_000}))
    assert peer.rest()[:12] in (b"HTTP/1.1 431", b"")


def cancelled(server):
    samples = server.samples("stepserve_requests_total")
    return sum(count for labels, count in samples if labels["outcome"] == "cancelled")


@pytest.mark.parametrize("route", ["infer", "infer_stream"])
def test_a_disconnect_cancels_a_request_that_has_nothing_to_send_yet(server, route):
    before, batches = cancelled(server), batches_run(server, "counter")
    with Peer(server.target) as peer:
        peer.send(post(f"/v2/models/counter/{route}", counting(**ENDLESS)))
        wait_for_sequences(server, "counter", 1)
    wait_for_sequences(server, "counter", 0)
    assert batches_run(server, "counter") - batches < ENDLESS["steps"]
    wait_for_value(lambda: cancelled(server), before + 1, "cancelled requests")


def over_http2(stream, path, body):
    fields = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
    return http2.headers(stream, fields) + http2.frame(
        http2.DATA, stream, json.dumps(body).encode(), http2.END_STREAM
    )


def test_an_http2_reset_cancels_its_own_request_on_a_connection_that_also_carries_grpc(server):
    with http2.Peer(server) as peer:
        peer.send(*(over_http2(stream, COUNT, counting(**ENDLESS)) for stream in (1, 3)))
        wait_for_sequences(server, "counter", 2)
        peer.send(http2.frame(http2.RESET, 1, http2.CANCEL.to_bytes(4, "big")))
        wait_for_sequences(server, "counter", 1)
        peer.send(http2.call(5, "ServerMetadata"), http2.frame(http2.DATA, 5, bytes(5), http2.END_STREAM))
        stream, message = peer.first(http2.DATA)
        assert stream == 5 and b"stepserve" in message
    wait_for_sequences(server, "counter", 0)


def impatient(folder, seconds):
    return Server(folder / "counter", args=["--device", "cpu", "--stall-timeout", f"{seconds}s"])


def test_no_slow_sender_holds_a_connection_for_ever(folder):
    announced = head("POST", COUNT, {"Content-Length": 1 << 20})
    chunked = head("POST", COUNT, {"Transfer-Encoding": "chunked"})
    # What each sends at once, and then again and again.
    heads = {
        "half a head": (announced[:30], b""),
        "a head that drips": (announced[:-4], b"0"),
        "half a second head": (announced[:30], b""),
    }
    bodies = {
        "no body": (announced, b""),
        "half a small body": (post(COUNT, GOOD)[:-5], b""),
        "a body that stops": (announced + b" " * 1_000_000, b""),
        "a body that drips": (announced, b" "),
        "chunks that drip": (chunked, chunk(b" ")),
    }
    with impatient(folder, 0.5) as server, contextlib.ExitStack() as stack:
        senders = heads | bodies
        peers = {name: stack.enter_context(Peer(server.target)) for name in senders}
        assert peers["half a second head"].ask("GET", "/v2").status == 200
        for name, peer in peers.items():
            peer.send(senders[name][0])
        give_up = time.monotonic() + PATIENCE / 2
        while waiting := [name for name, peer in peers.items() if not peer.has_news()]:
            assert time.monotonic() < give_up, f"the server is still waiting for {waiting}"
            for name in waiting:
                with contextlib.suppress(ConnectionError):
                    peers[name].send(senders[name][1])
            time.sleep(0.05)
        for name in bodies:
            assert_names(peers[name].reply().error(408), "--stall-timeout")
        for name, peer in peers.items():
            assert peer.rest()[:12] in (b"", b"HTTP/1.1 408"), name
        wait_for_empty_queue(server)


def test_a_steady_sender_an_idle_connection_and_a_long_request_outlast_the_stall_timeout(folder):
    for seconds in doubling(0.4):
        with impatient(folder, seconds) as server, contextlib.ExitStack() as stack:
            steady_sender, idle, running = (stack.enter_context(Peer(server.target)) for _ in range(3))
            assert idle.post(COUNT, GOOD).status == 200
            running.send(post(COUNT, counting(**ENDLESS)))
            times = [time.monotonic()]
            steady_sender.send(head("POST", COUNT, {"Transfer-Encoding": "chunked"}), chunk(GOOD))
            while times[-1] < times[0] + 2 * seconds and not steady_sender.has_news(0.02):
                steady_sender.send(chunk(b" " * 16384))
                times.append(time.monotonic())
            # Otherwise the machine was so slow that the sender stalled after all.
            if max(b - a for a, b in itertools.pairwise([*times, time.monotonic()])) < seconds / 2:
                steady_sender.send(chunk(b""))
                assert steady_sender.reply().data() == idle.post(COUNT, GOOD).data() == [1, 10]
                assert not running.has_news()
                return


def test_a_drain_closes_a_connection_unless_it_has_carried_a_sequence_that_is_still_live(folder):
    with (
        Server(folder / "counter", args=["--drain-timeout", "1h"]) as server,
        contextlib.ExitStack() as stack,
    ):
        silent, stateless, finished, two, joined, last = (
            stack.enter_context(Peer(server.target)) for _ in range(6)
        )

        def step(peer, **parameters):
            reply = peer.post(COUNT, counting(**parameters))
            assert reply.status == 200 and not peer.has_news()

        step(stateless)
        step(finished, sequence_id=1, sequence_start=True, sequence_end=True)
        for peer, id in [(two, 2), (two, 3), (last, 4)]:
            step(peer, sequence_id=id, sequence_start=True)
        step(joined, sequence_id=2)

        server.terminate()
        assert [peer.rest() for peer in (silent, stateless, finished)] == [b""] * 3
        step(joined, sequence_id=2)
        step(two, sequence_id=2, sequence_end=True)
        assert joined.rest() == b""
        assert two.post(COUNT, counting(sequence_id=3, sequence_end=True)).data() == [2, 20]
        assert two.rest() == b""

        with Peer(server.target) as late:
            refusal = late.post(COUNT, GOOD)
            assert_names(refusal.error(503), "draining")
            assert (refusal.headers["stepserve-reason"], late.rest()) == ("stopping", b"")
        for probe, status in [("live", 200), ("ready", 503)]:
            with Peer(server.target) as late:
                assert late.ask("GET", f"/v2/health/{probe}").status == status
        assert last.post(COUNT, counting(sequence_id=4, sequence_end=True)).data() == [2, 20]
        stack.close()
        assert server.wait_for_exit() == 0
        assert "lost" not in server.log_text


def test_a_drain_waits_for_a_slow_reader_of_events(folder):
    with Server(folder / "clock", args=["--drain-timeout", "1h"]) as server, Peer(server.target) as peer:
        peer.send(post("/v2/models/clock/infer_stream", {"parameters": {"steps": 200}}))
        response = peer.response()
        assert steady(lambda: batches_run(server, "clock")) < 200
        server.terminate()
        server.wait_for_log("draining")
        assert response.read().count(b'"outputs"') == 200
        assert peer.rest() == b""
        assert server.wait_for_exit() == 0
