"""`infer --members`, `--output`, `--from-sequence` and `--save FILE.zarr`."""

import csv
import io
import json
import os
import pty
import subprocess

import numpy as np
import pytest
import xarray
from harness import BINARY, environment, run, wait_until

from server.calls import assert_same, f32, infer, normal
from server.ensembles import Race, Weather
from server.folders import write_model
from server.programs import DTYPES, Clock, Echo, Reverse

pytestmark = pytest.mark.filterwarnings("error:.*(metadata|[Zz]arr)")


class Reserved(Echo):
    tensors = Echo.tensors.replace('"y"', '"step"')


class OwnSeeds(Echo):
    tensors = Echo.tensors.replace('"y"', '"member_seeds"')


@pytest.fixture(scope="module")
def models(folder):
    for name, module in {
        "weather": Weather(),
        "race": Race(),
        "clock": Clock(),
        "reserved": Reserved(),
        "own-seeds": OwnSeeds(),
    }.items():
        write_model(folder / name, module, max_batch=4)
    write_model(folder / "bfloat16", Reverse("bfloat16"))


@pytest.fixture
def cli(server, tmp_path):
    def call(*args, code=0):
        result = run("infer", "--target", server.target, *args, cwd=tmp_path)
        assert result.returncode == code, result.stderr
        return result.stdout if code == 0 else result.stderr

    return call


def test_an_ensemble_opens_in_xarray(cli, client, tmp_path):
    heat = normal(0, 2, 3, 4, 5)
    np.save(tmp_path / "heat.npy", heat)
    names = ["field", "field[0,:,::2]:q0.9", "wet:sum_steps", "wet[1]", "coarse[:0]", "member_seeds", "air"]
    flags = [word for name in names for word in ("--output", name)]
    cli(
        "weather",
        "-i",
        "heat.npy",
        "--members",
        3,
        "--steps",
        11,
        "--every",
        3,
        "--seed",
        4,
        *flags,
        "--save",
        "e.zarr",
    )

    saved = xarray.open_zarr(tmp_path / "e.zarr")
    answer = infer(client, "weather", {"heat": heat}, names, members=3, steps=11, every=3, seed=4)
    for name in names:
        assert_same(saved[name].values, answer[name])
    assert saved["field"].dims == ("row", "member", "step", "field_0", "field_1", "field_2")
    assert saved[names[1]].dims[:2] == ("row", "step")
    assert saved["member_seeds"].dims == ("row", "member")
    assert saved["air"].dims[:3] == ("row", "member", "air_0")
    assert (saved["step"].values.tolist(), saved.attrs["seed"]) == ([2, 5, 8, 10], 4)


@pytest.mark.parametrize("outputs", [[], ["-o", "frame[:2]"]])
def test_returned_state_has_no_step_axis_however_few_the_steps(cli, tmp_path, outputs):
    def dimensions(steps):
        cli("clock", *outputs, "--steps", steps, "--return-state", "--save", "clock.zarr")
        return {name: array.dims for name, array in xarray.open_zarr(tmp_path / "clock.zarr").items()}

    one = dimensions(1)
    assert one == dimensions(2)
    assert {"step" in dims for dims in one.values()} == {True, False}


def test_steps_fill_many_chunks_and_a_second_run_replaces_the_first(cli, tmp_path):
    for steps in (100, 70):
        cli("clock", "--steps", steps, "--save", "clock.zarr")
        for consolidated in (True, False):
            frames = xarray.open_zarr(tmp_path / "clock.zarr", consolidated=consolidated)["frame"]
            assert_same(frames.values, np.broadcast_to(f32(range(1, steps + 1))[:, None], (1, steps, 8192)))
        assert len(list(tmp_path.glob("clock.zarr/frame/c.*"))) == -(-steps // 32)


def test_a_store_is_whole_when_its_writer_is_killed(server, tmp_path):
    path = tmp_path / "clock.zarr"
    command = [BINARY, "infer", "clock", "--target", server.target, "-o", "frame[:2]", "--steps", "1000000"]

    def steps():
        return (path / "zarr.json").exists() and xarray.open_zarr(path).sizes["step"]

    with subprocess.Popen([*command, "--every", "10", "--save", path], env=environment()) as writer:
        try:
            wait_until(lambda: steps() > 1, "steps to be saved")
        finally:
            writer.kill()
    saved = xarray.open_zarr(path)
    assert_same(saved["frame[:2]"].values[0, :, 1], f32(saved["step"] + 1))


def test_the_steps_before_a_failure_are_saved(cli, tmp_path):
    speed = json.dumps([[[1, 1], [1, 1], [1, 1], [13, 13]]])
    assert "unlucky" in cli("race", "-i", speed, "--steps", 4, "--save", "race.zarr", code=1)
    saved = xarray.open_zarr(tmp_path / "race.zarr")
    assert (saved["moved"].values[0, :, 0].tolist(), saved["steps_run"].values.tolist()) == ([1, 2, 3], [3])


def test_what_zarr_lacks_or_reserves(cli, tmp_path):
    cli("reserved", "-i", "[1, 2]", "--save", "a.zarr")
    assert xarray.open_zarr(tmp_path / "a.zarr")["output_step"].values.tolist() == [[[1, 2]]]
    cli("bfloat16", "-i", "[1, 2, 3]", "--save", "b.zarr")
    assert_same(xarray.open_zarr(tmp_path / "b.zarr")["y"].values, np.array([[[3, 2, 1]]], DTYPES["float32"]))


def test_another_store_or_an_earlier_result_is_not_lost(cli, tmp_path):
    (tmp_path / "theirs.zarr").mkdir()
    (tmp_path / "theirs.zarr/zarr.json").write_text('{"attributes": {}}')
    assert "not a store that stepserve wrote" in cli("clock", "--save", "theirs.zarr", code=2)
    cli("clock", "--save", "ours.zarr")
    assert "unknown output" in cli("clock", "-o", "nothing", "--save", "ours.zarr", code=2)
    assert xarray.open_zarr(tmp_path / "ours.zarr").sizes["step"] == 1


def test_a_terminal_gets_a_progress_bar(server, tmp_path):
    reader, terminal = pty.openpty()
    command = [
        BINARY,
        "infer",
        "clock",
        "--target",
        server.target,
        "--steps",
        "5",
        "--save",
        tmp_path / "c.zarr",
    ]
    subprocess.run(command, env=environment({"TERM": "xterm"}), stderr=terminal, check=True)
    assert "/5 steps" in os.read(reader, 1 << 16).decode()
    os.close(reader)
    os.close(terminal)


def test_csv_has_a_line_for_each_member_and_step(cli):
    names = ["-o", "moved[0]", "-o", "moved[0]:max", "-o", "steps_run"]
    text = cli(
        "race",
        "-i",
        "[[[[1, 0], [1, 0]], [[2, 0], [2, 0]]]]",
        "--members",
        2,
        "--steps",
        2,
        *names,
        "--format",
        "csv",
    )
    assert list(csv.reader(io.StringIO(text))) == [
        ["row", "member", "step", "moved[0]", "moved[0]:max", "steps_run"],
        ["0", "0", "0", "1.0", "2.0", "2"],
        ["0", "0", "1", "2.0", "4.0", "2"],
        ["0", "1", "0", "2.0", "2.0", "2"],
        ["0", "1", "1", "4.0", "4.0", "2"],
    ]


def test_a_branch(cli):
    cli("race", "-i", "[1, 2]", "--sequence-id", "a", "--sequence-start")
    for _ in range(2):
        answer = json.loads(cli("race", "--from-sequence", "a", "--expect-position", 1))
        assert answer["outputs"]["moved"] == [[2, 4]]


def test_members_that_come_from_a_sequence_get_their_axis(cli, client, tmp_path):
    infer(client, "weather", {"heat": normal(0, 1, 3, 4, 5)}, sequence_id="e", sequence_start=True, members=7)
    branch = ["weather", "--from-sequence", "e", "--steps", 2, "-o", "field[0,0,0]"]
    lines = list(csv.DictReader(io.StringIO(cli(*branch, "--format", "csv"))))
    assert [(line["member"], line["step"]) for line in lines] == [(m, s) for m in "0123456" for s in "01"]
    cli(*branch, "--save", "e.zarr")
    assert "no outputs" in cli(
        "weather", "--sequence-id", "e", "--sequence-end", "--steps", 0, "--save", "e.zarr", code=1
    )
    assert xarray.open_zarr(tmp_path / "e.zarr").sizes == {"row": 1, "member": 7, "step": 2}


def test_a_models_own_member_seeds_keep_every_step(cli, tmp_path):
    cli("own-seeds", "-i", "[1,2]", "--steps", 5, "--save", "e.zarr")
    assert xarray.open_zarr(tmp_path / "e.zarr")["member_seeds"].shape == (1, 5, 2)
