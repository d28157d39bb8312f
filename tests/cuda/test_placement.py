"""`--device auto` beside a GPU: each model runs where it has a program, on that device's worker."""

import json
import re
import zipfile

import pytest
from cuda.standins import Fake
from harness import run, wait_until
from server.artifacts import package
from server.calls import Sequence, assert_close, f32, fails, infer, normal
from server.compilable import Gru
from server.folders import write_model
from server.gate import Gate
from server.oracle import gru_rollout
from torch import nn

LOOPBACK = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
ONE = {"add": f32([[1]])}


class Anywhere(nn.Module):
    """A running sum. A step adds 1,000 more on a GPU, which shows where it ran."""

    tensors = """
        input = [
            { name = "add", dtype = "float32", shape = [1] },
            { name = "total", dtype = "float32", shape = [1], feed = "sum", init = "zeros" },
        ]
        output = [{ name = "sum", dtype = "float32", shape = [1] }]
    """

    def forward(self, add, total):
        return total + add + (1000 if add.is_cuda else 0)


class CpuOnly(Anywhere):
    def forward(self, add, total):
        if add.is_cuda:
            raise ValueError("no kernel for this device")
        return total + add


def with_programs(folder, *devices):
    """Names the folder's one program in a table, for each of `devices`."""
    table = ", ".join(f'{device} = "model.pt"' for device in devices)
    manifest = folder / "model.toml"
    manifest.write_text(manifest.read_text().replace('"model.pt"', f"{{ {table} }}"))


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return Fake(tmp_path_factory.mktemp("gpu"))


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def models(tmp_path_factory, gate):
    models = tmp_path_factory.mktemp("models")
    write_model(models / "package", Gru(), package=package(Gru()), max_batch=4)
    write_model(models / "anywhere", Anywhere())
    write_model(models / "cpu_only", CpuOnly())
    with_programs(write_model(models / "cpu_table", Anywhere()), "cpu")
    with_programs(write_model(models / "both_table", Anywhere()), "cpu", "cuda")
    with_programs(gate.write_model(models / "gate"), "cpu")
    write_model(models / "versions/1", CpuOnly())
    write_model(models / "versions/2", Anywhere())
    return models


@pytest.fixture(scope="module")
def server(gpu, models):
    with gpu.serve(models, device="auto", args=["--admin", "--stuck-after", "200ms"]) as server:
        yield server
        server.assert_sound()


def status(server):
    return json.loads(run("status", "--json", "--target", server.target).stdout)


def reserved(devices):
    return sum(device["reserved_bytes"] for device in devices)


def total(answer):
    return answer["sum"].item()


@pytest.mark.parametrize(
    ("model", "device", "reason"),
    [
        ("anywhere", "cuda:0", "warms up on the GPU"),
        ("cpu_only", "cpu", "no kernel for this device"),
        ("cpu_table", "cpu", "no program for cuda"),
        ("both_table", "cuda:0", "has a program for cuda"),
    ],
)
def test_a_model_runs_where_it_has_a_program_and_the_log_says_why(server, client, model, device, reason):
    placed = server.wait_for_log("placed", lambda record: record["model"] == model)
    assert placed["device"] == device
    assert reason in placed["reason"]
    assert total(infer(client, model, ONE)) == (1 if device == "cpu" else 1001)


def test_a_package_that_was_compiled_for_a_cpu_runs_there(server, client):
    placed = server.wait_for_log("placed", lambda record: record["model"] == "package")
    assert (placed["device"], placed["reason"]) == ("cpu", "its package was not compiled for cuda")
    x = normal(0, 3, 8)
    assert_close(infer(client, "package", {"x": x}, steps=5)["y"], gru_rollout(Gru(), x, 5))


def test_a_device_that_is_named_is_the_only_one(gpu, models):
    refused = run("serve", models / "package", "--device", "cuda", *LOOPBACK, env=gpu.env)
    assert refused.returncode == 2
    assert "was compiled for the device cpu" in refused.stderr


def test_a_sequence_finds_its_version_on_either_device(client):
    old, new = Sequence(client, "versions", 1), Sequence(client, "versions", 2)
    assert (total(old(ONE, model_version="1")), total(new(ONE))) == (1, 1001)
    assert (total(old(ONE)), total(new(ONE))) == (2, 2002)
    with fails("INVALID_ARGUMENT", "began on version 2"):
        new(ONE, model_version="1")

    # What the name left behind on the CPU must never be taken for its state again.
    assert total(old(ONE, sequence_start=True)) == 1001
    old.end()
    with fails("INVALID_ARGUMENT", "has ended"):
        old(ONE, model_version="1")
    new.end()


def test_live_sequences_outlast_reloads_that_move_their_model(server, client, models):
    sequences = []
    for id, module in enumerate([CpuOnly(), Anywhere(), CpuOnly()], 1):
        write_model(models / "moving", module)
        client.load_model("moving")
        sequences.append(Sequence(client, "moving", id))
        sequences[-1](ONE)
    assert [total(sequence(ONE)) for sequence in sequences] == [2, 2002, 2]
    assert server.metric("stepserve_sequences_active", model="moving") == 3
    client.unload_model("moving")
    wait_until(lambda: server.metric("stepserve_sequences_active", model="moving") == 0, "both to let go")


def test_status_metrics_and_trim_cover_both_devices(server, client):
    for model in ("anywhere", "cpu_only"):
        infer(client, model, ONE)
    before = status(server)
    assert [device["name"] for device in before["devices"]] == ["cuda:0", "cpu"]
    placed = {model["name"]: model["device"] for model in before["models"]}
    assert (placed["anywhere"], placed["cpu_only"], placed["versions"]) == ("cuda:0", "cpu", "cuda:0")
    for device in before["devices"]:
        assert server.metric("stepserve_memory_limit_bytes", device=device["name"]) == device["limit_bytes"]

    trimmed = json.loads(run("trim", "--json", "--target", server.target).stdout)
    after = status(server)["devices"]
    assert trimmed["reserved_bytes_before"] == reserved(before["devices"])
    assert trimmed["reserved_bytes_before"] > trimmed["reserved_bytes_after"] >= reserved(after)
    assert after[1]["reserved_bytes"] < before["devices"][1]["reserved_bytes"]


def test_a_stuck_step_on_the_cpu_fails_the_probes_and_does_not_hold_up_the_gpu(client, wire, gate):
    with gate.worker_busy(wire):
        assert total(infer(client, "anywhere", ONE)) == 1001
        wait_until(lambda: not client.is_server_live(), "the step to count as stuck")
    wait_until(client.is_server_live, "the probe to pass again")


def test_a_drain_waits_for_the_sequences_of_both_devices(gpu, models):
    with gpu.serve(models / "anywhere", models / "cpu_only", device="auto") as server:
        client = server.client()
        on_gpu, on_cpu = Sequence(client, "anywhere", 1), Sequence(client, "cpu_only", 1)
        on_gpu(ONE)
        on_cpu(ONE)
        server.terminate()
        server.wait_for_log("draining")
        on_gpu.end()
        # The drain looks for work several times while a process starts.
        assert status(server)["state"] == "draining"
        assert total(on_cpu(ONE, sequence_end=True)) == 2
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize(("model", "device"), [("cpu_only", "cpu"), ("anywhere", "cuda:0")])
def test_check_audits_a_model_where_a_server_would_run_it(gpu, models, model, device):
    checked = run("check", models / model, "--json", env=gpu.env)
    assert checked.returncode == 0, checked.stderr
    assert json.loads(checked.stdout)["device"] == device


def test_a_package_for_another_compute_capability_is_refused_by_name(gpu, tmp_path):
    folder = write_model(tmp_path / "older", Gru(), package=package(Gru()))
    with zipfile.ZipFile(package(Gru())) as source, zipfile.ZipFile(folder / "model.pt2", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("metadata.json"):
                data = json.dumps(
                    {**json.loads(data), "AOTI_DEVICE_KEY": "cuda", "AOTI_COMPUTE_CAPABILITY": "86"}
                )
            target.writestr(name, data)
    refused = run("serve", folder, *LOOPBACK, env=gpu.env)
    assert refused.returncode == 2
    assert re.search(
        r"model\.pt2 was compiled for compute capability 8\.6 .* this GPU has 9\.0", refused.stderr
    )
