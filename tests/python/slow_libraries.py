"""Published models, served and compared with their own libraries. `make test-examples` runs this."""

import runpy
from unittest.mock import patch

import numpy as np
import pytest
import tomllib
import torch
from harness import BINARY, ROOT
from server.oracle import normal_noise
from torch import nn

from stepserve import Input


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setenv("PATH", str(BINARY.parent), prepend=":")
    threads = torch.get_num_threads()
    yield lambda name: runpy.run_path(str(ROOT / "examples/libraries" / f"{name}.py"))
    torch.set_num_threads(threads)  # Importing Silero changes it.


def max_batch(folder):
    return tomllib.loads((folder / "model.toml").read_text())["max_batch"]


@torch.no_grad()
def loop(step, x, steps):
    return torch.stack([x := step(x) for _ in range(steps)])


def test_silero_vad(example, folder):
    script = example("speech")
    audio = torch.stack([script["voice"](120), script["voice"](210)])

    actual = script["detect"](folder, audio)

    np.testing.assert_allclose(actual, script["load_silero_vad"]().audio_forward(audio, 16000), atol=1e-4)
    assert actual.min() < 0.1 and actual.max() > 0.5 and max_batch(folder) == 32


def test_fourier_neural_operator(example, folder):
    script = example("field")
    model, fields = script["network"](), torch.randn(3, 2, 32, 32)

    with pytest.warns(UserWarning, match=r"batch_sizes=\[1\]"):
        actual = script["roll_out"](folder, model, fields, steps=5)

    np.testing.assert_allclose(actual, loop(model, fields, 5).transpose(0, 1), atol=1e-5)


def test_graph_network(example, folder):
    script = example("graph")
    model, nodes = script["network"](), torch.randn(3, 256, 4)

    actual = script["roll_out"](folder, model, nodes, steps=5)

    for row, first in zip(actual, nodes, strict=True):
        np.testing.assert_allclose(row, loop(lambda x: model(x, script["EDGES"]), first, 5), atol=1e-5)
    assert max_batch(folder) == 32


def test_diffusion_sampler(example, folder):
    from diffusers import DDIMPipeline

    script = example("diffusion")
    (unet, scheduler), first = script["sampler"](), torch.randn(2, 3, 16, 16)

    actual = script["generate"](folder, unet, scheduler, first, seed=7)

    # The pipeline draws the first image, and then once a step.
    steps = [[normal_noise(7 + row, position, "noise.0", 768) for row in (0, 1)] for position in range(10)]
    with patch("torch.randn", side_effect=[first, *torch.tensor(np.float32(steps)).view(10, *first.shape)]):
        images = DDIMPipeline(unet, scheduler)(2, eta=1.0, num_inference_steps=10, output_type="np").images
    np.testing.assert_allclose(np.clip(actual / 2 + 0.5, 0, 1).transpose(0, 2, 3, 1), images, atol=1e-3)
    assert max_batch(folder) == 32


@pytest.mark.parametrize("kind", ["GraphSAGE", "GAT", "GIN"])
def test_data_as_a_container(export, folder, kind):
    from torch_geometric import data
    from torch_geometric import nn as layers

    network = getattr(layers, kind)(3, 8, 2, 3).eval()
    graph = data.Data(x=torch.randn(5, 3), edge_index=torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 2]]))

    def step(graph):
        graph.x = network(graph.x, graph.edge_index)
        return graph

    before = graph.x
    manifest = export(
        step, graph, feed={"x": "x"}, inputs={"edge_index": Input(constant=True)}, batched=False
    )

    assert (list(manifest["input"]), list(manifest["output"]), manifest["max_batch"]) == (
        ["x"],
        ["x_next"],
        32,
    )
    assert graph.x is before
    nodes = torch.randn(2, 5, 3)
    torch.testing.assert_close(
        torch.jit.load(folder / "model.pt")(nodes)[0][1], network(nodes[1], graph.edge_index)
    )


@pytest.mark.parametrize("format", ["torchscript", "aoti"])
def test_tensordict_as_a_container(export, serve, format):
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule

    cell = nn.GRUCell(3, 2)
    policy = TensorDictModule(cell, in_keys=["reading", ("memory", "h")], out_keys=[("memory", "h")])
    given = TensorDict({"reading": torch.randn(3, 3), "memory": {"h": torch.zeros(3, 2)}}, batch_size=[3])

    assert export(policy, given[:2], feed={"memory": "memory"}, format=format)["max_batch"] == 32

    inputs = {"reading": given["reading"], "memory.h": given["memory", "h"]}
    actual = serve().rollout("model", inputs, steps=2)["memory_next.h"][:, 1]
    np.testing.assert_allclose(actual, policy(policy(given))["memory", "h"].detach(), atol=1e-5)


@pytest.mark.parametrize("format", ["torchscript", "aoti"])
def test_scheduler_that_counts_its_steps(export, format):
    from diffusers import EulerAncestralDiscreteScheduler

    network, scheduler = nn.Conv2d(3, 3, 1), EulerAncestralDiscreteScheduler()
    scheduler.set_timesteps(8)

    def step(x, index):
        time = scheduler.timesteps[index]
        return scheduler.step(network(scheduler.scale_model_input(x, time)), time, x).prev_sample

    def reference(example, steps):
        x = example[0]
        return [x := step(x, index) for index in range(steps)]

    manifest = export(
        step,
        (torch.randn(2, 3, 4, 4), torch.tensor(0)),
        feed={"x": "image"},
        inputs={"index": Input(fill="step", range=(0, 7))},
        state=["scheduler._step_index"],
        lift_noise=True,
        reference=reference,
        format=format,
    )

    assert (manifest["max_batch"], scheduler.step_index) == (32, None)


def test_state_and_dropout_in_a_package(export):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.dropout = nn.GRUCell(3, 4), nn.Dropout(0.5)
            self.register_buffer("h", torch.ones(2, 4))
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.h = self.cell(x, self.h)
            self.total += self.h.sum(1)
            return self.dropout(self.h) + self.total[:, None]

    module = Cell().eval()
    module.dropout.train()

    manifest = export(
        module,
        torch.randn(2, 3),
        state=["h", "total"],
        lift_noise=True,
        reference=lambda x, steps: [module(x) for _ in range(steps)],
        format="aoti",
    )

    assert manifest["max_batch"] == 32
    assert [name for name, keys in manifest["input"].items() if keys["read_only"]] == [
        "x",
        "h",
        "total",
        "noise.0",
    ]


def test_sparse_buffer_in_a_package(export):
    class Diffuses(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("adjacency", torch.randn(6, 6).relu().to_sparse())

        def forward(self, x):
            return torch.sparse.mm(self.adjacency, x.T).T

    manifest = export(Diffuses(), torch.randn(2, 6), format="aoti")
    assert (manifest["program"], manifest["max_batch"]) == ("model.pt2", 32)
