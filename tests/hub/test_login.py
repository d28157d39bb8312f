"""A token from a browser login is renewed, in files that huggingface_hub writes and reads."""

import contextlib
import time

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _auth, _oauth_device

HOUR = 3600
ACTIVE = "Zoë's laptop; #1 [home]"
GRANT = {"access_token": "new", "refresh_token": "next", "expires_in": 720 * HOUR}


@pytest.fixture
def log_in(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(hub.home / "stored_tokens"))

    def log_in(hours_left):
        _auth._save_token("other", "default")
        expires_at = int(time.time()) + hours_left * HOUR
        _auth._save_token("the-old-token", ACTIVE, refresh_token="re+fresh%=", expires_at=expires_at)
        _auth._write_secret(hub.home / "token", "the-old-token")

    return log_in


def test_a_token_is_renewed_once_however_many_servers_start(hub, log_in):
    log_in(hours_left=23)
    hub.token, hub.grant = "new", GRANT
    with contextlib.ExitStack() as stack:
        for server in [stack.enter_context(hub.server(wait=False)) for _ in range(2)]:
            server.wait_for_log("ready")
    _oauth_device.refresh_access_token("re+fresh%=")
    ours, theirs = hub.renewals
    assert ours == theirs

    stored = _auth._read_stored_tokens_full()
    assert int(stored[ACTIVE].pop("expires_at")) == pytest.approx(time.time() + 720 * HOUR, abs=HOUR)
    assert stored == {"default": {"hf_token": "other"}, ACTIVE: {"hf_token": "new", "refresh_token": "next"}}
    assert (hub.home / "token").read_text() == "new"
    assert {(hub.home / name).stat().st_mode & 0o777 for name in ("token", "stored_tokens")} == {0o600}


@pytest.mark.parametrize(("hours_left", "given"), [(26, ""), (-1, "given")])
def test_a_token_that_has_time_or_is_not_in_use_is_left_alone(hub, log_in, hours_left, given):
    log_in(hours_left)
    hub.token = given or "the-old-token"
    hub.serve(HF_TOKEN=given)
    assert not hub.renewals


def test_a_refused_renewal_is_reported_once_and_changes_nothing(hub, log_in):
    log_in(hours_left=1)
    hub.token, hub.grant = "the-old-token", {"error": "invalid_grant"}
    before = (hub.home / "stored_tokens").read_bytes()
    warnings = hub.serve()
    assert warnings.count("hf auth login") == len(hub.renewals) == 1
    assert "the-old-token" not in warnings and "fresh" not in warnings
    assert (hub.home / "stored_tokens").read_bytes() == before
