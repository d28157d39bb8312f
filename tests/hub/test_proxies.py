"""A request takes the route that it takes with huggingface_hub's HTTP client."""

import os
from unittest import mock

import httpx2
import pytest
from server.refusals import refusal

from hub.mock import Hub

# ONE and TWO stand for two proxies, and PORT for the hub's port.
CASES = [
    ("hub", {"HTTPS_PROXY": "ONE"}),
    ("ONE", {"HTTP_PROXY": "ONE", "HTTPS_PROXY": "TWO", "ALL_PROXY": "TWO"}),
    ("ONE", {"ALL_PROXY": "ONE", "HTTPS_PROXY": "TWO"}),
    ("ONE", {"http_proxy": "ONE", "HTTP_PROXY": "TWO"}),
    ("hub", {"http_proxy": "", "HTTP_PROXY": "TWO"}),
    # To these rules, 127.0.0.1 is a subdomain of 0.1. So no name has to be resolved.
    ("hub", {"HTTP_PROXY": "ONE", "NO_PROXY": "0.1"}),
    ("hub", {"HTTP_PROXY": "ONE", "NO_PROXY": "localhost, 127.0.0.0/8"}),
    ("hub", {"HTTP_PROXY": "ONE", "NO_PROXY": "127.0.0.1:PORT"}),
    ("ONE", {"HTTP_PROXY": "ONE", "NO_PROXY": "127.0.0.1:1,7.0.0.1,,https://127.0.0.1"}),
    ("hub", {"HTTP_PROXY": "ONE", "no_proxy": "localhost,*", "NO_PROXY": "localhost"}),
]


@pytest.mark.parametrize(("route", "variables"), CASES, ids=str)
def test_the_variables_choose_the_route(hub, route, variables):
    with Hub({}, hub.home) as one, Hub({}, hub.home) as two:
        proxies = {"ONE": one.url, "TWO": two.url}
        env = {
            name: proxies.get(text, text.replace("PORT", str(hub.port))) for name, text in variables.items()
        }
        with mock.patch.dict(os.environ, env, clear=True), httpx2.Client(verify=False) as client:
            client.head(f"{hub.url}/org/absent/resolve/main/config.json")
        assert "no such model" in refusal("hf:org/absent", env={**hub.env, **env})
    servers = {"hub": hub, "ONE": one, "TWO": two}
    assert {name: len(server.requests) for name, server in servers.items() if server.requests} == {route: 2}


def test_a_proxy_that_cannot_be_used_is_named_and_not_bypassed(hub):
    env = {**hub.env, "ALL_PROXY": f"socks5://me:secret@127.0.0.1:{hub.port}"}
    message = refusal("hf:org/absent", env=env)
    assert "ALL_PROXY" in message and "SOCKS" in message and "secret" not in message
    assert not hub.requests
