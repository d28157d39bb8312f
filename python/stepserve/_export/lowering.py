"""Records a program as a graph of plain operators, with no `autograd.grad`, `vmap` or sparse tensor left."""

import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._options import ExportError
from .attributes import borrowed
from .errors import explained
from .program import Program
from .samples import free_dimensions, program_inputs, sample

# Unlikely to be another dimension's size, which could change the graph.
_RECORDED_ROWS = (23, 29)


def largest_inputs(program: Program, device: torch.device, rows: int | None = None) -> tuple[Tensor, ...]:
    """PyTorch turns its own choices of kernel into limits: a convolution compiled at 2 rows refuses 16."""
    sizes = {label: free.largest for label, free in free_dimensions(program.inputs).items()}
    batch = sample(program.inputs, rows or program.batch_sizes[-1], sizes)
    return program_inputs(program.inputs, batch, device)


def lowered(program: Program, inputs: Sequence[Tensor]) -> GraphModule:
    from .sparse import DenseProducts

    def run(*tensors: Tensor) -> Any:
        with DenseProducts():
            return program.flat(*tensors)

    with torch.set_grad_enabled(program.differentiates):
        return _record(run, inputs, "symbolic")


def batched(program: Program, device: torch.device) -> GraphModule:
    """For a module that takes one row.

    Many of PyTorch's batching rules need the batch size as a plain number. So this records two sizes, and
    turns each number that differs between the two graphs into arithmetic on the real size.
    """
    from .vmap import Restart, vmapped

    row, mode = largest_inputs(program, device, 1), "symbolic" if free_dimensions(program.inputs) else "fake"
    run = vmapped(program.flat)
    graphs: list[GraphModule] = []
    while len(graphs) < len(_RECORDED_ROWS):
        rows = _RECORDED_ROWS[len(graphs)]
        inputs = [
            x.new_empty([rows if axis == spec.batch_axis else size for axis, size in enumerate(x.shape)])
            for spec, x in zip(program.inputs, row, strict=True)
        ]
        # The module may keep a tensor of the recording, as a cache or a log.
        with (
            borrowed(program.flat),
            explained("torch.vmap failed"),
            torch.set_grad_enabled(program.differentiates),
            suppress(Restart),
        ):
            graphs.append(_record(lambda *tensors: run(*_with_plain_sizes(program, tensors)), inputs, mode))
    return _with_any_rows(graphs[0], graphs[1], program.inputs[0].batch_axis)


def _record(run: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], mode: Any) -> GraphModule:
    from torch.fx.experimental import _config, proxy_tensor

    trace = proxy_tensor.make_fx(
        lambda tensors: tuple(value.detach() for value in run(*tensors)),
        tracing_mode=mode,
        _allow_non_fake_inputs=True,
    )
    # Duck shaping would tie the batch to any other dimension of the same size.
    with _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        module: GraphModule = trace(tuple(inputs))
    # It then takes the tensors as separate arguments.
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    return module


def _with_plain_sizes(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Leaves only the free dimensions symbolic."""
    views = []
    for spec, tensor in zip(program.inputs, tensors, strict=True):
        free = spec.free_axes
        views.append(tensor.view([x if axis in free else int(x) for axis, x in enumerate(tensor.shape)]))
    return views


def _with_any_rows(module: GraphModule, other: GraphModule, batch_axis: int) -> GraphModule:
    graph, aten, (few, many) = module.graph, torch.ops.aten, _RECORDED_ROWS
    pairs = list(itertools.zip_longest(graph.nodes, other.graph.nodes))
    first = pairs[0][0]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        rows = graph.call_function(aten.sym_size.int, (first, batch_axis))

    def general(node: Node, number: object, twin: object) -> object:
        if type(number) is not int or type(twin) is not int or number == twin:
            return number
        factor, remainder = divmod(twin - number, many - few)
        if remainder:
            raise _only_one_size(node)
        with graph.inserting_before(node):
            value = rows if factor == 1 else graph.call_function(operator.mul, (rows, factor))
            offset = number - factor * few
            return graph.call_function(operator.add, (value, offset)) if offset else value

    for node, twin in pairs:
        if node is None or twin is None or node.target != twin.target:
            raise _only_one_size(node or twin)
        (ours, layout), (theirs, their_layout) = (tree_flatten((x.args, x.kwargs)) for x in (node, twin))
        if layout != their_layout:
            raise _only_one_size(node)
        if any(isinstance(a, int) and a != b for a, b in zip(ours, theirs, strict=True)):
            values = [general(node, a, b) for a, b in zip(ours, theirs, strict=True)]
            node.args, node.kwargs = tree_unflatten(values, layout)
        # A batching rule converts a plain number as if it were a tensor.
        if node.target is aten._to_copy.default and not isinstance(node.args[0], Node):
            node.target = aten.scalar_tensor.default
        # A kernel may lay out its result in another way at another size.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    return module


def _only_one_size(node: Node) -> ExportError:
    return ExportError(f"torch.vmap runs an operator for one row at a time, just before `{node.target}`")
