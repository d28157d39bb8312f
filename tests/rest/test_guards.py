"""A web page cannot drive a server on its visitor's machine: `Origin`, CORS and `Host`."""

import itertools
import json

import grpc
import pytest
from harness import PATIENCE, Server
from server import http2
from server.calls import assert_names, f32
from server.certificates import Authority
from server.gauges import batches_run
from server.refusals import refusal
from server.wire import request
from tritonclient.grpc import service_pb2_grpc

from rest.channel import ROUTES, connect
from rest.peer import COUNT, Peer, counting

LISTED, STRANGER = "https://app.test", "https://stranger.test"
HEALTH = ["/v2/health/live", "/v2/health/ready"]
OTHERS = [
    "GET /v2/models",
    "GET /v1/models",
    "POST /v1/completions",
    "POST /v1/chat/completions",
    "POST /tokenize",
    "POST /detokenize",
]
GUARDED = [
    route.format(model="/counter").split() for route in [*ROUTES.values(), *OTHERS] if "/health/" not in route
]
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-own",
}
# What a page sends from another site, and after it has pointed its own name at this machine.
PAGES = {"--allow-origin": {"Origin": STRANGER}, "--allow-host": {"Host": "stranger.test:8001"}}


def words(header):
    return {word.strip().lower() for word in header.split(",")}


@pytest.fixture(scope="module")
def locked(folder, tmp_path_factory):
    (tokens := tmp_path_factory.mktemp("tokens") / "tokens").write_text("secret\n")
    with Server(folder / "counter", args=["--token-file", tokens, "--allow-origin", LISTED]) as server:
        yield server


@pytest.mark.parametrize("flag", PAGES)
def test_a_page_is_refused_on_every_route_but_health(server, flag):
    with Peer(server.target) as peer:
        for method, path in GUARDED:
            reply = peer.ask(method, path, PAGES[flag])
            assert reply.status == 403 and flag.encode() in reply.body and b"stranger.test" in reply.body, (
                path
            )
            assert "access-control-allow-origin" not in reply.headers
        assert [peer.ask("GET", path, PAGES[flag]).status for path in HEALTH] == [200, 200]


def test_by_default_no_origin_is_allowed_and_a_star_allows_all_but_no_host(folder):
    with Server(folder / "counter") as server, Peer(server.target) as peer:
        for origin in (LISTED, f"http://{server.target}"):
            assert_names(peer.post(COUNT, counting(), {"Origin": origin}).error(403), "--allow-origin")
    with Server(folder / "counter", args=["--allow-origin", "*"]) as server, Peer(server.target) as peer:
        reply = peer.post(COUNT, counting(), {"Origin": STRANGER})
        assert reply.data() == [1, 10] and reply.headers["access-control-allow-origin"] in ("*", STRANGER)
        assert_names(peer.post(COUNT, counting(), PAGES["--allow-host"]).error(403), "--allow-host")


@pytest.mark.parametrize(
    "origin",
    [
        "null",
        "",
        "*",
        "http://app.test",
        "https://app.test:444",
        "https://app.test.stranger.test",
        "https://myapp.test",
        "http://localhost",
        "https://é.test",
    ],
)
def test_an_origin_must_match_whole(peer, origin):
    peer.post(COUNT, counting(), {"Origin": origin}).error(403)
    assert peer.ask("OPTIONS", COUNT, {"Origin": origin, **PREFLIGHT}).status == 403


@pytest.mark.parametrize("origin", [LISTED, "http://localhost:3000"])
def test_a_listed_origin_may_read_answers_events_and_errors(peer, origin):
    for path, status in [
        (COUNT, 200),
        (f"{COUNT}_stream", 200),
        ("/v2/models/nobody/infer", 404),
        ("/nowhere", 404),
    ]:
        reply = peer.post(path, counting(), {"Origin": origin})
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, origin)
        assert "origin" in words(reply.headers["vary"])
        exposed = words(reply.headers["access-control-expose-headers"])
        assert "*" in exposed or {"stepserve-code", "inference-header-content-length"} <= exposed
    assert "access-control-allow-origin" not in peer.post(COUNT, counting()).headers


def test_a_preflight_needs_no_token_and_the_request_still_does(locked):
    with Peer(locked.target) as peer:
        reply = peer.ask("OPTIONS", COUNT, {"Origin": LISTED, **PREFLIGHT})
        assert reply.status in (200, 204) and reply.headers["access-control-allow-origin"] == LISTED
        assert "post" in words(reply.headers["access-control-allow-methods"])
        assert {"authorization", "content-type", "x-own"} <= words(
            reply.headers["access-control-allow-headers"]
        )

        reply = peer.post(COUNT, counting(), {"Origin": LISTED, **PREFLIGHT})
        assert_names(reply.error(401), "token")
        assert reply.headers["access-control-allow-origin"] == LISTED
        for origin, status in [(LISTED, 200), (STRANGER, 403)]:
            assert (
                peer.post(COUNT, counting(), {"Origin": origin, "Authorization": "Bearer secret"}).status
                == status
            )


def test_every_route_but_health_needs_the_token(locked):
    with Peer(locked.target) as peer:
        for method, path in GUARDED:
            reply = peer.ask(method, path)
            assert reply.status == 401 and reply.headers["www-authenticate"].startswith("Bearer"), path


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "LocalHost:8001",
        "127.0.0.1:1",
        "192.0.2.7",
        "[::1]",
        "[::1]:8001",
        "models.test:443",
        "Other.Test",
    ],
)
def test_localhost_an_address_and_a_listed_name_are_hosts(peer, host):
    assert peer.post(COUNT, counting(), {"Host": host}).data() == [1, 10]


@pytest.mark.parametrize(
    "host",
    [
        "localhost.stranger.test",
        "127.0.0.1.stranger.test",
        "notlocalhost",
        "a.models.test",
        "localhost@stranger.test",
        "é.test",
    ],
)
def test_a_host_must_match_whole(peer, host):
    assert_names(peer.post(COUNT, counting(), {"Host": host}).error(403), "--allow-host")


def test_a_listed_origin_does_not_excuse_its_host(peer):
    peer.post(COUNT, counting(), {"Origin": LISTED, "Host": "app.test"}).error(403)


def test_a_server_that_demands_credentials_takes_any_host(locked, folder, tmp_path):
    named = PAGES["--allow-host"]
    with Peer(locked.target) as peer:
        assert peer.post(COUNT, counting(), {**named, "Authorization": "Bearer secret"}).data() == [1, 10]
    ours = Authority(tmp_path)
    with Server(folder / "counter", args=ours.mutual_tls_flags) as server:
        connection = connect(server.target, ours.context(as_client_of=ours))
        connection.request("GET", "/v2", headers=named)
        assert connection.getresponse().status == 200
        connection.close()


def test_unix_sockets_and_grpc_are_exempt(server, socket_path):
    with Peer(f"unix:{socket_path}") as peer:
        assert peer.post(COUNT, counting(), {"Origin": STRANGER, "Host": "stranger.test"}).data() == [1, 10]
    with grpc.insecure_channel(server.target, [("grpc.default_authority", "stranger.test")]) as channel:
        stub, message = (
            service_pb2_grpc.GRPCInferenceServiceStub(channel),
            request("counter", {"add": f32([[1, 1]])}),
        )
        assert stub.ModelInfer(message, PATIENCE, [("origin", STRANGER)]).model_name == "counter"


GRPC_PATH = "/inference.GRPCInferenceService/ModelInfer"
TYPES = [
    None,
    "text/plain",
    "application/grpc",
    "application/grpc+proto",
    "application/grpc-web",
    "text/plain; a=application/grpc",
]


def payloads():
    """A path, and a body that would run there."""
    message = request("counter", {"add": f32([[1, 1]])}).SerializeToString()
    body = json.dumps(counting()).encode()
    yield GRPC_PATH, b"\0" + len(message).to_bytes(4, "big") + message
    for path in (
        COUNT,
        f"{COUNT}?/v2/health/live",
        f"/v2/health/live/../../..{COUNT}",
        "/v2/health/..%2Fmodels/counter/infer",
        f"/{COUNT}",
    ):
        yield path, body


@pytest.mark.parametrize("flag", PAGES)
def test_no_content_type_or_path_gets_a_page_past_the_guards(server, flag):
    before = batches_run(server, "counter")
    for (path, body), kind in itertools.product(payloads(), TYPES):
        with Peer(server.target) as peer:
            assert peer.post(path, body, {"Content-Type": kind, **PAGES[flag]}).status == 403, (path, kind)
    assert batches_run(server, "counter") == before


@pytest.mark.parametrize("page", [{"origin": STRANGER}, {":authority": "stranger.test"}], ids=str)
def test_nor_over_http2(server, page):
    """A browser must ask before it sends gRPC's content type, so only that makes a call gRPC's."""
    before, streams = batches_run(server, "counter"), itertools.count(1, 2)
    with http2.Peer(server) as peer:
        for (path, body), kind in itertools.product(payloads(), TYPES):
            if path == GRPC_PATH and str(kind).startswith("application/grpc"):
                continue
            fields = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path, **page}
            fields |= {"content-type": kind} if kind else {}
            stream = next(streams)
            peer.send(http2.headers(stream, fields), http2.frame(http2.DATA, stream, body, http2.END_STREAM))
            assert peer.first(http2.HEADERS)[0] == stream
    assert batches_run(server, "counter") == before


@pytest.mark.parametrize(
    ("flag", "value"), [("--allow-origin", "app.test"), ("--allow-host", "https://models.test")]
)
def test_a_value_that_could_never_match_stops_start_up(folder, flag, value):
    assert_names(refusal(folder / "counter", flag, value), flag, value)
