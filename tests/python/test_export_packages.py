"""What the exporter does for an AOTInductor package: read-only inputs, tuning, and recurrent cells."""

import time

import numpy as np
import pytest
import torch
from harness import Server
from server.archives import record_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from stepserve import Client, Input, Start
from stepserve._export import aoti, formats, tuning
from stepserve._export.cells import PlainCells
from stepserve._export.program import describe
from stepserve._export.writes import unwritten_by_program

X = torch.ones(3, 4)


@torch.library.custom_op("stepserve_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def as_module(function):
    return type("Step", (nn.Module,), {"forward": staticmethod(function)})()


@pytest.mark.parametrize(
    ("step", "unwritten"),
    [
        pytest.param(lambda a, b: (a + b).relu_(), {0, 1}, id="a temporary"),
        pytest.param(lambda a, b: a.view(-1)[2:].mul_(2)[0] + b, {1}, id="a view"),
        pytest.param(lambda a, b: b.contiguous().float().add_(a), {0}, id="a conversion that copies nothing"),
        pytest.param(lambda a, b: b.masked_fill_(a > 100, 0) + 1, {0}, id="on values that the example lacks"),
        pytest.param(lambda a, b: functional.instance_norm(a.T[None], b[0], b[1]), set(), id="undeclared"),
        pytest.param(lambda a, b: functional.batch_norm(a, b[0], b[1]), {0, 1}, id="statistics only read"),
        pytest.param(lambda a, b: opaque(a) + b, set(), id="a custom operator"),
    ],
)
def test_writes_are_found_in_the_graph(step, unwritten):
    assert unwritten_by_program(torch.export.export(as_module(step), (X.clone(), X.clone()))) == unwritten


class Reservoir(nn.Module):
    """Writes into `spill` on some values only. Each other input would fit a temporary or the output."""

    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(16, 16, 1), nn.Linear(16, 16)

    def forward(self, rain, level, spill):
        spill.view(-1).masked_fill_(spill.view(-1) > 100, 0)
        inflow = self.mix(rain + spill).tanh()
        return {"next": self.conv(inflow[..., None, None]) + level}


def test_tuned_package_is_served_and_leaves_its_read_only_inputs_alone(export, folder, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "_LEAST_SPEEDUP", 0)
    # The program's own graph is tested above. This leaves Inductor's to find the write.
    monkeypatch.setattr(aoti, "unwritten_by_program", lambda exported: {0, 1, 2})
    module = Reservoir()
    values = {"rain": torch.randn(5, 16), "level": torch.randn(5, 16, 1, 1), "spill": torch.randn(5, 16)}

    manifest = export(module, values, feed={"level": "next"}, format="aoti", tune=None, max_batch=8)

    assert "# model.pt2 is the tuned package" in (folder / "model.toml").read_text()
    assert "tune=False skips this" in capsys.readouterr().err
    assert {path.suffix for path in folder.iterdir()} == {".toml", ".pt2", ".npy"}
    record = record_of(folder / "model.pt2")
    assert (record["version"], record["torch"]) == (1, torch.__version__)
    assert ("avx512f" in record["cpu_features"]) == (torch.backends.cpu.get_cpu_capability() == "AVX512")
    values["spill"][0, 0] = 200
    copies = {name: value.clone() for name, value in values.items()}
    # As the server runs it: the package is given the only handles to its inputs.
    package = torch._inductor.aoti_load_package(str(folder / "model.pt2"))
    package.loader.boxed_run([torch.from_numpy(copy.numpy()) for copy in copies.values()])
    untouched = {name for name in values if torch.equal(copies[name], values[name])}
    assert {name for name, keys in manifest["input"].items() if keys.get("read_only")} == untouched
    assert untouched == {"rain", "level"}

    with Server(folder) as server, Client(server.target) as client, torch.no_grad():
        arrays = {name: value.numpy() for name, value in values.items()}
        result = client.rollout("model", arrays, steps=3, outputs=["next", "spill"])
        level = values["level"]
        for _ in range(3):
            level = module(values["rain"], level, values["spill"].clone())["next"]
    np.testing.assert_allclose(result["next"][:, -1], level, atol=1e-5)
    np.testing.assert_array_equal(result["spill"], values["spill"])


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for Inductor, which takes too long to run once a case. A package is its name in a file."""
    programs, now = {}, [0.0]

    def saver(kind, unwritten):
        def save(program, device, path):
            path.write_text(f"{kind} {path.name}")
            programs[path.read_text()] = program.flat
            return unwritten & {spec.name for spec in program.inputs}

        return save

    def install(tuned_seconds=1, tuned_error=lambda: 0):
        def load(path):
            flat, tuned = programs[path.read_text()], path.read_text().startswith("tuned")

            def run(*tensors):
                now[0] += tuned_seconds * len(tensors[0]) if tuned else 2 * len(tensors[0])
                return [value + (tuned_error() if tuned else 0) for value in flat(*tensors)]

            return run

        plain = saver("plain", {"input", "x"})
        monkeypatch.setitem(formats.FORMATS, "aoti", formats.Format(".pt2", plain, load))
        monkeypatch.setattr(aoti, "save_tuned", saver("tuned", set()))
        monkeypatch.setattr(aoti, "load", load)
        monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    return install


@pytest.mark.parametrize(
    ("behaviour", "kept", "note"),
    [
        (
            {"tuned_seconds": 1},
            "tuned",
            "2,000,000 and 1,000,000 for a batch of 1; 64,000,000 and 32,000,000",
        ),
        ({"tuned_seconds": 3}, "plain", "2,000,000 and 3,000,000 for a batch of 1"),
        ({"tuned_error": lambda: 1}, "plain", "differs from eager"),
        ({"tuned_error": lambda: torch.get_num_threads() == 1}, "plain", "with threads=1"),
        ({"tuned_error": lambda: 1 / 0}, "plain", "ZeroDivisionError"),
    ],
    ids=["faster", "slower", "wrong", "wrong on one thread", "fails"],
)
def test_tuned_package_is_kept_only_if_right_and_faster(export, folder, compiler, behaviour, kept, note):
    compiler(**behaviour)
    threads = torch.get_num_threads()

    manifest = export(nn.Linear(4, 4), X, format="aoti", tune=True)

    assert (folder / "model.pt2").read_text() == f"{kept} model.pt2"
    assert note in (folder / "model.toml").read_text()
    assert ("read_only" in manifest["input"]["input"]) == (kept == "plain")
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (nn.Linear(4, 4), {"tune": False}),
        (nn.Linear(4, 4), {"tune": None, "check": False}),
        (nn.ReLU(), {"tune": True}),
    ],
    ids=["declined", "unchecked", "no weights"],
)
def test_search_is_skipped(export, folder, compiler, module, options):
    compiler()
    export(module, X, format="aoti", **options)
    assert (folder / "model.pt2").read_text() == "plain model.pt2"


def test_start_program_has_a_record_of_its_own(export, compiler):
    compiler()
    start = Start(as_module(lambda x, y: {"first": x + y}), (X, X))

    manifest = export(nn.ReLU(), X, inputs={"input": Input(init="start.first")}, start=start, format="aoti")

    assert manifest["input"]["input"]["read_only"] is True
    assert [keys.get("read_only") for keys in manifest["start"]["input"].values()] == [True, None]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_plain_cell_equals_pytorchs(kind, bias):
    cell, x = kind(4, 5, bias=bias), torch.randn(3, 4)
    state = cell(x)
    with PlainCells():
        actual = cell(x, state)
    torch.testing.assert_close(actual, cell(x, state))


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRUCell(4, 4), nn.LSTMCell(4, 4)

    def forward(self, x, h, c):
        return self.lstm(self.gru(x, h), (h, c))


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a build with CUDA")
def test_cells_on_a_gpu_are_traced_without_the_fused_operators(monkeypatch):
    options = {"inputs": {}, "outputs": {}, "output_names": None, "feed": {}, "batch_sizes": range(1, 9)}
    program = describe(Cells(), (X, X, X), **options)
    with FakeTensorMode(), torch.device("cuda"):
        program.flat = program.flat.around(Cells(), torch.device("cuda"))
        inputs = tuple(torch.ones(8, 4) for _ in range(3))
    monkeypatch.setattr(aoti, "largest_inputs", lambda program, device: inputs)

    with torch.no_grad():
        graph = aoti.trace(program, torch.device("cuda")).run_decompositions().graph

    assert {node.meta["val"].device.type for node in graph.output_node().args[0]} == {"cuda"}
    assert [node.name for node in graph.nodes if "cell" in str(node.target)] == []
