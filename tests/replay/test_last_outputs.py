"""`--verify`, where older releases sent zeros for the last output of a row that ended between steps."""

import pytest
import torch
from harness import ROOT, Server
from server.calls import f32
from server.folders import write_model
from server.programs import Countdown
from server.wire import Wire, request

from replay.runs import exchanges, read_lines, replay
from replay.traffic import ENGINE

# Each holds `record`'s traffic.
SAMPLES = [ROOT / f"tests/samples/recording-revision-{revision}.mcap" for revision in (0, 1)]
REQUESTS = 5


class Shifted(Countdown):
    """Adds `shift` to `was` wherever that is `at`."""

    def __init__(self, at, shift):
        super().__init__()
        self.at, self.shift = float(at), float(shift)

    def forward(self, left):
        was = left + self.shift * (left == self.at)
        return left - 1, was, torch.cat([left != left, left == 1], 1)


def record(path, model):
    left, rollout = {"left": f32([[10], [4], [1]])}, {"steps": 20, "every": 3}
    classified = request("countdown", left, ["was"], **rollout)
    classified.outputs[0].parameters["classification"].int64_param = 4
    with Server(model, args=[*ENGINE, "--record", path]) as server, Wire(server) as wire:
        wire.infer(request("countdown", left, **rollout))
        wire.infer(request("countdown", left, ["was"], **rollout))
        wire.stream(request("countdown", left, **rollout)).finish()
        wire.stream(request("countdown", left, ["was"], chunk=3, **rollout)).finish()
        wire.infer(classified)
    return path


def verify(recording, folder, module, *flags, code=0):
    model = write_model(folder / "countdown", module, max_batch=4)
    return replay(recording, "--model", model, *ENGINE, "--speed", "max", "--verify", *flags, code=code)


@pytest.mark.parametrize("revision", [0, 1])
def test_stored_recording_verifies_and_still_shows_a_real_difference(tmp_path, revision):
    sample = SAMPLES[revision]
    assert [found.request.revision if revision else 0 for found in exchanges(sample)] == [revision] * REQUESTS
    summary = verify(sample, tmp_path, Countdown(), "--output", tmp_path / "out.jsonl")
    assert (summary["requests"], summary["mismatched"]) == (REQUESTS, 0)
    [was] = read_lines(tmp_path / "out.jsonl")[1]["outputs"]
    assert was["data"] == [8, 5, 2, 1, 2, 1, 0, 0, 1, 0, 0, 0]
    # The longest row's last output was never lost.
    assert verify(sample, tmp_path, Shifted(at=1, shift=0.5), code=1)["mismatched"] == REQUESTS


@pytest.mark.parametrize("written_by", ["serve", "replay"])
def test_zeros_in_a_new_recording_are_the_models_own(tmp_path, written_by):
    """The model gives 0 as a row's last output, and the last row to end does not reach that."""
    zeroed, path = (
        write_model(tmp_path / "old/countdown", Shifted(at=1, shift=-1), max_batch=4),
        tmp_path / "r.mcap",
    )
    with Server(zeroed, args=[*ENGINE, "--record", path]) as server, Wire(server) as wire:
        wire.infer(request("countdown", {"left": f32([[10], [4]])}, steps=6, every=3))
    if written_by == "replay":
        replay(path, "--model", zeroed, *ENGINE, "--output", path := tmp_path / "results.mcap")
    [notice] = verify(path, tmp_path, Countdown(), code=1)["notices"]
    assert "at [1, 1, 0]: recorded 0.0, got 1.0" in notice
