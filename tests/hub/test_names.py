"""`hf://` names mean what they mean to huggingface_hub."""

import contextlib

import pytest
from huggingface_hub import parse_hf_uri
from huggingface_hub.errors import HfUriError
from server.refusals import refusal

from hub.mock import REPOSITORY


@pytest.mark.parametrize(
    "uri", ["hf://org/tiny", "hf://models/org/tiny@refs/pr/3", "hf://org/tiny@fix%2Fone/"]
)
def test_a_models_uri_is_served(hub, uri):
    parsed = parse_hf_uri(uri)
    assert (parsed.type, parsed.id, parsed.path_in_repo) == ("model", REPOSITORY, "")
    with hub.server(uri) as server:
        assert server.client().is_model_ready("tiny")
    assert hub.requests[0][1] == (parsed.revision or "main")


@pytest.mark.parametrize(
    "uri", ["hf://tiny", "hf://datasets/tiny", "hf://org/tiny/a", "hf://org/tiny@fix/one"]
)
def test_any_other_uri_is_refused(hub, uri):
    with contextlib.suppress(HfUriError):
        parsed = parse_hf_uri(uri)
        assert parsed.type != "model" or parsed.path_in_repo
    assert "expected a whole model" in refusal(uri, env=hub.env)
    assert not hub.requests
