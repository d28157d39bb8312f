"""NVIDIA's perf_analyzer, unmodified, works against stepserve, and the two agree on what happened."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from benchlib import perf_analyzer
from harness import Server, wait_until

REQUESTS = 120
STREAMING = ["--async", "--streaming"]

# No batch fills, so each waits. Or the load could be over before perf_analyzer has begun to count it.
MANIFEST = """
program = "model.pt"
max_batch = 64
max_wait = "20ms"
advertise = "{advertise}"

[[input]]
name = "x"
dtype = "float32"
shape = [4]

[[input]]
name = "total"
dtype = "float32"
shape = [4]
feed = "total_next"
init = "zeros"

[[output]]
name = "total_next"
dtype = "float32"
shape = [4]
"""


class Accumulate(torch.nn.Module):
    def forward(self, x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        return total + x


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """Serves one program three times, each named after what it advertises."""
    models = tmp_path_factory.mktemp("models")
    program = torch.jit.trace(Accumulate(), (torch.ones(2, 4), torch.ones(2, 4)))
    for advertise in ("plain", "sequence", "decoupled"):
        (models / advertise).mkdir()
        program.save(models / advertise / "model.pt")
        (models / advertise / "model.toml").write_text(MANIFEST.format(advertise=advertise))
    with Server(models, args=["--shared-memory"]) as running:
        yield running


@dataclass(frozen=True)
class Run:
    """What perf_analyzer printed, and what the server's counters gained meanwhile."""

    output: str
    succeeded: int
    rows: int
    batches: int

    def reported(self, label: str) -> int:
        """It may fall short: perf_analyzer starts its load a moment before it starts to count."""
        found = re.search(rf"^\s*{label}: (\d+)", self.output, re.MULTILINE)
        assert found, f"no `{label}` in:\n{self.output}"
        return int(found[1])


def analyze(server: Server, model: str, *flags: object) -> Run:
    client = server.client()

    def counters() -> list[int]:
        [stats] = client.get_inference_statistics(model).model_stats
        requests = stats.inference_stats
        return [requests.fail.count, requests.success.count, stats.inference_count, stats.execution_count]

    before = counters()
    output = perf_analyzer.measure(server.target, model, *flags).output
    failed, succeeded, rows, batches = (new - old for new, old in zip(counters(), before, strict=True))
    assert failed == 0
    return Run(output, succeeded, rows, batches)


def counted(concurrency: int) -> list[object]:
    """Flags for exactly REQUESTS requests, however slow the machine."""
    return ["--request-count", REQUESTS, "--concurrency-range", concurrency, "--measurement-interval", 100]


@pytest.mark.parametrize("flags", [[], ["--async"], STREAMING], ids=["sync", "async", "streaming"])
def test_plain_requests_are_counted_alike_on_both_sides(server: Server, flags: list[str]) -> None:
    run = analyze(server, "plain", *counted(4), *flags)
    assert 0 < run.reported("Request count") <= run.succeeded == run.rows == REQUESTS
    assert 0 < run.reported("Successful request count") <= REQUESTS
    assert 0 < run.reported("Execution count") <= run.batches <= REQUESTS


@pytest.mark.parametrize("batch_size", [3, 7])
def test_each_row_of_a_batch_counts_as_an_inference(server: Server, batch_size: int) -> None:
    run = analyze(server, "plain", *counted(2), "-b", batch_size)
    assert (run.succeeded, run.rows) == (REQUESTS, REQUESTS * batch_size)
    assert run.reported("Inference count") == run.reported("Successful request count") * batch_size > 0


def test_timed_windows_accept_the_statistics(server: Server) -> None:
    """Only this mode compares the statistics from window to window."""
    windows = ["--measurement-mode", "count_windows", "--measurement-request-count", 20]
    run = analyze(server, "plain", *windows, "--stability-percentage", 100_000)
    assert 0 < run.reported("Request count") <= run.succeeded
    assert 0 < run.reported("Successful request count") <= run.succeeded


@pytest.mark.parametrize("flags", [["--sync"], ["--async"], STREAMING], ids=["sync", "async", "streaming"])
def test_sequences_run_and_are_released(server: Server, flags: list[str]) -> None:
    lengths = ["--sequence-length", 10, "--sequence-length-variation", 0]
    run = analyze(server, "sequence", *counted(4), *lengths, *flags)
    assert 0 < run.reported("Request count") <= REQUESTS
    assert run.reported("Sequence count") > 0
    # It ends its open sequences with requests that it does not count.
    assert REQUESTS <= run.succeeded == run.rows <= REQUESTS + 4 * 10
    wait_until(lambda: server.metric("stepserve_sequences_active", model="sequence") == 0, "no open sequence")


@pytest.mark.parametrize(("steps", "every"), [(1, 1), (12, 1), (12, 4)])
def test_a_rollout_streams_a_response_for_each_returned_step(
    server: Server, tmp_path: Path, steps: int, every: int
) -> None:
    profile = tmp_path / "profile.json"
    parameters = ["--request-parameter", f"steps:{steps}:int", "--request-parameter", f"every:{every}:int"]
    run = analyze(server, "decoupled", *counted(4), *STREAMING, *parameters, "--profile-export-file", profile)
    assert 0 < run.reported("Request count") <= run.succeeded == REQUESTS
    assert REQUESTS * steps / 4 <= run.batches <= REQUESTS * steps
    [experiment] = json.loads(profile.read_text())["experiments"]
    responses = [len(request["response_timestamps"]) for request in experiment["requests"]]
    assert set(responses) == {steps // every}


@pytest.mark.parametrize(("model", "flags"), [("plain", ["-b", 3]), ("sequence", STREAMING)])
def test_tensors_pass_through_shared_memory(server: Server, model: str, flags: list[object]) -> None:
    run = analyze(server, model, *counted(4), "--shared-memory", "system", *flags)
    assert 0 < run.reported("Request count") <= run.succeeded and run.succeeded >= REQUESTS
    assert "Unable to" not in run.output
    assert not server.client().get_system_shared_memory_status().regions
