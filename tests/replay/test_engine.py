"""How requests are sent: their pace, their number in flight, their model, and the memory that it takes."""

import contextlib
import os
import pty
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import PATIENCE, Server, doubling, environment
from mcap.writer import CompressionType, IndexType, Writer
from server.calls import f32
from server.folders import write_model
from server.gate import Gate
from server.programs import Counter, Echo
from server.wire import Wire, request
from tritonclient.grpc import service_pb2, service_pb2_grpc

from replay.runs import exchanges, line, read_lines, refusal, replay, replaying, write_lines
from replay.traffic import ENGINE


def adding(**keys):
    return line("counter", "add", [1, 2], **keys)


@pytest.mark.parametrize(("speed", "least_seconds"), [(1, 0.4), (0.5, 0.8)])
def test_no_request_is_sent_before_its_time(server, tmp_path, speed, least_seconds):
    path = write_lines(tmp_path / "in.jsonl", [adding(timestamp=1e6 + time) for time in (0, 200, 400)])
    assert replay(path, "--target", server.target, "--speed", speed)["seconds"] >= least_seconds


def test_max_speed_ignores_the_times(server, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [adding(timestamp=time) for time in (0, 3_600_000)])
    assert replay(path, "--target", server.target, "--speed", "max")["kept_pace"] is None


def test_a_pace_that_cannot_be_kept_is_reported_and_the_wait_counts_as_latency(tmp_path):
    slow = write_model(tmp_path / "counter", Counter(), max_batch=2, max_wait="100ms")
    path = write_lines(tmp_path / "in.jsonl", [adding(timestamp=0)] * 6)
    summary = replay(path, "--model", slow, *ENGINE, "--concurrency", 1)
    assert summary["kept_pace"] is False and summary["steps"] == 6
    assert summary["latency_seconds"]["max"] >= 0.59


@pytest.mark.parametrize("concurrency", [1, 3])
def test_concurrency_bounds_the_requests_in_flight(tmp_path, concurrency):
    path = write_lines(tmp_path / "in.jsonl", [adding(outputs=[{"name": "batch"}])] * 6)
    # A batch gathers all that are in flight, if it waits long enough for them.
    for seconds in doubling(0.1):
        model = write_model(tmp_path / "counter", Counter(), max_batch=6, max_wait=f"{seconds * 1000:.0f}ms")
        output = tmp_path / f"{seconds}.jsonl"
        replay(path, "--model", model, *ENGINE, "--concurrency", concurrency, "--output", output)
        largest = max(result["outputs"][0]["data"][0] for result in read_lines(output))
        if largest >= concurrency:
            break
    assert largest == concurrency


def test_a_replayed_sequence_leaves_a_live_one_of_the_same_id_alone(server, tmp_path):
    lines = [adding(parameters={"sequence_id": 5, key: True}) for key in ("sequence_start", "sequence_end")]
    path = write_lines(tmp_path / "in.jsonl", lines)
    with Wire(server) as wire:
        wire.infer(request("counter", {"add": f32([[10, 10]])}, sequence_id=5, sequence_start=True))
        replay(path, "--target", server.target, "--output", tmp_path / "out")
        assert wire.infer(request("counter", sequence_id=5, sequence_end=True))["sum"].tolist() == [[20, 20]]
    assert read_lines(tmp_path / "out")[1]["outputs"][0]["data"] == [2, 4]


def test_a_line_without_a_model_goes_to_the_only_one_that_fits_or_to_name(server, tmp_path):
    def models_chosen(lines, *args):
        output = tmp_path / f"out{len(args)}"
        replay(
            write_lines(tmp_path / "in.jsonl", lines), "--target", server.target, "--output", output, *args
        )
        return [result["model_name"] for result in read_lines(output)]

    start = line("", "add", [1, 2], parameters={"sequence_id": 1, "sequence_start": True})
    end = {"inputs": [], "parameters": {"sequence_id": 1, "sequence_end": True}}
    lines = [{"prompt": "a"}, start, line("", "push", [1, 2, 3, 4]), end]
    assert models_chosen(lines) == ["random", "counter", "drift", "counter"]
    assert models_chosen([lines[2], adding()], "--name", "drift") == [
        "drift",
        "counter",
    ]
    message = refusal(write_lines(tmp_path / "in.jsonl", [line("", "x", [1])]), "--target", server.target)
    assert "line 1" in message and "`counter` or `drift`" in message and "--name" in message


def test_a_broken_line_ends_the_replay_after_those_before_it(server, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [adding(), adding(), {"inputs": 5}, adding()])
    summary = replay(path, "--target", server.target, "--output", tmp_path / "out", code=2)
    assert "line 3" in summary["stderr"] and len(read_lines(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        (["--speed", "0"], "above 0"),
        (["--shard", "4/3"], "I/N"),
        (["--concurrency", "0"], "--concurrency"),
        (["--rtol=-1"], "from 0 up"),
        (["--resume"], "--output"),
        (["--length-scale", "0.5"], "for traces"),
        (["--model", "folder"], "not both"),
        (["--report", "missing/page.html"], "missing/page.html"),
    ],
)
def test_bad_flags_are_refused_before_any_request(server, mixed, args, phrase):
    assert phrase in refusal(mixed, "--target", server.target, *args)


class Bare(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Has only the infer calls, and answers with typed contents."""

    def ModelInfer(self, request, context):
        response = service_pb2.ModelInferResponse(model_name=request.model_name)
        output = response.outputs.add(name="sum", datatype="FP32", shape=[1, 2])
        output.contents.fp32_contents.extend([1, 2])
        return response


def test_a_server_with_nothing_but_infer_can_be_verified_against_stepserve(server, tmp_path):
    golden = tmp_path / "golden.mcap"
    lines = [adding(), line("counter", "add", [1, 3])]
    replay(write_lines(tmp_path / "in.jsonl", lines), "--target", server.target, "--output", golden)
    bare = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Bare(), bare)
    target = f"127.0.0.1:{bare.add_insecure_port('127.0.0.1:0')}"
    bare.start()
    try:
        summary = replay(golden, "--target", target, "--verify", code=1)
        assert "give --name" in refusal(
            write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}]), "--target", target
        )
    finally:
        bare.stop(None)
    assert (summary["failed"], summary["mismatched"]) == (0, 1) and "request 2" in summary["notices"][0]


def test_a_replay_waits_for_a_server_that_is_still_loading(tmp_path):
    gate = Gate(tmp_path)
    ticket = {"name": "ticket", "datatype": "INT64", "shape": [1], "data": [5]}
    path = write_lines(tmp_path / "in.jsonl", [{"inputs": [ticket]}])
    with contextlib.ExitStack() as running:
        with gate.held(0), gate.held(1):
            server = running.enter_context(
                Server(gate.write_model(tmp_path / "gate"), args=ENGINE, wait=False)
            )
            process = running.enter_context(replaying(path, "--target", server.target))
            assert "waiting for the server" in process.stderr.readline()
        assert process.wait(PATIENCE) == 0 and 5 in gate.journal()


def test_a_terminal_gets_a_progress_bar(server, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [adding(timestamp=time) for time in (0, 3_600_000)])
    screen, terminal = pty.openpty()
    shown = b""
    with replaying(path, "--target", server.target, stderr=terminal, env=environment({"TERM": "xterm"})):
        os.close(terminal)
        while b"1 done" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"50%" in shown


def peak_bytes(*args):
    """Read while it runs: the figure from `wait` would include this process's memory, from before `exec`."""
    peak = 0
    with replaying(*args) as process:
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:
                peak = max([peak, *(int(row.split()[1]) << 10 for row in status if row.startswith("VmHWM"))])
            time.sleep(0.01)
        assert process.returncode == 0, process.stderr.read()
    return peak


def write_long_recording(path, template, count):
    """Copies of `template`'s second exchange, all within its first, a rollout that takes `count` steps."""
    rollout, short = exchanges(template)
    rollout.request.infer.parameters["steps"].int64_param = count
    rollout.request.infer.parameters["every"].int64_param = count
    rollout.responses[0].infer.raw_output_contents[0] = f32([count, 2 * count]).tobytes()
    with path.open("wb") as file:
        writer = Writer(file, compression=CompressionType.NONE, index_types=IndexType.NONE)
        writer.start()
        writer.add_metadata("stepserve", {"format_version": "1"})
        requests, responses, ends = (
            writer.register_channel(topic, "protobuf", 0) for topic in ("/requests", "/responses", "/ends")
        )

        def add(channel, message, number):
            message.number = number
            writer.add_message(channel, 0, message.SerializeToString(), 0)

        add(requests, rollout.request, 1)
        for number in range(2, count + 2):
            add(requests, short.request, number)
            add(responses, short.responses[0], number)
            add(ends, short.end, number)
        add(responses, rollout.responses[0], 1)
        add(ends, rollout.end, 1)
        writer.finish()
    return path


def test_a_recording_ten_times_larger_replays_in_the_same_memory(tmp_path):
    """The first request cannot be read without looking to the end of the file, and the others overtake it."""
    write_model(tmp_path / "models/echo", Echo(), max_batch=32)
    write_model(tmp_path / "models/counter", Counter())
    in_process, template = ["--model", tmp_path / "models", *ENGINE], tmp_path / "template.mcap"
    lines = [adding(parameters={"steps": 1}), line("echo", "x", [1] * 256)]
    replay(write_lines(tmp_path / "in.jsonl", lines), *in_process, "--output", template)
    peaks = []
    for count in (3000, 30_000):
        path = write_long_recording(tmp_path / f"{count}.mcap", template, count)
        output = tmp_path / f"{count}.out.mcap"
        peaks.append(peak_bytes(path, *in_process, "--speed", "max", "--verify", "--output", output))
    assert path.stat().st_size > 60 << 20 and output.stat().st_size > 60 << 20
    assert peaks[1] - peaks[0] < 12 << 20, peaks
    assert [result.request.number for result in exchanges(tmp_path / "3000.out.mcap")] == list(range(1, 3002))
