"""`--resume` after the input, a model or a flag has changed."""

import gzip
import json
import shutil
from subprocess import PIPE

import numpy as np
import pytest
import safetensors.torch
from harness import PATIENCE, ROOT, Server, wait_until
from server.folders import write_model
from server.programs import Counter

from replay.runs import exchanges, line, read_lines, refusal, replay, replaying, write_lines
from replay.traffic import ENGINE, Drift

SAMPLES = ROOT / "tests/samples/results"
PUSHES = [line("drift", "push", [index, 1, 2, 3]) for index in range(4)]
PROMPTS = [{"prompt": "once", "max_tokens": 2}] * 2


def refused(results, *args):
    """The message, after checking that the results are as they were."""
    before = results.read_bytes()
    message = refusal(*args, "--output", results, "--resume")
    assert results.read_bytes() == before
    return message


def write_changed(folder):
    changed = Drift()
    changed.weight.data[2] += 0.01
    return write_model(folder, changed, max_batch=8)


def test_an_edited_request_is_refused_by_its_line(server, tmp_path):
    args, results = [write_lines(tmp_path / "in.jsonl", PUSHES), "--target", server.target], tmp_path / "out"
    replay(*args, "--limit", 3, "--output", results)
    for edit in [{"inputs": PUSHES[3]["inputs"]}, {"parameters": {"seed": 5}}, {"stream": True}]:
        write_lines(args[0], [PUSHES[0], PUSHES[1] | edit, *PUSHES[2:]])
        assert "in.jsonl has changed at line 2" in refused(results, *args)


def test_a_file_may_grow_be_saved_again_and_change_where_it_has_no_results(server, tmp_path):
    target = ["--target", server.target, "--output", tmp_path / "out", "--resume"]
    replay(write_lines(tmp_path / "in.jsonl", [*PUSHES[:2], PUSHES[0]]), *target, "--limit", 2)
    lines = [json.dumps(push | {"timestamp": 0}, sort_keys=True, separators=",:") for push in PUSHES]
    (tmp_path / "moved.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-16")))
    summary = replay(tmp_path / "moved.gz", *target)
    assert (summary["requests"], summary["stderr"]) == (2, "resuming after 2 results\n")


def test_a_traces_last_row_or_its_scale_may_not_change(server, tmp_path):
    trace, results = tmp_path / "trace.csv", tmp_path / "results.jsonl"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,8,1")
    args = [trace, "--target", server.target]
    replay(*args, "--length-scale", "0.5", "--output", results)
    message = refused(results, *args, "--length-scale", "2")
    assert "made with `--length-scale 0.5`, and this run has `--length-scale 2`" in message
    assert replay(*args, "--length-scale", "5e-1", "--output", results, "--resume")["requests"] == 0
    trace.write_text(trace.read_text() + "2\n0,8,1\n")
    assert "has changed at line 2" in refused(results, *args, "--length-scale", "0.5")


def test_verifying_goes_on_only_with_the_same_tolerances_and_recording(server, tmp_path):
    results = tmp_path / "results.mcap"
    target, golden = ["--target", server.target, "--speed", "max"], tmp_path / "golden.mcap"
    record = [write_lines(tmp_path / "in.jsonl", PUSHES), *target, "--output", golden, "--resume"]
    replay(*record, "--limit", 2)
    replay(golden, *target, "--verify", "--output", results)
    assert "this run has neither --verify" in refused(results, golden, *target)
    assert "--atol 1`" in refused(results, golden, *target, "--verify", "--atol", 1)
    replay(*record)
    assert replay(golden, *target, "--verify", "--output", results, "--resume")["requests"] == 2
    golden.unlink()
    replay(*record)
    assert "golden.mcap has changed at request 1" in refused(results, golden, *target, "--verify")


def test_a_model_may_be_copied_renamed_and_tuned_but_not_changed(models, tmp_path):
    results = tmp_path / "results.mcap"
    jobs = write_lines(tmp_path / "in.jsonl", [push | {"model_name": None} for push in PUSHES])
    replay(jobs, "--model", models / "drift", *ENGINE, "--limit", 2, "--output", results)
    changed = write_changed(tmp_path / "drift")
    assert "model `drift` has changed" in refused(results, jobs, "--model", changed, *ENGINE)

    copy = shutil.copytree(models / "drift", tmp_path / "elsewhere", copy_function=shutil.copy)
    manifest = (copy / "model.toml").read_text()
    (copy / "model.toml").write_text(manifest.replace('"normal"', '"uniform"'))
    assert "model `elsewhere` has changed" in refused(results, jobs, "--model", copy, *ENGINE)
    (copy / "model.toml").write_text("# Less memory\n" + manifest.replace("max_batch = 8", "max_batch = 2"))
    (copy / "README.md").write_text("A copy")
    assert replay(jobs, "--model", copy, *ENGINE, "--output", results, "--resume")["requests"] == 2


def test_a_changed_initial_value_changes_the_model(tmp_path):
    counter = Counter()
    counter.tensors = counter.tensors.replace('"zeros"', '"total.npy"')
    model = write_model(tmp_path / "counter", counter, arrays={"total.npy": np.float32([1, 1])})
    args = [write_lines(tmp_path / "in.jsonl", [line("counter", "add", [1, 2])]), "--model", model, *ENGINE]
    replay(*args, "--output", tmp_path / "results")
    np.save(model / "total.npy", np.float32([1, 2]))
    assert "model `counter` has changed" in refused(tmp_path / "results", *args)


def test_a_language_models_weights_and_settings_count(models, server, tmp_path):
    jobs, results = write_lines(tmp_path / "in.jsonl", PROMPTS), tmp_path / "results"
    replay(jobs, "--target", server.target, "--limit", 1, "--output", results)
    copy = shutil.copytree(models / "random", tmp_path / "random")
    weights = safetensors.torch.load((copy / "model.safetensors").read_bytes())
    weights["model.norm.weight"][0] += 1
    config = json.loads((copy / "config.json").read_text()) | {"rms_norm_eps": 0.5}
    for name, data in [
        ("model.safetensors", safetensors.torch.save(weights)),
        ("config.json", json.dumps(config).encode()),
    ]:
        (copy / name).write_bytes(data)
        assert "model `random` has changed" in refused(results, jobs, "--model", copy, *ENGINE)
        shutil.copy(models / "random" / name, copy)
    assert replay(jobs, "--model", copy, *ENGINE, "--output", results, "--resume")["requests"] == 1


def test_only_the_versions_that_the_results_came_from_count_on_a_server(models, tmp_path):
    shutil.copytree(models / "drift", tmp_path / "models/drift/1")
    newest = write_lines(tmp_path / "newest", PUSHES)
    pinned = write_lines(tmp_path / "pinned", [push | {"model_version": "1"} for push in PUSHES])
    with Server(tmp_path / "models", args=[*ENGINE, "--admin"]) as server, server.client() as client:
        target = ["--target", server.target]
        for jobs in (newest, pinned):
            replay(jobs, *target, "--limit", 2, "--output", jobs.with_suffix(".out"))
        write_changed(tmp_path / "models/drift/2")
        # The server still runs what it loaded.
        replay(newest, *target, "--limit", 3, "--output", tmp_path / "newest.out", "--resume")
        client.load_model("drift")
        assert "model `drift` has changed" in refused(tmp_path / "newest.out", newest, *target)
        assert replay(pinned, *target, "--output", tmp_path / "pinned.out", "--resume")["requests"] == 2
        client.unload_model("drift")
        assert "it is not loaded" in refused(tmp_path / "pinned.out", pinned, *target)


def test_a_model_that_changes_during_a_replay_draws_a_warning(models, tmp_path):
    model, results = shutil.copytree(models / "drift", tmp_path / "drift"), tmp_path / "results"
    with (
        Server(model, args=[*ENGINE, "--admin"]) as server,
        server.client() as client,
        replaying("/dev/stdin", "--target", server.target, "--output", results, stdin=PIPE) as process,
    ):
        print(json.dumps(PUSHES[0]), file=process.stdin, flush=True)
        wait_until(lambda: results.exists() and results.read_text(), "the first result")
        write_changed(model)
        client.load_model("drift")
        errors = process.communicate(json.dumps(PUSHES[1]), timeout=PATIENCE)[1]
    assert "model `drift` changed during the replay" in errors


@pytest.mark.parametrize("stored", ["unmarked", "version-1"])
@pytest.mark.parametrize("suffix", [".jsonl", ".mcap"])
def test_stored_results_resume(tmp_path, stored, suffix):
    """The oldest have no fingerprints. Each has one failure, which fails the run that resumes."""
    results = tmp_path / f"results{suffix}"
    shutil.copy(SAMPLES / f"{stored}{suffix}", results)
    args = [SAMPLES / "requests.jsonl", "--model", SAMPLES / "double", *ENGINE]
    summary = replay(*args, "--output", results, "--resume", code=1)
    assert (summary["requests"], summary["failed"], summary["earlier_faults"]) == (2, 0, 1)
    assert f"{3 if stored == 'unmarked' else 1} of the earlier results lack" in summary["stderr"]
    if suffix == ".mcap":
        answers = [found.responses[0].infer for found in exchanges(results) if found.responses]
        values = [np.frombuffer(answer.raw_output_contents[0], np.float32)[0] for answer in answers]
    else:
        values = [result["outputs"][0]["data"][0] for result in read_lines(results) if "outputs" in result]
    assert values == [2, 4, 8, 16]


def test_results_of_a_newer_format_are_refused(tmp_path):
    text = (SAMPLES / "version-1.jsonl").read_text().replace('"fingerprint":"1:', '"fingerprint":"2:')
    (tmp_path / "results").write_text(text)
    args = [SAMPLES / "requests.jsonl", "--model", SAMPLES / "double"]
    assert "resume with a newer stepserve" in refused(tmp_path / "results", *args)
