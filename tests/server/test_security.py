"""TLS, client certificates and tokens."""

import contextlib
import socket
import tempfile

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from harness import PATIENCE, Server, run, wait_until
from rest.channel import ROUTES
from transports import both_transports, grpc_only, over_http
from transports import channel as connect
from tritonclient.grpc import service_pb2, service_pb2_grpc

from server.calls import Answer, assert_names, assert_same, f32, fails, infer
from server.certificates import Authority
from server.folders import write_model
from server.programs import Counter
from server.refusals import refusal
from server.wire import request

pytestmark = both_transports

ONE = {"add": f32([[1, 1]])}


@pytest.fixture(scope="module")
def model(folder):
    return write_model(folder / "counter", Counter())


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("theirs"))


@pytest.fixture(scope="module")
def methods(model):
    """Every method that the server has, by its own account."""
    with Server(model) as server, grpc.insecure_channel(server.target) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)
        services = [pool.FindServiceByName(name) for name in database.get_services()]
    found = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    assert len(found) > 15
    return found


def step(channel, token=None):
    headers = [("authorization", f"Bearer {token}")] if token else []
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    answer = Answer(stub.ModelInfer(request("counter", ONE), metadata=headers, timeout=PATIENCE))
    assert_same(answer["sum"], ONE["add"])


def works(target, credentials=None, token=None):
    with connect(target, credentials) as channel, contextlib.suppress(grpc.RpcError):
        step(channel, token)
        return True
    return False


def assert_gets_only_health(channel, methods, *words, headers=()):
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    assert stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=PATIENCE).live
    assert stub.ServerReady(service_pb2.ServerReadyRequest(), timeout=PATIENCE).ready
    for method in methods:
        if over_http() and method.rpartition("/")[2] not in ROUTES:
            continue
        if not method.startswith("/grpc.health") and not method.endswith(("/ServerLive", "/ServerReady")):
            with fails("UNAUTHENTICATED", *words):
                channel.unary_unary(method)(b"", metadata=headers, timeout=PATIENCE)


def test_tls_serves_tritonclient_and_gives_plain_text_only_health(model, ours, methods):
    with Server(model, args=ours.tls_flags) as server:
        with Server.client_class(server.target, ssl=True, root_certificates=ours.ca) as client:
            # Many TLS records, so that a missed flush would show.
            sums = infer(client, "counter", ONE, steps=20_000)["sum"]
        assert_same(sums[0, -1], f32([20_000, 20_000]))
        with connect(server.target) as plain:
            assert_gets_only_health(plain, methods, "TLS")


def test_mutual_tls_gives_a_client_without_its_certificate_only_health(model, ours, theirs, methods):
    with Server(model, args=[*ours.mutual_tls_flags, "--admin"]) as server:
        assert works(server.target, ours.trust(as_client_of=ours))
        assert not works(server.target, ours.trust(as_client_of=theirs))
        for credentials in (None, ours.trust()):
            with connect(server.target, credentials) as channel:
                assert_gets_only_health(channel, methods, "certificate")


def test_token_is_needed_for_all_but_health_and_is_never_logged(model, methods, tmp_path):
    (tmp_path / "tokens").write_bytes("\ufefffirst-secret\r\n\r\n second-secret \r\n".encode())
    args = ["--token-file", tmp_path / "tokens", "--admin", "--log-level", "debug"]
    with Server(model, args=args) as server, connect(server.target) as channel:
        step(channel, "first-secret")
        step(channel, "second-secret")
        assert_gets_only_health(channel, methods, "authorization")
        for wrong in ("Bearer first-secre", "Bearer first-secrets", "Bearer ", "Basic first-secret"):
            assert_gets_only_health(channel, methods, "token", headers=[("authorization", wrong)])
        assert "secret" not in server.log_text


@pytest.mark.parametrize("mutual", [False, True])
def test_unix_socket_needs_no_encryption_but_still_the_certificate(model, ours, mutual):
    with tempfile.TemporaryDirectory() as sockets:
        address = f"unix:{sockets}/s"
        with Server(
            model, args=["--listen", address, *(ours.mutual_tls_flags if mutual else ours.tls_flags)]
        ):
            assert works(address) != mutual


@grpc_only
def test_health_takes_only_small_requests_from_strangers(model):
    with Server(model) as server, connect(server.target) as channel, fails("RESOURCE_EXHAUSTED"):
        next(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service="x" * 2000)))


def test_silent_connections_hold_up_no_handshake(model, ours):
    with Server(model, args=ours.tls_flags) as server, contextlib.ExitStack() as stack:
        host, port = server.target.split(":")
        # Taken in turn, each would cost the handshake's timeout.
        for index in range(50):
            stack.enter_context(socket.create_connection((host, int(port)))).sendall(b"\x16" * (index % 2))
        assert works(server.target, ours.trust())


def test_certificates_reload_and_a_half_replaced_pair_changes_nothing(model, ours, theirs, tmp_path):
    live = Authority(tmp_path)
    old = live.trust(as_client_of=live)
    with Server(model, args=live.mutual_tls_flags) as server, connect(server.target, old) as established:
        step(established)
        live.server_cert.write_bytes(theirs.server_cert.read_bytes())
        server.wait_for_log("keeping the old certificates")
        assert works(server.target, old)

        live.server_key.write_bytes(theirs.server_key.read_bytes())
        live.ca.write_bytes(ours.ca.read_bytes())
        wait_until(lambda: works(server.target, theirs.trust(as_client_of=ours)), "the new certificates")
        assert not works(server.target, theirs.trust(as_client_of=live))
        step(established)


def test_tokens_reload_and_an_emptied_file_opens_nothing(model, tmp_path):
    (tokens := tmp_path / "tokens").write_text("old")
    with Server(model, args=["--token-file", tokens]) as server:
        tokens.write_text("")
        server.wait_for_log("keeping the old tokens")
        assert works(server.target, token="old")
        assert not works(server.target)
        tokens.write_text("new\n")
        wait_until(lambda: works(server.target, token="new"), "the new token")
        assert not works(server.target, token="old")


@grpc_only
def test_command_line_clients_bring_their_credentials(model, ours, theirs, tmp_path):
    (tokens := tmp_path / "tokens").write_text("secret\n")
    with Server(model, args=[*ours.mutual_tls_flags, "--token-file", tokens]) as server:
        identity = ["--tls-cert", ours.client_cert, "--tls-key", ours.client_key]
        status = ["status", "--target", server.target, *identity]
        assert "counter" in run(*status, "--tls-ca", ours.ca, "--token-file", tokens).stdout
        for flags, word in [
            (["--tls-ca", ours.ca], "token"),
            (["--tls-ca", theirs.ca], "certificate"),
            (["--tls-ca", ours.ca, "--tls-name", "other.test"], "other.test"),
            (["--tls-ca", tokens], "--tls-ca"),
        ]:
            result = run(*status, *flags)
            assert result.returncode != 0
            assert_names(result.stderr, word)
        # An exec probe inherits the server's variables.
        inherited = {"STEPSERVE_TLS_CERT": ours.server_cert, "STEPSERVE_TLS_KEY": ours.server_key}
        assert run("health", "--target", server.target, env=inherited).returncode == 0


@grpc_only
def test_bad_files_stop_start_up_with_the_flag_and_the_cause(model, ours, theirs, tmp_path):
    (spaced := tmp_path / "spaced").write_text("good\nBearer bad\n")
    (empty := tmp_path / "empty").write_text("\n")
    for flags, words in [
        (["--tls-cert", tmp_path / "absent", "--tls-key", ours.server_key], ["--tls-cert", "No such file"]),
        (["--tls-cert", ours.server_key, "--tls-key", ours.server_key], ["--tls-cert", "PEM"]),
        (["--tls-cert", ours.server_cert, "--tls-key", ours.server_cert], ["--tls-key", "no private key"]),
        (["--tls-cert", ours.server_cert, "--tls-key", theirs.server_key], ["--tls-key", "expected the key"]),
        ([*ours.tls_flags, "--tls-client-ca", empty], ["--tls-client-ca", "no certificate"]),
        (["--tls-client-ca", ours.ca], ["--tls-cert"]),
        (["--token-file", empty], ["--token-file", "empty"]),
        (["--token-file", spaced], ["--token-file", "line 2"]),
    ]:
        assert_names(refusal(model, *flags), *words)
