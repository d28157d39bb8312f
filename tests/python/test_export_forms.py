"""Modules and inputs in the forms that libraries hand out."""

import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from stepserve import ExportError, Input
from stepserve._export import aoti
from stepserve._export.modules import as_module
from stepserve._export.program import describe

NODES = torch.arange(15.0).view(5, 3).sin()
EDGES = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 2]])


def refused(message):
    return pytest.raises(ExportError, match=re.escape(message))


def saved(folder, *tensors):
    return torch.jit.load(folder / "model.pt")(*tensors)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected.detach(), atol=1e-5, rtol=1e-4)


def centred(x):
    return x - x.mean(0)


@pytest.mark.parametrize("options", [{"max_batch": 1}, {}])
def test_one_sample_is_not_taken_for_a_batch(export, folder, options):
    with refused("pass batched=False"):
        export(centred, torch.ones(5, 3), **options)

    manifest = export(centred, NODES, batched=False, **options)

    assert (manifest["input"]["x"]["shape"], manifest["max_batch"]) == ([5, 3], options.get("max_batch", 32))
    assert_close(saved(folder, NODES[None])[0], centred(NODES))


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Linear(3, 3)

    def forward(self, x, edges):
        source, target = edges[:, edges[0] != edges[1]]
        total = torch.zeros(int(edges.max()) + 1, 3)
        total.index_add_(0, target, self.message(x[source]))
        return (x + total).tanh()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_graph_network_is_batched_over_a_shared_graph(export, serve):
    module, first = Graph(), torch.randn(4, 5, 3)
    with refused('inputs={"edges": Input(constant=True)}'):
        export(module, (NODES, EDGES))

    options = {"feed": {"x": "y"}, "inputs": {"edges": Input(constant=True)}, "batched": False}
    assert list(export(module, (NODES, EDGES), **options)["input"]) == ["x"]

    actual = serve().rollout("model", {"x": first.numpy()}, steps=2)["y"][:, -1]
    assert_close(actual, torch.stack([module(module(x, EDGES), EDGES) for x in first]))


def test_a_constant_of_a_batched_module_is_no_input_or_output(export, folder):
    def spread(graph):
        return {**graph, "x": graph["x"][:, graph["edges"][0]]}

    manifest = export(spread, {"x": NODES[None], "edges": EDGES}, inputs={"edges": Input(constant=True)})

    assert (list(manifest["input"]), list(manifest["output"])) == (["x"], ["x_next"])
    assert_close(saved(folder, NODES.expand(3, 5, 3))[2], NODES[EDGES[0]])


def test_a_constant_cannot_be_written(export):
    with refused("`total`: the step writes into it"):
        export(
            lambda x, total: x + total.add_(1),
            (NODES, NODES),
            inputs={"total": Input(constant=True)},
            check=False,
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"edges": Input(constant=True, init="zeros")}}, "a constant takes no other option"),
        ({"inputs": {"x": Input(constant=True)}, "feed": {"x": "y"}}, "a constant cannot be fed back"),
        ({"inputs": {"": Input(constant=True)}}, "a program needs an input"),
        ({"inputs": {"x": Input(batch_axis=1)}}, "so it has no batch_axis"),
    ],
)
def test_options_that_contradict_each_other_are_refused(export, options, message):
    with refused(message):
        export(Graph(), (NODES, EDGES), batched=False, **options)


SCHEDULE = torch.linspace(1, 2, 4)


def denoise(x, time):
    """As a sampler is written: one time for the whole batch, and Python's `if` on it."""
    if time < 0:
        raise ValueError(f"bad time {time}")
    x = x * (SCHEDULE[time - 1] if time > 0 else 10)
    if time < 3:
        x += torch.randn(x.shape) * SCHEDULE[time + 1].sign()
    return x


@pytest.mark.filterwarnings("error::UserWarning")
def test_rows_at_different_times_share_a_batch(export, folder):
    example = (torch.ones(2, 3), torch.tensor(0))

    def loop(example, steps):
        x = example[0]
        return [x := denoise(x, time) for time in range(steps)]

    manifest = export(
        denoise,
        example,
        feed={"x": "y"},
        inputs={"time": Input(fill="step", range=(0, 3))},
        lift_noise=True,
        reference=loop,
    )

    assert (manifest["input"]["time"]["shape"], manifest["max_batch"]) == ([], 32)
    actual = saved(folder, torch.ones(3, 3), torch.tensor([3, 0, 2]), torch.full((3, 3), 0.5))
    assert_close(actual[:, 0], torch.tensor([SCHEDULE[2], 10.5, SCHEDULE[1] + 0.5]))


def writes_on_one_side(x):
    y, total = 2 * x, torch.zeros(2, 3)
    head = y[:1]
    total[0].add_(x)
    if x.sum() > 0:
        nn.functional.relu(y, inplace=True)
        total[1][0] = 5
    return head + y + total


@pytest.mark.parametrize("max_batch", [1, 8])
def test_a_write_reaches_its_views_and_no_other_path(export, folder, max_batch):
    export(writes_on_one_side, torch.ones(3), batched=False, max_batch=max_batch)
    for x in torch.tensor([[-1.0, 2, 3], [-4, 2, -3]]):
        assert_close(saved(folder, x[None])[0], writes_on_one_side(x))


def halves(x):
    while x.norm() > 10:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (halves, "more than 16 paths"),
        (lambda x: x * 2 if x.sum().item() > 100 else x, ".item()"),
        (lambda x: x + torch.randn(3) if x.sum() > 100 else x, "random operation"),
    ],
)
def test_a_branch_that_cannot_be_batched_is_not_saved_as_a_constant(export, step, cause):
    with pytest.raises(ExportError, match=f"(?s)always do what it did for the example.*{cause}"):
        export(step, torch.ones(3), batched=False, lift_noise=True)


def test_a_tensor_with_no_axes_does_not_hide_a_missing_batch_axis(export):
    with refused("pass batched=False"):
        export(lambda x, scale: centred(x) * scale, (NODES, torch.tensor(2.0)))


def test_a_window_and_a_free_dimension_need_no_batch_axis(export, folder):
    def attend(frames, keys):
        return frames[0] + (keys @ frames[1]).softmax(0) @ keys

    inputs = {"keys": Input(shape=[-1, 3], max_shape=[9, 3])}
    manifest = export(
        attend, ([NODES[0], NODES[1]], NODES), feed={"frames": "y"}, inputs=inputs, batched=False
    )

    frames, keys = torch.randn(3, 2, 3), torch.randn(3, 7, 3)
    assert manifest["max_batch"] == 32
    assert_close(saved(folder, frames, keys)[1], attend(frames[1], keys[1]))


def test_what_vmap_refuses_is_exported_for_one_row(export, folder):
    def mean_of_positive(x):
        return x[x > 0].mean()

    with pytest.warns(UserWarning, match="max_batch=1.*torch.vmap failed"):
        assert export(mean_of_positive, NODES, batched=False)["max_batch"] == 1
    assert_close(saved(folder, -NODES[None])[0], mean_of_positive(-NODES))


@pytest.mark.parametrize("rows", [1, 2])
def test_a_module_for_one_batch_size_is_exported_at_that_size(export, rows):
    def fixed(x):
        return x.view(rows, 3) + 1

    with pytest.warns(UserWarning, match=re.escape(f"batch_sizes=[{rows}], since")):
        assert export(fixed, NODES[:rows])["batch_sizes"] == [rows]
    with refused(f"pass batch_sizes=[{rows}]"):
        export(fixed, NODES[:rows], batch_sizes=[1, 4])


def test_a_fixed_first_axis_that_is_no_batch_is_refused_even_with_no_check(export):
    mixing = torch.randn(5, 5)
    with refused("pass batched=False"):
        export(lambda x: mixing @ x, NODES, check=False)


class Spectral(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(2, dtype=torch.complex64))
        self.register_buffer("mixing", torch.eye(3).flip(0).to_sparse(layout=layout))

    def forward(self, x):
        x = torch.fft.irfft(torch.fft.rfft(x) * self.filter, 3)
        return torch.sparse.mm(self.mixing, x.T).T


def program_of(module, dynamic=True):
    return torch.export.export(
        module, (NODES,), dynamic_shapes=[{0: torch.export.Dim.AUTO}] if dynamic else None
    )


def through_pipeline(module):
    pipeline = SimpleNamespace(networks=[module])
    return lambda input: pipeline.networks[0](input)


FORMS = {
    "exported program": program_of,
    "its module": lambda module: program_of(module).module(),
    "its module within another": lambda module: nn.Sequential(program_of(module).module()),
    "compiled": torch.compile,
    "compiled within another": lambda module: nn.Sequential(torch.compile(module)),
    "frozen": lambda module: torch.jit.freeze(torch.jit.script(module)),
    "method": lambda module: module.forward,
    "partial": lambda module: functools.partial(lambda network, input: network(input), module),
    "function": through_pipeline,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_module_is_taken_in_any_form(export, folder, form):
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    step = FORMS[form](module)
    children = list(step.children()) if isinstance(step, nn.Module) else None

    manifest = export(step, NODES)

    assert (list(manifest["input"]), manifest["max_batch"]) == (["input"], 32)
    assert_close(saved(folder, NODES[:3]), module(NODES[:3]))
    assert children is None or list(step.children()) == children


def test_the_modules_of_a_function_are_exported_in_eval_mode_and_left_as_they_were(export, folder):
    module = nn.BatchNorm1d(3)
    export(through_pipeline(module), NODES)
    assert module.training and module.num_batches_tracked == 0
    assert_close(saved(folder, NODES), module.eval()(NODES))


def test_an_exported_program_of_fixed_shapes_keeps_its_batch_size(export):
    with pytest.warns(UserWarning, match="max_batch=5"):
        assert export(program_of(nn.Linear(3, 2), dynamic=False), NODES)["batch_sizes"] == [5]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_and_complex_tensors_within_a_module(export, serve, layout):
    module = Spectral(layout)
    assert export(module, NODES, format=None)["program"] == "model.pt"
    assert_close(serve().step("model", {"x": NODES.numpy()})["output"], module(NODES))


@pytest.mark.parametrize("batched", [True, False])
def test_sparse_products_become_dense_operators(batched):
    matrix, x = (NODES * (NODES > 0)).to_sparse(), torch.randn(4, 3)

    def step(x):
        rows = torch.atleast_2d(x)
        return torch.sparse.mm(matrix, rows.T).T + rows @ matrix.t()

    options = {"inputs": {}, "outputs": {}, "output_names": None, "feed": {}, "batch_sizes": range(1, 9)}
    program = describe(as_module(step), x if batched else x[0], batched=batched, **options)

    (actual,) = aoti.trace(program, torch.device("cpu")).module()(x)
    assert_close(actual.view(4, 5), step(x))


def rounds(x):
    return x[:, : round(x.shape[1] / 2)]


class Unscriptable(nn.Module):
    def forward(self, x):
        x = x.detach().requires_grad_(True)
        energy = lambda at: at.square().sum()  # noqa: E731
        return torch.autograd.grad([energy(x)], [x])[0]


def branches(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("step", "code", "format"),
    [
        (rounds, "round(x.shape[1] / 2)", "torchscript"),
        (Unscriptable(), "energy = lambda", "torchscript"),
        (branches, "x if x.sum() > 0", "aoti"),
        (lambda x: x @ x, "x @ x", "aoti"),
    ],
)
def test_a_failure_points_at_the_users_line(export, step, code, format):
    with pytest.raises(ExportError, match=rf'File "{re.escape(__file__)}", line \d+\n.*{re.escape(code)}'):
        export(step, NODES.abs(), format=format)


def test_both_ends_of_a_range_are_tried(export):
    table, index = nn.Embedding(10, 3), torch.tensor([4])
    for ends, bad in [((0, 10), 10), ((-1, 9), -1)]:
        with refused(f"forward failed on `input` at {bad}, an end of its range: IndexError"):
            export(table, index, inputs={"input": Input(range=ends)})
    assert export(table, index, inputs={"input": Input(range=(0, 9))})
    assert export(lambda x: x.log(), NODES.abs(), inputs={"x": Input(range=(0, np.inf))})


@pytest.mark.filterwarnings("ignore:this reads a tensor's value")
def test_a_branch_that_only_an_end_of_a_range_takes_is_caught(export):
    with refused("differs from eager PyTorch on `x` at -1, an end of its range"):
        export(branches, NODES.abs(), inputs={"x": Input(range=(-1, 1))})
