"""A sequence saved to a file, and restored from one."""

import os
import shutil
import zlib

import numpy as np
import pytest
import safetensors.numpy
from durable.stores import Folder
from harness import ROOT
from server.calls import assert_same, f32
from server.programs import DTYPES

from clients.calls import fails
from stepserve import Client

DRIFT = {"drift": f32([[1, 2, 3, 4], [5, 6, 7, 8]])}
# Each holds the fourth step of `walk` from DRIFT, with 3 members and the seed 11.
FROM_SERVER = ROOT / "tests/samples/snapshot-version-1.safetensors"
FROM_CLIENT = ROOT / "tests/samples/snapshot-version-1-client.safetensors"


def last_three_of_seven(client):
    return client.rollout("walk", DRIFT, steps=7, members=3, seed=11)["place"][:, :, 4:]


def changed(old, new):
    """The client's sample with one change, and a checksum that is right."""
    data = FROM_CLIENT.read_bytes()
    assert data.count(old) == 1
    data = data.replace(old, new)
    at = data.index(b'"checksum":"') + 12
    return data[:at] + b"%08x" % zlib.crc32(data[:at] + b"0" * 8 + data[at + 8 :]) + data[at + 8 :]


@pytest.mark.parametrize(("members", "seed"), [(None, 2**64 - 1), (3, None)])
def test_restored_sequence_continues_with_the_same_bits(client, tmp_path, members, seed):
    with client.sequence("walk", members=members, seed=seed) as sequence:
        with pytest.raises(ValueError, match="no state yet"):
            sequence.save(tmp_path / "state")
        sequence.rollout(DRIFT, steps=4)
        client.sequence("walk", id=sequence.id).save(tmp_path / "state")
        with client.sequence("walk", restore=tmp_path / "state") as restored:
            assert (restored.position, restored.id != sequence.id) == (4, True)
            assert_same(restored.rollout(steps=3)["place"], sequence.rollout(steps=3)["place"])
    assert os.listdir(tmp_path) == ["state"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_saved_as_safetensors_reads_it(server, tmp_path, dtype):
    x = np.array([[0, 1, 100]]).astype(DTYPES[dtype])
    with Client(server.target) as client, client.sequence(dtype) as sequence:
        sequence.step({"x": x})
        sequence.save(tmp_path / "state")
        with client.sequence(dtype, restore=tmp_path / "state") as restored:
            assert_same(restored.step()["y"], x)
    with safetensors.safe_open(tmp_path / "state", "torch") as file:
        assert str(file.get_tensor("state.x").dtype) == f"torch.{dtype}"


@pytest.mark.parametrize("sample", [FROM_SERVER, FROM_CLIENT], ids=["server's", "client's"])
def test_sample_of_version_1_restores(client, sample):
    with client.sequence("walk", restore=sample) as sequence:
        assert_same(sequence.rollout(steps=3)["place"], last_three_of_seven(client))


def test_server_resumes_a_saved_file_and_keeps_a_restored_one_that_is_durable(folder, tmp_path):
    store, id = Folder(tmp_path), 'odd "checksum":"00000000" é'
    with store.serve(folder / "walk") as server, Client(server.target) as client:
        with client.sequence("walk", id=id, restore=FROM_SERVER) as sequence:
            sequence.save(tmp_path / "saved")
        client.sequence("walk", id="kept", restore=FROM_SERVER, durable=True)
        assert store.entries("walk", "kept")
    store.folder_of("walk", id).mkdir(exist_ok=True)
    shutil.copy(tmp_path / "saved", store.folder_of("walk", id) / f"{9:020}.safetensors")
    with store.serve(folder / "walk") as server, Client(server.target) as client:
        assert_same(client.sequence("walk", id=id).rollout(steps=3)["place"], last_three_of_seven(client))


def test_restore_never_restarts_a_sequence_that_has_the_id(client):
    with client.sequence("walk", id="live", restore=FROM_CLIENT) as sequence:
        sequence.step()
        assert client.sequence("walk", id="live", restore=FROM_CLIENT).position == 5


def test_damaged_or_foreign_file_is_named_as_such(client, tmp_path):
    whole, path = FROM_CLIENT.read_bytes(), tmp_path / "state"
    for data, words in [
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged: its checksum is wrong"),
        (whole.replace(b'"position":"4"', b'"position":"5"'), "damaged: its checksum is wrong"),
        (whole[:-10], "damaged: its checksum is wrong"),
        (b"", "is no snapshot"),
        (safetensors.numpy.save({"weight": np.zeros(2)}), "is no snapshot"),
        (changed(b'"format_version":"1"', b'"format_version":"2"'), "format version 2"),
        (changed(b'"walk"', b'"talk"'), "belongs to the model `talk`"),
        (changed(b'"checkpoint"', b'"tombstone" '), "holds no state"),
        (changed(b"[2,3,3,4]", b"[2,3,3,5]"), "malformed"),
        (changed(b'"seeds"', b'"weeds"'), "malformed"),
        (changed(b'"seed":"11"', b'"seed":"12"'), "share its noise"),
        (changed(whole[-14:], whole[-14:-1] + b"\1"), "rows are done"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=f"^cannot restore {path}: .*{words}"):
            client.sequence("walk", restore=path)
    for data, code, words in [
        (changed(b"[2,3,3,4]", b"[2,3,4,3]"), "INVALID_ARGUMENT", "input `path`"),
        (changed(b'"state.path":{"dtype":"F32"', b'"state.path":{"dtype":"I32"'), "INVALID_ARGUMENT", "FP32"),
        (changed(b'"model_version":"1"', b'"model_version":"7"'), "NOT_FOUND", "version 7"),
    ]:
        path.write_bytes(data)
        with fails(code, f"cannot restore {path}", words):
            client.sequence("walk", restore=path)
    client.sequence("walk", restore=path, version=1).close()
    with pytest.raises(ValueError, match=r"members: .* has 3, got 4"):
        client.sequence("walk", restore=FROM_CLIENT, members=4)


def test_save_that_fails_leaves_the_old_file(client, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "state").write_text("old")
    with client.sequence("walk", restore=FROM_CLIENT) as sequence:
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"No space.*/state"):
            sequence.save(tmp_path / "state")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
