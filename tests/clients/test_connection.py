"""How the NumPy client reaches a server: Unix sockets, TLS, mutual TLS and a token."""

import socket

import pytest
from harness import PATIENCE, Server
from server.calls import f32
from server.certificates import Authority

from clients.calls import fails
from stepserve import Client

ONE = {"add": f32([[1, 10]])}
TOKEN = "a-token-for-these-tests"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("theirs"))


@pytest.fixture(scope="module")
def encrypted(folder, authority):
    with Server(folder / "counter", args=["--device", "cpu", *authority.tls_flags]) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(folder, authority, tmp_path_factory):
    """It wants both a certificate and a token."""
    token_file = tmp_path_factory.mktemp("token") / "token"
    token_file.write_text(f"{TOKEN}\n")
    args = ["--device", "cpu", "--memory", "1GiB", *authority.mutual_tls_flags, "--token-file", token_file]
    with Server(folder / "counter", folder / "random", args=args) as server:
        yield server


@pytest.fixture
def access(authority):
    files = {"tls_ca": authority.ca, "tls_cert": authority.client_cert, "tls_key": authority.client_key}
    return {**files, "token": f"{TOKEN}\n"}


def step(target, **options):
    with Client(target, **options) as client:
        return client.step("counter", ONE, timeout=PATIENCE)["sum"].tolist()


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "TLS"])
def test_unix_socket_serves_as_a_port_does(folder, authority, tmp_path_factory, tls):
    target = f"unix:{tmp_path_factory.mktemp('socket') / 's'}"
    args = ["--device", "cpu", "--listen", target, *(authority.tls_flags if tls else [])]
    with Server(folder / "counter", args=args):
        assert step(target, tls_ca=authority.ca if tls else None) == [[1, 10]]


def test_tls_checks_the_servers_authority_and_name(encrypted, authority, stranger):
    assert step(encrypted.target, tls_ca=authority.ca) == [[1, 10]]
    assert step(encrypted.target, tls_ca=authority.ca, tls_name="localhost") == [[1, 10]]
    for options in (
        {"tls": True},
        {"tls_ca": stranger.ca},
        {"tls_ca": authority.ca, "tls_name": "other.test"},
    ):
        with fails("UNAVAILABLE", f"cannot connect to {encrypted.target} with TLS"):
            step(encrypted.target, **options)


def test_tls_on_one_side_alone_is_named_as_a_cause(encrypted, server, authority):
    with fails("UNAUTHENTICATED", "needs TLS"):
        step(encrypted.target)
    with fails("UNAVAILABLE", f"cannot connect to {server.target} with TLS"):
        step(server.target, tls_ca=authority.ca)


def test_every_kind_of_call_carries_the_certificate_and_the_token(guarded, access, connect):
    with connect(guarded.target, **access) as client, client.sequence("counter") as sequence:
        client.wait_ready(PATIENCE)
        assert client.map("counter", [[1, 10]])[0]["sum"].tolist() == [[1, 10]]
        assert sequence.step(ONE)["sum"].tolist() == [[1, 10]]
        assert [step["sum"][0, 0] for step in client.stream("counter", ONE, steps=2)] == [1, 2]
        assert len(list(client.generate("random", "Hi", max_tokens=2, ignore_eos=True))) == 2


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"token": None}, "token"),
        ({"token": "wrong"}, "token"),
        ({"tls_cert": None, "tls_key": None}, "certificate"),
    ],
)
def test_missing_credential_is_named(guarded, access, change, word):
    with fails("UNAUTHENTICATED", word):
        step(guarded.target, **access | change)


def test_absent_server_is_named_and_closing_its_sequence_is_quiet(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{reserved.getsockname()[1]}"
        with connect(target) as client, client.sequence("counter") as sequence:  # noqa: SIM117
            with fails("UNAVAILABLE", f"cannot connect to {target} without TLS", "refused"):
                sequence.step(ONE)


def test_wait_ready_says_why_it_gave_up_and_finds_a_server_that_starts_later(
    folder, tmp_path_factory, connect
):
    target = f"unix:{tmp_path_factory.mktemp('socket') / 's'}"
    with connect(target) as client:
        with fails("DEADLINE_EXCEEDED", "not ready after 0.05 s", f"cannot connect to {target}"):
            client.wait_ready(0.05)
        args = ["--device", "cpu", "--listen", target, "--drain-timeout", "600s"]
        with Server(folder / "counter", args=args, wait=False) as server:
            client.wait_ready(PATIENCE)
            client.sequence("counter").step(ONE)
            server.terminate()
            server.wait_for_log("draining")
            with fails("DEADLINE_EXCEEDED", "not ready"):
                client.wait_ready(0)


def test_bad_setting_is_refused_before_connecting(server, access, authority, stranger, tmp_path):
    cases = [
        ({"target": f"http://{server.target}"}, ValueError, "expected HOST:PORT or unix:PATH"),
        ({"tls_key": None}, ValueError, "give both or neither"),
        ({"tls_ca": tmp_path / "absent.pem"}, FileNotFoundError, "absent.pem"),
        ({"tls_ca": authority.client_key}, ValueError, "expected PEM certificates in .*client.key"),
        ({"tls_key": stranger.client_key}, ValueError, "its unencrypted key in .*theirs"),
        ({"token": "two\nlines"}, ValueError, "^token: expected one line of ASCII text$"),
        ({"token": ""}, ValueError, "token: expected"),
    ]
    for change, error, words in cases:
        with pytest.raises(error, match=words):
            Client(**{"target": server.target, **access, **change})
