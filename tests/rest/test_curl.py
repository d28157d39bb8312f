"""curl, as a user would type it."""

import json

import pytest
from clients.programs import attempt, program
from harness import PATIENCE, Server
from server.calls import assert_names
from server.certificates import Authority

from rest.peer import COUNT, counting

BODY = json.dumps(counting(steps=2))
SUMS = [1, 10, 2, 20]


def curl(*args, input=""):
    """The body, and what curl says of the exchange."""
    quiet = ["--disable", "--silent", "--noproxy", "*", "--max-time", PATIENCE]
    done = attempt(program("curl"), *quiet, "--write-out", "\n%{json}", *args, input=input)
    assert done.returncode == 0, done.stdout + done.stderr
    body, _, report = done.stdout.rpartition("\n")
    return body, json.loads(report)


def version(report):
    """Some releases of curl give a number, and others a string."""
    return float(report["http_version"])


def data(body):
    return json.loads(body)["outputs"][0]["data"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], 1.1),
        (["--header", "Content-Type: application/json; charset=utf-8"], 1.1),
        (["--header", "Content-Type:"], 1.1),
        (["--header", "Transfer-Encoding: chunked"], 1.1),
        (["--compressed"], 1.1),
        (["--http1.0"], 1),
        # It asks to upgrade, which a server may ignore.
        (["--http2"], 1.1),
        (["--http2-prior-knowledge"], 2),
    ],
    ids=str,
)
def test_a_rollout(server, flags, expected):
    body, report = curl(*flags, f"{server.target}{COUNT}", "--data", BODY)
    assert (data(body), version(report), report["content_type"]) == (SUMS, expected, "application/json")


@pytest.mark.parametrize("protocol", ["--http1.1", "--http2-prior-knowledge"])
def test_a_unix_socket(server, socket_path, protocol):
    assert data(curl(protocol, "--unix-socket", socket_path, f"http://any{COUNT}", "--data", BODY)[0]) == SUMS


@pytest.mark.parametrize("protocol", ["--http1.0", "--http1.1", "--http2-prior-knowledge"])
def test_events(server, protocol):
    body, _ = curl(protocol, "--no-buffer", f"{server.target}{COUNT}_stream", "--data", BODY)
    assert [data(event.removeprefix("data: ")) for event in body.split("\n\n")[:-1]] == [[1, 10], [2, 20]]


def test_a_large_body_is_invited_and_one_that_is_too_large_is_never_sent(server):
    # Without an invitation, curl would wait until its time ran out.
    flags = ["--header", "Expect: 100-continue", "--expect100-timeout", 10 * PATIENCE, "--data-binary", "@-"]
    assert data(curl(*flags, f"{server.target}{COUNT}", input=BODY + " " * (2 << 20))[0]) == SUMS
    body, report = curl(*flags, f"{server.target}{COUNT}", input=" " * (9 << 20))
    assert (report["http_code"], report["size_upload"]) == (413, 0)
    assert_names(json.loads(body)["error"], "--max-message")


def test_http2_delivers_the_refusal_of_a_body_that_it_does_not_read(server):
    flags = ["--http2-prior-knowledge", "--data-binary", "@-"]
    body, report = curl(*flags, f"{server.target}{COUNT}", input=" " * (9 << 20))
    assert report["http_code"] == 413
    assert_names(json.loads(body)["error"], "--max-message")


@pytest.mark.parametrize("protocol", ["--http1.1", "--http2-prior-knowledge"])
@pytest.mark.parametrize(
    ("path", "status"), [("/v2/health/ready", 200), ("/v2/models/counter", 200), ("/v2/models/nobody", 404)]
)
def test_head_is_get_without_the_body(server, protocol, path, status):
    _, report = curl(protocol, "--head", f"{server.target}{path}")
    assert (report["http_code"], report["content_type"], report["size_download"]) == (
        status,
        "application/json",
        0,
    )


def test_a_query_is_ignored(server):
    assert json.loads(curl(f"{server.target}/v2/models/counter?nocache=1")[0])["name"] == "counter"


def test_tls_negotiates_either_version(folder, tmp_path):
    ours = Authority(tmp_path)
    with Server(folder / "counter", args=ours.tls_flags) as server:
        for flag, expected in [("--http2", 2), ("--http1.1", 1.1), ("--no-alpn", 1.1)]:
            body, report = curl(flag, "--cacert", ours.ca, f"https://{server.target}{COUNT}", "--data", BODY)
            assert (data(body), version(report)) == (SUMS, expected)
