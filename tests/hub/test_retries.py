"""A hub that limits our rate, or cuts transfers."""

import pytest
from harness import wait_until

from hub.mock import WEIGHTS


@pytest.mark.parametrize(
    ("method", "status", "headers", "wait"),
    [
        ("HEAD", 503, {"retry-after": "3600"}, "1h 1s"),
        ("GET", 429, {"ratelimit": '"resolvers";r=0;t=7200', "retry-after": "5"}, "2h 1s"),
        ("GET", 429, {"ratelimit": '"resolvers";r=9;t=7200', "retry-after": "3600"}, "1h 1s"),
    ],
)
def test_the_hub_says_how_long_to_wait_and_the_wait_does_not_delay_a_stop(hub, method, status, headers, wait):
    hub.refusals[method, WEIGHTS] = [(status, headers)]
    with hub.server(wait=False) as server:
        wait_until(lambda: "trying again" in server.log_text, "the refusal")
        assert f'trying again in {wait}"' in server.log_text
        server.terminate()
        assert server.wait_for_exit() == 0
    assert not (hub.snapshot / WEIGHTS).exists()


def test_a_download_goes_on_after_a_rate_limit(hub):
    hub.refusals["GET", WEIGHTS] = [(429, {"retry-after": "0"})]
    assert "429" in hub.serve()
    hub.assert_cached()


@pytest.mark.parametrize(("file", "states_length"), [(WEIGHTS, True), ("tokenizer.json", False)])
def test_a_download_resumes_for_as_long_as_it_makes_progress(hub, file, states_length):
    size = len(hub.files[file])
    hub.cuts[file], hub.states_length = size // 8 + 1, states_length
    hub.serve()
    hub.assert_cached()
    assert [offset for name, offset in hub.downloads() if name == file] == [*range(0, size, hub.cuts[file])]
