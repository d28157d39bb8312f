"""A poisoned GPU fails every caller and ends the process with exit code 1, wherever that is first seen."""

import pytest
import torch
from cuda.standins import Fake
from harness import run, wait_until
from server.calls import Sequence, fails, i64, infer
from server.folders import write_model
from server.wire import Wire, request
from torch import nn


class Lookup(nn.Module):
    """An index past the table is a device-side assert."""

    tensors = """
        input = [
            { name = "index", dtype = "int64", shape = [] },
            { name = "total", dtype = "float32", shape = [2], feed = "sum", init = "zeros" },
        ]
        output = [{ name = "sum", dtype = "float32", shape = [2] }]
    """

    def __init__(self, offset=0):
        super().__init__()
        self.offset, self.table = offset, nn.Buffer(torch.ones(4, 2))

    def forward(self, index, total):
        return total + self.table.index_select(0, index + self.offset)


GOOD, BAD = {"index": i64([0])}, {"index": i64([9])}

both_releases = pytest.mark.parametrize("abort_on_free", [False, True])


def queued_call(server, wire):
    """Waits for a fuller batch for longer than any test lasts."""
    call = wire.begin(request("patient", GOOD))
    wait_until(lambda: server.metric("stepserve_requests_waiting", model="patient"), "the call to wait")
    return call


@pytest.fixture
def models(tmp_path):
    write_model(tmp_path / "models/patient", Lookup(), max_batch=2, max_wait="1h")
    return write_model(tmp_path / "models/lookup", Lookup()).parent


@both_releases
def test_a_step_that_poisons_the_device(tmp_path, models, abort_on_free):
    with Fake(tmp_path, abort_on_free=abort_on_free).serve(models) as server, Wire(server) as wire:
        Sequence(server.client(), "lookup", 1)(GOOD)
        waiting = queued_call(server, wire)
        with fails("INTERNAL", "the worker has stopped"):
            infer(server.client(), "lookup", BAD)
        with fails("INTERNAL", "the worker has stopped"):
            waiting.result()
        assert server.wait_for_exit() == 1
        assert "device-side assert" in server.log[-1]["message"]


@both_releases
def test_a_load_that_poisons_the_device(tmp_path, models, abort_on_free):
    gpu = Fake(tmp_path, abort_on_free=abort_on_free)
    with gpu.serve(models, device="auto", args=["--admin"]) as server, Wire(server) as wire:
        waiting = queued_call(server, wire)
        write_model(models / "poisonous", Lookup(offset=9))
        with pytest.raises(Exception, match=r"INTERNAL|UNAVAILABLE"):
            server.client().load_model("poisonous")
        with fails("INTERNAL", "the worker has stopped"):
            waiting.result()
        assert server.wait_for_exit() == 1
        assert "device-side assert" in server.log[-1]["message"]


def test_a_first_load_that_poisons_the_device_is_no_fault_of_usage(tmp_path):
    folder = write_model(tmp_path / "poisonous", Lookup(offset=9))
    gpu = Fake(tmp_path)
    ended = run("serve", folder, "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", env=gpu.env)
    assert ended.returncode == 1
    assert "the device failed in the load of `poisonous`" in ended.stderr
