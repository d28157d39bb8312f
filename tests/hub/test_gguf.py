"""One GGUF file of a repository."""

import huggingface_hub
import pytest
from harness import run
from server.refusals import refusal
from text.calls import GREEDY, complete
from text.gguf_files import convert, random_model

from hub.mock import COMMIT, NAME, REPOSITORY, flipped

MODEL = "Tiny-1.5B-F32"
FILE, NESTED = f"{MODEL}.gguf", f"large/{MODEL}.gguf"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    contents = convert(random_model("llama")).write(tmp_path_factory.mktemp("gguf") / FILE).read_bytes()
    return {FILE: contents, NESTED: contents, "Tiny-1.5B-Q2_K.gguf": b"another"}


@pytest.mark.parametrize(
    ("name", "revision", "file"),
    [(f"{NAME}:{FILE}", "main", FILE), (f"{NAME}@refs/pr/3:{NESTED}", "refs/pr/3", NESTED)],
)
def test_only_the_file_is_downloaded_and_it_is_cached_for_huggingface_hub(hub, name, revision, file):
    with hub.server(name) as server:
        assert complete(server.client(), MODEL, "a", GREEDY).tokens
    assert hub.requests[0][1] == revision
    assert {request[2] for request in hub.requests} == {file} and hub.downloads() == [(file, 0)]
    cached = huggingface_hub.try_to_load_from_cache(REPOSITORY, file, hub.home / "hub", revision)
    assert cached == str(hub.snapshot / file)


def test_a_file_that_huggingface_hub_cached_is_served_offline_unless_it_is_damaged(hub):
    huggingface_hub.hf_hub_download(
        REPOSITORY, FILE, endpoint=hub.url, cache_dir=hub.home / "hub", token=False
    )
    hub.requests.clear()
    assert hub.serve(f"hf://{REPOSITORY}/{FILE}", HF_HUB_OFFLINE=1) == ""
    (hub.snapshot / FILE).write_bytes(flipped(hub.files[FILE]))
    assert f"{FILE} is damaged" in refusal(f"{NAME}:{FILE}", env={**hub.env, "HF_HUB_OFFLINE": 1})
    message = refusal(hub.snapshot / FILE)
    assert f"{FILE} is damaged" in message and f"{NAME}@{COMMIT}:{FILE}" in message
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        (NAME, "`hf:ORG/NAME:FILE.gguf`"),
        (f"{NAME}:Q4_K_M", "`:FILE.gguf`"),
        (f"{NAME}:a.gguf", "found no a.gguf"),
    ],
)
def test_a_name_without_one_of_its_files_is_refused(hub, name, phrase):
    result = run("serve", name, "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", env=hub.env)
    assert result.returncode == 2 and phrase in result.stderr, result.stderr
    assert not hub.downloads()
