"""`--output`, `--resume` and `--shard`."""

import itertools
import signal

import pytest
from harness import PATIENCE, Server, wait_until

from replay.runs import exchanges, line, read_lines, refusal, replay, replaying, write_lines
from replay.traffic import ENGINE

LINES = 240


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Rollouts, sampled text and three noisy sequences that span the file, none with a seed."""

    def make(index):
        keys = {"id": f"r{index}", "timestamp": index * 50}
        if index % 6 == 0:
            return {"prompt": "once", "max_tokens": 4, "stream": index % 12 == 0, **keys}
        if index % 6 < 3:
            return line("drift", "push", [index, 1, 2, 3], parameters={"steps": 1 + index % 7}, **keys)
        flags = {"sequence_id": index % 6, "sequence_start": index < 6, "sequence_end": index >= LINES - 6}
        return line("drift", "push", [index, 1, 2, 3], parameters=flags, **keys)

    return write_lines(tmp_path_factory.mktemp("job") / "job.jsonl", map(make, range(LINES)))


@pytest.fixture(scope="module")
def fast(job, server):
    return [job, "--target", server.target, "--speed", "max"]


@pytest.fixture(scope="module")
def whole(fast, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "whole.jsonl"
    replay(*fast, "--output", path)
    return read_lines(path)


def wait_for_result(path, id):
    wait_until(lambda: path.exists() and id.encode() in path.read_bytes(), f"the result of {id}")


def test_results_come_in_the_order_of_the_lines_with_their_outputs_or_text(whole):
    assert [(result["request"], result["id"]) for result in whole] == [(n + 1, f"r{n}") for n in range(LINES)]
    assert whole[1]["outputs"][0]["shape"] == [1, 2, 4]
    assert whole[-1]["parameters"]["position"] == LINES // 6
    assert len(whole[0]["responses"]) == whole[0]["output_tokens"] and whole[6]["input_tokens"] == 5
    assert len({result["text"] for result in whole[::6]}) > LINES // 12, "equal lines get different samples"


@pytest.mark.parametrize("first", [0, 1])
def test_three_shards_together_give_the_results_of_one_whole_run(fast, whole, first, tmp_path):
    parts = []
    for index in range(first, first + 3):
        replay(*fast, "--shard", f"{index}/3", "--output", tmp_path / f"{index}.jsonl")
        parts.append(read_lines(tmp_path / f"{index}.jsonl"))
    assert all(len(part) > LINES // 6 for part in parts)
    assert sorted(itertools.chain(*parts), key=lambda result: result["request"]) == whole


def test_after_two_kills_and_a_torn_line_resume_leaves_each_result_once(job, server, fast, whole, tmp_path):
    path = tmp_path / "results.jsonl"
    for id in ("r10", "r20"):
        with replaying(job, "--target", server.target, "--speed", 2, "--output", path, "--resume"):
            wait_for_result(path, id)
    path.write_bytes(path.read_bytes()[:-10])
    done = path.read_bytes().count(b"\n")
    assert replay(*fast, "--output", path, "--resume")["requests"] == LINES - done > 0
    assert read_lines(path) == whole
    assert replay(*fast, "--output", path, "--resume")["requests"] == 0
    assert read_lines(path) == whole


def test_mcap_results_resume_after_a_kill_and_then_serve_as_a_recording(job, server, fast, whole, tmp_path):
    path = tmp_path / "results.mcap"
    with replaying(job, "--target", server.target, "--speed", 2, "--output", path):
        wait_for_result(path, "r20")
    path.write_bytes(path.read_bytes()[:-10])
    assert 0 < replay(*fast, "--output", path, "--resume")["requests"] < LINES
    assert [exchange.request.infer.id for exchange in exchanges(path)] == [f"r{n}" for n in range(LINES)]
    assert list(tmp_path.iterdir()) == [path]

    replay(path, *fast[1:], "--verify", "--output", tmp_path / "again.jsonl")
    for again, first in zip(read_lines(tmp_path / "again.jsonl"), whole, strict=True):
        assert again | {"fingerprint": first["fingerprint"]} == first


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
def test_what_a_departing_server_did_not_serve_is_left_for_resume(job, models, fast, whole, tmp_path, end):
    path = tmp_path / "results.jsonl"
    with (
        Server(models, args=ENGINE) as doomed,
        replaying(job, "--target", doomed.target, "--speed", 2, "--output", path) as process,
    ):
        wait_for_result(path, "r10")
        doomed.process.send_signal(end)
        assert "the server has gone" in process.communicate(timeout=PATIENCE)[1] and process.returncode == 1
    replay(*fast, "--output", path, "--resume")
    assert read_lines(path) == whole


def test_an_interrupted_replay_prints_its_summary_and_holds_its_output_meanwhile(job, server, fast, tmp_path):
    path = tmp_path / "results.jsonl"
    with replaying(job, "--target", server.target, "--speed", 0.01, "--output", path) as process:
        wait_for_result(path, "r0")
        assert "another replay is writing" in refusal(*fast, "--output", path, "--resume")
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1 and "throughput" in out and "--resume" in errors


def test_no_file_is_overwritten_or_resumed_by_mistake(job, fast, mixed, tmp_path):
    path = tmp_path / "results.jsonl"
    replay(*fast, "--limit", 20, "--output", path)
    files = [path, job, mixed]
    before = [file.read_bytes() for file in files]
    assert "it exists" in refusal(*fast, "--output", path)
    assert "same input and --shard" in refusal(*fast, "--output", path, "--resume", "--shard", "1/2")
    assert "not a result" in refusal(*fast, "--output", job, "--resume")
    assert "holds no results" in refusal(*fast, "--output", mixed, "--resume")
    assert "would overwrite" in refusal(*fast, "--report", job)
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("name", ["results.jsonl", "results.mcap"])
def test_a_failure_is_a_result_and_still_fails_the_run_that_resumes(server, tmp_path, name):
    lines = [line("counter", "add", [1]), line("counter", "add", [1, 2])]
    args = [write_lines(tmp_path / "in.jsonl", lines), "--target", server.target, "--output", tmp_path / name]
    [error] = replay(*args, "--limit", 1, code=1)["errors"]
    assert error["requests"] == 1 and "InvalidArgument" in error["cause"] and "`add`" in error["cause"]
    summary = replay(*args, "--resume", code=1)
    assert (summary["requests"], summary["failed"]) == (1, 0) and "before --resume" in summary["stderr"]


def test_a_full_disk_under_the_output_stops_the_replay(fast):
    assert "No space left" in replay(*fast, "--output", "/dev/full", code=1)["stderr"]
