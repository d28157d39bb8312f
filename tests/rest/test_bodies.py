"""A bad body gets a status and a message that name its fault, in bounded memory."""

import contextlib
import gzip
import json
import random
import socket
import zlib

import pytest
from server.calls import assert_names, f32
from server.gauges import MIB, batches_run, wait_for_empty_queue
from server.memory_limit import grows_less_than

from rest.messages import JSON_LENGTH
from rest.peer import ADD, COUNT, Peer, chunk, counting, head, post

GOOD = json.dumps(counting()).encode()
RAW = f32([1, 10]).tobytes()
CHUNKED = {"Transfer-Encoding": "chunked"}
# What the server may take beside a body of its --max-message.
ROOM = 48 * MIB


def changed(**keys):
    """None removes a key."""
    return {"inputs": [{key: value for key, value in (ADD | keys).items() if value is not None}]}


def binary(size=8, raw=RAW, length=None, **keys):
    text = json.dumps(changed(**{"data": None, "parameters": {"binary_data_size": size}, **keys})).encode()
    return text + raw, {JSON_LENGTH: len(text) if length is None else length}


def nested(depth):
    """A body that is `depth` deep in all."""
    return GOOD.replace(b"[1, 10]", b"[" * (depth - 3) + b"1, 10" + b"]" * (depth - 3))


# What is wrong, the body, its headers, and the words that the error must hold.
INVALID = {
    "empty": (b"", {}, "JSON"),
    "cut short": (GOOD[:-1], {}, "JSON"),
    "text after it": (GOOD + b"x", {}, "JSON"),
    "a form": (b"add=1&steps=2", {}, "JSON"),
    "not UTF-8": (b'{"id": "\xff"}', {}, "UTF-8"),
    "half a character": (b'{"id": "\\ud800", ' + GOOD[1:], {}, "id"),
    "a list": ([ADD], {}, "object"),
    "misspelt key": ({"inputs": [ADD], "paramters": {"steps": 2}}, {}, "paramters"),
    "repeated key": (GOOD[:-1] + b', "inputs": []}', {}, "inputs"),
    "inputs that are no list": ({"inputs": 3}, {}, "inputs"),
    "no name": (changed(name=None), {}, "name"),
    "no datatype": (changed(datatype=None), {}, "add", "datatype"),
    "no shape": (changed(shape=None), {}, "add", "shape"),
    "no data": (changed(data=None), {}, "add", "data"),
    "too few values": (changed(data=[1]), {}, "add", 1),
    "ragged lists": (changed(shape=[2, 2], data=[[1, 2, 3], [4]]), {}, "add", "ragged"),
    "a word for a number": (changed(data=[1, "ten"]), {}, "add", "ten"),
    "a huge shape": (changed(shape=[2**31, 2**31]), {}, "add"),
    "a list for a parameter": (counting(steps=[2]), {}, "steps"),
    "an integer beyond 64 bits": (counting(seed=2**64), {}, "seed"),
    "65 deep": (nested(65), {}, 64),
    "deep lists": (b'{"inputs": ' + b"[" * MIB, {}, 64),
    "deep objects": (b'{"id":' * 100_000, {}, 64),
    "JSON longer than the body": (*binary(length=9999), JSON_LENGTH, 9999),
    "JSON's length that is no number": (*binary(length="many"), JSON_LENGTH, "many"),
    "JSON's length that is negative": (*binary(length=-1), JSON_LENGTH),
    "JSON's length that overflows": (*binary(length=2**64), JSON_LENGTH),
    "JSON's length that is too short": (*binary(length=20), "JSON"),
    "bytes without JSON's length": (binary()[0], {}),
    "a size without bytes": (binary(raw=b"")[0], {}, "add", "binary_data_size"),
    "too few bytes": (*binary(raw=RAW[:7]), "add", 7, 8),
    "bytes left over": (*binary(raw=RAW + bytes(3)), "bytes"),
    "a size that is not the shape's": (*binary(4, RAW[:4]), "add", 4, 8),
    "a negative size": (*binary(-8), "add", "binary_data_size"),
    "a size that overflows": (*binary(2**64 - 1), "add"),
    "bytes and data at once": (*binary(data=[1, 10]), "add", "data"),
    "not gzip": (GOOD, {"Content-Encoding": "gzip"}, "gzip"),
    "not deflate": (GOOD, {"Content-Encoding": "deflate"}, "deflate"),
    "gzip cut short": (gzip.compress(GOOD)[:-6], {"Content-Encoding": "gzip"}, "decompressed"),
    "gzip with a wrong checksum": (gzip.compress(GOOD)[:-8] + bytes(8), {"Content-Encoding": "gzip"}, "gzip"),
}


@pytest.mark.parametrize("case", INVALID)
def test_a_bad_body_is_told_its_fault_and_keeps_its_connection(peer, case):
    body, headers, *words = INVALID[case]
    for path in (COUNT, f"{COUNT}_stream"):
        message = peer.post(path, body, headers).error(400)
        assert_names(message, *words)
        assert len(message) < 500
    assert peer.post(COUNT, GOOD).data() == [1, 10]


VALID = {
    "nested data": (changed(data=[[1, 10]]), {}),
    "64 deep": (nested(64), {}),
    "brackets in a string": ({"id": '\\"' + "[{" * 200, **counting()}, {}),
    "nulls": ({"id": None, "outputs": None, "parameters": None, "inputs": [ADD]}, {}),
    "binary": binary(),
    "JSON's length and no bytes": (GOOD, {JSON_LENGTH: len(GOOD)}),
    "identity": (GOOD, {"Content-Encoding": "identity"}),
    "GZIP": (gzip.compress(GOOD), {"Content-Encoding": "GZIP"}),
    "gzip in two members": (gzip.compress(GOOD[:9]) + gzip.compress(GOOD[9:]), {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("case", VALID)
def test_an_unusual_body_is_understood(peer, case):
    assert peer.post(COUNT, *VALID[case]).data() == [1, 10]


def test_a_compressed_binary_body_may_come_in_chunks_of_a_byte(peer):
    body, headers = binary()
    pieces = [chunk(bytes([byte])) for byte in gzip.compress(body)]
    peer.send(head("POST", COUNT, {**headers, **CHUNKED, "Content-Encoding": "gzip"}), *pieces, chunk(b""))
    assert peer.reply().data() == [1, 10]


@pytest.mark.parametrize("encoding", ["br", "gzip, gzip"])
def test_an_unknown_encoding_is_named(peer, encoding):
    assert_names(peer.post(COUNT, GOOD, {"Content-Encoding": encoding}).error(415), encoding, "deflate")


def test_a_body_may_be_as_large_as_the_limit_and_no_larger(server):
    for headers, pack in [({}, bytes), ({"Content-Encoding": "deflate"}, zlib.compress)]:
        with Peer(server.target) as peer:
            assert peer.post(COUNT, pack(GOOD.ljust(8 * MIB)), headers).data() == [1, 10]
            assert_names(peer.post(COUNT, pack(GOOD.ljust(8 * MIB + 1)), headers).error(413), "--max-message")


def test_tensors_may_not_outgrow_the_limit_that_their_text_fits(peer):
    count = MIB + 1
    wide = {"name": "x", "datatype": "FP64", "shape": [1, count], "data": [0] * count}
    assert_names(peer.post(COUNT, json.dumps({"inputs": [wide]}).encode()).error(413), 8 * count)


@pytest.mark.parametrize("length", [8 * MIB + 1, 2**62])
def test_a_length_past_the_limit_is_refused_before_the_body_comes(peer, length):
    assert_names(peer.ask("POST", COUNT, {"Content-Length": length}).error(413), "--max-message")


def test_chunks_past_the_limit_are_never_held_whole(server, peer):
    with grows_less_than(server, ROOM):
        peer.send(head("POST", COUNT, CHUNKED))
        with contextlib.suppress(ConnectionError):
            for _ in range(128):
                if peer.has_news():
                    break
                peer.send(chunk(b" " * MIB))
        assert_names(peer.reply().error(413), "--max-message")


@pytest.mark.parametrize(("encoding", "window"), [("gzip", 31), ("deflate", 15)])
def test_a_bomb_is_not_unpacked_past_the_limit(server, peer, encoding, window):
    packer = zlib.compressobj(wbits=window)
    first, each = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    with grows_less_than(server, ROOM):
        reply = peer.post(COUNT, first + each * 2000, {"Content-Encoding": encoding})
    assert_names(reply.error(413), "--max-message")


def repeated(before, item, after):
    return before + b",".join([item] * (4 * MIB // (len(item) + 1))) + after


EXPANDING = {
    "inputs": lambda: repeated(b'{"inputs":[', b"{}", b"]}"),
    "outputs": lambda: repeated(b'{"inputs":[],"outputs":[', b'""', b"]}"),
    "keys": lambda: repeated(b"{", b'"":0', b"}"),
    "parameters": lambda: b'{"parameters":{%b}}' % b",".join(b'"%x":0' % n for n in range(400_000)),
    "axes": lambda: repeated(
        b'{"inputs":[{"name":"add","datatype":"FP32","data":[0],"shape":[', b"1", b"]}]}"
    ),
    "wide numbers": lambda: repeated(
        b'{"inputs":[{"name":"add","datatype":"FP64","shape":[1],"data":[', b"0", b"]}]}"
    ),
}


@pytest.mark.parametrize("case", EXPANDING)
def test_json_that_would_expand_is_refused_in_bounded_memory(server, peer, case):
    with grows_less_than(server, ROOM):
        reply = peer.post(COUNT, EXPANDING[case]())
    assert reply.status in (400, 413) and len(reply.error(reply.status)) < 500


@pytest.mark.parametrize(
    "sent",
    [
        post(COUNT, GOOD, {"Content-Length": len(GOOD) + 1}),
        post(COUNT, GOOD, {"Content-Length": 7 * MIB}),
        post(COUNT, GOOD, {"Content-Length": -1}),
        post(COUNT, GOOD, {"content-length": 3}),
        head("POST", COUNT, CHUNKED) + chunk(GOOD),
        head("POST", COUNT, CHUNKED) + chunk(GOOD) + b"zz\r\n",
    ],
    ids=["a byte short", "far short", "negative", "two lengths", "no last chunk", "bad chunk"],
)
def test_a_body_whose_length_is_wrong_never_runs(server, peer, sent):
    before = batches_run(server, "counter")
    peer.send(sent)
    peer.socket.shutdown(socket.SHUT_WR)
    assert peer.rest()[:12] in (b"HTTP/1.1 400", b"")
    wait_for_empty_queue(server)
    assert batches_run(server, "counter") == before


def test_a_length_that_is_too_small_cuts_the_body(peer):
    assert_names(peer.post(COUNT, GOOD, {"Content-Length": 20}).error(400), "JSON")


def test_bodies_with_random_bytes_changed_get_an_answer_or_a_refusal(server, peer):
    originals = [
        (json.dumps(counting(steps=3, every=2) | {"outputs": [{"name": "sum"}]}).encode(), {}),
        binary(),
    ]
    chance, statuses = random.Random(0), set()
    for _ in range(500):
        body, headers = chance.choice(originals)
        body = bytearray(body)
        body[chance.randrange(len(body))] = chance.choice(b'\0\xff"\\[]{},:-.e019 ')
        statuses.add(peer.post(COUNT, bytes(body), headers).status)
    assert statuses == {200, 400}
    server.assert_sound()
