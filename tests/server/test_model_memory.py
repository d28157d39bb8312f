"""Memory is reported by model, device and purpose."""

import torch
from harness import Server
from torch import nn

from server.calls import Sequence
from server.folders import write_model
from server.gauges import MIB
from server.programs import Clock

FRAME_BYTES = 8192 * 4


class Heavy(Clock):
    def __init__(self):
        super().__init__()
        self.table = nn.Buffer(torch.ones(128, 8192))

    def forward(self, time):
        return time + self.table[0]


def test_weights_and_state_are_counted_for_the_model_that_holds_them(tmp_path):
    write_model(tmp_path / "heavy", Heavy())
    write_model(tmp_path / "light", Clock())
    with Server(tmp_path, args=["--device", "cpu", "--admin"]) as server:

        def held(model, purpose):
            return server.metric("stepserve_model_memory_bytes", model=model, device="cpu", purpose=purpose)

        assert 4 * MIB <= held("heavy", "weights") < 5 * MIB
        assert held("light", "weights") < MIB

        before, client = [held(model, "state") for model in ("heavy", "light")], server.client()
        sequence = Sequence(client, "light", 1)
        sequence()
        assert held("heavy", "state") == before[0]
        assert held("light", "state") >= before[1] + FRAME_BYTES
        sequence.end()
        assert held("light", "state") == before[1]

        client.unload_model("heavy")
        assert held("heavy", "weights") == 0
