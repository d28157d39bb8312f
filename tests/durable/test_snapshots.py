"""The files in a store: their format, what is refused, and what expires."""

import os
import shutil
import time
import zlib

import numpy as np
import pytest
import safetensors
from harness import ROOT, wait_until
from server.calls import Sequence, assert_same, f32, fails, infer
from server.ensembles import member_seed
from server.folders import write_model
from server.memory_limit import limited_to
from server.programs import Counter, Walk

from durable.calls import ONE

SAMPLE = ROOT / "tests/samples/snapshot-version-1.safetensors"
DRIFT = {"drift": f32([[1, 2, 3, 4], [5, 6, 7, 8]])}


def store_walk(store, models):
    """The sequence of the sample."""
    with store.serve(models / "walk") as server:
        Sequence(server.client(), "walk", "sample")(DRIFT, steps=4, members=3, seed=11, durable=True)
    [entry] = store.entries("walk", "sample")
    return entry


def with_checksum(data):
    at = data.index(b'"checksum":"') + 12
    digits = b"%08x" % zlib.crc32(data[:at] + b"0" * 8 + data[at + 8 :])
    return data[:at] + digits + data[at + 8 :]


def test_a_snapshot_is_the_safetensors_file_that_the_manual_describes(folder_store, models):
    entry = store_walk(folder_store, models)
    with safetensors.safe_open(entry, "numpy") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert metadata | {"checksum": "", "writer": ""} == {
        "format_version": "1",
        "kind": "closed",
        "model": "walk",
        "model_version": "1",
        "sequence_id": "sample",
        "sequence_id_type": "string",
        "position": "4",
        "seed": "11",
        "checksum": "",
        "writer": "",
    }
    assert with_checksum(entry.read_bytes()) == entry.read_bytes()
    assert tensors.keys() == {"seeds", "done", "state.path", "shared.drift"}
    assert tensors["state.path"].shape == (2, 3, 3, 4)
    assert_same(tensors["shared.drift"], DRIFT["drift"])
    assert_same(tensors["done"], np.zeros((2, 3), bool))
    assert tensors["seeds"].tolist() == [
        [member_seed(11, row, member) for member in range(3)] for row in range(2)
    ]


def test_the_sample_of_version_1_resumes(folder_store, models):
    folder_store.folder_of("walk", "sample").mkdir(parents=True)
    shutil.copy(SAMPLE, folder_store.folder_of("walk", "sample") / f"{1:020}.safetensors")
    with folder_store.serve(models / "walk") as server:
        client = server.client()
        whole = infer(client, "walk", DRIFT, steps=7, members=3, seed=11)["place"]
        assert_same(infer(client, "walk", sequence_id="sample", steps=3)["place"], whole[:, :, 4:])


def test_a_damaged_or_foreign_snapshot_is_refused_by_name_and_kept(folder_store, models):
    entry = store_walk(folder_store, models)
    whole = entry.read_bytes()
    with folder_store.serve(models / "walk") as server:
        client = server.client()
        for data, words in [
            (whole[:-1] + bytes([whole[-1] ^ 1]), "its checksum is wrong"),
            (whole.replace(b'"position":"4"', b'"position":"5"'), "its checksum is wrong"),
            (whole[:-10], "damaged"),
            (b"", "damaged"),
            (whole.replace(b'"format_version":"1"', b'"format_version":"2"'), "format version `2`"),
            (with_checksum(whole.replace(b'"sample"', b'"simple"')), "another sequence"),
            (with_checksum(whole.replace(b'"model_version":"1"', b'"model_version":"7"')), "version 7"),
            (with_checksum(whole.replace(b"state.path", b"state.moth")), "state.moth"),
            (with_checksum(whole.replace(b"[2,3,3,4]", b"[2,3,4,3]")), "the input `path`"),
        ]:
            entry.write_bytes(data)
            for parameters in ({"sequence_id": "sample"}, {"from_sequence": "sample"}):
                with fails("FAILED_PRECONDITION", entry.name, words):
                    infer(client, "walk", **parameters)
            assert [path.read_bytes() for path in folder_store.entries("walk", "sample")] == [data]
        assert server.metric("stepserve_steps_total") == 0
        infer(client, "walk", DRIFT, sequence_id="sample", sequence_start=True, durable=True)
        assert not entry.exists()


def test_a_sequence_resumes_on_its_own_version_and_is_checked_against_it(folder_store, tmp_path):
    class Bounded(Counter):
        tensors = Counter.tensors.replace('init = "zeros"', 'init = "zeros", range = [0, 5]')

    model = tmp_path / "counter"
    write_model(model / "1", Counter(), durable=True)
    with folder_store.serve(model) as server:
        Sequence(server.client(), "counter", 1)(ONE)
    write_model(model / "2", Walk())
    with folder_store.serve(model) as server:
        answer = infer(server.client(), "counter", sequence_id=1)
        assert (answer.response.model_version, answer["sum"].tolist()) == ("1", [[2, 20]])
    write_model(model / "1", Bounded())
    with folder_store.serve(model) as server, fails("INVALID_ARGUMENT", "total", "got 20"):
        infer(server.client(), "counter", sequence_id=1)


@pytest.mark.parametrize("id", ["../../outside", "/etc/x", "a\0b", "é" * 500])
def test_an_id_never_becomes_a_path(folder_store, models, id):
    with folder_store.serve(models / "counter") as server:
        Sequence(server.client(), "counter", id)(ONE, checkpoint=True)
        files = {path for path in folder_store.path.parent.rglob("*") if path.is_file()}
    assert {path.parent for path in files} == {folder_store.path, folder_store.folder_of("counter", id)}


def test_only_what_nobody_has_touched_expires(folder_store, models):
    def age(paths, hours):
        for path in paths:
            os.utime(path, (time.time() - 3600 * hours,) * 2)

    ttl, ids = ["--state-ttl", "10h"], ["old", "ended", "recent", "read"]
    with folder_store.serve(models / "counter") as server:
        for id in ids:
            Sequence(server.client(), "counter", id)(ONE, sequence_end=id == "ended")
    entries = {id: folder_store.entries("counter", id) for id in ids}
    partial = folder_store.folder_of("counter", "recent") / f"{9:020}.safetensors#1"
    foreign = folder_store.path / "sequences/notes.txt"
    age(entries["read"], 9)
    with folder_store.serve(models / "counter", args=ttl) as server:
        infer(server.client(), "counter", sequence_id="read", steps=0)
    partial.touch()
    foreign.touch()
    age([*entries["old"], *entries["ended"], *entries["read"], partial, foreign], 11)
    with folder_store.serve(models / "counter", args=ttl) as server:
        # Partial files go last.
        wait_until(lambda: not partial.exists(), "the sweep")
        assert [id for id in ids if folder_store.folder_of("counter", id).exists()] == ["recent", "read"]
        assert foreign.exists()
        with fails("INVALID_ARGUMENT", "unknown"):
            infer(server.client(), "counter", sequence_id="old")


def test_a_start_whose_snapshot_could_never_be_made_is_refused(folder_store, models, tmp_path):
    folder_store.env = limited_to(1 << 30, tmp_path)
    with folder_store.serve(models / "smoke", args=["--memory", "16GiB"]) as server:
        start = {"sequence_id": 1, "sequence_start": True}
        with fails("RESOURCE_EXHAUSTED", "cannot be durable", "a snapshot takes 1000.0 MiB"):
            infer(server.client(), "smoke", None, ["next[0]"], members=1000, **start)
        assert folder_store.entries("smoke", 1) == []
        infer(server.client(), "smoke", None, ["next[0]"], members=10, checkpoint=True, **start)
