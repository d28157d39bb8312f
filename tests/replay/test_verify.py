"""`replay --verify` on recordings."""

import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import ROOT, Server, wait_until
from mcap.reader import make_reader
from mcap.writer import Writer
from server.calls import f32
from server.folders import write_model
from server.gauges import wait_for_sequences
from server.programs import Countdown, Counter, Echo, Fragile
from server.wire import Wire, request

from replay.runs import exchanges, line, read_lines, refusal, replay, write_lines
from replay.traffic import ENGINE, Drift

SAMPLE = ROOT / "tests/samples/recording-version-1.mcap"


@pytest.mark.parametrize("speed", [1, "max"])
@pytest.mark.parametrize("in_process", [False, True])
def test_mixed_traffic_verifies_against_the_same_models(mixed, models, server, speed, in_process):
    where = ["--model", models, *ENGINE] if in_process else ["--target", server.target]
    summary = replay(mixed, *where, "--speed", speed, "--verify", "--rtol", 0, "--atol", 0)
    recorded = exchanges(mixed)
    assert (summary["requests"], summary["failed"], summary["mismatched"]) == (len(recorded), 0, 0)
    assert "warning" not in summary["stderr"], "nothing was left out or left unjudged"

    texts = [found for found in recorded if found.request.infer.model_name in ("random", "")]
    # A fast machine may reach a text's 1,000th token before it hears of the cancellation.
    cancelled = sum(len(found.responses) for found in texts if found.end.code or len(found.responses) == 1000)
    assert summary["output_tokens"] == 4 * 12 + cancelled
    assert summary["input_tokens"] == len("wholein piecesbarecancelledtypedtyped") + 6


def test_one_changed_weight_is_reported_by_request_output_step_and_size(mixed, models, tmp_path):
    changed = Drift()
    changed.weight.data[2] += 0.01
    shutil.copytree(models, tmp_path / "models")
    write_model(tmp_path / "models/drift", changed, max_batch=8)
    args = [mixed, "--model", tmp_path / "models", *ENGINE, "--speed", "max"]

    summary = replay(*args, "--verify", "--output", tmp_path / "results.jsonl", code=1)
    results = read_lines(tmp_path / "results.jsonl")
    differing = {result.get("id"): result for result in results if "mismatch" in result}
    assert {"step", "rollout", "streamed", "chunked", "cancelled", "interrupted", "after"} <= differing.keys()
    assert {result["model_name"] for result in differing.values()} == {"drift"}
    assert (summary["failed"], summary["mismatched"]) == (0, sum("mismatch" in result for result in results))
    assert "output `moved`, step 3: " in differing["seeded"]["mismatch"]

    first = r"request 1 \(id `step`, model `drift`\): output `moved`, step 0: differs by (\S+) at \[0, 2\]"
    pushed = np.frombuffer(exchanges(mixed)[0].request.infer.raw_input_contents[0], np.float32)
    assert float(re.search(first, summary["stderr"])[1]) == pytest.approx(abs(0.01 * pushed[2]), rel=1e-2)
    assert replay(*args)["mismatched"] == 0
    assert replay(*args, "--verify", "--limit", 3, "--atol", 1)["requests"] == 3


def test_a_changed_language_model_mismatches_on_every_kind_of_call(mixed, models, tmp_path):
    changed = shutil.copytree(models, tmp_path / "models")
    weights = safetensors.torch.load((changed / "random/model.safetensors").read_bytes())
    weights["model.norm.weight"][0] = 1000
    safetensors.torch.save_file(weights, changed / "random/model.safetensors")
    summary = replay(mixed, "--model", changed, *ENGINE, "--speed", "max", "--verify", code=1)
    assert summary["mismatched"] >= 4
    for output in ("text_output", "token_id"):
        assert any(f"output `{output}`, step " in notice for notice in summary["notices"])


class Late(Counter):
    """Counts wrongly once a total has passed 5."""

    def forward(self, add, total):
        return total + add + (total > 5), torch.zeros([add.size(0)], dtype=torch.int64)


def test_the_step_named_is_the_first_that_differs_in_any_row(models, tmp_path):
    rollout = line("counter", "add", [1, 1, 1, 2], parameters={"steps": 10})
    rollout["inputs"][0]["shape"] = [2, 2]
    golden = tmp_path / "golden.mcap"
    replay(write_lines(tmp_path / "in.jsonl", [rollout]), "--model", models / "counter", "--output", golden)
    late = write_model(tmp_path / "next", Late())
    summary = replay(golden, "--model", late, "--name", "counter", "--verify", code=1)
    assert "step 3: differs by 1 at [1, 3, 1]: recorded 8.0, got 9.0" in summary["notices"][0]


def test_an_error_must_recur_as_it_was_recorded(mixed, models, tmp_path):
    shutil.copytree(models / "counter", tmp_path / "nothing")
    write_model(tmp_path / "fragile", Lenient())
    chosen = [models / "drift", models / "random", tmp_path]
    args = [word for model in chosen for word in ("--model", model)]
    summary = replay(mixed, *args, *ENGINE, "--speed", "max", "--verify", code=1)
    assert (summary["failed"], summary["mismatched"]) == (1, 1)
    assert summary["errors"][0]["cause"].startswith("InvalidArgument")
    assert "`poisoned`" in summary["notices"][0] and "it succeeded" in summary["notices"][0]


class Lenient(torch.nn.Module):
    tensors = Fragile.tensors

    def forward(self, poison, count):
        return count + 1


def test_a_recording_that_another_tool_has_compressed_still_verifies(mixed, server, tmp_path):
    with mixed.open("rb") as source, (tmp_path / "small.mcap").open("wb") as file:
        reader, writer = make_reader(source), Writer(file)
        writer.start()
        channels = {}
        for id, channel in reader.get_summary().channels.items():
            schema = writer.register_schema(channel.topic, "protobuf", b"")
            channels[id] = writer.register_channel(channel.topic, "protobuf", schema)
        for _, channel, message in reader.iter_messages(log_time_order=False):
            writer.add_message(channels[channel.id], message.log_time, message.data, message.publish_time)
        for record in reader.iter_metadata():
            writer.add_metadata(record.name, record.metadata)
        writer.finish()
    assert (tmp_path / "small.mcap").stat().st_size < mixed.stat().st_size / 2
    summary = replay(tmp_path / "small.mcap", "--target", server.target, "--speed", "max", "--verify")
    assert summary["requests"] == len(exchanges(mixed))


def test_tensors_of_64_mib_are_recorded_and_verified(tmp_path):
    echo = Echo()
    echo.tensors = echo.tensors.replace("100000", str(1 << 24))
    model, path = write_model(tmp_path / "echo", echo), tmp_path / "traffic.mcap"
    message = request("echo", {"x": np.arange(1 << 24, dtype=np.float32)[None]})
    with Server(model, args=[*ENGINE, "--record", path]) as source, Wire(source) as wire:
        wire.infer(message)
        wire.stream(message).finish()
        # A server that stops waits only briefly for its disk.
        wait_until(
            lambda: source.metric("stepserve_recording_bytes_total") > 4 << 26, "all four to be written"
        )
    with Server(model, args=ENGINE) as server:
        summary = replay(path, "--target", server.target, "--speed", "max", "--verify")
        assert (summary["requests"], summary["stderr"]) == (2, "")
    with Server(model, args=[*ENGINE, "--max-message", "8MiB"]) as server:
        summary = replay(path, "--target", server.target, "--speed", "max", code=1)
        assert summary["failed"] == 2 and all(
            "--max-message" in error["cause"] for error in summary["errors"]
        )


def test_a_recording_of_format_version_1_still_verifies(models, tmp_path):
    summary = replay(SAMPLE, "--model", models, *ENGINE, "--verify", "--output", tmp_path / "out.jsonl")
    assert (summary["requests"], summary["stderr"]) == (7, "")
    assert read_lines(tmp_path / "out.jsonl")[0]["outputs"][0]["data"] == f32([1, 2, 2, 4, 3, 6]).tolist()


def test_a_file_that_cannot_be_verified_is_refused_with_the_cause(models, tmp_path):
    def verify(data):
        (tmp_path / "file").write_bytes(data)
        return refusal(tmp_path / "file", "--model", models / "counter", "--verify")

    sample = SAMPLE.read_bytes()
    version = b"format_version\x01\0\0\0"
    assert "got `2`; replay it with a newer" in verify(sample.replace(version + b"1", version + b"2"))
    assert "no `stepserve` metadata" in verify(sample.replace(b"\x09\0\0\0stepserve", b"\x09\0\0\0elsewhere"))
    assert "checksum" in verify(sample.replace(b"sequence_start", b"sequence_stark"))
    assert "holds no responses" in verify(b'{"prompt": "a"}\n')


def test_sequences_that_expired_make_room_at_any_speed_and_are_not_run_again_on_resume(tmp_path):
    model = write_model(tmp_path / "m", Counter(), max_sequences=2, idle_timeout="100ms")
    with Server(model, args=[*ENGINE, "--record", tmp_path / "r.mcap"]) as server, Wire(server) as wire:
        for id in range(1, 6):
            wire.infer(request("m", {"add": f32([[id, 0]])}, sequence_id=id, sequence_start=True))
            wait_for_sequences(server, "m", 0)
    write_model(model, Counter(), max_sequences=2)
    with Server(model, args=ENGINE) as server:
        flags = [tmp_path / "r.mcap", "--target", server.target, "--speed", "max", "--concurrency", 1]
        flags += ["--verify", "--output", tmp_path / "out.jsonl", "--resume"]
        assert replay(*flags, "--limit", 4)["requests"] == 4
        # The last sequence of that run is still open, so the next has room for one at a time.
        rows_before = server.metric("stepserve_rows_total")
        assert replay(*flags)["requests"] == 1
        assert server.metric("stepserve_rows_total") - rows_before == 2
    assert [result["request"] for result in read_lines(tmp_path / "out.jsonl")] == [1, 2, 3, 4, 5]


def test_a_cancelled_rollout_is_measured_rightly_when_done_cuts_the_next_request_short(tmp_path):
    model = write_model(tmp_path / "m", Countdown())
    with Server(model, args=[*ENGINE, "--record", tmp_path / "r.mcap"]) as server, Wire(server) as wire:
        wire.infer(request("m", {"left": f32([[1e7]])}, sequence_id=1, sequence_start=True))
        stream = wire.stream(request("m", sequence_id=1, steps=5_000_000, every=100))
        stream.read()
        stream.cancel()
        assert wire.infer(request("m", {"left": f32([[1]])}, sequence_id=1, steps=10))["steps_run"] == 1
    summary = replay(
        tmp_path / "r.mcap", "--model", model, "--speed", "max", "--verify", "--output", tmp_path / "o"
    )
    assert (summary["requests"], summary["stderr"]) == (3, "")
    last = exchanges(tmp_path / "r.mcap")[-1].end
    assert (
        read_lines(tmp_path / "o")[-1]["parameters"]["position"] == last.position == last.start_position + 1
    )
