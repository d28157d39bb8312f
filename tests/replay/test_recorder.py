"""What `serve --record` writes, and what becomes of it when things go wrong."""

import os
import re
import resource
import shutil
import threading

import numpy as np
import pytest
from harness import Server, run, wait_until
from mcap.reader import make_reader
from server.folders import write_model
from server.gauges import steady
from server.programs import Echo
from server.wire import Wire, request
from transports import both_transports, over_http

from replay.runs import CANCELLED, INVALID_ARGUMENT, OK, exchanges, metadata, refusal, replay
from replay.traffic import ENDLESS, ENGINE, push


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "echo", Echo())


def recording(model, path, *args):
    return Server(model, args=[*ENGINE, "--record", path, *args])


def drive(wire, steps, end=True):
    flags = [{"sequence_start": n == 0, "sequence_end": end and n == steps - 1} for n in range(steps)]
    answers = wire.stream(*(request("drift", push(0), sequence_id=1, **given) for given in flags)).finish()
    assert [answer.error for answer in answers] == [""] * steps


@both_transports
def test_the_mcap_package_reads_requests_with_their_streams_seeds_responses_and_ends(mixed, server):
    found = exchanges(mixed)
    named = {exchange.request.infer.id: exchange for exchange in found}
    assert [exchange.time_ns for exchange in found] == sorted(exchange.time_ns for exchange in found)
    assert all(exchange.end for exchange in found)

    rollout = named["rollout"]
    assert rollout.request.infer.raw_input_contents[0] == push(1, 3)["push"].tobytes()
    assert "seed" not in rollout.request.infer.parameters
    assert rollout.request.seed == rollout.responses[0].infer.parameters["seed"].int64_param
    assert (rollout.request.stream, rollout.end.code) == (0, OK)
    # Over HTTP, each streamed request has a stream to itself.
    streams = {named[id].request.stream for id in ("streamed", "chunked")}
    assert 0 not in streams and len(streams) == (2 if over_http() else 1)
    assert len(named["streamed"].responses) == 12
    assert named["cancelled"].end.code == named["late"].end.code == CANCELLED
    assert named["misshapen"].end.code == INVALID_ARGUMENT and "`push`" in named["misshapen"].end.message

    typed = next(exchange for exchange in found if exchange.request.HasField("generate"))
    assert [response.generate.seed for response in typed.responses] == [typed.request.seed] * 12
    assert [label["format_version"] for label in metadata(mixed, "stepserve")] == ["1"]
    assert mixed.stat().st_mode & 0o077 == 0
    assert replay(mixed, "--target", server.target, "--speed", "max", "--verify")["requests"] == len(found)


def test_a_rotated_recording_replays_whole_and_a_second_run_overwrites_none_of_it(models, server, tmp_path):
    path = tmp_path / "traffic.mcap"
    with recording(models / "drift", path, "--record-size", "20kB") as first, Wire(first) as wire:
        drive(wire, 600)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    parts = [path, *(tmp_path / f"traffic.{number}.mcap" for number in range(1, len(before)))]
    assert len(parts) > 10 and len(exchanges(*parts)) == 600

    with recording(models / "drift", path) as second, Wire(second) as wire:
        drive(wire, 3)
        later = tmp_path / f"traffic.{len(parts)}.mcap"
        assert second.wait_for_log("recording")["file"] == str(later)
    assert before == {file: file.read_bytes() for file in parts}

    verify = ["--target", server.target, "--speed", "max", "--verify"]
    whole = replay(path, *verify)
    assert whole["requests"] == 600 and later.name in whole["stderr"]
    assert replay(later, *verify)["requests"] == 3

    parts[3].unlink()
    short = replay(path, *verify)
    assert 0 < short["requests"] < 600 and "is missing" in short["stderr"]
    assert "began outside the file" in replay(parts[4], *verify)["stderr"]


def test_a_first_file_that_was_renamed_says_that_its_recording_went_on(models, server, tmp_path):
    with (
        recording(models / "drift", tmp_path / "a.mcap", "--record-size", "20kB") as source,
        Wire(source) as wire,
    ):
        # Enough that the requests alone fill a file, should they all arrive before any response.
        drive(wire, 300)
    renamed = (tmp_path / "a.mcap").rename(tmp_path / "yesterday.mcap")
    summary = replay(renamed, "--target", server.target, "--speed", "max", "--verify")
    assert summary["requests"] < 300 and "was continued in another file" in summary["stderr"]


def test_the_name_given_is_used_though_it_is_empty_or_has_a_dated_neighbour(models, tmp_path):
    path = tmp_path / "traffic.mcap"
    for steps in (2, 3):
        path.touch()
        with recording(models / "drift", path) as source, Wire(source) as wire:
            drive(wire, steps)
        assert len(exchanges(path)) == steps and path.stat().st_mode & 0o077 == 0
        path.rename(tmp_path / f"traffic.2026010{steps}.mcap")


@pytest.mark.parametrize(("offset", "value"), [(0, 0), (0, 0x46), (6, 1)], ids=["zero", "opcode", "length"])
def test_damage_inside_a_closed_file_is_not_taken_for_a_cut(mixed, server, tmp_path, offset, value):
    data = bytearray(mixed.read_bytes())
    with mixed.open("rb") as file:
        data[make_reader(file).get_summary().chunk_indexes[-1].chunk_start_offset + offset] = value
    (tmp_path / "damaged.mcap").write_bytes(data)
    assert "damaged" in refusal(tmp_path / "damaged.mcap", "--target", server.target, "--speed", "max")


@both_transports
def test_after_the_server_is_killed_the_recording_replays_up_to_the_cut(models, server, tmp_path):
    path = tmp_path / "traffic.mcap"
    with recording(models / "drift", path) as doomed, Wire(doomed) as wire:
        drive(wire, 50, end=False)
        stream = wire.stream(request("drift", push(0), id="still running", steps=ENDLESS, every=100))
        stream.read()
        wait_until(lambda: path.read_bytes().count(b"still running") > 2, "the rollout to reach the file")
        doomed.process.kill()
    summary = replay(path, "--target", server.target, "--speed", "max", "--verify")
    assert summary["requests"] == 51
    assert "warning" in summary["stderr"] and "cut short" in summary["stderr"]


def test_a_recording_cut_at_any_byte_replays_what_precedes_the_cut(models, server, tmp_path):
    path = tmp_path / "traffic.mcap"
    with recording(models / "drift", path) as source, Wire(source) as wire:
        drive(wire, 200)
    data = path.read_bytes()
    within_requests = [match.start() for match in re.finditer(b"sequence_start", data)]
    for whole in (0, 1, 67, 134, 199):
        path.write_bytes(data[: within_requests[whole]])
        assert replay(path, "--target", server.target, "--speed", "max", "--verify")["requests"] == whole


@both_transports
def test_a_disk_that_fills_stops_the_recording_loudly_and_not_the_serving(echo, tmp_path):
    path = tmp_path / "traffic.mcap"
    message = request("echo", {"x": np.ones((1, 10_000), np.float32)})
    with recording(echo, path) as server, Wire(server) as wire:
        assert server.metric("stepserve_recording_active") == 1
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (500_000, 500_000))
        for _ in range(20):
            wire.infer(message)
        record = server.wait_for_log("recording has stopped; serving goes on")
        assert record["level"] == "ERROR" and record["file"] == str(path) and "too large" in record["error"]
        wait_until(lambda: server.metric("stepserve_recording_active") == 0, "the gauge to fall")
        dropped = steady(lambda: server.metric("stepserve_recording_dropped_total"))
        assert wire.infer(message)["y"].sum() == 10_000
        assert server.metric("stepserve_recording_dropped_total") == dropped + 2
        summary = replay(path, "--target", server.target, "--speed", "max", "--verify")
    assert 0 < summary["requests"] < 20 and "cut short" in summary["stderr"]


@both_transports
def test_a_disk_that_stalls_holds_up_no_request_and_what_was_dropped_is_marked(echo, tmp_path):
    pipe, path = tmp_path / "pipe", tmp_path / "traffic.mcap"
    os.mkfifo(pipe)
    message = request("echo", {"x": np.ones((1, 100_000), np.float32)})

    def drain():
        with pipe.open("rb") as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy)

    reader = threading.Thread(target=drain, daemon=True)
    with recording(echo, pipe, "--max-message", "1MiB") as server, Wire(server) as wire:
        for _ in range(40):
            wire.infer(message)
        dropped = server.metric("stepserve_recording_dropped_total")
        reader.start()
        server.wait_for_log("the recording's disk is too slow, so messages were left out")
    reader.join()

    marks = metadata(path, "stepserve.dropped")
    requests, responses = (sum(int(mark[key]) for mark in marks) for key in ("requests", "responses"))
    kept = exchanges(path)
    assert requests > 0 and requests + responses == dropped
    assert len(kept) == 40 - requests and sum(len(exchange.responses) for exchange in kept) == 40 - responses
    summary = replay(path, "--model", echo, *ENGINE, "--speed", "max", "--verify")
    assert summary["requests"] == len(kept) and f"{requests} requests are missing" in summary["stderr"]


def test_a_server_that_cannot_start_says_why_and_leaves_no_recording(echo, tmp_path):
    addresses = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    nowhere = run("serve", echo, *addresses, "--record", tmp_path / "missing/traffic.mcap")
    assert nowhere.returncode == 2 and "missing/traffic.mcap" in nowhere.stderr

    broken = shutil.copytree(echo, tmp_path / "broken")
    (broken / "model.pt").write_text("not a program")
    assert run("serve", broken, *addresses, "--record", tmp_path / "traffic.mcap").returncode == 2
    assert list(tmp_path.iterdir()) == [broken]
