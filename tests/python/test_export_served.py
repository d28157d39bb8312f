"""Exported folders load in the server and give the results of the eager loop."""

import re
import subprocess

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from harness import Server
from server.archives import entries, record_of
from torch import nn
from tritonclient.utils import np_to_triton_dtype

from stepserve import Client, Input, Output, RequestError, Start


def infer(server, values, **parameters):
    inputs = []
    for name, tensor in values.items():
        array = tensor.contiguous().numpy()
        inputs.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return server.client().infer("model", inputs, parameters=parameters)


class Descent(nn.Module):
    """Moves each particle down the gradient of a learned energy."""

    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, position):
        position = position.detach().requires_grad_(True)
        gradient = torch.autograd.grad([self.energy(position).sum()], [position])[0]
        assert gradient is not None
        return position - 0.5 * gradient


@pytest.mark.parametrize("format", ["aoti", "torchscript"])
def test_step_that_calls_autograd_grad(export, folder, format):
    module, first = Descent(), torch.randn(5, 2)
    export(module, first[:1], feed={"position": "moved"}, format=format)
    expected = first
    for _ in range(10):
        expected = module(expected).detach()

    with Server(folder) as server:
        for rows in (1, 5):
            actual = infer(server, {"position": first[:rows]}, steps=10).as_numpy("moved")
            np.testing.assert_allclose(actual[:, -1], expected[:rows], atol=1e-5)


class Attend(nn.Module):
    """A recurrent state with its batch second, which reads a memory of any length."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(5, 4), nn.Linear(4, 4)

    def forward(self, state, action, *, memory):
        weights = (memory["keys"] @ self.embed(action)[..., None]).softmax(1)
        read = (weights * memory["values"]).sum(1)
        return {"state": torch.tanh(self.mix(state) + read), "weights": weights[..., 0]}


def assert_runs_on_any_cpu_with_avx2(package):
    (library,) = (data for name, data in entries(package).items() if name.endswith(".so"))
    package.with_suffix(".so").write_bytes(library)
    code = subprocess.check_output(["objdump", "--disassemble", package.with_suffix(".so")], text=True)
    assert "%ymm" in code
    # Only AVX-512 has these registers.
    assert not re.search(r"%(zmm|k\d|[xy]mm(1[6-9]|[23]\d))", code)
    features = record_of(package)["cpu_features"]
    assert [name for name in features if name.startswith(("avx", "amx"))] == ["avx", "avx2"]


def test_portable_package_takes_any_batch_and_length_from_a_strided_example(export, folder):
    module, has_avx2 = Attend(), torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    example = {
        "state": torch.zeros(4, 1, 2).permute(2, 1, 0),
        "action": torch.tensor([1]),
        "memory": {"keys": torch.randn(1, 4, 3).mT, "values": torch.randn(1, 3, 4)},
    }
    manifest = export(
        module,
        example,
        feed={"state": "state"},
        inputs={
            "state": Input(batch_axis=1, init=0.25),
            "action": Input(range=(0, 4), per_step=True),
            "memory": Input(shape=["slots", 4], max_shape=[16, 4]),
        },
        format="aoti",
        cpu_target="x86-64-v3" if has_avx2 else "native",
    )
    if has_avx2:
        assert_runs_on_any_cpu_with_avx2(folder / "model.pt2")
    assert manifest["output"]["weights"]["shape"] == ["slots"]
    assert all(tensor["read_only"] for tensor in manifest["input"].values())

    with Server(folder) as server, torch.no_grad():
        for rows, slots in [(1, 1), (3, 16), (40, 5)]:
            memory = {"keys": torch.randn(rows, slots, 4), "values": torch.randn(rows, slots, 4)}
            actions, state = torch.randint(5, (rows, 6)), torch.full((2, rows, 4), 0.25)
            for action in actions.T:
                state = module(state, action, memory=memory)["state"]
            values = {"action": actions, **{f"memory.{key}": value for key, value in memory.items()}}
            actual = infer(server, values, steps=6).as_numpy("state_next")
            np.testing.assert_allclose(actual[:, -1], state.transpose(0, 1), atol=1e-5)


class Seed(nn.Module):
    def forward(self, digits):
        total = digits.sum(1)
        return {"counters": {"up": total, "down": -total}}


def test_start_program_window_fill_and_done_work_together(export, folder):
    def step(counters, recent, position):
        counters = {"down": counters["down"] - 1, "up": counters["up"] + position}
        value = counters["up"] + recent[0]
        return {"counters": counters, "value": value, "stop": counters["down"] <= -10}

    zero = torch.tensor([0])
    export(
        step,
        ({"up": zero, "down": zero}, [zero, zero], zero),
        feed={"counters": "counters", "recent": "value"},
        inputs={
            "counters": Input(init="start.counters"),
            "recent": Input(init=[100, 200]),
            "position": Input(fill="step"),
        },
        outputs={"stop": Output(done=True), "counters": Output(send=False)},
        start=Start(
            Seed(), torch.ones(1, 3).long(), inputs={"digits": Input(shape=[-1], pad=0, pad_to=[4, 8])}
        ),
    )

    with Server(folder) as server:
        result = infer(server, {"digits": torch.tensor([[1, 2, 3]])}, steps=50)

    assert result.as_numpy("steps_run").tolist() == [4]
    assert result.as_numpy("value")[0, :4].tolist() == [106, 207, 115, 219]


def test_bfloat16_first_value_and_fixed_batch_size_are_served(export, folder):
    export(
        lambda x, scale: (x.view(4, 2) * scale).float(),
        (torch.ones(4, 2), torch.ones(4, 2, dtype=torch.bfloat16)),
        inputs={"scale": Input(init=1.5)},
        batch_sizes=[4],
    )

    with Server(folder) as server:
        assert infer(server, {"x": torch.tensor([[2.0, 4.0]])}).as_numpy("output").tolist() == [[3, 6]]


def test_guards_and_durable_reach_the_server(export, folder, tmp_path):
    options = {"inputs": {"input": Input(required=True)}, "outputs": {"y": Output(finite=True)}}
    export(
        nn.Linear(2, 2), torch.ones(1, 2), output_names=["y"], format="torchscript", durable=True, **options
    )
    with Server(folder, args=["--state-dir", tmp_path / "state"]) as server, Client(server.target) as client:
        with client.sequence("model") as sequence:
            sequence.step({"input": np.ones((1, 2), np.float32)})
            with pytest.raises(RequestError, match="every request that steps"):
                sequence.step()
            with pytest.raises(RequestError, match="OUT_OF_RANGE"):
                sequence.step({"input": np.full((1, 2), np.nan, np.float32)})
        assert client.sequence("model", id=sequence.id).position == 1
