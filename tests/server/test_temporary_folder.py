"""Packages are unpacked in the temporary folder. They don't pile up there, and its faults are named."""

import os
import subprocess

import pytest
from harness import BINARY, PATIENCE, Server, environment, run, wait_until
from replay.runs import line, replaying, write_lines

from server.artifacts import package
from server.calls import assert_close, infer, normal
from server.compilable import Gru
from server.folders import write_model
from server.oracle import gru_rollout

SERVE = ["serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "gru", Gru(), package=package(Gru()))


def libraries(folder):
    # Unlike `rglob`, it passes over a folder that vanishes.
    return {(top, name) for top, _, names in os.walk(folder) for name in names if name.endswith(".so")}


def kill(server):
    server.process.kill()
    server.wait_for_exit()


def test_killed_servers_leave_no_pile_and_a_live_one_keeps_its_files(model, tmp_path):
    env, x = {"TMPDIR": tmp_path}, normal(1, 1, 8)
    stranger = tmp_path / "stepserve-notes"
    stranger.mkdir()
    with Server(model, env=env) as survivor:
        own = libraries(tmp_path)
        for _ in range(3):
            with Server(model, env=env) as server:
                kill(server)
            assert len(libraries(tmp_path)) == 2
            assert own < libraries(tmp_path)
        assert_close(infer(survivor.client(), "gru", {"x": x}, steps=3)["y"], gru_rollout(Gru(), x, 3))
        kill(survivor)
    with Server(model, env=env):
        pass
    assert list(tmp_path.iterdir()) == [stranger]


def test_what_a_killed_check_or_replay_leaves_is_removed_by_the_next(model, tmp_path):
    env = {"TMPDIR": tmp_path / "tmp"}
    env["TMPDIR"].mkdir()
    with subprocess.Popen([BINARY, "check", model], env=environment(env)) as check:
        wait_until(lambda: libraries(tmp_path), "the check to unpack the package")
        check.kill()
    left = set(env["TMPDIR"].iterdir())

    endless = write_lines(
        tmp_path / "in.jsonl", [line("gru", "x", [0] * 8, parameters={"steps": 10**6})] * 99
    )
    with replaying(endless, "--model", model, env=environment(env)):
        wait_until(lambda: set(env["TMPDIR"].iterdir()) - left, "the replay to unpack the package")
        wait_until(lambda: libraries(tmp_path), "its library")

    short = write_lines(tmp_path / "in.jsonl", [line("gru", "x", [0] * 8)])
    assert run("replay", short, "--model", model, env=env).returncode == 0
    assert list(env["TMPDIR"].iterdir()) == []


def assert_blames_the_folder(result, folder, cause):
    assert result.returncode != 0
    assert f"the temporary folder {folder}" in result.stderr, result.stderr
    assert cause in result.stderr and "set TMPDIR" in result.stderr, result.stderr
    assert "PyTorch" not in result.stderr


@pytest.mark.parametrize("command", [SERVE, ["check"]], ids=["serve", "check"])
def test_a_missing_temporary_folder_is_named(model, tmp_path, command):
    result = run(*command, model, env={"TMPDIR": tmp_path / "absent"})
    assert_blames_the_folder(result, tmp_path / "absent", "No such file")


@pytest.mark.parametrize(
    ("command", "options", "filler_bytes", "cause"),
    [
        pytest.param(SERVE, "ro", 0, "Read-only", id="serve, read-only"),
        pytest.param(SERVE, "size=256k", 0, "No space left", id="serve, small"),
        pytest.param(SERVE, "noexec", 0, "it is mounted noexec", id="serve, noexec"),
        pytest.param(["check"], "size=256k", 0, "No space left", id="check, small"),
        pytest.param(["check"], "size=4k", 4096, "it is full", id="check, full"),
    ],
)
def test_an_unusable_temporary_folder_is_named(model, tmp_path, command, options, filler_bytes, cause):
    def with_mount(*command):
        script = f'mount -t tmpfs -o {options} tmpfs "$TMPDIR"'
        script += f' && head -c {filler_bytes} /dev/zero > "$TMPDIR/filler"' if filler_bytes else ""
        return subprocess.run(
            ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh", *command],
            env=environment({"TMPDIR": tmp_path}),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    if with_mount("true").returncode != 0:
        pytest.skip("this user may not mount in a namespace of its own")
    assert_blames_the_folder(with_mount(BINARY, *command, model), tmp_path, cause)
