"""`infer_stream`, which answers with server-sent events."""

import json

import pytest
from server.calls import assert_names
from server.gauges import wait_for_sequences
from server.wire import request

from rest.calls import events
from rest.peer import COUNT, counting, post

STREAM = f"{COUNT}_stream"


def received(peer, path, body):
    peer.send(post(path, body))
    return [json.loads(data) for data in events(peer.response())]


def poisoned(*steps):
    tensor = {"name": "poison", "datatype": "INT64", "shape": [1, len(steps)], "data": steps}
    return {"inputs": [tensor], "parameters": {"steps": len(steps)}}


def test_each_response_is_one_event_and_the_connection_is_kept(peer):
    id = "two\n\ndata: lines\r"
    for _ in range(2):
        answers = received(peer, "/v2/models/twice/versions/1/infer_stream", {"id": id, **counting(steps=3)})
        assert {(a["id"], a["model_name"], a["model_version"]) for a in answers} == {(id, "twice", "1")}
        assert [a["outputs"][0]["data"] for a in answers] == [[1, 10], [2, 20], [3, 30]]
        assert [a["parameters"]["step"] for a in answers] == [0, 1, 2]


def test_an_event_arrives_while_the_rollout_goes_on(server, peer):
    with peer:
        peer.send(post(STREAM, counting(steps=10_000_000, every=1000)))
        response = peer.response()
        assert "no-cache" in response.headers["cache-control"]
        assert json.loads(next(events(response)))["outputs"][0]["data"] == [1000, 10_000]
        wait_for_sequences(server, "counter", 1)
    wait_for_sequences(server, "counter", 0)


@pytest.mark.parametrize(
    ("path", "body", "status", "word"),
    [
        ("/v2/models/nobody/infer_stream", counting(), 404, "nobody"),
        (STREAM, counting(steps=-1), 400, "steps"),
        (STREAM, b"{", 400, "JSON"),
        ("/v2/models/fragile/infer_stream", poisoned(13, 0), 500, "unlucky number"),
    ],
    ids=["unknown", "invalid", "not JSON", "first step"],
)
def test_a_failure_before_the_first_response_is_an_http_error(peer, path, body, status, word):
    assert_names(peer.post(path, body).error(status), word)


def test_a_later_failure_is_the_last_event(peer):
    *steps, failure = received(peer, "/v2/models/fragile/infer_stream", poisoned(0, 0, 13, 0))
    assert [step["outputs"][0]["data"][0] for step in steps] == [1, 2]
    assert failure["code"] == "internal" and failure.keys() <= {"error", "code", "reason"}
    assert_names(failure["error"], "unlucky number")
    assert peer.post(COUNT, counting()).data() == [1, 10]


def test_an_errors_reason_is_the_one_that_grpc_gives(peer, wire):
    refusal = wire.begin(request("counter", sequence_id="absent"))
    reason = dict(refusal.trailing_metadata())["stepserve-reason"]
    for path in (COUNT, STREAM):
        reply = peer.post(path, counting(sequence_id="absent"))
        assert refusal.details() in reply.error(400) and reply.headers["stepserve-reason"] == reason
