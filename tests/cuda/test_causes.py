"""A TorchScript step that raises on a GPU tells its caller why."""

import torch
from cuda.standins import Fake
from server.calls import f32, fails, infer
from server.folders import write_model
from torch import nn


class Product(nn.Module):
    tensors = """
        input = [
            { name = "a", dtype = "float32", shape = [-1], max_shape = [8] },
            { name = "b", dtype = "float32", shape = [-1], max_shape = [8] },
        ]
        output = [{ name = "y", dtype = "float32", shape = [-1] }]
    """

    def forward(self, a, b):
        return torch.sigmoid(a) * b + a


def test_a_scripted_and_a_traced_step_keep_the_cause(tmp_path):
    scripted, traced = (write_model(tmp_path / name, Product()) for name in ("scripted", "traced"))
    torch.jit.trace(Product(), (torch.ones(1, 2), torch.ones(1, 2))).save(str(traced / "model.pt"))
    with Fake(tmp_path).serve(scripted, traced) as server:
        for model in ("scripted", "traced"):
            with fails("INTERNAL", "raised: RuntimeError: The size of tensor a (3) must match"):
                infer(server.client(), model, {"a": f32([[1] * 3]), "b": f32([[1] * 4])})
