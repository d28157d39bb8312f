"""Versions, and loading and unloading models while the server runs."""

import shutil

import pytest
import torch
from harness import Server
from torch import nn
from tritonclient.grpc import service_pb2

from server.artifacts import package
from server.calls import Sequence, assert_same, f32, fails, infer
from server.compilable import Gru
from server.folders import save_script, write_manifest, write_model
from server.gauges import MIB, steady, wait_for_baseline, wait_for_sequences, wait_for_value
from server.wire import request

WEIGHT_BYTES = 4 * MIB


class Adder(nn.Module):
    """Adds its amount, and has weights enough to show in the gauges."""

    tensors = """
        input = [{ name = "total", dtype = "float32", shape = [], feed = "sum", init = "zeros" }]
        output = [{ name = "sum", dtype = "float32", shape = [] }]
    """

    def __init__(self, amount):
        super().__init__()
        self.weights = nn.Parameter(torch.full([WEIGHT_BYTES // 4], float(amount)))

    def forward(self, total):
        return total + self.weights[total.long()]


def write_versions(model, *versions):
    for version in versions:
        save_script(Adder(version), model / str(version) / "model.pt")
    write_manifest(model, Adder.tensors, program="model.pt")
    return model


@pytest.fixture(scope="module")
def models(folder):
    write_versions(folder / "versioned", 1, 2, 10)


@pytest.fixture(scope="module")
def server_args():
    return ["--admin"]


def ran(answer):
    return answer.response.model_version, answer["sum"].item()


def test_every_version_is_served_and_the_newest_is_the_largest_number(client):
    answers = [infer(client, "versioned", model_version=version) for version in ("1", "2", "10", "")]
    assert [ran(answer) for answer in answers] == [("1", 1), ("2", 2), ("10", 10), ("10", 10)]
    assert sorted(client.get_model_metadata("versioned").versions, key=int) == ["1", "2", "10"]


def test_statistics_and_index_are_by_version(client):
    def counts(version=""):
        return {
            m.version: m.inference_count
            for m in client.get_inference_statistics("versioned", version).model_stats
        }

    before = steady(counts)
    infer(client, "versioned", model_version="2")
    wait_for_value(counts, before | {"2": before["2"] + 1}, "inference counts")
    assert list(counts("2")) == ["2"]
    index = client.get_model_repository_index().models
    assert {model.version for model in index if model.name == "versioned"} == set(before) == {"1", "2", "10"}


def test_live_sequence_ends_on_its_version_which_is_then_freed(server, client, folder):
    model = write_versions(folder / "swapped", 1)
    client.load_model("swapped")
    baseline = steady(server.active_bytes)
    old = Sequence(client, "swapped", "old")
    assert ran(old()) == ("1", 1)

    shutil.rmtree(model / "1")
    write_versions(model, 2)
    client.load_model("swapped")
    assert ran(Sequence(client, "swapped", "new")(sequence_end=True)) == ("2", 2)
    assert ran(old()) == ("1", 2)
    assert server.active_bytes() >= baseline + WEIGHT_BYTES
    with fails("NOT_FOUND"):
        infer(client, "swapped", model_version="1")

    assert ran(old(sequence_end=True)) == ("1", 3)
    wait_for_baseline(server, baseline)


def test_added_version_takes_new_sequences_and_restarts_but_no_live_one(client, folder):
    model = write_versions(folder / "grown", 1)
    client.load_model("grown")
    sequence = Sequence(client, "grown", 1)
    sequence()
    write_versions(model, 2)
    client.load_model("grown")
    assert [ran(infer(client, "grown", model_version=version)) for version in ("1", "")] == [
        ("1", 1),
        ("2", 2),
    ]
    assert ran(sequence()) == ("1", 2)
    assert ran(sequence(sequence_start=True)) == ("2", 2)
    assert ran(sequence(sequence_end=True)) == ("2", 4)
    with fails("INVALID_ARGUMENT"):
        sequence()


def test_loading_a_loaded_model_reads_its_files_again(client, folder):
    write_model(folder / "edited", Adder(3))
    client.load_model("edited")
    sequence = Sequence(client, "edited", 1)
    sequence()
    write_model(folder / "edited", Adder(50))
    client.load_model("edited")
    assert infer(client, "edited")["sum"].item() == 50
    assert sequence(sequence_end=True)["sum"].item() == 6


def test_unload_frees_the_model_and_load_brings_it_back(server, client, wire, folder):
    baseline = steady(server.active_bytes)
    write_model(folder / "guest", Adder(4))
    client.load_model("guest")
    assert server.active_bytes() >= baseline + WEIGHT_BYTES

    client.unload_model("guest")
    assert not client.is_model_ready("guest")
    with fails("NOT_FOUND", "guest"):
        infer(client, "guest")
    wait_for_value(server.active_bytes, baseline, "active bytes")
    ready = wire.stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True)).models
    assert "versioned" in {model.name for model in ready}
    assert "guest" not in {model.name for model in ready}
    assert all(m.state != "READY" for m in client.get_model_repository_index().models if m.name == "guest")

    client.load_model("guest")
    assert infer(client, "guest")["sum"].item() == 4


def test_rollout_from_before_an_unload_still_counts_as_active(server, client, wire, folder):
    write_model(folder / "returning", Adder(0))
    client.load_model("returning")
    stream = wire.stream(request("returning", steps=10_000_000))
    stream.read()
    client.unload_model("returning")
    client.load_model("returning")
    infer(client, "returning")
    assert server.metric("stepserve_sequences_active", model="returning") == 1
    stream.cancel()
    wait_for_sequences(server, "returning", 0)


def test_kserves_requests_name_the_model_in_field_one_and_get_its_response_fields(client, wire, folder):
    def call(method):
        send = wire.channel.unary_unary(f"/inference.GRPCInferenceService/RepositoryModel{method}")
        return send(b"\x0a\x06kserve")

    write_model(folder / "kserve", Adder(1))
    name_and_true = b"\x0a\x06kserve\x10\x01"
    assert (call("Load"), client.is_model_ready("kserve")) == (name_and_true, True)
    assert (call("Unload"), client.is_model_ready("kserve")) == (name_and_true, False)


def test_uploaded_models_are_unimplemented(client):
    with fails("UNIMPLEMENTED", "config"):
        client.load_model("versioned", config="{}")
    with fails("UNIMPLEMENTED"):
        client.load_model("versioned", files={"file:1/model.pt": b"weights"})


def test_load_finds_nothing_outside_the_served_folder(client, folder, tmp_path_factory):
    outside = write_model(tmp_path_factory.mktemp("outside"), Adder(1))
    for name in ("nobody", f"../{outside.name}", str(outside)):
        with fails("NOT_FOUND"):
            client.load_model(name)


def test_fifty_failed_loads_leak_nothing_and_the_old_version_keeps_serving(server, client, folder):
    model = write_model(folder / "flaky", Adder(5))
    client.load_model("flaky")
    shutil.copy(package(Gru()), model / "model.pt2")
    (model / "cut.pt").write_bytes((model / "model.pt").read_bytes()[: 2 * MIB])
    faults = [
        ("model.pt", Adder.tensors.replace("[] }]", "[3] }]")),
        ("model.pt", Gru.tensors),
        ("model.pt2", Gru.tensors.replace("[16]", "[17]")),
        ("cut.pt", Adder.tensors),
        ("model.pt", "not toml"),
    ]

    def fail_each():
        for program, tensors in faults:
            write_manifest(model, tensors, program=program)
            with fails("INVALID_ARGUMENT"):
                client.load_model("flaky")

    baseline = steady(server.active_bytes)
    fail_each()
    resident = server.resident_bytes()
    for _ in range(9):
        fail_each()
    wait_for_baseline(server, baseline)
    assert server.resident_bytes() - resident < 6 * WEIGHT_BYTES
    assert client.is_server_ready()
    assert_same(infer(client, "flaky", steps=2)["sum"], f32([[5, 10]]))


def test_load_and_unload_need_the_admin_flag(models, folder):
    with Server(folder / "versioned") as server:
        client = server.client()
        for call in (client.load_model, client.unload_model):
            with fails("PERMISSION_DENIED", "--admin"):
                call("versioned")
        assert client.is_model_ready("versioned")


def test_sequence_that_names_its_version_outlives_that_versions_folder(client, folder):
    model = write_versions(folder / "pinned", 1)
    client.load_model("pinned")
    sequence = Sequence(client, "pinned", "old")
    sequence(model_version="1")
    shutil.rmtree(model / "1")
    write_versions(model, 2)
    client.load_model("pinned")
    assert ran(sequence(model_version="1")) == ("1", 2)
    with fails("INVALID_ARGUMENT", "version 1", "version 3"):
        sequence(model_version="3")
    with fails("NOT_FOUND"):
        Sequence(client, "pinned", "new")(model_version="1")
    sequence.end()
