"""No damaged file of the hub is served, and nothing that a user changed is lost."""

import hashlib
import shutil

import huggingface_hub
import pytest
from harness import run
from server.refusals import refusal

from hub.mock import COMMIT, NAME, REPOSITORY, WEIGHTS, flipped

TEMPLATE = "chat_template.jinja"


def fill_cache(hub, links=True, listing=False):
    """By huggingface_hub, which keeps a listing of the hashes only when it downloads a whole snapshot."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", not links)
        huggingface_hub.snapshot_download(
            REPOSITORY, endpoint=hub.url, cache_dir=hub.home / "hub", token=False
        )
    assert (hub.snapshot / WEIGHTS).is_symlink() == links
    if not listing:
        shutil.rmtree(hub.folder / "trees")
    hub.requests.clear()


def damage(hub, file):
    (hub.snapshot / file).write_bytes(flipped(hub.files[file]))


def failure(hub):
    result = run("serve", NAME, "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", env=hub.env)
    assert result.returncode in (1, 2), result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("file", "hash"), [(TEMPLATE, "Git id"), (WEIGHTS, "SHA-256")])
def test_a_file_that_arrives_damaged_is_refused(hub, file, hash):
    hub.substitutes[file] = flipped(hub.files[file])
    message = failure(hub)
    assert file in message and f"expected {hash} {hub.etag(file)}" in message
    assert not list(hub.folder.glob(f"blobs/{hub.etag(file)}*"))


def test_a_download_that_resumes_from_damaged_bytes_starts_again(hub):
    (hub.folder / "blobs").mkdir(parents=True)
    for file in (TEMPLATE, WEIGHTS):
        (hub.folder / f"blobs/{hub.etag(file)}.incomplete").write_bytes(b"wrong")
    hub.serve()
    hub.assert_cached()
    assert hub.downloads()[-4:] == [(TEMPLATE, 5), (TEMPLATE, 0), (WEIGHTS, 5), (WEIGHTS, 0)]


@pytest.mark.parametrize("links", [True, False])
def test_damaged_files_in_the_cache_are_named_kept_and_downloaded_again(hub, links):
    fill_cache(hub, links)
    damaged = ["config.json", TEMPLATE, WEIGHTS]
    for file in damaged:
        damage(hub, file)
    warnings = hub.serve()
    hub.assert_cached()
    assert hub.downloads() == [(file, 0) for file in damaged]
    for file in damaged:
        assert f"{hub.snapshot / file} is damaged" in warnings
        assert (hub.folder / f"blobs/{hub.etag(file)}.damaged").read_bytes() == flipped(hub.files[file])
    assert not huggingface_hub.scan_cache_dir(hub.home / "hub").warnings


def test_a_damaged_blob_is_not_reused_for_another_commit(hub):
    fill_cache(hub)
    damage(hub, WEIGHTS)
    hub.snapshot.rename(hub.snapshot.with_name("0" * 40))
    hub.serve()
    hub.assert_cached()


@pytest.mark.parametrize(("links", "request_that_fails"), [(True, "*"), (False, ("GET", WEIGHTS))])
def test_a_damaged_copy_does_not_stand_in_for_a_hub_that_fails(hub, links, request_that_fails):
    fill_cache(hub, links)
    damage(hub, WEIGHTS)
    hub.refusals[request_that_fails] = [(403, {})]
    message = failure(hub)
    assert f"{WEIGHTS} is damaged" in message and "403" in message
    assert (hub.snapshot / WEIGHTS).read_bytes() == flipped(hub.files[WEIGHTS])


@pytest.mark.parametrize("links", [True, False])
def test_damage_is_refused_offline_and_in_a_snapshot_served_as_a_folder(hub, links):
    fill_cache(hub, links, listing=not links)
    damage(hub, WEIGHTS)
    assert f"{WEIGHTS} is damaged" in refusal(NAME, env={**hub.env, "HF_HUB_OFFLINE": 1})
    (hub.home / "tiny").mkdir()
    (hub.home / "tiny/1").symlink_to(hub.snapshot)
    for folder in (hub.snapshot, hub.home / "tiny"):
        message = refusal(folder, env=hub.env)
        assert f"{WEIGHTS} is damaged" in message and f"{NAME}@{COMMIT}" in message
    assert not hub.requests


def test_an_optional_file_whose_blob_is_gone_is_not_taken_for_absent(hub):
    fill_cache(hub)
    (hub.snapshot / TEMPLATE).resolve().unlink()
    assert f"{TEMPLATE} is damaged" in refusal(NAME, env={**hub.env, "HF_HUB_OFFLINE": 1})
    hub.serve()
    hub.assert_cached()


def test_a_file_put_in_place_of_its_link_is_named_and_used(hub):
    fill_cache(hub)
    (hub.snapshot / TEMPLATE).unlink()
    (hub.snapshot / TEMPLATE).write_text("mine")
    (hub.snapshot / "special_tokens_map.json").write_text("{}")
    (warning,) = hub.serve().splitlines()
    assert f"{TEMPLATE} has been replaced" in warning
    assert (hub.snapshot / TEMPLATE).read_text() == "mine" and not hub.downloads()


def test_a_file_whose_hash_is_unknown_is_named_and_used(hub):
    fill_cache(hub, links=False)
    assert f"{WEIGHTS} is not checked" in hub.serve(HF_HUB_OFFLINE=1)


def test_a_blob_in_the_shared_store_goes_by_its_repositorys_name_for_it(hub):
    fill_cache(hub)
    blob, shared = (hub.snapshot / WEIGHTS).resolve(), hub.home / "hub/blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    assert hub.serve() == ""
    damage(hub, WEIGHTS)
    assert f"{WEIGHTS} is damaged" in hub.serve()
    hub.assert_cached()


@pytest.mark.parametrize("algorithm", ["sha1", "md5"])
def test_a_mirror_may_have_etags_of_its_own(hub, algorithm):
    hub.small_etag = lambda contents: hashlib.new(algorithm, contents).hexdigest()
    assert hub.serve() == ""
    hub.assert_cached()
