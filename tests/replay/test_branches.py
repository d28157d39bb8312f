"""Recordings and batch jobs with ensembles and branches."""

import contextlib

import pytest
from harness import Server
from server.calls import Sequence, f32, fails, infer, normal
from server.ensembles import Race
from server.folders import write_model
from server.programs import Counter, Walk
from tritonclient.utils import InferenceServerException

from replay.runs import line, read_lines, replay, write_lines

CPU = ["--device", "cpu"]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    write_model(folder / "walk", Walk(), max_batch=4)
    write_model(folder / "counter", Counter())
    write_model(folder / "race", Race(), max_batch=4)
    return folder


@pytest.fixture(scope="module")
def recording(programs, tmp_path_factory):
    """It has 36 requests. The server draws every seed."""
    path = tmp_path_factory.mktemp("recording") / "branches.mcap"
    with Server(programs, args=[*CPU, "--record", path]) as server:
        client = server.client()
        for family in range(1, 5):
            source, fork = Sequence(client, "walk", family), Sequence(client, "walk", f"fork-{family}")
            source({"drift": normal(family, 1, 4)}, steps=200, every=200)
            infer(client, "walk", {"drift": normal(0, 3, 4)}, from_sequence=family, steps=2)
            fork(None, ["place:q0.5"], from_sequence=family, members=3)
            source(steps=2)
            source.end()
            for parameters in ({}, {"sequence_id": fork.id, "sequence_start": True}):
                with contextlib.suppress(InferenceServerException):
                    infer(client, "walk", from_sequence=family, **parameters)
            infer(client, "walk", None, ["place[0]:sum_steps:std"], from_sequence=fork.id, steps=4, every=2)
            fork(steps=2)
    return path


def test_a_recording_verifies_whole_and_in_shards(programs, recording):
    def verify(*flags):
        summary = replay(recording, "--model", programs, *CPU, "--speed", "max", "--verify", *flags)
        assert "warning" not in summary["stderr"]
        return summary["requests"]

    assert verify() == verify("--concurrency", 1) == 36
    assert sum(verify("--shard", f"{index}/3") for index in range(3)) == 36


def test_a_replay_leaves_the_targets_own_sequences_alone(programs, recording):
    with Server(programs, args=CPU) as server:
        live = Sequence(server.client(), "walk", 1)
        live({"drift": normal(9, 1, 4)})
        replay(recording, "--target", server.target, "--speed", "max", "--verify")
        assert live(steps=0).parameters["position"] == 1


def test_a_resumed_job_rebuilds_a_branch_from_a_source_that_has_ended(programs, tmp_path):
    def add(number, **parameters):
        return line("counter", "add", [number, 0], parameters=parameters)

    lines = [
        add(1, sequence_id="a", sequence_start=True),
        add(2, sequence_id="b", sequence_start=True, from_sequence="a"),
        add(4, sequence_id="a", sequence_end=True),
        add(8, from_sequence="b"),
        add(16, sequence_id="b", sequence_end=True),
    ]
    job = [
        write_lines(tmp_path / "job.jsonl", lines),
        "--model",
        programs,
        *CPU,
        "--output",
        tmp_path / "out.jsonl",
    ]
    replay(*job, "--limit", 3)
    replay(*job, "--resume")
    assert [result["outputs"][0]["data"][0] for result in read_lines(tmp_path / "out.jsonl")] == [
        1,
        3,
        5,
        11,
        19,
    ]


def test_a_request_that_committed_steps_before_its_state_was_refused_is_followed(programs, tmp_path):
    with Server(programs, args=[*CPU, "--record", tmp_path / "race.mcap"]) as server:
        with fails("FAILED_PRECONDITION", "only some"):
            start = {"sequence_id": 1, "sequence_start": True, "steps": 4, "return_state": True}
            infer(server.client(), "race", {"speed": f32([[20, 1], [1, 1]])}, **start)
        infer(server.client(), "race", sequence_id=1)
    summary = replay(tmp_path / "race.mcap", "--model", programs, *CPU, "--speed", "max", "--verify")
    assert summary["requests"] == 2 and "warning" not in summary["stderr"]
