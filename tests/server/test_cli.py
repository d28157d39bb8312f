"""The command-line clients: `infer`, `status` and `health`."""

import csv
import json
import re
import socket

import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import ROOT, Server, run, wait_until
from torch import nn

from server.calls import f32, fails, infer
from server.folders import write_model
from server.programs import Counter, Echo, Fragile


class Odd(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [-1], max_shape = [4] }]
        output = [{ name = "=../y", dtype = "float32", shape = [-1] }]
    """

    def forward(self, x):
        return x + 1


@pytest.fixture(scope="module")
def models(folder):
    for name, module in {"counter": Counter(), "echo": Echo(), "fragile": Fragile(), "odd": Odd()}.items():
        write_model(folder / name, module, max_batch=4)


@pytest.fixture
def cli(server, tmp_path):
    def call(command, *args, code=0):
        result = run(command, "--target", server.target, *args, cwd=tmp_path)
        assert result.returncode == code, result.stderr
        return result.stdout if code == 0 else result.stderr

    return call


def test_value_written_in_place_is_one_row(cli):
    answer = json.loads(cli("infer", "counter", "-i", "[1, 0.1]", "--steps", 2, "--seed", 5))
    assert answer == {"seed": 5, "step": 0, "outputs": {"sum": [[[1, 0.1], [2, 0.2]]]}}


def test_stream_prints_a_line_for_each_returned_step(cli):
    lines = cli("infer", "counter", "-i", "add=[1,2]", "--steps", 5, "--every", 2, "--stream").splitlines()
    steps = [(line["step"], line["outputs"]["sum"]) for line in map(json.loads, lines)]
    assert steps == [(1, [[2, 4]]), (3, [[4, 8]]), (4, [[5, 10]])]


@pytest.mark.parametrize("delivery", [[], ["--stream"]])
def test_csv_has_a_line_for_each_row_and_step(cli, tmp_path, delivery):
    (tmp_path / "in.csv").write_text("a,b\n1,2\n10,20\n")
    cli("infer", "counter", "-i", "in.csv", "--steps", 3, "--every", 2, "--save", "out.csv", *delivery)
    header, *lines = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["row", "step", "sum[0]", "sum[1]"]
    assert sorted(f32(lines).tolist()) == [[0, 1, 2, 4], [0, 2, 3, 6], [1, 1, 20, 40], [1, 2, 30, 60]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_column_of_a_spreadsheet_is_one_series(cli, tmp_path, encoding):
    text = "Umsätze\r\n\r\nTag;Menge;Preis\r\nMo;1,5;9\r\nDi;;9\r\nMi;3;9\r\n"
    (tmp_path / "in.csv").write_bytes(text.encode(encoding))
    assert json.loads(cli("infer", "echo", "-i", "x=in.csv:menge"))["outputs"] == {"y": [[1.5, None, 3]]}


def test_npy_of_any_layout_is_converted_and_comes_back_as_npy(cli, tmp_path):
    array = np.asfortranarray(np.arange(6, dtype=">f8").reshape(2, 3))
    np.save(tmp_path / "in.npy", array)
    cli("infer", "echo", "-i", "in.npy", "--save", "out.npy")
    saved = np.load(tmp_path / "out.npy")
    assert saved.dtype == np.float32
    np.testing.assert_array_equal(saved, array)


def test_output_name_is_neither_a_path_nor_a_formula(cli, tmp_path):
    cli("infer", "odd", "-i", "[1]", "--save", "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["=..%2Fy.npy"]
    assert cli("infer", "odd", "-i", "[1]", "--format", "csv").startswith("row,step,'=../y[0]\n")


def test_sequence_is_saved_to_a_folder_and_begun_again_from_it(cli):
    cli("infer", "counter", "-i", "[1,2]", "--steps", 3, "--sequence-id", 7, "--sequence-start")
    cli(
        "infer",
        "counter",
        "--steps",
        0,
        "--sequence-id",
        7,
        "--sequence-end",
        "--return-state",
        "--save",
        "s",
    )
    state = ["-i", "add=s/add.npy", "-i", "total=s/total.npy"]
    moved = cli("infer", "counter", *state, "--sequence-id", "b", "--sequence-start", "--position", 3)
    assert (json.loads(moved)["position"], json.loads(moved)["outputs"]) == (4, {"sum": [[4, 8]]})


@pytest.mark.parametrize("total", ['"total": [10, 20]', '"total:float32": [[10, 20]]'])
def test_json_object_gives_several_inputs(cli, total):
    answer = cli("infer", "counter", "-i", f'{{"add": [1, 2], {total}}}')
    assert json.loads(answer)["outputs"] == {"sum": [[11, 22]]}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["counter", "-i", "nothing.npy"], ["nothing.npy", "cannot read"]),
        (["counter", "-i", "[[1,2],[3]]"], ["ragged"]),
        (["counter", "-i", "[1,2,3]"], ["`add`", "[rows, 2]"]),
        (["counter", "-i", "ad=[1,2]"], ["`ad`", "`add`"]),
        (["fragile", "-i", "1.5"], ["1.5", "INT64"]),
        (["counter", "-i", "[1,2]", "--save", "no/such.json"], ["no folder"]),
        (["nope"], ["`nope`", "`counter`"]),
        ([], ["name a model", "`echo`"]),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(cli, args, words):
    message = cli("infer", *args, code=2)
    assert all(word in message for word in words), message


def test_failed_request_exits_with_1_and_keeps_an_earlier_result(cli, tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    assert "raised" in cli("infer", "fragile", "-i", "13", "--save", "out.json", code=1)
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_status_agrees_with_the_metrics(cli, server, client):
    infer(client, "counter", {"add": f32([[1, 1]])}, sequence_id=99, sequence_start=True)
    status = json.loads(cli("status", "--json"))
    [counter] = [model for model in status["models"] if model["name"] == "counter"]
    assert counter["sequences_active"] == server.metric("stepserve_sequences_active", model="counter") > 0
    assert status["devices"][0]["active_bytes"] == server.metric(
        "stepserve_memory_active_bytes", device="cpu"
    )
    assert re.search(rf"^counter +1 +{counter['sequences_active']} +0 ", cli("status"), re.MULTILINE)


def test_health_follows_a_server_through_its_drain(models, folder):
    with Server(folder / "counter") as server:

        def codes():
            return [run("health", "--target", server.target, *flag).returncode for flag in ([], ["--live"])]

        assert codes() == [0, 0]
        assert run(
            "infer", "--target", server.target, "-i", "[1,1]", "--sequence-id", 1, "--sequence-start"
        ).stdout
        server.terminate()
        wait_until(lambda: codes() == [1, 0], "the server to turn unready")


def test_health_gives_up_on_a_server_that_never_answers():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{silent.getsockname()[1]}"
        refused = run("status", "--target", target, "--wait", "0s")
        assert (refused.returncode, target in refused.stderr) == (1, True)
        silent.listen()
        assert run("health", "--target", target, "--timeout", "100ms").returncode == 1


def test_manuals_recipe_moves_a_sequence(models, folder):
    [recipe] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/requests.md").read_text(), re.DOTALL)
    named = ["--name", "model"]
    with Server(folder / "counter", args=named) as first, Server(folder / "counter", args=named) as second:
        here, there = first.client(), second.client()
        infer(here, "model", {"add": f32([[1, 2]])}, sequence_id=7, sequence_start=True)
        exec(recipe, {"here": here, "there": there, "triton": triton})
        assert infer(there, "model", sequence_id=7)["sum"].tolist() == [[2, 4]]
        with fails("INVALID_ARGUMENT", "unknown"):
            infer(here, "model", sequence_id=7)


def test_manuals_recipe_loses_nothing_if_the_new_server_refuses(server, folder):
    [recipe] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/requests.md").read_text(), re.DOTALL)
    with Server(folder / "counter", args=["--name", "model"]) as first:
        here = first.client()
        infer(here, "model", {"add": f32([[1, 2]])}, sequence_id=7, sequence_start=True)
        with fails("NOT_FOUND", "model"):
            exec(recipe, {"here": here, "there": server.client(), "triton": triton})
        assert infer(here, "model", sequence_id=7)["sum"].tolist() == [[2, 4]]
